import itertools
import json
import math
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Crash, estimator, numbers, summing, unsaved
from paths import FIXTURES

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    EvalSpec,
    TrainSpec,
    get_global_step,
    hooks,
    latest_checkpoint,
    metrics,
    train_and_evaluate,
)
from ipu_estimator.checkpoints.storage import read_checkpoint
from ipu_estimator.estimator import validation
from ipu_estimator.summaries.history import History
from ipu_ops import files

# The evaluation's loss after each pair of steps. With a patience of 2, it stops at step 10.
CURVE = [9, 5, 3, 1, math.nan, 2, 0, 0, 0]
STOP, BEST = 10, [10, 6]


def scripted(features, mode):
    done = ipu_ops.get_variable("done", initializer=0, trainable=False)
    loss = jnp.array(CURVE)[done // 2] if mode == "eval" else features.mean()
    found = {"accuracy": metrics.mean(-loss), "score": metrics.mean(loss)}
    return EstimatorSpec(mode, loss=loss, train_op=done.assign_add(1), eval_metric_ops=found)


def make(directory, **settings):
    settings = {"save_checkpoints_steps": 2, "keep_checkpoint_max": 1} | settings
    return estimator(scripted, directory, **settings)


class Evaluations(hooks.SessionRunHook):
    def __init__(self):
        self.steps = []

    def end(self, session):
        self.steps.append(session.run(get_global_step()))


class Exporter:
    name = "serving"

    def __init__(self):
        self.calls = []

    def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
        assert read_checkpoint(checkpoint_path).step == eval_result["global_step"]
        self.calls.append((eval_result["global_step"], is_the_final_export))
        return export_path


def run(model, seen=None, max_steps=16, train_hooks=None, listeners=(), **options):
    if train_hooks is None:
        train_hooks = [hooks.EarlyStoppingHook(patience=2), hooks.BestCheckpointHook(keep=2)]
    train_spec = TrainSpec(numbers(16), max_steps, train_hooks, listeners)
    options = {"throttle_secs": 0, "hooks": [seen] if seen else []} | options
    return train_and_evaluate(model, train_spec, EvalSpec(numbers(1), **options))


def assert_best(directory, steps):
    """The steps are in order of merit, the best last."""
    names = [f"model.ckpt-{step}" for step in steps]
    assert {p.name.removesuffix(".index") for p in directory.glob("model*")} == set(names)
    assert latest_checkpoint(directory) == str(directory / names[-1])
    assert [read_checkpoint(directory / name).variables["done"] for name in names] == steps


def test_it_stops_early_keeps_the_best_and_stays_stopped(tmp_path):
    model, seen, exporter = make(tmp_path / "é 1"), Evaluations(), Exporter()
    results, exports = run(model, seen, name="val", exporters=exporter)
    assert results == {"loss": 2, "accuracy": -2, "score": 2, "global_step": STOP}
    assert exports == [str(Path(model.model_dir, "export", "serving"))]
    assert exporter.calls == [(2, False), (4, False), (6, False), (8, False), (10, True)]
    assert_best(Path(model.model_dir, "best"), BEST)

    model.evaluate(
        numbers(1), name="val", checkpoint_path=Path(model.model_dir, "best/model.ckpt-6")
    )
    assert run(model, seen, name="val", exporters=exporter) == (results, exports)
    assert seen.steps == [2, 4, 6, 8, 10]
    document = json.loads(Path(model.eval_dir("val"), "history.json").read_text())
    assert (document["format_version"], document["steps"]["8"]["loss"]) == (1, "nan")


@pytest.mark.parametrize(("max_steps", "last", "best"), [(16, STOP, BEST), (6, 6, [4, 6])])
@pytest.mark.parametrize("is_committed", [False, True])
def test_a_crash_at_every_commit_changes_nothing(
    tmp_path, monkeypatch, max_steps, last, best, is_committed
):
    """Every file is committed by a rename. Each launch gets as far as one that is new."""
    replace, crashed_at = Path.replace, set()

    def crashing(temporary, path):
        lines = temporary.read_text().splitlines()
        key = path, *(line for line in lines if any(w in line for w in ("_path", '": {', "interr")))
        if key in crashed_at or is_committed:
            replace(temporary, path)
        if key not in crashed_at:
            crashed_at.add(key)
            raise Crash

    monkeypatch.setattr(Path, "replace", crashing)
    monkeypatch.setattr(files.operations, "sync", lambda path: None)
    model, seen, results = make(tmp_path), Evaluations(), None
    for _ in range(60):
        try:
            results, _ = run(model, seen, max_steps)
            break
        except Crash:
            continue
    assert len(crashed_at) > 10
    assert results["global_step"] == model.get_variable_value("global_step") == last
    assert_best(tmp_path / "best", best)
    assert list(History(tmp_path / "eval").read()) == list(range(2, last + 1, 2))
    if is_committed:  # Otherwise each first result was lost with its process.
        assert seen.steps == list(range(2, last + 1, 2))


def test_a_checkpoint_from_a_signal_is_not_evaluated(tmp_path):
    class Interrupt(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.session.run(get_global_step()) == 3:
                signal.raise_signal(signal.SIGINT)

    model, seen = make(tmp_path), Evaluations()
    with pytest.raises(KeyboardInterrupt):
        run(model, seen, 6, [Interrupt()])
    run(model, seen, 6, [])
    assert seen.steps == [2, 4, 6]


def test_throttling_spares_the_first_and_the_last(tmp_path):
    seen = Evaluations()
    results, exports = run(make(tmp_path), seen, 7, [], throttle_secs=1e6)
    assert (seen.steps, results["global_step"], exports) == ([2, 7], 7, [])


def test_a_start_delay_spares_only_the_last(tmp_path):
    seen = Evaluations()
    run(make(tmp_path), seen, 7, [], start_delay_secs=1e6)
    assert seen.steps == [7]


BATCHES = list(np.arange(151, dtype="f4")[:, None])


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (numbers(151), 151),
        (lambda: BATCHES, 151),
        (lambda params: (batch for batch in BATCHES), 151),
        (lambda: ipu_ops.IPUInfeedQueue(numbers(151)()), 151),
        (lambda: numbers(151)().repeat(), 100),
        (lambda: itertools.cycle(BATCHES), 100),
    ],
)
def test_by_default_all_of_a_finite_set_is_scored(tmp_path, data, count):
    model = estimator(summing, tmp_path, loop=7)
    results, _ = train_and_evaluate(model, TrainSpec(numbers(1)), EvalSpec(data))
    assert results["loss"] == np.arange(count).mean()


def test_data_that_does_not_end_is_refused_and_not_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "_MOST_STEPS_IF_UNKNOWN", 20)
    model, train_spec = estimator(summing, tmp_path, loop=7), TrainSpec(numbers(1), 1)
    with pytest.raises(ValueError, match=r"has not ended.*`steps=None`"):
        train_and_evaluate(model, train_spec, EvalSpec(lambda: itertools.repeat(BATCHES[0])))
    assert History(tmp_path / "eval").read() == {}
    results, _ = train_and_evaluate(model, train_spec, EvalSpec(lambda: iter(BATCHES[:20])))
    assert results["loss"] == 9.5


def test_plain_train_follows_a_listener_and_forgets_an_abandoned_run(tmp_path):
    class Evaluate(hooks.CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            model.evaluate(numbers(1))

    History(tmp_path / "eval").record(4, {"accuracy": np.float32(100)})
    model = make(tmp_path)
    both = [hooks.EarlyStoppingHook("accuracy", patience=2), hooks.BestCheckpointHook("accuracy")]
    model.train(numbers(16), both, saving_listeners=[Evaluate()])
    assert model.get_variable_value("global_step") == STOP
    assert_best(tmp_path / "best", [6])


def test_a_checkpoint_outlasts_a_slow_evaluation_elsewhere(tmp_path):
    class Elsewhere(hooks.SessionRunHook):
        def before_run(self, run_context):
            step, history = run_context.session.run(get_global_step()), History(tmp_path / "eval")
            if step == 3:
                history.announce(2)
            if step == 9:  # The next checkpoint is written before the score is ranked.
                history.record(2, {"loss": np.float32(1)})
                history.announce(8)

    make(tmp_path).train(numbers(14), [Elsewhere(), hooks.BestCheckpointHook()])
    assert_best(tmp_path / "best", [2])
    assert {path.stem for path in tmp_path.glob("*.index")} == {"model.ckpt-8", "model.ckpt-14"}


def test_results_that_arrive_late(tmp_path):
    class Elsewhere(hooks.SessionRunHook):
        def before_run(self, run_context):
            if run_context.session.run(get_global_step()) == 6:
                for step, loss in ((2, 1), (4, 2), (6, 3)):
                    History(tmp_path / "eval").record(step, {"loss": np.float32(loss)})

    model = make(tmp_path, keep_checkpoint_max=2)
    with pytest.warns(UserWarning, match="ckpt-2 is among the best, but was rotated"):
        model.train(
            numbers(16), [Elsewhere(), hooks.EarlyStoppingHook(), hooks.BestCheckpointHook()]
        )
    assert model.get_variable_value("global_step") == 7
    assert_best(tmp_path / "best", [4])


@pytest.mark.parametrize(
    ("options", "values", "stops_at"),
    [
        ({}, [3, 2, 2, 1], 2),
        ({"patience": 2}, [3, 4, 2, 5, 6, 1], 4),
        ({"patience": 2, "min_delta": 1}, [5, 4.5, 4, 0], 2),
        ({"patience": 2, "mode": "max"}, [1, 2, 3, 3, 2], 4),
        ({"patience": 2, "baseline": 1}, [5, 4, 4.5, 0], 2),
        ({"patience": 2, "baseline": 6}, [5, 4, 4.5, 0], None),
        ({"patience": 2}, [math.nan, math.nan, 1], 1),
        ({"patience": 2}, [math.nan, 1, 2], None),
        ({"start_from_step": 2}, [0, 9, 8, 7, 7], 4),
    ],
)
def test_the_stopping_rule(tmp_path, options, values, stops_at):
    for step, value in enumerate(values):
        History(tmp_path / "eval").record(step, {"loss": np.float32(value)})

    def stops(step):
        hook = hooks.EarlyStoppingHook(**options)
        hook._open(tmp_path, None, step)
        return hook._poll(step)

    assert next(filter(stops, range(len(values))), None) == stops_at


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (hooks.EarlyStoppingHook("val_loss"), r"'val_loss'.*step 2.*'accuracy', 'loss'"),
        (hooks.BestCheckpointHook("score"), "mode='max'"),
        (hooks.BestCheckpointHook(directory="."), "other than `model_dir`"),
        (hooks.CheckpointSaverHook("elsewhere", save_steps=2), "writes to .*elsewhere"),
    ],
)
def test_a_hook_that_cannot_work_says_so(tmp_path, hook, message):
    with pytest.raises(ValueError, match=message):
        run(make(tmp_path), train_hooks=[hook])


def test_the_first_score_stands_and_damage_is_named(tmp_path):
    history = History(tmp_path)
    history.record(2, {"loss": np.float32(1), "matrix": np.eye(2)})
    history.record(2, {"loss": np.float32(5), "new": np.float64("-inf")})
    assert history.read() == {2: {"loss": 1, "new": -math.inf}}
    for text, message in (("{", "damaged"), ('{"format_version": 2}', "Upgrade")):
        (tmp_path / "history.json").write_text(text)
        with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=message):
            history.read()


def test_a_history_of_format_1_reads():
    scores = History(FIXTURES / "history_format_1").read()
    losses = {2: float(np.float32(0.1)), 4: math.nan, 6: 2.5, 8: math.inf, 10: 3}
    assert list(scores) == list(losses)
    np.testing.assert_equal(scores, {s: {"loss": x, "précision": -x} for s, x in losses.items()})


def test_mistakes(tmp_path):
    data = numbers(1)
    for error, message, mistake in [
        (TypeError, "input_fn", lambda: TrainSpec(data())),
        (ValueError, "max_steps", lambda: TrainSpec(data, 0)),
        (ValueError, "throttle_secs", lambda: EvalSpec(data, throttle_secs=-1)),
        (ValueError, "separator", lambda: EvalSpec(data, name="../x")),
        (TypeError, "exporter", lambda: EvalSpec(data, exporters=[print])),
        (ValueError, "of its own", lambda: EvalSpec(data, exporters=[Exporter(), Exporter()])),
        (ValueError, "mode", lambda: hooks.EarlyStoppingHook(mode="low")),
        (ValueError, "keep", lambda: hooks.BestCheckpointHook(keep=0)),
        (TypeError, "TrainSpec", lambda: train_and_evaluate(make(tmp_path), data, EvalSpec(data))),
        (ValueError, "disables", lambda: run(unsaved(summing, tmp_path))),
    ]:
        with pytest.raises(error, match=message):
            mistake()
