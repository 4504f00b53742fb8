"""A run deletes and overwrites only what it wrote, and never mistakes where it stands."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from estimator_support import estimator, numbers, summing
from hypothesis import given
from hypothesis import strategies as st
from paths import FIXTURES, SUPPORT

import ipu_ops
from ipu_estimator import (
    EvalSpec,
    RunConfig,
    Saver,
    TrainSpec,
    WarmStartSettings,
    cli,
    gcprofile,
    hooks,
    latest_checkpoint,
    summary_iterator,
    train_and_evaluate,
)
from ipu_estimator.checkpoints.directory import read_newest, write_checkpoint
from ipu_estimator.checkpoints.storage import Checkpoint, read_checkpoint
from ipu_ops import errors


def write(directory, step, keep=None, value=0):
    checkpoint = Checkpoint(step, {"w": np.full(2, value)})
    return write_checkpoint(directory, checkpoint, keep_max=keep, keep_every_n_hours=None)


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def trained(directory, steps=4, train_hooks=()):
    model = estimator(summing, directory, 2, save_checkpoints_steps=2, keep_checkpoint_max=2)
    return model.train(numbers(steps), train_hooks)


NAMES = ["checkpoint", *(f"model.ckpt-{step}{end}" for step in (1, 2) for end in ("", ".index"))]


@given(
    ways=st.lists(st.sampled_from(["link", "copy", "omit"]), min_size=5, max_size=5),
    steps=st.lists(st.integers(0, 4), min_size=1, max_size=4),
)
def test_no_writes_to_a_branch_change_its_source(tmp_path, ways, steps):
    source, branch = (Path(tempfile.mkdtemp(dir=tmp_path)) for _ in range(2))
    write(source, 1), write(source, 2)
    before = files_of(source)
    for name, way in zip(NAMES, ways, strict=True):
        if way == "link":
            (branch / name).symlink_to(source / name)
        elif way == "copy":
            (shutil.copytree if (source / name).is_dir() else shutil.copy)(
                source / name, branch / name
            )
    for value, step in enumerate(steps, 1):
        prefix = write(branch, step, keep=1, value=value)
        assert latest_checkpoint(branch) == prefix
        assert read_checkpoint(prefix).variables["w"].tolist() == [value] * 2
    assert files_of(source) == before


def test_training_goes_on_from_a_linked_folder(tmp_path):
    trained(tmp_path / "old")
    before = files_of(tmp_path / "old")
    (tmp_path / "new").mkdir()
    (tmp_path / "new/model.ckpt-4").symlink_to(tmp_path / "old/model.ckpt-4")
    assert trained(tmp_path / "new", 6).get_variable_value("total") == 6 + 15
    assert files_of(tmp_path / "old") == before


def test_a_link_to_another_runs_scores_is_refused(tmp_path):
    trained(tmp_path / "old").evaluate(numbers(1))
    before = files_of(tmp_path / "old")
    (tmp_path / "new").mkdir()
    (tmp_path / "new/eval").symlink_to(tmp_path / "old/eval")
    with pytest.raises(errors.FailedPreconditionError, match="is a link into the run"):
        trained(tmp_path / "new")
    assert files_of(tmp_path / "old") == before


def test_data_without_its_index_and_list_is_neither_ignored_nor_deleted(tmp_path):
    trained(tmp_path)
    for path in [tmp_path / "checkpoint", *tmp_path.glob("*.index")]:
        path.unlink()
    before = files_of(tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match=r"ckpt-4 \(its index is missing"):
        trained(tmp_path)
    write(tmp_path, 9, keep=1), write(tmp_path, 10, keep=1)
    assert before.items() <= files_of(tmp_path).items()


@pytest.mark.parametrize("keep", [None, 1])
def test_a_stale_list_does_not_hide_later_checkpoints(tmp_path, keep):
    write(tmp_path, 9)
    stale = (tmp_path / "checkpoint").read_text()
    write(tmp_path, 10, keep), write(tmp_path, 11, keep)
    (tmp_path / "checkpoint").write_text(stale)
    assert latest_checkpoint(tmp_path) == read_newest(tmp_path)[0] == f"{tmp_path}/model.ckpt-11"


def test_a_list_that_is_edited_to_go_back_is_obeyed(tmp_path):
    write(tmp_path, 1), write(tmp_path, 2)
    listing = tmp_path / "checkpoint"
    listing.write_text(listing.read_text().replace("ckpt-2", "ckpt-1", 1))
    assert read_newest(tmp_path)[1].step == 1


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO, errno.ESTALE, errno.EACCES])
@pytest.mark.parametrize("method", ["read_text", "read_bytes"])
def test_an_error_of_the_system_is_not_damage(tmp_path, monkeypatch, code, method):
    def fail(path, *args, **kwargs):
        if "ckpt-2" in str(path):
            raise OSError(code, os.strerror(code))
        return read(path, *args, **kwargs)

    write(tmp_path, 1), write(tmp_path, 2)
    read = getattr(Path, method)
    monkeypatch.setattr(Path, method, fail)
    with pytest.raises(OSError, match=os.strerror(code)):
        read_newest(tmp_path)


def test_another_programs_files_are_spared(tmp_path):
    (tmp_path / "checkpoint").write_bytes(b"PK weights")
    with pytest.raises(FileExistsError, match="not a list of checkpoints"):
        write(tmp_path, 1)
    assert files_of(tmp_path) == {Path("checkpoint"): b"PK weights"}
    (tmp_path / "model.ckpt-0.index").write_bytes(b"TensorFlow's")
    (tmp_path / "checkpoint").write_text(
        'all_model_checkpoint_paths: "model.ckpt-0"\nall_model_checkpoint_timestamps: 1.0\n'
    )
    write(tmp_path, 1, keep=1)
    assert (tmp_path / "model.ckpt-0.index").read_bytes() == b"TensorFlow's"


def run_with_best(model_dir, folder, steps=4):
    model = estimator(summing, model_dir, 2, save_checkpoints_steps=2)
    spec = TrainSpec(numbers(8), steps, [hooks.BestCheckpointHook("mean", "max", directory=folder)])
    train_and_evaluate(model, spec, EvalSpec(numbers(1), throttle_secs=0))


def run_with_backup(model_dir, folder, steps=4):
    savers = [hooks.CheckpointSaverHook(path, save_steps=2) for path in (model_dir, folder)]
    estimator(summing, model_dir, 2).train(numbers(8), savers, max_steps=steps)


@pytest.mark.parametrize("run", [run_with_best, run_with_backup])
def test_a_hooks_folder_serves_one_run(tmp_path, run):
    first, shared = tmp_path / "first", tmp_path / "shared"
    run(first, shared, 2), run(first, shared, 4)
    assert latest_checkpoint(shared).endswith("ckpt-4")
    before = files_of(shared)
    for rival in (tmp_path / "second", shutil.copytree(first, tmp_path / "branch")):
        with pytest.raises(errors.FailedPreconditionError, match=r"belongs to the run in \S+first"):
            run(rival, shared, 8)
    shutil.rmtree(first)
    with pytest.raises(errors.FailedPreconditionError, match="an earlier run"):
        run(first, shared)
    assert files_of(shared) == before
    (shared / ".owner").unlink()
    with pytest.raises(errors.FailedPreconditionError, match=r"write '\.\./branch' in"):
        run(tmp_path / "branch", shared, 8)
    (shared / ".owner").write_text("../branch\n")
    run(tmp_path / "branch", shared, 8)
    assert latest_checkpoint(shared).endswith("ckpt-8")


def test_a_moved_run_keeps_its_best_folder_even_without_an_owner(tmp_path):
    run_with_best(tmp_path / "run", "best", 2)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    run_with_best(moved, "best", 4)
    (moved / "best/.owner").unlink()
    run_with_best(moved, "best", 6)
    assert [path.name for path in moved.glob("best/*.index")] == ["model.ckpt-6.index"]


@pytest.mark.parametrize(
    "use",
    [
        lambda url: RunConfig(model_dir=url),
        lambda url: Saver().save(None, url),
        lambda url: Saver().restore(None, url),
        lambda url: hooks.CheckpointSaverHook(url, save_steps=1),
        lambda url: hooks.SummarySaverHook(1, output_dir=url),
        lambda url: hooks.StepCounterHook(output_dir=url),
        lambda url: hooks.ProfilerHook(output_dir=url),
        lambda url: hooks.BestCheckpointHook(directory=url),
        lambda url: ipu_ops.profiling.measure(url).__enter__(),
        lambda url: gcprofile.save_tf_report([], url),
        lambda url: gcprofile.save_popart_report(None, url),
        lambda url: next(summary_iterator(url)),
        WarmStartSettings,
        latest_checkpoint,
    ],
)
def test_a_url_never_becomes_a_folder(tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    ipu_ops.get_variable("w", initializer=1.0)
    with pytest.raises(ValueError, match=r"is the URL|no protocol 'nfz'"):
        use("nfz://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_hooks_folder_does_not_move_with_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    both = [
        hooks.CheckpointSaverHook("saved", save_steps=2),
        hooks.SummarySaverHook(1, None, "log"),
    ]
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    trained(tmp_path / "run", train_hooks=both)
    assert {path.name for path in tmp_path.iterdir()} == {"elsewhere", "log", "run", "saved"}
    assert not list(Path().iterdir())


def test_reports_never_replace_a_file(tmp_path):
    def config(x):
        return x + 1

    for name in ("config.json", "000_config.compile.json", "report.html"):
        (tmp_path / name).write_text("mine")
    before = files_of(tmp_path)
    ipu_ops.utils.create_ipu_config(
        profiling=True, report_directory=tmp_path
    ).configure_ipu_system()
    with ipu_ops.profiling.measure(tmp_path):
        ipu_ops.compile(config, [np.ones(13)])
    events = ipu_ops.profiling.ipu_event_trace()
    gcprofile.save_tf_report(events, tmp_path), gcprofile.save_tf_report(events, tmp_path)
    with pytest.raises(SystemExit):
        cli.main(["report", str(tmp_path)])
    assert before.items() <= files_of(tmp_path).items()
    assert len(list(tmp_path.glob("*.compile.json"))) == 4
    assert (tmp_path / "config-2.json").exists()


@pytest.mark.parametrize("output", ["x.npz", "export/model.json"])
def test_the_run_command_does_not_replace_what_it_reads(tmp_path, monkeypatch, capsys, output):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "export_format_1", "export")
    np.savez("x.npz", x=[[2.0, 3.0]], ids=[1])
    before = files_of(tmp_path)
    with pytest.raises(SystemExit):
        cli.main(["run", "export", "--inputs", "x.npz", "--output", output])
    assert "would replace" in capsys.readouterr().err
    assert files_of(tmp_path) == before


@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="it starts no thread after the main one ends"
)
def test_training_may_outlive_the_main_thread(tmp_path):
    script = """
import sys, threading
from estimator_support import estimator, numbers, summing

def work():
    threading.main_thread().join()
    estimator(summing, sys.argv[1]).train(numbers(3)).train(numbers(3)).evaluate(numbers(1))
    print("done")

threading.Thread(target=work).start()
"""
    command = [sys.executable, "-c", script, tmp_path]
    ended = subprocess.run(command, cwd=SUPPORT, capture_output=True, timeout=300)
    assert ended.stdout == b"done\n", ended.stderr.decode()
    assert read_newest(tmp_path)[1].variables["total"] == 6
