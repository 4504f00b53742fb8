"""Exports and saved programs give what `predict` and the program itself gave."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx.parser
import optax
import pytest
from estimator_support import estimator, numbers, summing
from hypothesis import given
from hypothesis import strategies as st
from paths import FIXTURES
from support import ipu_options

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    RunConfig,
    cli,
    get_global_step,
    load_exported,
    summary,
)
from ipu_ops import errors, layers, utils
from ipu_ops.export import programs

FIXTURE = FIXTURES / "export_format_1"
# A future JAX will find the fixture too old for its own promise, and it must load all the same.
pytestmark = pytest.mark.filterwarnings("ignore:.*bare StableHLO")
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(7, 4))


def batches(features, size):
    return lambda: ipu_ops.Dataset.from_tensor_slices(features).batch(size)


def first(features, count):
    return jax.tree.map(lambda x: x[:count], features)


def model_of(forward):
    def model_fn(features, mode):
        predictions = forward(features)
        if mode == "infer":
            return EstimatorSpec(mode, predictions=predictions)
        loss = sum(jnp.mean(x.astype("f4") ** 2) for x in jax.tree.leaves(predictions))
        optimizer = ipu_ops.optimizers.CrossReplicaOptimizer(optax.adam(0.1))
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    return model_fn


def exported(model, features, directory):
    model.train(batches(features, 2), steps=1)
    return load_exported(model.export_saved_model(directory, lambda: first(features, 2)))


def assert_matches_predict(run, model, features):
    count = len(jax.tree.leaves(features)[0])
    (expected,) = model.predict(batches(features, count), yield_single_examples=False)
    for size in (1, count):
        results = run(first(features, size))
        assert jax.tree.structure(results) == jax.tree.structure(expected)
        for got, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
            wanted = wanted.reshape(count, *got.shape[1:])[:size]
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), 1e-4, 1e-5)


def convolutional(x):
    x = layers.MaxPooling2D(3, 2)(layers.Conv2D(8, 3, activation="relu")(x))
    x = layers.BatchNormalization()(layers.Conv2D(2, 3, padding="same")(x))
    return layers.Flax(nn.Dense(3), name="head")(layers.Dropout(0.5)(layers.Flatten()(x)))


def recurrent(features):
    words = layers.LSTM(3)(layers.Embedding(5, 2)(features["text"]["ids"]))
    return {"score": words * features["scale"][:, None], "class": words.argmax(-1)}


def controlled(x):
    w = ipu_ops.get_variable("w", initializer=np.full(4, 0.5, jnp.bfloat16))

    def body(y):
        ipu_ops.print_tensor(y)
        return ipu_ops.cond(get_global_step() > 0, lambda: y * w + 1, lambda: y * w)

    summary.scalar("mean", x.mean())
    jax.debug.print("{}", x)
    (y,) = jax.tree.leaves(ipu_ops.repeat(3, body, [x]))
    return {"y": y, "half": y.astype(jnp.bfloat16)}


def onnx_model(text):
    graph = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    return lambda x: layers.Onnx(graph, name="net")(x)


SCALED = "g (float[N,4] x) => (float[N,4] y) <float w = {3}> { z = Mul(x, w) y = Softmax(z) }"
MODELS = {
    "convolutional": (convolutional, RANDOM.normal(size=(7, 8, 8, 1))),
    "recurrent": (
        recurrent,
        {"text": {"ids": RANDOM.integers(5, size=(7, 3))}, "scale": ROWS[:, 0]},
    ),
    "controlled": (controlled, ROWS),
    "onnx": (onnx_model(SCALED), ROWS),
}


@pytest.mark.parametrize(("forward", "features"), MODELS.values(), ids=MODELS)
def test_an_export_matches_predict_at_any_batch_size(forward, features, tmp_path, capfd):
    model = estimator(model_of(forward), tmp_path / "model")
    run = exported(model, features, tmp_path / "é x.y")
    capfd.readouterr()
    run(features)
    assert capfd.readouterr() == ("", "")
    assert_matches_predict(run, model, features)
    (description,) = (tmp_path / "é x.y").glob("*/model.json")
    assert "adam" not in description.read_text().lower()


def test_a_replicated_and_sharded_estimator_exports_one_replica(tmp_path):
    def forward(x):
        with ipu_ops.ipu_shard(0):
            x = layers.Dense(3)(x)
        with ipu_ops.ipu_shard(1):
            return layers.Dense(2)(x)

    config = RunConfig(IPURunConfig(1, ipu_options(4, 2), num_replicas=2, num_shards=2))
    model = IPUEstimator(model_of(forward), tmp_path, config)
    assert_matches_predict(exported(model, ROWS, tmp_path), model, ROWS)


def test_a_pipeline_is_exported_as_its_stages_in_turn(tmp_path):
    def model_fn(mode):
        stages = [lambda step, x: layers.Dense(3)(x) + step, lambda x: layers.Dense(2)(x)]
        sgd = ipu_ops.optimizers.SGD(0.1)
        return IPUPipelineEstimatorSpec(
            mode,
            stages,
            4,
            optimizer_function=lambda y: ipu_ops.OptimizerFunctionOutput(sgd, y.mean()),
            inputs=[get_global_step()],
        )

    config = RunConfig(IPURunConfig(4, ipu_options(2, 1), num_shards=2))
    model = IPUPipelineEstimator(model_fn, tmp_path, config).train(batches(ROWS[:4], 1))
    run = load_exported(model.export_saved_model(tmp_path, lambda: ROWS))
    assert_matches_predict(run, model, ROWS)


def test_a_model_that_needs_its_batch_size_is_padded_only_if_that_is_harmless(tmp_path):
    apart = estimator(model_of(lambda x: layers.Dense(2)(x.reshape(len(x), 4))), tmp_path / "a")
    with pytest.warns(UserWarning, match="batches of 2. Other sizes are cut and padded"):
        run = exported(apart, ROWS, tmp_path)
    assert_matches_predict(run, apart, ROWS)

    joint = estimator(model_of(lambda x: layers.Dense(2)(x - sum(x) / len(x))), tmp_path / "b")
    with pytest.warns(UserWarning, match="no other size"):
        run = exported(joint, ROWS, tmp_path)
    np.testing.assert_allclose(run(ROWS[:2]), list(joint.predict(batches(ROWS[:2], 2))), 1e-5)
    with pytest.raises(ValueError, match=r"float32\[2, 4\], but has shape \[7, 4\]"):
        run(ROWS)


@pytest.mark.parametrize(
    ("forward", "size"),
    [
        (lambda x: x - sum(x) / len(x), 1),
        (lambda x: x / len(x), 2),
        (lambda x: x + np.arange(len(x))[:, None], 2),
    ],
    ids=["mean of one", "length", "position"],
)
def test_a_model_that_depends_on_its_batch_is_never_cut(forward, size, tmp_path):
    model = estimator(model_of(lambda x: layers.Dense(2)(forward(x))), tmp_path)
    model.train(batches(ROWS, size), steps=1)
    with pytest.warns(UserWarning, match="no other size"):
        run = load_exported(model.export_saved_model(tmp_path, lambda: ROWS[:size]))
    with pytest.raises(ValueError, match="but has shape"):
        run(ROWS)


def looking_up(ids):
    table = ipu_ops.get_variable("words", shape=[3, 2])
    rows = jax.lax.map(lambda column: ipu_ops.nn.embedding_lookup(table, column), ids.T)
    return ipu_ops.repeat(2, lambda x: x + ipu_ops.nn.embedding_lookup(table, ids[:, 0]), [rows[1]])


@pytest.mark.parametrize("container", ["whole", "expired"])
def test_an_export_names_an_id_that_is_out_of_range(container, tmp_path, monkeypatch):
    if container == "expired":
        monkeypatch.delattr(jax.export, "deserialize")
    ids = RANDOM.integers(3, size=(5, 2))
    model = estimator(model_of(looking_up), tmp_path)
    run = exported(model, ids, tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match="id -1 is outside the table 'words'"):
        run([[0, 1], [2, -1], [0, 7]])
    assert_matches_predict(run, model, ids)
    assert list(run.outputs) == ["predictions"]


def test_each_call_draws_new_numbers_and_each_load_the_same_ones(tmp_path):
    def forward(x):
        return ipu_ops.nn.dropout(layers.Dense(50)(x)) + ipu_ops.nn.dropout(jnp.ones(50))

    model = estimator(model_of(forward), tmp_path).train(batches(ROWS, 2), steps=1)
    path = model.export_saved_model(tmp_path, lambda: ROWS)
    calls, again = ([run(ROWS) for _ in range(4)] for run in map(load_exported, (path, path)))
    assert len({result.tobytes() for result in calls}) == 4
    np.testing.assert_array_equal(calls, again)


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (lambda y: y, [2]),
        (lambda y: {"twice": y}, {"twice": [2]}),
        (lambda y: {"serving_default": y}, [2]),
        (lambda y: {"predict": {"a": y, "b": -y}}, {"a": [2], "b": [-2]}),
        (lambda y: {"first": {"a": y}, "second": {"a": -y}}, {"first/a": [2], "second/a": [-2]}),
    ],
)
def test_export_outputs_decide_what_an_export_returns(outputs, expected, tmp_path):
    def model_fn(features, mode):
        return summing(features, mode)._replace(export_outputs=outputs(2 * features))

    model = estimator(model_fn, tmp_path).train(numbers(1))
    run = load_exported(model.export_saved_model(tmp_path, lambda: [1.0]))
    assert jax.tree.map(np.ndarray.tolist, run([1.0])) == expected


def test_an_export_takes_timestamps_whole_or_refuses_them(tmp_path):
    times = 1_700_000_000 + np.arange(4.0)
    model = estimator(model_of(lambda t: layers.Dense(1)((t % 10)[:, None])), tmp_path)
    assert_matches_predict(exported(model, times, tmp_path), model, times)
    narrow = load_exported(model.export_saved_model(tmp_path, lambda: ROWS[:, 0]))
    with pytest.raises(ValueError, match="float32 cannot hold the value 17"):
        narrow(times)


def test_the_folder_its_options_and_its_mistakes(tmp_path):
    model, base = estimator(summing, tmp_path / "model"), tmp_path / "exports"

    def export(features=jax.ShapeDtypeStruct((1,), "f8"), **options):  # noqa: B008
        return Path(model.export_saved_model(base, lambda: features, **options))

    with pytest.raises(ValueError, match="no checkpoint"):
        export()
    early = model.train(numbers(3)).latest_checkpoint()
    model.train(numbers(3))
    (words := tmp_path / "words").write_text("one two")
    with pytest.raises(ValueError, match="inside the export"):
        export(assets_extra={"../words": words})
    with pytest.raises(errors.NotFoundError, match="has no file"):
        export(assets_extra={"words": tmp_path / "missing"})
    with pytest.raises(ValueError, match="one batch of features"):
        export({"a": np.zeros(2), "b": np.zeros(3)})
    with pytest.raises(OSError, match="a"):
        export(assets_extra={"a": words, "a/b": words})
    assert not list(base.iterdir())

    old, new = export(checkpoint_path=early), export(assets_extra={"a/b": words}, as_text=True)
    assert sorted(base.iterdir()) == [old, new]
    assert [load_exported(path)([1]).item() for path in (old, new)] == [4, 7]
    assert (new / "assets.extra/a/b").read_text() == "one two"
    assert "stablehlo.add" in (new / "model.mlir").read_text()
    assert not any(b".py" in path.read_bytes() for path in new.glob("model.*"))
    with pytest.raises(ValueError, match=f"Name one of .*{new.name}"):
        load_exported(base)


def test_a_model_that_calls_the_host_is_refused(tmp_path):
    def model_fn(features, mode):
        spec = summing(features, mode)
        return spec._replace(predictions=jax.pure_callback(np.sin, features, features))

    model = estimator(model_fn, tmp_path).train(numbers(1))
    with pytest.raises(ValueError, match=r"cannot be exported.*callback"):
        model.export_saved_model(tmp_path, lambda: [1.0])


def stored_model(x, ids):
    """What the fixture computes, from a bfloat16 weight and a float32 table."""
    return np.asarray(x) * [0.5, 2] + np.array([[0, 1], [2, 3], [4, 5]])[np.asarray(ids, int)]


@pytest.fixture(scope="module")
def stored():
    return load_exported(FIXTURE)


@given(st.sampled_from([0, 1, 5]), st.sampled_from(["f2", "f8", ">f4", "i8"]), st.integers(0, 99))
def test_format_1_loads_and_takes_data_as_users_have_it(stored, size, dtype, seed):
    random = np.random.default_rng(seed)
    x, ids = random.integers(9, size=(2, size)).astype(dtype).T, random.integers(3, size=size)
    for results in (stored({"x": x, "ids": ids}), stored(x=x, ids=ids.tolist()), stored(ids, x)):
        np.testing.assert_array_equal(results["y"], stored_model(x, ids))
    assert stored.inputs == {"ids": ((None,), np.int32), "x": ((None, 2), np.float32)}


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"x": [[1, 2]]}, ValueError, r"takes the inputs \['ids', 'x'\]"),
        ({"x": [[1, 2]], "ids": [0], "z": 1}, ValueError, "'z'"),
        ({"x": [1, 2], "ids": [0]}, ValueError, r"'x' must be float32\[batch, 2\], but has shape"),
        ({"x": [[1, 2]], "ids": [0, 1]}, ValueError, "same batch size"),
        ({"x": [[1, 2]], "ids": [0.5]}, ValueError, "'ids'.*cannot hold"),
        ({"x": [[1, 2]], "ids": [2**40]}, ValueError, "'ids'.*does not fit"),
        ({"x": [["a", "b"]], "ids": [0]}, TypeError, "'x'.*Expected numbers"),
        ({"x": [[1j, 2]], "ids": [0]}, TypeError, "'x'.*complex"),
    ],
)
def test_wrong_inputs_are_named(stored, inputs, error, message):
    with pytest.raises(error, match=message):
        stored(inputs)


@given(st.sampled_from(["model.json", "model.ipu_bin"]), st.floats(0, 0.99), st.booleans())
def test_a_truncated_or_changed_file_is_refused(tmp_path, name, place, truncate):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    data = bytearray((FIXTURE / name).read_bytes())
    position = int(place * len(data))
    data[position] ^= 1
    (tmp_path / name).write_bytes(data[:position] if truncate else data)
    with pytest.raises(errors.InvalidArgumentError, match=f"{name} is damaged"):
        load_exported(tmp_path)


def test_format_2_loads_with_its_checks():
    run = load_exported(FIXTURE.with_name("export_format_2"))
    np.testing.assert_array_equal(run(x=[[2, 3]], ids=[1])["y"], stored_model([[2, 3]], [1]))
    with pytest.raises(errors.InvalidArgumentError, match="id 3 is outside the table 'table'"):
        run(x=[[2, 3]], ids=[3])


def test_an_export_outlives_jaxs_own_container(monkeypatch):
    def expired(_):
        raise ValueError("Too old.")

    monkeypatch.setattr(jax.export, "deserialize", expired)
    with pytest.warns(UserWarning, match="bare StableHLO"):
        run = load_exported(FIXTURE)
    np.testing.assert_array_equal(run(x=[[2, 3]], ids=[1])["y"], stored_model([[2, 3]], [1]))


def test_a_newer_or_missing_export_says_so(tmp_path):
    with pytest.raises(errors.NotFoundError, match="not an export"):
        load_exported(tmp_path)
    (tmp_path / "model.ipu_bin").touch()
    with pytest.raises(errors.NotFoundError, match=r"no .*model\.json"):
        load_exported(tmp_path)
    (tmp_path / "model.json").write_text('{"format": 5}')
    with pytest.raises(errors.InvalidArgumentError, match=r"format 5.*Upgrade"):
        load_exported(tmp_path)


def test_a_dot_in_a_name_does_not_lead_to_another_export():
    assert load_exported(FIXTURE / "model").inputs == load_exported(FIXTURE / "model.json").inputs
    with pytest.raises(errors.NotFoundError, match=r"model\.v2"):
        load_exported(FIXTURE / "model.v2")


def saving_in(folder, ipus=1):
    utils.set_serialization_options(ipu_options(ipus, 1), folder).configure_ipu_system()


def test_a_saved_program_runs_in_a_new_process(tmp_path):
    def program(x, pair, label):
        w = ipu_ops.get_variable("w", initializer=ROWS[:4].astype("f4"))
        y = x @ w + pair["b"] + jax.random.uniform(ipu_ops.next_rng_key())
        w.assign(2 * w)
        return y, pair["a"] + len(label)

    inputs = [ROWS, {"b": [1.0, 2, 3, 4], "a": np.ones(2, jnp.bfloat16)}, "static"]
    saving_in(tmp_path / "programs", ipus=2)
    for _ in range(2):  # An equal program replaces the earlier one, and its weights.
        expected = ipu_ops.compile(program, inputs)
    utils.export_inputs_to_file(inputs, tmp_path / "inputs.data")

    command = "run", "programs", "--inputs", "inputs.data", "--output", "out.data"
    run = [sys.executable, "-m", "ipu_estimator", *command]
    shown = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "arr_1: bfloat16[2] [7 7]" in shown.stdout, shown.stderr
    results = json.loads((tmp_path / "out.data").read_text())
    np.testing.assert_allclose(results["arr_0"], expected[0], 1e-5, 1e-5)
    assert results["arr_1"] == [7, 7]


def test_a_saved_program_leaves_those_of_other_runs(tmp_path, monkeypatch):
    saving_in(tmp_path)
    w = ipu_ops.get_variable("w", initializer=0.0)
    for values in [1.0], [1.0, 2.0, 3.0]:
        monkeypatch.setattr(programs, "_written", {})  # As in a new process.
        for value in values:
            w.assign(value)
            ipu_ops.compile(lambda x: w * x, [1.0])
    assert sorted(load_exported(path)(1.0)[0] for path in tmp_path.glob("*.json")) == [1, 3]


def test_programs_that_could_not_be_reproduced_run_with_a_warning(tmp_path):
    saving_in(tmp_path, ipus=2)
    with pytest.warns(UserWarning, match="not saved.*2 replicas"):
        assert ipu_ops.compile(ipu_ops.cross_replica_sum, [1.0]) == [2]
    with pytest.warns(UserWarning, match="not saved.*outfeed"):
        ipu_ops.compile(ipu_ops.IPUOutfeedQueue().enqueue, [1.0])
    assert not list(tmp_path.iterdir())


def test_the_command_takes_arrays_by_name_and_never_unpickles(tmp_path, capsys):
    inputs, output = tmp_path / "x.npz", tmp_path / "y.npz"
    command = ["run", str(FIXTURE), "--inputs", str(inputs), "--output", str(output)]
    np.savez(inputs, x=[[2.0, 3.0]], ids=[1])
    assert cli.main(command) == 0
    with np.load(output) as results:
        np.testing.assert_array_equal(results["y"], stored_model([[2, 3]], [1]))

    np.savez(inputs, x=np.array([[2.0, 3.0]], object), ids=[1])
    with pytest.raises(SystemExit):
        cli.main(command)
    assert "not a whole .npz file of numeric arrays" in capsys.readouterr().err


def test_the_receiver_may_leave_the_batch_open_but_not_add_labels(tmp_path):
    model = estimator(model_of(lambda x: layers.Dense(1)(x)), tmp_path)
    model.train(batches(ROWS, 2), steps=1)
    with pytest.raises(ValueError, match="features alone"):
        model.export_saved_model(tmp_path / "out", lambda: (ROWS, ROWS))
    batch = None if jax.__version_info__ < (0, 11) else 1  # Later, JAX itself refuses `None`.
    model.export_saved_model(tmp_path / "out", lambda: jax.ShapeDtypeStruct((batch, 4), "f4"))
    assert_matches_predict(load_exported(tmp_path / "out"), model, ROWS)


def test_a_model_that_branches_on_its_batch_size_keeps_that_size(tmp_path):
    def model_fn(features, mode):
        return summing(features * (2 if features.shape[0] == 4 else 3), mode)

    model = estimator(model_fn, tmp_path).train(lambda: [np.zeros(4)])
    with pytest.warns(UserWarning, match="for 4 examples depend on that number"):
        folder = model.export_saved_model(tmp_path / "export", lambda: np.ones(4))
    assert load_exported(folder)(np.ones(4)).tolist() == [2] * 4


@pytest.mark.parametrize("size_of", [len, lambda x: x.shape[0]])
def test_a_model_with_a_branch_for_one_example_keeps_its_size(tmp_path, size_of):
    def model_fn(features, mode):
        return summing(features * (2 if size_of(features) == 1 else 3), mode)

    model = estimator(model_fn, tmp_path).train(lambda: [np.zeros(4)])
    with pytest.warns(UserWarning, match="takes no other size"):
        exported = load_exported(model.export_saved_model(tmp_path / "export", lambda: np.ones(4)))
    assert exported(np.ones(4)).tolist() == [3] * 4
    with pytest.raises(ValueError, match=r"must be float32\[4\]"):
        exported(np.ones(1))


def test_a_model_whose_ids_start_at_one_takes_any_batch_size(tmp_path):
    def model_fn(features, mode):
        found = ipu_ops.nn.embedding_lookup(jnp.array([[5.0], [6.0], [7.0]]), features - 1)
        return summing(found.reshape(len(features)), mode)

    ids = np.array([3, 1, 2, 2, 3])
    model = estimator(model_fn, tmp_path).train(lambda: [ids[:1]])
    with pytest.warns(UserWarning, match="cut and padded"):
        exported = load_exported(model.export_saved_model(tmp_path / "export", lambda: ids[:2]))
    assert exported(ids).tolist() == [7 + found for found in (7, 5, 6, 6, 7)]
