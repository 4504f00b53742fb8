import asyncio
import itertools
import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from paths import FIXTURES

from ipu_estimator.checkpoints.directory import latest_checkpoint, write_checkpoint
from ipu_estimator.checkpoints.storage import Checkpoint, checkpoint_stamp, read_checkpoint
from ipu_ops import errors
from ipu_ops.files import replacing

PINNED = Checkpoint(
    step=3,
    variables={
        "dense/kernel": np.arange(6, dtype=np.float32).reshape(2, 3),
        "../é": np.array(True),
        "mean": np.array([[1.5], [-2]], jnp.bfloat16),
        "empty": np.zeros((0, 2), np.int32),
        "global_step": np.array(3, np.int64),
    },
    per_replica=frozenset({"mean"}),
    extras={"position": [1, None]},
)


def write(directory, checkpoint, keep_max=None, hours=None):
    return write_checkpoint(directory, checkpoint, keep_max=keep_max, keep_every_n_hours=hours)


def filled(step, value=0):
    return Checkpoint(step, {"w": np.full(4, value)}, extras={"value": value})


def contents(checkpoint):
    arrays = [(name, a.dtype, a.shape, a.tobytes()) for name, a in checkpoint.variables.items()]
    return checkpoint.step, arrays, checkpoint.per_replica, checkpoint.extras


def steps(directory):
    return sorted(int(path.stem.split("-")[1]) for path in directory.glob("*.index"))


dtypes = st.sampled_from(["bool", "uint8", "int64", "float16", "float64", "complex64"])
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))


@given(st.dictionaries(st.text(), arrays | arrays.map(np.transpose), max_size=4))
def test_any_variables_come_back_bit_for_bit(tmp_path, variables):
    checkpoint = Checkpoint(1, variables, frozenset(list(variables)[:1]), {"names": [*variables]})
    assert contents(read_checkpoint(write(tmp_path, checkpoint))) == contents(checkpoint)


def test_strided_and_big_endian_arrays(tmp_path):
    prefix = write(tmp_path, Checkpoint(0, {"w": np.arange(6, dtype=">i4")[::-2]}))
    assert read_checkpoint(prefix).variables["w"].tolist() == [5, 3, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_still_loads(version):
    prefix = latest_checkpoint(FIXTURES / f"checkpoint_format_{version}")
    assert contents(read_checkpoint(prefix)) == contents(PINNED)


@pytest.mark.parametrize("name", ["é 1", "a[1]*?{b}", "50%20#x", "a/../b", "~", "gs:x", "a\\b"])
def test_odd_relative_directories_work_and_can_move(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert latest_checkpoint(name) is None
    assert write(name, PINNED) == latest_checkpoint(name) == f"{name}/model.ckpt-3"
    assert contents(read_checkpoint(latest_checkpoint(name))) == contents(PINNED)
    Path(name).rename("moved")
    assert contents(read_checkpoint(latest_checkpoint("moved"))) == contents(PINNED)


@pytest.mark.parametrize(("keep_max", "kept"), [(2, [2, 4]), (0, [1, 2, 3, 4]), (9, [1, 2, 3, 4])])
def test_the_most_recently_written_stay(tmp_path, keep_max, kept):
    for step in [1, 2, 3, 4, 2]:
        write(tmp_path, filled(step), keep_max)
    assert steps(tmp_path) == kept
    assert len(list(tmp_path.glob("*/*"))) == len(kept)
    assert latest_checkpoint(tmp_path).endswith("model.ckpt-2")


def test_one_checkpoint_per_period_is_preserved(tmp_path, monkeypatch):
    for hour in range(9):
        monkeypatch.setattr(time, "time", lambda hour=hour: 3600.0 * hour)
        write(tmp_path, filled(hour), keep_max=1, hours=3)
    assert [read_checkpoint(tmp_path / f"model.ckpt-{s}").step for s in steps(tmp_path)] == [
        3,
        6,
        8,
    ]


def test_latest_skips_a_deleted_checkpoint(tmp_path):
    first = write(tmp_path, filled(1))
    Path(write(tmp_path, filled(2)) + ".index").unlink()
    assert latest_checkpoint(tmp_path) == first


def test_rotation_spares_other_files(tmp_path):
    notes = Path(write(tmp_path, filled(1)), "notes.txt")
    notes.touch()
    write(tmp_path, filled(2), keep_max=1)
    assert list(notes.parent.iterdir()) == [notes]


def test_rotation_spares_a_copied_checkpoint_and_another_writers_temporary_file(tmp_path):
    shutil.copytree(Path(write(tmp_path / "other", filled(7))).parent, tmp_path / "run")
    (tmp_path / "run" / "checkpoint").unlink()
    with replacing(tmp_path / "run" / "model.onnx") as temporary:
        temporary.touch()
        write(tmp_path / "run", filled(8), keep_max=1)
    assert steps(tmp_path / "run") == [7, 8]


def test_the_stamp_changes_only_on_a_rewrite(tmp_path):
    prefix = write(tmp_path, filled(1))
    stamp = checkpoint_stamp(prefix)
    write(tmp_path, filled(2))
    assert checkpoint_stamp(prefix) == stamp
    assert checkpoint_stamp(write(tmp_path, filled(1))) != stamp


@pytest.mark.parametrize("step", [1, 2])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path, monkeypatch, step):
    """A copy of the directory, taken before a file operation, is what a kill there would leave."""
    run, numbers = tmp_path / "run", itertools.count()
    write(run, filled(1, value=1))

    def after_a_copy(operation):
        def wrapper(*args, **kwargs):
            shutil.copytree(run, tmp_path / f"killed-{next(numbers)}")
            return operation(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ["fsync", "replace", "unlink", "rmdir"]:
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        write(run, filled(step, value=2), keep_max=1)
    found = set()
    for killed in tmp_path.glob("killed-*"):
        for index in killed.glob("*.index"):
            checkpoint = read_checkpoint(index.with_suffix(""))
            assert checkpoint.variables["w"][0] == checkpoint.extras["value"]
        found.add(read_checkpoint(latest_checkpoint(killed)).extras["value"])
        write(killed, Checkpoint(3, {}), keep_max=1)  # It clears all that the kill left.
        left = sorted(path.name for path in killed.iterdir())
        assert left == ["checkpoint", "model.ckpt-3", "model.ckpt-3.index"]
    assert found == {1, 2}


def test_a_rotation_that_is_cut_short_is_finished_later(tmp_path, monkeypatch):
    def unlink(path, missing_ok):
        if path.suffix == ".index":
            raise KeyboardInterrupt

    write(tmp_path, filled(1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(tmp_path), "unlink", unlink)
        write(tmp_path, filled(2), keep_max=1)
    assert latest_checkpoint(tmp_path).endswith("ckpt-2")
    write(tmp_path, filled(3), keep_max=1)
    assert {path.name.removesuffix(".index") for path in tmp_path.glob("m*")} == {"model.ckpt-3"}


def test_concurrent_writers_and_readers(tmp_path):
    def write_and_read(value):
        return read_checkpoint(write(tmp_path, filled(1, value)))

    with ThreadPoolExecutor(4) as pool:
        for checkpoint in pool.map(write_and_read, range(12)):
            assert checkpoint.variables["w"][0] == checkpoint.extras["value"]


def test_works_inside_an_event_loop(tmp_path):
    async def cell():
        return read_checkpoint(write(tmp_path, PINNED))

    assert contents(asyncio.run(cell())) == contents(PINNED)


def test_prints_nothing_and_leaves_logging_alone(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(logging.root, "handlers", [])
    read_checkpoint(write(tmp_path, PINNED))
    assert logging.root.handlers == []
    assert capfd.readouterr() == ("", "")


def test_a_missing_checkpoint(tmp_path):
    with pytest.raises(errors.NotFoundError, match="latest_checkpoint"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.index", lambda data: data.replace(b'version": 2', b'version": 3'), "Upgrade"),
        ("*.index", lambda data: data[:50], "damaged"),
        ("*.index", lambda data: data.replace(b'id": "', b'id": "../'), "data id"),
        (
            "*/*/dense/kernel/c*",
            lambda data: b"\1" + data[1:],
            "'dense/kernel' does not match its checksum",
        ),
        ("*/*/dense/kernel/c*", lambda data: data[:5], r"dense/kernel/c\.0\.0 has 5 bytes, not 24"),
        ("*/*/dense/kernel/c*", lambda data: b"", "damaged"),
    ],
)
def test_damage_is_reported(tmp_path, pattern, damage, message):
    prefix = write(tmp_path, PINNED)
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(errors.InvalidArgumentError, match=message):
        read_checkpoint(prefix)


def test_bad_contents_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(TypeError, match="'w' is of type object"):
        write(tmp_path, Checkpoint(0, {"w": np.array([None])}))
    with pytest.raises(TypeError, match="JSON"):
        write(tmp_path, Checkpoint(0, {}, extras={"seen": {1}}))
    with pytest.raises(ValueError, match="keep_max=-1"):
        write(tmp_path, filled(0), keep_max=-1)
    assert not list(tmp_path.iterdir())
