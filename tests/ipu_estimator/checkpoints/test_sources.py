"""Every format that a warm start and `weights.load` read, as its own library writes it."""

import contextlib
import json
import pickle
import shutil
import tracemalloc
import zipfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
import stores
from flax import nnx
from paths import FIXTURES
from safetensors.numpy import load_file, save_file

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    RunConfig,
    Saver,
    WarmStartSettings,
    weights,
)
from ipu_ops import errors
from ipu_ops.files import as_path, names_in, remove_tree

X = np.random.default_rng(0).normal(size=(4, 3)).astype("f4")
ARRAYS = {
    "é/kernel": np.arange(6, dtype="f4").reshape(2, 3),
    "odd": np.arange(3, dtype="i1"),
    "half": np.array([1.5, -2, 3e38], jnp.bfloat16),
    "wide": np.array(0.1),
    "ids": np.array([2**40]),
    "empty": np.zeros((0, 2), "f2"),
    "mask": np.array([True, False]),
}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == np.asarray(array).tobytes(), name


def predictions(module, source, folder, **kwargs):
    def model_fn(features, mode):
        return EstimatorSpec(mode, ipu_ops.layers.Flax(module, "net")(features, **kwargs))

    model = IPUEstimator(model_fn, folder / "run", RunConfig(), warm_start_from=source)
    return np.stack(list(model.predict(lambda: [X])))


def write_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


@pytest.fixture
def url(tmp_path):
    folder = f"memory://weights/{tmp_path.name} [1]"
    yield folder
    remove_tree(as_path(folder))


def upload(folder, url):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        (as_path(url) / path.relative_to(folder).as_posix()).write_bytes(path.read_bytes())
    return url


@pytest.fixture
def sharded(tmp_path):
    homes = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(ARRAYS)}
    for file in set(homes.values()):
        save_file({name: ARRAYS[name] for name in homes if homes[name] == file}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return index


def test_the_safetensors_library_and_we_read_each_other(tmp_path):
    save_file(ARRAYS, theirs := tmp_path / "thé irs.safetensors", {"format": "np"})
    weights.save(theirs, ours := tmp_path / "new" / "ours.safetensors", metadata={"format": "pt"})
    assert_same(weights.load(theirs), ARRAYS)
    assert_same(load_file(ours), ARRAYS)
    with safetensors.safe_open(ours, "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_arrays_are_saved_by_value_whatever_their_memory_order(tmp_path):
    square = np.arange(9, dtype="f4").reshape(3, 3)
    arrays = {"t": square.T, "s": square[::2], "b": square.astype(">f4"), "j": jnp.asarray(square)}
    weights.save(arrays, tmp_path / "a.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "a.safetensors"), jax.tree.map(np.asarray, arrays))


def test_shards_open_by_their_index_or_folder_also_at_a_url(sharded, url):
    for source in sharded, sharded.parent, upload(sharded.parent, url), f"{url}/{sharded.name}":
        assert_same(weights.load(source), ARRAYS)


def test_a_missing_or_foreign_shard_is_named(sharded):
    sharded.with_name("model-00002-of-00002.safetensors").unlink()
    with pytest.raises(errors.NotFoundError, match="model-00002-of-00002"):
        weights.load(sharded)
    for homes, message in (
        ({"w": "../other.safetensors"}, "not a file in its folder"),
        ({"w": "model-00001-of-00002.safetensors"}, "says that 'w' is in"),
        (None, "not an index"),
    ):
        sharded.write_text(json.dumps({"weight_map": homes}))
        with pytest.raises(errors.InvalidArgumentError, match=message):
            weights.load(sharded)


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    save_file(ARRAYS, path := tmp_path / "model.safetensors")
    data = path.read_bytes()
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(errors.InvalidArgumentError, match=r"model\.safetensors is damaged"):
            weights.load(path)


def test_pickles_are_refused_by_name_by_content_and_in_a_folder(tmp_path):
    for name in "pytorch_model.bin", "a.pt", "a.pkl", "disguised":
        (tmp_path / name).write_bytes(pickle.dumps({"w": np.ones(2)}))
    with zipfile.ZipFile(tmp_path / "lightning.ckpt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({}))
    for source in tmp_path, *tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"is a pickle.*safetensors"):
            weights.load(source)


def test_a_failed_save_leaves_the_old_file_and_no_litter(tmp_path, url):
    def fails_later(array, region):
        raise OSError("no space")

    for folder in str(tmp_path), url:
        weights.save(ARRAYS, path := f"{folder}/a.safetensors")
        weights.save(path, path, names={"odd": "renamed"})
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="no space"):
            patch.setattr(ipu_ops.extend.regions, "read", fails_later)
            weights.save({"w": np.ones(3)}, path)
        assert weights.load(path).keys() == ARRAYS.keys() - {"odd"} | {"renamed"}
        assert names_in(as_path(folder)) == ["a.safetensors"]


def test_a_store_that_cannot_rename_never_loses_a_file_or_gives_half_of_one():
    def save(url):
        weights.save(ARRAYS, f"{url}/a.safetensors")

    save(url := stores.new_url())
    with pytest.raises(FileExistsError, match="Delete it first"):
        weights.save({"w": 1}, f"{url}/a.safetensors")
    assert_same(weights.load(url), ARRAYS)
    assert list(stores.stored_under(url)) == ["a.safetensors"]
    for url, _ in stores.each_failure(lambda url: None, save):
        with contextlib.suppress(errors.NotFoundError, errors.InvalidArgumentError):
            assert_same(weights.load(f"{url}/a.safetensors"), ARRAYS)


def test_saving_holds_only_a_part_of_the_weights(tmp_path):
    source = {f"w{i}": np.ones((1024, 1024), "f4") for i in range(16)}
    weights.save(source, tmp_path / "a.safetensors")
    tracemalloc.start()
    rules = [("w", "v", "a b -> b a")]
    weights.save(tmp_path / "a.safetensors", tmp_path / "b.safetensors", names=rules)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * (64 << 20)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        init = nn.with_partitioning(nn.initializers.normal(1.0), (None, "model"))
        return nn.BatchNorm(use_running_average=True)(nn.Dense(2, kernel_init=init)(x))


@pytest.fixture(scope="module")
def linen_variables():
    return jax.tree.map(lambda x: x + 0.5, Normed().init(jax.random.key(3), X))


def test_linen_variables_need_only_the_name_of_the_layer(linen_variables, tmp_path):
    expected = Normed().apply(linen_variables, X)
    write_orbax(tmp_path / "tree", {**nn.meta.unbox(linen_variables), "step": 3})
    for source in (
        {"net": linen_variables},
        WarmStartSettings(linen_variables, var_name_to_prev_var_name=[("^net/", "")]),
        WarmStartSettings(tmp_path / "tree", var_name_to_prev_var_name=[("^net/", "")]),
    ):
        np.testing.assert_allclose(predictions(Normed(), source, tmp_path), expected, rtol=1e-5)


def test_an_nnx_state_is_read_from_memory_and_from_orbax(tmp_path):
    def make(rngs):
        dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        return nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), dropout)

    module = make(nnx.Rngs(7))
    write_orbax(tmp_path / "tree", {"net": nnx.state(module)})
    for source in {"net": nnx.state(module)}, {"net": module}, tmp_path / "tree":
        np.testing.assert_allclose(predictions(make, source, tmp_path), module(X), rtol=1e-5)


def test_a_short_name_that_two_arrays_share_is_not_guessed(tmp_path):
    dense = {"kernel": np.ones((3, 2)), "bias": np.ones(2)}
    with pytest.raises(ValueError, match="has no 'net/kernel'"):
        predictions(nn.Dense(2), {"net": {"params": dense, "batch_stats": dense}}, tmp_path)


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False}, {"use_zarr3": True}])
def test_orbax_trees_keep_their_values_and_types(options, tmp_path, url):
    arrays = {name: x for name, x in ARRAYS.items() if x.size and "/" not in name}
    tree = {"a": arrays, "list": [jnp.zeros(2), 3], "text": "hello", "nothing": None}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "tree", tree)
    expected = {f"a/{name}": x for name, x in arrays.items()}
    expected |= {"list/0": np.zeros(2, "f4"), "list/1": np.array(3)}
    assert_same(weights.load(tmp_path / "tree"), expected)
    assert_same(weights.load(upload(tmp_path / "tree", url)), expected)


def test_a_managers_step_and_its_newest_finished_step(tmp_path):
    with ocp.CheckpointManager(tmp_path / "one") as manager:
        for step in 9, 10:
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(1, step)}))
    shutil.copytree(tmp_path / "one" / "9", tmp_path / "one" / "11.orbax-checkpoint-tmp")
    assert weights.load(tmp_path / "one" / "9") == {"w": 9}
    assert weights.load(tmp_path / "one") == {"w": 10}
    items = {name: ocp.args.StandardSave({"w": np.ones(1)}) for name in ("params", "ema")}
    with ocp.CheckpointManager(tmp_path / "two") as manager:
        manager.save(0, args=ocp.args.Composite(**items, config=ocp.args.JsonSave({})))
    assert weights.load(tmp_path / "two" / "0") == {"ema/w": 1, "params/w": 1}


def test_an_orbax_tree_that_lost_a_chunk_is_not_read_as_zeros(tmp_path):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    ocp.Checkpointer(handler).save(tmp_path / "tree", {"w": np.ones(2)})
    (tmp_path / "tree" / "w" / "0").unlink()
    with pytest.raises(errors.InvalidArgumentError, match="tree is damaged"):
        weights.load(tmp_path / "tree")


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_every_format_give_their_weights(version):
    found = weights.load(FIXTURES / f"checkpoint_format_{version}")
    assert found.keys() == {"dense/kernel", "mean", "empty"}
    assert found["mean"].shape == (1,)


@pytest.mark.parametrize(
    ("fixture", "names"),
    [
        ("checkpoint_with_shared_optimizer_state", {"a", "b", "c", "half"}),
        ("checkpoint_without_a_weight", {"net/v"}),
    ],
)
def test_optimizer_state_of_early_checkpoints_is_known_by_its_names(fixture, names):
    assert weights.load(FIXTURES / fixture).keys() == names


def test_a_checkpoint_records_what_is_a_weight_whatever_its_name(tmp_path):
    w = ipu_ops.get_variable("Adam/w", initializer=1.0)
    ipu_ops.get_variable("table", initializer=[1, 2], trainable=False)
    ipu_ops.get_variable("counter", initializer=0, trainable=False)
    optimizer = ipu_ops.optimizers.AdamOptimizer(0.5, name="mine")
    ipu_ops.compile(lambda: optimizer.minimize(w * w))
    prefix = Saver().save(None, tmp_path / "model.pt")
    assert weights.load(prefix).keys() == {"Adam/w", "table", "counter"}
    assert "Adam/w/mine/m" in weights.load(prefix, everything=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda path: weights.load(None), TypeError, "`source` must be a path"),
        (lambda path: weights.load(""), ValueError, "empty"),
        (lambda path: weights.load({}), ValueError, "no arrays"),
        (lambda path: weights.load({"w": "text"}), TypeError, "its 'w', a str"),
        (lambda path: weights.load({"a/b": 1, "a": {"b": 2}}), ValueError, "spell 'a/b'"),
        (lambda path: weights.load(path), ValueError, "no checkpoint"),
        (lambda path: weights.load(path / "a.safetensors"), errors.NotFoundError, "no file"),
        (lambda path: weights.save(ARRAYS, path / "a.npz"), ValueError, r"\.safetensors"),
        (lambda path: weights.save({"w": 1j}, path / "a.safetensors"), ValueError, "complex128"),
        (
            lambda path: weights.save(ARRAYS, path / "a.safetensors", metadata={"a": 1}),
            TypeError,
            "strings",
        ),
    ],
)
def test_bad_arguments(call, error, message, tmp_path):
    with pytest.raises(error, match=message):
        call(tmp_path)
    assert not list(tmp_path.iterdir())
