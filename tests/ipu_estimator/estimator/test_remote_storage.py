"""A `model_dir` at a URL gives what a local one gives, on a store that promises very little."""

import json
import logging

import numpy as np
import pytest
from estimator_support import Crash, CrashAt, estimator, numbers, scalars, summing, variables
from stores import PASSWORD, WeakStore, each_failure, failing_after, new_url, stored_under

import ipu_ops
from ipu_estimator import (
    EvalSpec,
    IPUEstimator,
    RunConfig,
    Saver,
    TrainSpec,
    WarmStartSettings,
    cli,
    hooks,
    latest_checkpoint,
    train_and_evaluate,
)
from ipu_estimator.checkpoints import changes
from ipu_estimator.checkpoints.claims import claim_folder
from ipu_estimator.checkpoints.directory import read_newest, write_checkpoint
from ipu_estimator.checkpoints.encoding import EncodedCheckpoint
from ipu_estimator.checkpoints.locks import training_lock
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.summaries.events import event_files, event_writer, read_scalars
from ipu_ops import errors
from ipu_ops.files import (
    RemotePath,
    as_path,
    copy_file,
    files_under,
    local_copy,
    names_in,
    remove_tree,
)

SETTINGS = {"save_checkpoints_steps": 2, "keep_checkpoint_max": 2, "save_summary_steps": 1}


def run(directory, max_steps, *more_hooks):
    model = estimator(summing, directory, **SETTINGS)
    watchers = [hooks.BestCheckpointHook("mean", "min"), *more_hooks]
    spec = TrainSpec(numbers(20), max_steps, watchers)
    return model, train_and_evaluate(model, spec, EvalSpec(numbers(3), throttle_secs=0))[0]


def inspected(directory, capsys):
    cli.main(["inspect", "--json", str(directory)])
    found = json.loads(capsys.readouterr().out)
    return (
        [(x["name"], x["latest"], x["best"], x["problem"]) for x in found["checkpoints"]],
        [(x["step"], x["value"]) for x in found["scalars"]["loss"]],
        found["evaluations"],
        found["problems"],
    )


def write(directory, step, value=None):
    checkpoint = Checkpoint(step, {"w": np.full(9, step if value is None else value)})
    write_checkpoint(directory, checkpoint, keep_max=1, keep_every_n_hours=None)


def test_a_crashed_and_resumed_run_equals_an_unbroken_local_one(tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO)
    local, expected = run(tmp_path / "run", 8)
    with pytest.raises(Crash):
        run(url := new_url(), 8, CrashAt(5))
    remote, results = run(url, 8, hooks.ProfilerHook(profile_batch=1))

    assert (results, variables(remote)) == (expected, variables(local))
    assert latest_checkpoint(url) == remote.latest_checkpoint() == f"{as_path(url)}/model.ckpt-8"
    assert inspected(url, capsys) == inspected(local.model_dir, capsys)
    with local_copy(as_path(url)) as copy:  # TensorBoard's own reader.
        assert scalars(copy / "eval", "mean") == scalars(local.eval_dir(), "mean")
        assert sorted(set(scalars(copy, "loss"))) == scalars(local.model_dir, "loss")
        assert list(copy.glob("plugins/profile/*/*.xplane.pb"))
    best = remote.evaluate(numbers(3), checkpoint_path=f"{url}/best")
    assert (best["global_step"], best["mean"]) == (2, 2)
    warm = IPUEstimator(
        summing, tmp_path / "warm", RunConfig(), None, WarmStartSettings(url, ["total"])
    )
    assert warm.train(numbers(1)).get_variable_value("total") == sum(range(8))

    cli.main(["inspect", url, "--plot", str(tmp_path / "curves.png")])
    cli.main(["report", url])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert b"IPU report" in stored_under(url)["report.html"]
    shown = [caplog.text, capsys.readouterr().out, repr(remote.config), remote.eval_dir()]
    assert not any(PASSWORD in text for text in shown)
    assert not any(PASSWORD.encode() in contents for contents in stored_under(url).values())


@pytest.mark.parametrize("step", [1, 2], ids=["rewritten", "next"])
def test_a_store_that_fails_at_any_point_of_a_save_loses_nothing(step):
    write(clean := new_url(), 3)
    values = []
    for url, error in each_failure(lambda url: write(url, 1), lambda url: write(url, step, 7)):
        assert f"checkpoint {as_path(url)}/model.ckpt-{step}: " in str(error)
        assert f"Outage: the line to ada:*** is down: '{as_path(url)}/" in str(error)
        (value,) = set(np.asarray(read_newest(url)[1].variables["w"]).tolist())
        values.append(value)
        write(url, 3)
        assert sorted(names_in(as_path(url))) == sorted(names_in(as_path(clean)))
    assert values == sorted(values)
    assert set(values) == {1, 7}


def test_a_failed_first_save_leaves_a_folder_in_which_training_can_start():
    for url, _ in each_failure(lambda url: None, lambda url: write(url, 0)):
        assert (read_newest(url) is None) == (latest_checkpoint(url) is None)
        write(url, 0)
        assert read_newest(url)[1].step == 0


def test_an_outage_stops_training_and_the_next_run_misses_no_step_or_summary(capsys):
    class Cut(hooks.CheckpointSaverListener):
        def before_save(self, session, step):
            if step == 4:
                WeakStore.changes_left = 3

    model = estimator(summing, url := new_url(), **SETTINGS)
    with failing_after(1000), pytest.raises(OSError, match=r"model\.ckpt-4.*is down"):
        model.train(numbers(6), saving_listeners=[Cut()])
    assert model.get_variable_value("global_step") == 2
    with failing_after(-1), pytest.raises(OSError, match="is down"):
        model.evaluate(numbers(1))  # It must not fall back to fresh weights.
    assert model.train(numbers(6)).get_variable_value("total") == sum(range(6))
    assert inspected(url, capsys)[1] == [(step, step) for step in range(6)]


def test_the_events_before_a_checkpoint_are_stored_before_it(capsys):
    class Look(hooks.CheckpointSaverListener):
        def after_save(self, session, step):
            if step:
                seen[step] = len(inspected(url, capsys)[1])

    url, seen = new_url(), {}
    estimator(summing, url, **SETTINGS).train(numbers(4), saving_listeners=[Look()])
    assert seen == {2: 2, 4: 4}


@pytest.mark.parametrize(("is_object_store", "files"), [(False, 3), (True, 1)])
def test_only_an_object_store_has_an_event_file_rewritten(monkeypatch, is_object_store, files):
    monkeypatch.setattr(RemotePath, "is_object_store", is_object_store)
    writer = event_writer(folder := as_path(new_url()))
    for steps in ([0, 1, 2], [3]):
        for step in steps:
            writer.scalar("x", step, step)
            writer.flush()
        assert read_scalars(event_files(folder)) == {step: {"x": step} for step in steps}
        assert len(event_files(folder)) == min(files, len(steps))
        remove_tree(folder)


def test_loops_between_saves_do_not_wait_for_the_store(monkeypatch):
    class Count(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            counts.append(WeakStore.requests)

    monkeypatch.setattr("ipu_estimator.summaries.history._POLL_SECONDS", 1e9)
    counts, watchers = [], [Count(), hooks.EarlyStoppingHook()]
    model = estimator(summing, new_url(), save_summary_steps=1)
    model.train(numbers(9), watchers, saving_listeners=[hooks.CheckpointSaverListener()])
    assert len(set(counts[2:])) == 1


def test_a_trainer_that_another_has_replaced_stops_before_it_changes_a_checkpoint():
    class OtherTrainer(hooks.CheckpointSaverListener):
        def after_save(self, session, step):
            if step == 2:
                (as_path(url) / ".trainer").write_bytes(b"another process")

    model = estimator(summing, url := new_url(), **SETTINGS)
    with pytest.raises(errors.FailedPreconditionError, match="Another `train` has started"):
        model.train(numbers(9), saving_listeners=[OtherTrainer()])
    assert model.get_variable_value("global_step") == 2
    assert stored_under(url)[".trainer"] == b"another process"


def test_a_save_that_is_overtaken_commits_nothing_and_spares_the_other_trainers_data(monkeypatch):
    def overtake(self, prefix):
        (prefix.parent / ".trainer").write_bytes(b"another process")
        changes.mark(prefix, "f" * 32)
        copy_file(prefix.parent / ".trainer", prefix / ("f" * 32) / "data")
        store(self, prefix)

    store = EncodedCheckpoint.store
    with training_lock(url := new_url()):
        write(url, 1)
        monkeypatch.setattr(EncodedCheckpoint, "store", overtake)
        with pytest.raises(errors.FailedPreconditionError, match="Another `train` has started"):
            write(url, 2)
    assert read_newest(url)[1].step == 1
    assert f"model.ckpt-2/{'f' * 32}/data" in stored_under(url)


@pytest.mark.parametrize("is_local", [(False, False), (True, False), (False, True)])
def test_a_folder_belongs_to_one_run_wherever_the_two_are(tmp_path, is_local):
    folder, home = (tmp_path / str(i) if x else as_path(new_url()) for i, x in enumerate(is_local))
    claim_folder(folder, home)
    claim_folder(folder, home)
    with pytest.raises(errors.FailedPreconditionError, match="belongs to the run in"):
        claim_folder(folder, new_url())
    assert PASSWORD.encode() not in (folder / ".owner").read_bytes()


def test_a_run_at_a_chained_url_knows_its_own_folder_after_a_move(tmp_path):
    old, new = (as_path(f"dir://run::file://{tmp_path}/{name}") for name in ("old", "new"))
    claim_folder(old / "best" / "loss", old)
    (tmp_path / "old").rename(tmp_path / "new")
    claim_folder(new / "best" / "loss", new)
    assert (tmp_path / "new/run/best/loss/.owner").read_text() == "../.."


def test_a_saver_rotates_and_restores_at_a_url():
    w, url, saver = ipu_ops.get_variable("w", initializer=0.0), new_url(), Saver(max_to_keep=1)
    for step in (1, 2):
        w.assign(step)
        prefix = saver.save(None, f"{url}/net", step)
    w.assign(0)
    saver.restore(None, prefix)
    assert (w.numpy(), prefix) == (2, f"{as_path(url)}/net-2")
    assert not any(name.startswith("net-1") for name in files_under(as_path(url)))


def test_a_store_that_refuses_is_reported_before_the_model_is_built():
    def never(*args):
        raise AssertionError

    config = RunConfig(model_dir="weak://eve:guess@store/run")
    with pytest.raises(PermissionError, match=r"wrong password: 'weak://eve:\*\*\*@store/run"):
        IPUEstimator(lambda features: never(), config=config).train(never)
