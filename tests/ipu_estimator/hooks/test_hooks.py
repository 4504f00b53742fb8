import dataclasses
import logging
import re
import types

import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Crash, CrashAt, Fetch, estimator, numbers, summing, unsaved

import ipu_ops
from ipu_estimator import NanLossDuringTrainingError, get_global_step, hooks
from ipu_estimator.hooks.base import Timer
from ipu_ops.extend import hosts

pytestmark = pytest.mark.filterwarnings("ignore:There is no checkpoint")

ALL = hooks.IPULoggingTensorHook.LoggingMode.ALL


def with_hooks(make_hooks):
    """The summing model, with the hooks that `make_hooks(features)` returns, in every mode."""

    def model_fn(features, mode):
        spec, made = summing(features, mode), make_hooks(features)
        return spec._replace(training_hooks=made, evaluation_hooks=made, prediction_hooks=made)

    return model_fn


@pytest.fixture
def lines(caplog):
    """Returns the log lines that show values, with any elapsed time as `(T sec)`."""
    caplog.set_level(logging.INFO, "ipu_estimator")
    return lambda: [
        re.sub(r"\([\d.]+ sec\)", "(T sec)", record.getMessage())
        for record in caplog.records
        if record.module == "tensor_logging"
    ]


class Diary(hooks.SessionRunHook):
    def __init__(self, name, calls):
        self.note = lambda event: calls.append(f"{name} {event}")

    def begin(self):
        self.note("begin")

    def after_create_session(self, session, coord):
        self.note("session")

    def before_run(self, run_context):
        self.note("before")

    def after_run(self, run_context, run_values):
        self.note("after")

    def end(self, session):
        self.note("end")


@pytest.mark.parametrize("method", ["train", "evaluate", "predict"])
def test_order_of_calls(tmp_path, method):
    calls = []
    model = unsaved(with_hooks(lambda _: [Diary("spec", calls)]), tmp_path, loop=2)
    events = ["begin", "session", "before", "after", "before", "after", "end"]
    for _ in range(2):
        calls.clear()
        result = getattr(model, method)(numbers(5, 2), hooks=[Diary("passed", calls)])
        if method == "predict":
            list(result)
        assert calls == [f"{name} {event}" for event in events for name in ("passed", "spec")]


def test_end_is_not_called_after_an_exception(tmp_path):
    calls = []
    with pytest.raises(Crash):
        unsaved(summing, tmp_path).train(numbers(3), [Diary("a", calls), CrashAt(1)])
    assert calls[-2:] == ["a after", "a before"]


def test_fetches_keep_their_structure_and_the_step_advances_first(tmp_path):
    seen = []

    class Watch(hooks.SessionRunHook):
        def begin(self):
            self.total = ipu_ops.get_variable("total")

        def after_create_session(self, session, coord):
            seen.append(session.run((self.total, "text")))

        def before_run(self, run_context):
            return hooks.SessionRunArgs({"step": get_global_step(), "in": [self.total]})

        def after_run(self, run_context, run_values):
            seen.append((run_values.results, run_context.session.run(get_global_step())))

    estimator(summing, tmp_path, loop=2).train(numbers(3)).train(numbers(3), [Watch()])
    assert seen == [(3, "text"), ({"step": 3, "in": [4]}, 5), ({"step": 5, "in": [6]}, 6)]


def test_a_hook_can_assign_a_variable_between_loops(tmp_path, devices):
    class Halve(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            total = ipu_ops.get_variable("total")
            total.assign(total / 2)

    model = estimator(summing, tmp_path, 1, 4, devices).train(numbers(8), [Halve()])
    assert model.get_variable_value("total") == (6 / 2 + 22) / 2


def test_hooks_hold_or_close_over_device_values(tmp_path, devices):
    seen = []

    @dataclasses.dataclass
    class Holds(hooks.SessionRunHook):
        values: dict

        def after_run(self, run_context, run_values):
            seen.append(run_context.session.run(self.values["x"]))

    def make_hooks(features):
        doubled, key = 2 * features[0], ipu_ops.next_rng_key()

        class ClosesOver(hooks.SessionRunHook):
            def after_run(self, run_context, run_values):
                seen.append(run_context.session.run(doubled))

        class Inherits(ClosesOver):
            pass

        return [Holds({"x": features[0], "key": key}), Holds({"x": -features[0]}), Inherits()]

    unsaved(with_hooks(make_hooks), tmp_path, 2, 4, devices).train(numbers(12))
    assert seen == [4, -4, 8, 8, -8, 16]


@pytest.mark.parametrize("is_listed", [False, True])
def test_one_hook_is_handed_values_by_every_trace(tmp_path, is_listed):
    hook = Fetch()

    def make_hooks(features):
        with ipu_ops.variable_scope("", reuse=True):
            hook.fetches = jnp.sum(features), ipu_ops.get_variable("total")
        return [hook] if is_listed else []

    model = estimator(with_hooks(make_hooks), tmp_path)
    batches = [np.ones(size) for size in (2, 1, 2)]
    model.train(lambda: batches[:1])
    for start in (2, 7):
        hook.results.clear()
        model.train(lambda: batches, [hook])
        assert hook.results == [(2, start + 2), (1, start + 3), (2, start + 5)]
        model.evaluate(numbers(1))


def test_a_variable_from_another_modes_trace_has_this_calls_value(tmp_path):
    hook = Fetch()

    def make_hooks(features):
        with ipu_ops.variable_scope("", reuse=True):
            hook.fetches = ipu_ops.get_variable("total")
        return []

    model = estimator(with_hooks(make_hooks), tmp_path).train(numbers(3))
    model.evaluate(numbers(1))
    model.train(numbers(3), [hook])
    assert hook.results == [3, 4, 6]


def test_a_device_value_has_no_result_before_a_loop(tmp_path):
    class Early(Fetch):
        def after_create_session(self, session, coord):
            session.run(self.fetches)

    with pytest.raises(ValueError, match="no result"):
        unsaved(with_hooks(lambda x: [Early(x)]), tmp_path).train(numbers(1))


def test_before_run_must_wrap_its_fetches(tmp_path):
    class Bare(hooks.SessionRunHook):
        def before_run(self, run_context):
            return [get_global_step()]

    with pytest.raises(TypeError, match=r"Bare\.before_run.*SessionRunArgs"):
        unsaved(summing, tmp_path).train(numbers(1), [Bare()])


def test_stop_at_step(tmp_path):
    model, relative = estimator(summing, tmp_path, loop=2), hooks.StopAtStepHook(num_steps=3)
    stops = [relative, relative, *[hooks.StopAtStepHook(last_step=10)] * 2]
    steps = [model.train(numbers(99), [stop]).get_variable_value("global_step") for stop in stops]
    assert steps == [4, 8, 10, 10]


def test_stop_at_step_counts_the_steps_of_an_evaluation(tmp_path):
    model = estimator(summing, tmp_path, loop=2, replicas=2)
    assert model.evaluate(numbers(99), hooks=[hooks.StopAtStepHook(4)])["loss"] == 3.5


def test_nan_tensor_hook_raises_or_stops(tmp_path):
    def train(fail):
        model_fn = with_hooks(lambda x: [hooks.NanTensorHook(jnp.sqrt(1 - x), fail)])
        return estimator(model_fn, tmp_path).train(numbers(9))

    with pytest.raises(NanLossDuringTrainingError, match="step 3"):
        train(fail=True)
    with pytest.warns(UserWarning, match="NaN"):
        assert train(fail=False).get_variable_value("global_step") == 3


@pytest.mark.parametrize("bad", [4, 5, 6], ids=["first step", "other replica", "last step"])
def test_nan_tensor_hook_sees_every_step_and_replica(tmp_path, bad):
    model_fn = with_hooks(lambda x: [hooks.NanTensorHook({"y": [(x - bad) / (x - bad)]})])
    with pytest.raises(NanLossDuringTrainingError, match="ends at global step 4"):
        unsaved(model_fn, tmp_path, loop=2, replicas=2).train(numbers(16))


def test_a_loop_that_a_nan_stops_is_logged_once(tmp_path, lines):
    def make_hooks(x):
        due, not_due = (hooks.LoggingTensorHook({f"every {n}": x[0]}, n) for n in (1, 9))
        return [hooks.NanTensorHook(jnp.sqrt(-x), fail_on_nan_loss=False), due, not_due]

    with pytest.warns(UserWarning, match="NaN"):
        unsaved(with_hooks(make_hooks), tmp_path).train(numbers(9))
    assert lines() == ["every 1 = 0.0", "every 9 = 0.0", "every 1 = 1.0", "every 9 = 1.0"]


@pytest.mark.parametrize("interval", [{"every_n_iter": 1}, {"every_n_iter": 9}, {"at_end": True}])
def test_logging_hooks_show_the_loop_whose_loss_is_nan(tmp_path, lines, interval):
    each_step = hooks.IPULoggingTensorHook(**interval, logging_mode=ALL)

    def model_fn(features, mode):
        each_step.log({"x": features[0]})
        last = hooks.LoggingTensorHook({"last": features[0]}, **interval)
        spec = summing(features, mode)
        return spec._replace(loss=jnp.log(2 - features), training_hooks=[each_step, last])

    with pytest.raises(NanLossDuringTrainingError):
        unsaved(model_fn, tmp_path, loop=2).train(numbers(9))
    if "at_end" in interval:
        assert lines() == ["x = [0.0 1.0 2.0 3.0]", "last = 3.0"]
    else:
        assert lines() == ["x = [0.0 1.0]", "last = 1.0", "x = [2.0 3.0]", "last = 3.0"]


def test_chief_hooks_run_before_the_others_and_only_in_training(tmp_path):
    calls = []

    def model_fn(features, mode):
        spec = summing(features, mode)._replace(training_hooks=[Diary("all", calls)])
        return spec._replace(training_chief_hooks=[Diary("chief", calls)])

    model = unsaved(model_fn, tmp_path)
    model.evaluate(numbers(1))
    assert not calls
    model.train(numbers(1))
    assert [call.split()[0] for call in calls] == ["chief", "all"] * 5


@pytest.mark.parametrize("is_chief", [True, False])
def test_of_several_processes_only_the_chief_runs_a_chief_hook(tmp_path, monkeypatch, is_chief):
    job = types.SimpleNamespace(count=lambda: 2, is_chief=lambda: is_chief, alone=hosts.alone)
    monkeypatch.setattr("ipu_estimator.hooks.chief.hosts", job)
    fetch, saver = Fetch(), hooks.CheckpointSaverHook(tmp_path / "copies", save_steps=1)

    def model_fn(features, mode):
        fetch.fetches = features[0]
        return summing(features, mode)._replace(training_chief_hooks=[fetch, saver])

    estimator(model_fn, tmp_path).train(numbers(2))
    assert fetch.results == ([0, 1] if is_chief else [])
    assert (tmp_path / "copies" / "model.ckpt-2.index").exists()


def test_a_chief_hook_cannot_assign_for_several_processes(tmp_path, monkeypatch):
    job = types.SimpleNamespace(count=lambda: 2, is_chief=lambda: True, alone=hosts.alone)
    monkeypatch.setattr("ipu_estimator.hooks.chief.hosts", job)

    class Reset(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            ipu_ops.get_variable("total", trainable=False).assign(0.0)

    def model_fn(features, mode):
        return summing(features, mode)._replace(training_chief_hooks=[Reset()])

    with pytest.raises(ValueError, match="Reset assigns 'total' on the chief alone"):
        unsaved(model_fn, tmp_path).train(numbers(2))


def test_a_scaffold_is_refused(tmp_path):
    def model_fn(features, mode):
        return summing(features, mode)._replace(scaffold=object())

    with pytest.raises(ValueError, match=r"`scaffold`.*warm_start_from"):
        unsaved(model_fn, tmp_path).train(numbers(2))


def test_logging_tensor_hook(tmp_path, lines):
    def make_hooks(x):
        return [hooks.LoggingTensorHook({"x": x, "step": get_global_step()}, 2, at_end=True)]

    unsaved(with_hooks(make_hooks), tmp_path, loop=2).train(numbers(7))
    assert lines() == ["x = [1.0], step = 2", "x = [5.0], step = 6 (T sec)", "x = [6.0], step = 7"]


def logging_model(hook, values=lambda x: {"x": x[0]}):
    return with_hooks(lambda x: hook.log(values(x)) and [hook])


@pytest.mark.parametrize(
    ("options", "replicas", "expected"),
    [
        ({"every_n_iter": 3}, 1, ["x = 1.0", "x = 7.0 (T sec)"]),
        ({"at_end": True}, 2, ["x = [6.0 7.0]"]),
        ({"every_n_secs": 1e6}, 1, ["x = 1.0"]),
        (
            {"every_n_iter": 2, "logging_mode": ALL, "at_end": True},
            1,
            ["x = [0.0 1.0]", "x = [2.0 3.0 4.0 5.0] (T sec)", "x = [6.0 7.0]"],
        ),
        (
            {"every_n_secs": 1e6, "logging_mode": ALL},
            2,
            ["x = [[0.0 1.0] [2.0 3.0]]"],
        ),
        ({"at_end": True, "formatter": lambda values: f"{values['x']:.0f}%"}, 1, ["7%"]),
    ],
)
def test_ipu_logging_hook_restarts_in_each_call(tmp_path, lines, options, replicas, expected):
    model = unsaved(logging_model(hooks.IPULoggingTensorHook(**options)), tmp_path, 2, replicas)
    model.train(numbers(8)).train(numbers(8))
    assert lines() == 2 * expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (lambda x: {"z": x[0] + 1e-7, "a": x[0] + 1e10}, "z = 0.0000001, a = 10000000000.0"),
        (lambda x: [x, x.astype(int)], "0 = [0.0], 1 = [0]"),
        (lambda x: x, "0 = [0.0]"),
    ],
)
def test_ipu_logging_hook_formats_a_line(tmp_path, lines, values, expected):
    hook = hooks.IPULoggingTensorHook(every_n_iter=1)
    unsaved(logging_model(hook, values), tmp_path).train(numbers(1))
    assert lines() == [expected]


def test_a_logging_hook_made_in_model_fn_sees_short_batches(tmp_path, lines):
    def make_hooks(x):
        hook = hooks.IPULoggingTensorHook(at_end=True, logging_mode=ALL)
        hook.log({"x": x})
        return [hook]

    estimator(with_hooks(make_hooks), tmp_path, loop=2).evaluate(numbers(5, 2))
    assert lines() == ["x = [[0.0 1.0] [2.0 3.0] [4.0]]"]


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda hook, x: [hook.log(x), hook.log(x)], RuntimeError, "twice"),
        (lambda hook, x: None, RuntimeError, "never calls"),
        (lambda hook, x: hook.log([x, "text"]), TypeError, "'text'"),
    ],
)
def test_misuse_of_log(tmp_path, use, error, message):
    hook = hooks.IPULoggingTensorHook(every_n_iter=1)

    def model_fn(features, mode):
        use(hook, features)
        return summing(features, mode)

    with pytest.raises(error, match=message):
        unsaved(model_fn, tmp_path).train(numbers(1), [hook])
    with pytest.raises(RuntimeError, match="inside `model_fn`"):
        hook.log(np.ones(1))


@pytest.mark.parametrize(
    "make",
    [
        hooks.StopAtStepHook,
        hooks.SummarySaverHook,
        hooks.IPULoggingTensorHook,
        hooks.StepCounterHook,
        lambda *intervals: hooks.LoggingTensorHook({}, *intervals),
        lambda *intervals: hooks.CheckpointSaverHook("unused", *intervals),
    ],
)
@pytest.mark.parametrize("intervals", [(None, None), (1, 1)])
def test_a_hook_takes_exactly_one_interval(make, intervals):
    with pytest.raises(ValueError, match="exactly one"):
        make(*intervals)


def test_timers_fire_first_and_then_by_steps_or_seconds(monkeypatch):
    by_steps, by_clock = Timer(steps=3, seconds=None), Timer(steps=None, seconds=3)
    assert [step for step in range(1, 12, 2) if by_steps.fires(step)] == [1, 5, 9]
    fired = []
    for now in range(1, 12, 2):
        monkeypatch.setattr("time.perf_counter", lambda now=now: now)
        fired += [now] * by_clock.fires(0)
    assert fired == [1, 5, 9]


def test_a_mapping_that_a_hook_holds_is_searched_but_not_read(tmp_path):
    class Holder(Fetch):
        def before_run(self, run_context):
            return hooks.SessionRunArgs(self.fetches["x"])

    np.savez(tmp_path / "closed.npz", x=1)
    hook = Holder()
    with np.load(tmp_path / "closed.npz") as hook.archive:
        pass

    def hand_over(features):
        hook.fetches = types.MappingProxyType({"x": features + 1})
        return [hook]

    unsaved(with_hooks(hand_over), tmp_path).train(numbers(2))
    assert hook.results == [1, 2]


def test_bfloat16_is_logged_without_an_exponent(tmp_path, lines):
    def make_hooks(features):
        return [hooks.LoggingTensorHook({"x": (features + 2**-17).astype(jnp.bfloat16)}, 1)]

    unsaved(with_hooks(make_hooks), tmp_path).train(numbers(1))
    assert lines() == ["x = [0.0000076293945]"]


def test_a_hook_with_slots_fetches_a_device_value(tmp_path):
    seen = []

    class Slotted(hooks.SessionRunHook):
        __slots__ = ("never_set", "value")

        def __init__(self, value):
            self.value = value

        def before_run(self, run_context):
            return hooks.SessionRunArgs(self.value)

        def after_run(self, run_context, run_values):
            seen.append(run_values.results.item())

    unsaved(with_hooks(lambda x: [Slotted(10 * x)]), tmp_path, loop=2).train(numbers(6))
    assert seen == [10, 30, 50]


def test_hooks_get_a_typed_session_that_can_stop_the_call(tmp_path):
    seen = []

    class Watcher(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            session = run_context.session
            seen.append((isinstance(session, hooks.HookSession), session.mode, session.step))
            if session.step == 4:
                session.request_stop()

    unsaved(summing, tmp_path, loop=2).train(numbers(10), [Watcher()])
    assert seen == [(True, "train", 2), (True, "train", 4)]
