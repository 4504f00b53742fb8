"""Format 2: what Orbax sees, chunks and layouts, lazy reading, and stores that fail."""

import errno
import gc
import os
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator, numbers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

import ipu_ops
from ipu_estimator import EstimatorSpec, Saver, WarmStartSettings, hooks, latest_checkpoint
from ipu_estimator.checkpoints import chunks, encoding, saved_arrays, shares, trees
from ipu_estimator.checkpoints.directory import write_checkpoint
from ipu_estimator.checkpoints.storage import Checkpoint, open_checkpoint, read_checkpoint
from ipu_estimator.checkpoints.writes import Write
from ipu_estimator.estimator import estimators
from ipu_estimator.hooks import saving
from ipu_ops.extend import regions
from ipu_ops.files import as_path, remove_tree

TABLE = np.arange(80, dtype="f").reshape(20, 4)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(regions, "LARGE_BYTES", 64)
    monkeypatch.setattr(regions, "SLAB_BYTES", 48)
    monkeypatch.setattr(shares, "_CHUNK_BYTES", 120)
    monkeypatch.setattr(saved_arrays, "_MOST_IN_MEMORY", 100)
    monkeypatch.setattr(saved_arrays, "_MOST_OPEN_FILES", 2)


@pytest.fixture(params=["local", "url"])
def folder(request, tmp_path):
    path = as_path(tmp_path if request.param == "local" else f"memory://{tmp_path.name}/é")
    yield path
    remove_tree(path)


def write(directory, step=0, **variables):
    checkpoint = Checkpoint(step, variables)
    return write_checkpoint(directory, checkpoint, keep_max=1, keep_every_n_hours=None)


def split(*spec):
    if len(jax.devices()) < 4:
        pytest.skip("It needs four devices.")
    return NamedSharding(Mesh(np.array(jax.devices()[:4]), ("x",)), PartitionSpec(*spec))


def by_orbax(prefix, target=None):
    orbax = pytest.importorskip("orbax.checkpoint")
    (tree,) = Path(prefix).iterdir()
    with warnings.catch_warnings(action="ignore"):
        if target is None:
            return orbax.PyTreeCheckpointer().restore(tree)
        return orbax.StandardCheckpointer().restore(tree, target)


def test_orbax_opens_each_variable_by_its_name(tmp_path):
    variables = {
        "dense/kernel": TABLE,
        "dense/kernel/Adam": jnp.asarray(TABLE, jnp.bfloat16),
        "dense/kernel/0": np.arange(67, dtype="i2"),
        "layer.0.weight": np.array([1 + 2j], "c8"),
        "größe é/w[0]:0": np.array([True, False]),
        "global_step": np.array(2**40),
        "empty": np.zeros((0, 3), "f2"),
        "zeros": np.zeros(3),
    }
    found = by_orbax(write(tmp_path, **variables))
    assert found.keys() == variables.keys()
    for name, value in variables.items():
        assert_array_equal(found[name], np.asarray(value), strict=True)


def test_orbax_restores_onto_any_sharding(tmp_path):
    prefix = write(tmp_path, table=jax.device_put(TABLE, split("x")))
    target = {"table": jax.ShapeDtypeStruct(TABLE.shape, "f4", sharding=split(None, "x"))}
    table = by_orbax(prefix, target)["table"]
    assert table.sharding == split(None, "x")
    assert_array_equal(table, TABLE)


def test_a_name_that_cannot_be_a_folder_gets_another_key(tmp_path):
    plain = ["w", "é", "v/c"]
    odd = ["W", "e\u0301", "w/c", "w/zarr.json", "", "/a", "../a", "a//b", "a\\b", "a" * 300]
    odd += ["_METADATA", "checkpoint", "a::b", "\ud800"]
    variables = {name: np.array(number) for number, name in enumerate(plain + odd)}
    prefix = write(tmp_path / "run", **variables)
    assert read_checkpoint(prefix).variables == variables
    keys = trees.keys_for(list(variables))
    assert [name for name, key in keys.items() if key == name] == plain
    assert by_orbax(prefix) == {keys[name]: value for name, value in variables.items()}
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@given(st.data(), hnp.array_shapes(max_dims=3, max_side=7))
def test_any_region_of_any_array_is_read_back(tmp_path, data, shape):
    array = np.arange(np.prod(shape), dtype="i4").reshape(shape)
    saved = open_checkpoint(write(f"memory://{tmp_path.name}", w=array)).variables["w"]
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    region = tuple(
        range(start, data.draw(st.integers(start + 1, size)))
        for start, size in zip(starts, shape, strict=True)
    )
    assert_array_equal(saved.read(region), array[regions.index(region)])


@pytest.mark.parametrize("saved", [(), ("x",), (None, "x")])
def test_any_layout_restores_onto_any_other(tmp_path, saved):
    table = open_checkpoint(write(tmp_path, w=jax.device_put(TABLE, split(*saved)))).variables["w"]
    for wanted in [(), ("x",), (None, "x")]:
        assert_array_equal(table.put(split(*wanted)), TABLE)


def test_restored_values_outlive_their_checkpoint(folder):
    Saver().restore(None, write(folder, table=TABLE, late=TABLE.T, small=np.ones(2, "f")))
    write(folder, 1, other=TABLE)
    assert not (folder / "model.ckpt-0").exists()
    table = ipu_ops.get_variable("table", TABLE.shape)
    assert_array_equal(ipu_ops.compile(lambda: table + 1)[0], TABLE + 1)
    saved = read_checkpoint(Saver().save(None, folder / "again")).variables
    assert_array_equal(saved["late"], TABLE.T)
    assert_array_equal(saved["small"], [1, 1])


def model_fn(features, mode):
    table = ipu_ops.get_variable("table", initializer=TABLE)
    loss = jnp.sum(table) + 0 * features[0]
    optimizer = ipu_ops.optimizers.MomentumOptimizer(1.0, 0.0)
    return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))


def test_an_evaluation_survives_the_rotation_of_its_checkpoint(tmp_path):
    def rotating():
        shutil.rmtree(tmp_path / "model.ckpt-2")
        return numbers(1)()

    model = estimator(model_fn, tmp_path).train(numbers(2))
    assert model.evaluate(rotating)["loss"] == (TABLE - 2).sum()


def test_one_variable_is_read_without_the_others(tmp_path, monkeypatch):
    write(tmp_path, table=TABLE, bias=np.ones(2))
    files, read = [], chunks.read_file
    monkeypatch.setattr(chunks, "read_file", lambda x, n: files.append(x) or read(x, n))
    model = estimator(model_fn, tmp_path)
    assert model.get_variable_names() == ["bias", "table"]
    assert model.get_variable_value("bias").tolist() == [1, 1]
    assert [file.parent.name for file in files] == ["bias"]


@pytest.mark.usefixtures("quick_collections")
def test_training_releases_what_it_restored(tmp_path):
    class Count(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            counts.append(len(opened()))

    def opened():
        gc.collect()
        return [x for x in gc.get_objects() if type(x) is saved_arrays.SavedArray]

    counts, before = [], len(opened())
    model = estimator(model_fn, tmp_path).train(numbers(1))
    model.evaluate(numbers(1))
    model.train(numbers(1), [Count()])
    assert counts == [before]


@pytest.mark.usefixtures("quick_collections")
def test_an_evaluation_during_training_frees_its_large_weights(tmp_path, monkeypatch):
    class Evaluate(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            before = tables()
            losses.append(model.evaluate(numbers(1))["loss"])
            assert tables() == before

    def tables():
        return sum(array.shape == TABLE.shape for array in jax.live_arrays())

    gc.collect()
    monkeypatch.setattr(estimators, "_LARGE_BYTES", 0)
    model, losses = estimator(model_fn, tmp_path, save_checkpoints_steps=1), []
    model.train(numbers(2), [Evaluate()])
    assert losses == [TABLE.sum(), (TABLE - 1).sum()]


def test_a_damaged_shard_is_named_and_a_warm_start_falls_back(folder):
    estimator(model_fn, str(folder), save_checkpoints_steps=1).train(numbers(2))
    (tree,) = (folder / "model.ckpt-2").iterdir()
    (tree / "table" / "c.1.0").write_bytes(bytes(7 * 16))
    model = estimator(model_fn, None)
    model = type(model)(model_fn, None, model.config, None, WarmStartSettings(str(folder)))
    with pytest.warns(UserWarning, match=r"'table' does not match .*/table/c\.1\.0\).*ckpt-1"):
        assert model.evaluate(numbers(1))["loss"] == (TABLE - 1).sum()
    remove_tree(Path(model.model_dir))


def test_a_shard_that_the_system_cannot_read_is_named(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    prefix = write(tmp_path, w=np.ones(2))
    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(OSError, match=r"Input/output error: '.*/w/c\.0'"):
        open_checkpoint(prefix)


def test_a_store_that_fails_in_a_shard_names_it_and_leaves_nothing(folder, monkeypatch):
    def failing(*args):
        yield next(whole(*args))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    prefix, whole = write(folder, w=TABLE), chunks.chunk_bytes
    monkeypatch.setattr(chunks, "chunk_bytes", failing)
    for step in (0, 1):
        with pytest.raises(OSError, match=r"No space left.*/w/c\.\d\.0") as raised:
            write(folder, step, w=-TABLE)
        assert raised.value.errno == errno.ENOSPC
    assert not (folder / "model.ckpt-1").exists()
    assert len(list((folder / "model.ckpt-0").iterdir())) == 1
    assert latest_checkpoint(folder) == prefix
    assert_array_equal(read_checkpoint(prefix).variables["w"], TABLE)


def test_a_write_that_fails_after_its_index_is_rotated_like_any_other(tmp_path, monkeypatch):
    def failing(*args):
        replace(*args)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    replace = encoding.replace_locked
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output error"):
        patch.setattr(encoding, "replace_locked", failing)
        write(tmp_path, w=TABLE)
    assert_array_equal(read_checkpoint(tmp_path / "model.ckpt-0").variables["w"], TABLE)
    write(tmp_path, 1, w=TABLE)
    assert not list(tmp_path.glob("*ckpt-0*"))


def test_a_background_write_needs_no_array_of_the_device(tmp_path, monkeypatch):
    table, jobs = jax.device_put(TABLE, split("x")) + 0, []
    monkeypatch.setattr(Write, "_commit", lambda _, encoded: jobs.append(encoded))
    Write(tmp_path / "net", Checkpoint(0, {"w": table}), in_background=True)
    table.delete()
    jobs[0].store(tmp_path / "net")
    assert_array_equal(read_checkpoint(tmp_path / "net").variables["w"], TABLE)


def test_only_saves_during_training_copy_a_large_state(tmp_path, monkeypatch):
    def spy(prefix, checkpoint, **options):
        copies[checkpoint.step] = options["in_background"]
        return Write(prefix, checkpoint, **options)

    copies, spy.leave = {}, Write.leave
    monkeypatch.setattr(saving, "_SMALL_BYTES", 100)
    monkeypatch.setattr(saving, "Write", spy)
    model = estimator(model_fn, tmp_path, save_checkpoints_steps=1).train(numbers(9), steps=2)
    assert copies == {0: False, 1: True, 2: False}
    assert_array_equal(read_checkpoint(tmp_path / "model.ckpt-1").variables["table"], TABLE - 1)
    assert_array_equal(model.get_variable_value("table"), TABLE - 2)
