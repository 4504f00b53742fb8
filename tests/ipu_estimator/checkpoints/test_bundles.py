"""Checkpoints in TensorFlow's format: reading, writing, damage, kills and rotation."""

import dataclasses
import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator, numbers, summing
from hypothesis import given
from hypothesis import strategies as st

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, RunConfig, WarmStartSettings
from ipu_estimator.checkpoints import bundles, rotation
from ipu_estimator.checkpoints.directory import (
    latest_checkpoint,
    read_at,
    read_newest,
    write_checkpoint,
)
from ipu_estimator.checkpoints.listing import read_listing, write_listing
from ipu_estimator.checkpoints.storage import (
    Bundle,
    Checkpoint,
    DamagedCheckpointError,
    checkpoint_stamp,
    read_checkpoint,
)
from ipu_estimator.checkpoints.survey import survey_checkpoints
from ipu_estimator.checkpoints.tensors import write_tensors
from ipu_estimator.checkpoints.writes import Write
from ipu_ops import errors

tf = pytest.importorskip("tensorflow")

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tensorflow"
DATA = "data-00000-of-00001"


def sample(step=7, value=1.0):
    variables = {
        "global_step": np.asarray(step, np.int64),
        "w": np.full((2, 3), value, np.float32),
        "half": np.asarray([1.5, -2], jnp.bfloat16),
        "empty": np.zeros((0, 2), bool),
        "words": np.asarray(["café".encode(), b"a\0"], object),
        "word": np.asarray(b"one", object),
        "mean": np.float32([[1, 2], [3, 6]]),
        "accumulator": np.full((2, 1), value, jnp.bfloat16),
    }
    bundle = Bundle(frozenset(variables) - {"accumulator"}, b"graph")
    per_replica = frozenset({"mean", "accumulator"})
    return Checkpoint(step, variables, per_replica, {"loss": value}, bundle)


def write(directory, checkpoint, keep=None, **options):
    options = {"keep_every_n_hours": None} | options
    return write_checkpoint(directory, checkpoint, keep_max=keep, **options)


def plain(checkpoint):
    arrays = {k: (x.dtype, x.shape, x.tolist()) for k, x in checkpoint.variables.items()}
    return dataclasses.replace(checkpoint, variables=arrays)


def names(directory):
    """The files of a directory, without the hashes in their names."""
    found = (
        x.with_suffix("").stem + x.suffix if x.suffix == ".extras" else x.name
        for x in directory.iterdir()
    )
    return sorted(found)


def files_for(*steps):
    suffixes = (DATA, "extras", "index", "meta")
    return ["checkpoint", *(f"model.ckpt-{step}.{x}" for step in steps for x in suffixes)]


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture
def old_run(tmp_path):
    """Steps 2 and 3 of a `tf.estimator` run on TensorFlow 2.15."""
    return shutil.copytree(FIXTURES / "checkpoint_from_2.15", tmp_path / "old run")


def test_an_estimators_checkpoint_is_read(old_run):
    found = read_at(old_run)
    assert (found.step, found.extras, found.per_replica) == (3, {}, frozenset())
    assert (
        found.bundle.keys == found.variables.keys() == dict(tf.train.list_variables(old_run)).keys()
    )
    assert found.bundle.meta_graph == (old_run / "model.ckpt-3.meta").read_bytes()
    assert found.variables["words"].tolist() == ["café".encode(), b"a\0"]
    # The table has two partitions, and training looked up only rows 0 and 2.
    assert (found.variables["table"] == 0.5).all(axis=1).tolist() == [0, 1, 0, 1, 1]


def test_the_first_version_of_the_extras_file_is_read():
    assert plain(read_at(FIXTURES / "checkpoint_with_extras_1")) == plain(sample())


@pytest.mark.parametrize("folder", ["run", "modèle [1] *?", "back\\slash"])
def test_what_is_written_is_read_back(tmp_path, folder):
    prefix = write(tmp_path / folder, sample())
    assert names(tmp_path / folder) == files_for(7)
    assert plain(read_checkpoint(prefix)) == plain(sample())
    (tmp_path / "link").symlink_to(prefix)
    assert plain(read_at(tmp_path / "link")) == plain(sample())


def test_tensorflow_sees_exactly_the_keys_with_replicas_merged(tmp_path):
    prefix = write(tmp_path, sample())
    assert tf.train.latest_checkpoint(tmp_path) == prefix
    assert dict(tf.train.list_variables(prefix)).keys() == sample().bundle.keys
    assert tf.train.load_variable(prefix, "mean").tolist() == [2, 4]


def test_it_works_in_a_graph_and_on_the_writers_thread(tmp_path):
    with tf.Graph().as_default() as graph:
        graph.finalize()
        write(tmp_path, sample(1))
        options = {"keep_max": 1, "keep_every_n_hours": None}
        Write(tmp_path / "model.ckpt-2", sample(2), in_background=True, **options)
        assert plain(read_at(tmp_path)) == plain(sample(2))


def test_an_object_based_checkpoint_is_read_under_its_keys(tmp_path):
    iterator = iter(tf.data.Dataset.range(3))
    tf.train.Checkpoint(w=tf.Variable([1.0, 2.0]), input=iterator).save(tmp_path / "net")
    found = read_at(tmp_path)
    assert found.step == 1
    assert found.variables["w/.ATTRIBUTES/VARIABLE_VALUE"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "tensors", "step"),
    [("net-5", {"global_step": np.array(9)}, 9), ("net-5", {}, 5), ("net", {}, 0)],
)
def test_the_step_of_a_sharded_checkpoint(tmp_path, name, tensors, step):
    write_tensors(tmp_path / name, {"a": np.ones(1)} | tensors, {"b": np.ones(2)})
    found = read_checkpoint(tmp_path / name)
    assert (found.step, found.variables["b"].tolist()) == (step, [1, 1])


def test_a_moved_folder_with_absolute_escaped_paths_is_read(old_run):
    for path in old_run.glob("*-2.*"):
        path.rename(path.with_name(f"l'été{path.suffix}"))
    listing = r'model_checkpoint_path: "/gone/mod\303\250le/l\'\303\251t\303\251"'
    (old_run / "checkpoint").write_text(listing + "\n")
    assert read_at(old_run).step == 2


@given(name=st.text(st.characters(codec="utf-8", exclude_characters="/\0."), min_size=1))
def test_tensorflow_parses_any_listing(tmp_path, name):
    write_listing(tmp_path, [name], {name: 1.0}, 0.5, superseded=[name])
    state = tf.train.get_checkpoint_state(tmp_path)
    assert state.model_checkpoint_path == f"{tmp_path}/{name}"
    assert read_listing(tmp_path) == (name, [name], {name: 1.0}, 0.5, [name])


def test_a_listing_with_json_strings_is_still_read(tmp_path):
    text = (
        'model_checkpoint_path: "\\u00e9\\ud83d\\ude00\\\\101"\nsuperseded_checkpoint_paths: "b"\n'
    )
    (tmp_path / "checkpoint").write_text(text)
    assert read_listing(tmp_path) == ("é😀\\101", [], {}, None, ["b"])


def test_without_tensorflow_the_error_says_what_to_install(old_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ImportError, match=r'ckpt-3 .* "\.\[tensorflow\]"'):
        read_newest(old_run)
    assert 'pip install ".[tensorflow]"' in survey_checkpoints(old_run)[0]["problem"]


@pytest.mark.parametrize("keys", [set(), {"absent"}])
def test_keys_without_values_are_refused_before_writing(tmp_path, keys):
    with pytest.raises(ValueError, match=r"needs a variable|no value for its keys \['absent'\]"):
        write(tmp_path, dataclasses.replace(sample(), bundle=Bundle(frozenset(keys))))
    assert names(tmp_path) == []


@pytest.mark.parametrize("suffix", ["index", DATA, "extras"])
def test_every_flipped_or_lost_byte_is_noticed(tmp_path, suffix):
    prefix = write(tmp_path, sample())
    (path,) = tmp_path.glob(f"*.{suffix}")
    data, rng = path.read_bytes(), np.random.default_rng(0)
    for place in range(len(data)):
        flipped = bytearray(data)
        flipped[place] ^= 1 << rng.integers(8)
        for damaged in (flipped, data[:place]):
            path.write_bytes(damaged)
            with pytest.raises(errors.InvalidArgumentError):
                read_checkpoint(prefix)


def test_damage_in_a_later_block_of_a_large_index_is_noticed(tmp_path):
    write_tensors(tmp_path / "net", {letter * 150_000: np.ones(1) for letter in "abcde"})
    data = (tmp_path / "net.index").read_bytes()
    assert len(read_checkpoint(tmp_path / "net").variables) == 5
    (tmp_path / "net.index").write_bytes(data.replace(b"cc", b"cx", 1))
    with pytest.raises(DamagedCheckpointError):
        read_checkpoint(tmp_path / "net")


@pytest.mark.parametrize("suffix", ["index", DATA])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 30)])
def test_a_damaged_checkpoint_is_skipped_and_all_damaged_is_an_error(old_run, suffix, damage):
    damage(old_run / f"model.ckpt-3.{suffix}")
    with pytest.warns(UserWarning, match=r"damaged checkpoint .*ckpt-3"):
        assert read_at(old_run).step == 2
    damage(old_run / f"model.ckpt-2.{suffix}")
    (old_run / "checkpoint").unlink()
    with pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
        read_newest(old_run)


def test_an_error_of_the_system_is_not_damage(old_run):
    (data := old_run / f"model.ckpt-3.{DATA}").unlink()
    data.symlink_to(data)
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        read_newest(old_run)


def test_extras_are_ignored_once_the_tensors_are_rewritten(tmp_path):
    prefix = write(tmp_path, sample())
    stamp = checkpoint_stamp(prefix)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["mean"], shape_and_slices=[""], tensors=[[5.0]])
    found = read_checkpoint(prefix)
    assert (list(found.variables), found.extras, found.per_replica) == (["mean"], {}, frozenset())
    assert checkpoint_stamp(prefix) != stamp


def test_new_extras_change_the_stamp_and_missing_ones_are_no_damage(tmp_path):
    stamp = checkpoint_stamp(prefix := write(tmp_path, sample()))
    write(tmp_path, dataclasses.replace(sample(), extras={"loss": 2}))
    assert checkpoint_stamp(prefix) != stamp
    assert read_checkpoint(prefix).extras == {"loss": 2}
    next(tmp_path.glob("*.extras")).unlink()
    assert read_checkpoint(prefix).variables["mean"].tolist() == [2, 4]


def test_a_replacement_during_a_read_mixes_nothing(tmp_path, monkeypatch):
    def replace_and_go_on(*arguments):
        monkeypatch.undo()
        write(tmp_path, sample(value=2.0))
        return bundles.saved_step(*arguments)

    prefix = write(tmp_path, sample())
    monkeypatch.setattr(bundles, "saved_step", replace_and_go_on)
    assert plain(read_checkpoint(prefix)) == plain(sample(value=2.0))


@pytest.mark.parametrize("new", [sample(7, 2.0), sample(8, 2.0)], ids=["replacing", "rotating"])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path, monkeypatch, new):
    run, moments, copy = tmp_path / "run", [], shutil.copytree

    def after_a_copy(operation):
        def wrapped(*arguments, **options):
            moments.append(copy(run, tmp_path / str(len(moments))))
            return operation(*arguments, **options)

        return wrapped

    write(run, sample())
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, after_a_copy(getattr(Path, name)))
    write(run, new, keep=1)
    monkeypatch.undo()
    assert names(run) == files_for(new.step)
    losses = []
    for moment in moments:
        prefix, found = read_newest(moment)
        assert plain(found) in (plain(sample()), plain(new))
        assert tf.train.load_variable(prefix, "w")[0, 0] == found.extras["loss"]
        assert tf.train.latest_checkpoint(moment) is not None
        losses.append(found.extras["loss"])
        write(moment, sample(9), keep=1)
        assert names(moment) == files_for(9)
    assert [loss for loss, _ in itertools.groupby(losses)] == [1, 2]


def test_a_full_disk_is_an_oserror_and_harms_nothing(tmp_path, monkeypatch):
    def fail(*_):
        message = f"final-part0.data; {os.strerror(errno.ENOSPC)}\n\t [[node SaveV2]]"
        raise tf.errors.ResourceExhaustedError(None, None, message)

    write(tmp_path, sample())
    monkeypatch.setattr(tf.compat.v1.Session, "run", fail)
    with pytest.raises(OSError, match=r"Could not write .*ckpt-7") as raised:
        write(tmp_path, sample(value=2.0), keep=1)
    assert raised.value.errno == errno.ENOSPC
    assert plain(read_at(tmp_path)) == plain(sample())


def test_rotation_continues_an_estimators_listing(old_run):
    write_tensors(old_run / "model.ckpt-1", {"w": np.ones(1)})  # It is not listed.
    write(old_run, sample(4), keep=2, keep_every_n_hours=10_000)
    assert read_listing(old_run).kept == ["model.ckpt-3", "model.ckpt-4"]
    write(old_run, sample(5), keep=2, keep_every_n_hours=10_000)
    unlisted = [f"model.ckpt-1.{DATA}", "model.ckpt-1.index"]
    assert names(old_run) == sorted(files_for(4, 5) + unlisted)


def test_extras_that_tensorflows_rotation_leaves_are_removed(tmp_path):
    tf.compat.v1.train.remove_checkpoint(write(tmp_path, sample(1)))
    write(tmp_path, sample(2))
    assert names(tmp_path) == files_for(2)


def test_a_checkpoint_in_format_1_is_replaced_and_rotated(tmp_path):
    for step in (1, 2):
        write(tmp_path, Checkpoint(step, {"w": np.ones(1)}))
    write(tmp_path, sample(2), keep=1)
    assert names(tmp_path) == files_for(2)


def test_the_best_checkpoints_are_copied_and_ranked(tmp_path):
    best = tmp_path / "best"
    for step in (1, 2):
        rotation.copy_checkpoint(Path(write(tmp_path, sample(step))), best)
    rotation.rank_checkpoints(best, ["model.ckpt-1"], ["model.ckpt-2"])
    assert names(best) == files_for(1)
    assert plain(read_at(best)) == plain(sample(1))
    (best / ".owner").write_text("..")
    assert [x["name"] for x in survey_checkpoints(tmp_path) if x["best"]] == ["best/model.ckpt-1"]


@pytest.mark.parametrize("step", [2, 3, 4])
def test_format_1_neither_replaces_nor_continues_a_tensorflow_run(old_run, step):
    before = snapshot(old_run)
    with pytest.raises(errors.FailedPreconditionError, match="warm_start_from"):
        write(old_run, Checkpoint(step, {"w": np.ones(1)}), keep=1)
    assert snapshot(old_run) == before


def test_a_jax_estimator_leaves_a_tensorflow_run_as_it_is(tmp_path):
    variables = {"global_step": np.array(2), "total": np.float32(5)}
    write(tmp_path, Checkpoint(2, variables, bundle=Bundle(frozenset(variables))))
    before = snapshot(tmp_path)
    with pytest.raises(errors.FailedPreconditionError, match="is a TensorFlow checkpoint"):
        estimator(summing, tmp_path, keep_checkpoint_max=1).train(numbers(2))
    assert snapshot(tmp_path).items() >= before.items()
    assert latest_checkpoint(tmp_path).endswith("ckpt-2")


def test_a_jax_model_warm_starts_from_tensorflow(old_run, tmp_path):
    def model_fn(features, mode):
        return EstimatorSpec(mode, features @ ipu_ops.get_variable("w", shape=[3, 2]))

    settings = WarmStartSettings(old_run, var_name_to_prev_var_name={"w": "dense/kernel"})
    model = IPUEstimator(model_fn, tmp_path / "new", RunConfig(), warm_start_from=settings)
    found = list(model.predict(lambda: [np.eye(3, dtype="f")]))
    np.testing.assert_array_equal(found, tf.train.load_variable(old_run, "dense/kernel"))


def test_the_survey_describes_both_writers_checkpoints(old_run):
    write(old_run, sample(4, 0.25)), write(old_run, sample(5))
    os.truncate(old_run / f"model.ckpt-2.{DATA}", 30)
    os.truncate(old_run / "model.ckpt-5.index", 30)
    shutil.copytree(FIXTURES / "checkpoint_from_2.15", old_run / "nested")
    found = [
        (x["name"][-1], x["step"], x["loss"], x["problem"]) for x in survey_checkpoints(old_run)
    ]
    assert found == [
        ("3", 3, None, None),
        ("4", 4, 0.25, None),
        ("2", None, None, "damaged data: missing or cut short"),
        ("5", None, None, "damaged index"),
    ]
