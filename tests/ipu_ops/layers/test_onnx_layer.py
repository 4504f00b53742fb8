import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest
from estimator_support import estimator
from onnx import numpy_helper
from onnx_support import reference
from support import configure

import ipu_ops
from ipu_estimator import EstimatorSpec, ModeKeys
from ipu_ops import errors
from ipu_ops.layers import Onnx


def parse(text, opset=15, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in initializers.items())
    return model


def roles(layer):
    return {variable.name: variable.trainable for variable in layer.variables}


LOOKUP = parse(
    """(int64[N] ids, float[N, 2] x, float[3, 2] table) => (float[N, 2] y, int64[1] n) {
        rows = Gather(table, ids) y = Mul(rows, x) n = Shape(ids)
    }""",
    table=np.float32([[1, 2], [3, 4], [5, 6]]),
)
IDS, X = [2, 0], [[1, 2], [3, 4]]


@pytest.mark.parametrize("wrap", [lambda fn: fn, ipu_ops.function], ids=["host", "device"])
@pytest.mark.parametrize("convert", [list, np.array, np.float64, jnp.asarray])
def test_inputs_as_users_have_them(wrap, convert):
    layer = Onnx(LOOKUP)
    results = wrap(lambda: layer(convert(IDS), x=convert(X)))()
    assert {k: (v.dtype.name, v.tolist()) for k, v in results.items()} == {
        "y": ("float32", [[5, 12], [3, 8]]),
        "n": ("int64", [2]),
    }
    assert roles(layer) == {"onnx/table": True}


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((IDS, X, X), {}, TypeError, r"takes the inputs \['ids', 'x'\], but got 3"),
        ((IDS,), {}, TypeError, r"did not get \['x'\]"),
        ((IDS, X), {"table": X}, TypeError, r"unknown \['table'\]"),
        ((IDS, X), {"x": X}, TypeError, "both by position and by name"),
        ((IDS, IDS), {}, ValueError, r"'x' must have shape \[N, 2\], but has \[2\]"),
        ((IDS, [[1, 2, 3]]), {}, ValueError, r"but has \[1, 3\]"),
        ((["a"], X), {}, TypeError, "'ids' must be int64"),
        (([0.5], X), {}, ValueError, "'ids'.*cannot hold the value 0.5"),
    ],
)
def test_bad_inputs(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        Onnx(LOOKUP)(*args, **kwargs)


def test_what_cannot_run_is_refused_at_construction():
    with pytest.raises(errors.UnimplementedError, match="Mystery"):
        Onnx(parse("(float x) => (y) { y = Mystery(x) }"))
    with pytest.raises(errors.UnimplementedError, match="'x' is not a tensor"):
        Onnx(parse("(seq(float) x) => (y) { y = Identity(x) }"))


def test_numpy_inputs_are_traced_unless_they_decide_a_shape():
    layer = Onnx(parse("(float[4] x, int64[2] s) => (y) { a = Sin(x) y = Reshape(a, s) }"))
    x = np.arange(4.0)
    assert "sin" in str(jax.make_jaxpr(lambda: layer(x, [2, -1]))())
    np.testing.assert_allclose(layer(x, jnp.array([2, 2])), np.sin(x).reshape(2, 2), rtol=1e-6)
    with pytest.raises(errors.UnimplementedError, match="'s' computed at run time"):
        ipu_ops.function(layer)(x, np.array([2, 2]))


@pytest.mark.parametrize("opset", [11, 15])
def test_only_weights_become_variables(opset):
    text = """(float[2] x) => (y) <float low = {0}, float w = {2}, float inner = {3},
        float[1] size = {2}, float unused = {1}, bool c = {1}> {
        shape = Cast<to = 7>(size) a = Reshape(x, shape) copy = Identity(low) b = Clip(a, copy)
        y = If(c) <then_branch = t () => (p) { p = Mul(b, inner) },
                   else_branch = e () => (q) { q = Mul(b, w) }>
    }"""
    layer = Onnx(parse(text, opset), name="net")
    assert layer([-1, 2]).tolist() == [0, 6]
    assert roles(layer) == {"net/w": True, "net/inner": True}


@pytest.mark.parametrize(
    "nodes",
    [
        """"", h = RNN<hidden_size = 1>(x, w, w) y = Resize(h, "", scales)""",
        """h = Mul(x, w) y = Reshape(h, s) s = If(c) <
            then_branch = t () => (p) { p = Shape(h) }, else_branch = e () => (q) { q = Shape(x) }>
        """,
    ],
    ids=["skipped output and input", "shape read in a branch"],
)
def test_a_weight_is_not_taken_to_decide_a_shape(nodes):
    constants = "float[1, 1, 1] w = {2}, float[3] scales = {1, 1, 2}, bool c = {1}"
    layer = Onnx(parse(f"(float[1, 1, 1] x) => (y) <{constants}> {{ {nodes} }}"))
    layer([[[1]]])
    assert roles(layer) == {"onnx/w": True}


def test_the_state_of_a_loop_may_decide_a_shape():
    text = """(float[4] x, int64[1] start) => (end, sums)
        <int64 n = {3}, int64[1] zero = {0}, int64[1] one = {1}> {
        end, sums = Loop(n, "", start) <body = b (i, go, k) => (go, e, z) {
            e = Add(k, one) part = Slice(x, zero, e) z = ReduceSum<keepdims = 0>(part)
        }>
    }"""
    results = Onnx(parse(text))([1, 2, 3, 4], [1])
    assert {k: v.tolist() for k, v in results.items()} == {"end": [4], "sums": [3, 6, 10]}


def test_a_layer_shares_its_weights_between_calls_and_two_layers_do_not():
    model = parse("(float x) => (y) <float w = {3}> { y = Mul(x, w) }")

    def step():
        first, second = Onnx(model), Onnx(model)
        y = second(first(first(1.0)))
        return ipu_ops.gradients(y, first.trainable_variables + second.trainable_variables)

    assert ipu_ops.function(step)() == [18, 9]


def test_weights_of_a_loop_body_are_trained():
    text = """(float x) => (y) <float w = {2}, int64 n = {3}, bool c = {1}> {
        y = Loop(n, c, x) <body = b (i, go, v) => (go, u) { u = Mul(v, w) }>
    }"""
    layer = Onnx(parse(text))
    assert ipu_ops.function(lambda: ipu_ops.gradients(layer(1.0), layer.variables))() == [12]


RNG = np.random.default_rng(0)
SHAPES = {"/conv/k": (3, 1, 3, 3), "bn.scale": 3, "bn.bias": 3, "onnx::Gemm_7": (12, 2), "b": 2}
WEIGHTS = {name: RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
STATISTICS = {"mean": np.float32([0.1, 0.2, 0.3]), "var": np.float32([1, 2, 3])}
IMAGES, TARGETS = RNG.normal(size=(8, 1, 4, 4)).astype("f4"), RNG.normal(size=(8, 2)).astype("f4")


def network(values, batch_statistics):
    outputs = "n, new_mean, new_var" if batch_statistics else "n"
    text = f"""(float[N, 1, 4, 4] x) => (float[N, 2] y) {{
        c = Conv(x, "/conv/k")
        {outputs} = BatchNormalization<training_mode = {batch_statistics:d}>(
            c, "bn.scale", "bn.bias", mean, var)
        t = Tanh(n) f = Flatten(t) y = Gemm(f, "onnx::Gemm_7", b)
    }}"""
    return parse(text, **values)


def plain_loss(weights, statistics, x, targets, batch_statistics):
    c = jax.lax.conv(x, weights["/conv/k"], (1, 1), "VALID").transpose(0, 2, 3, 1)
    used = statistics
    if batch_statistics:
        used = {"mean": c.mean((0, 1, 2)), "var": c.var((0, 1, 2))}
        statistics = {k: 0.9 * statistics[k] + 0.1 * used[k] for k in used}
    n = (c - used["mean"]) / jnp.sqrt(used["var"] + 1e-5) * weights["bn.scale"] + weights["bn.bias"]
    y = jnp.tanh(n).transpose(0, 3, 1, 2).reshape(-1, 12) @ weights["onnx::Gemm_7"] + weights["b"]
    return jnp.mean((y - targets) ** 2), statistics


def plain_loop(steps, batch_statistics):
    """Two replicas take alternate batches of two. The statistics are the mean of theirs."""
    weights, statistics = WEIGHTS, STATISTICS
    gradient = jax.jit(jax.grad(plain_loss, has_aux=True), static_argnums=4)
    for step in range(steps):
        rows = (slice(start % 8, start % 8 + 2) for start in (4 * step, 4 * step + 2))
        (first, ours), (second, theirs) = [
            gradient(weights, statistics, IMAGES[i], TARGETS[i], batch_statistics) for i in rows
        ]
        statistics = jax.tree.map(lambda a, b: (a + b) / 2, ours, theirs)
        weights = jax.tree.map(lambda w, a, b: w - 0.05 * (a + b) / 2, weights, first, second)
    return weights | statistics


def test_statistics_are_stored_only_in_training():
    layer = Onnx(network(WEIGHTS | STATISTICS, True), name="net")
    layer(IMAGES)
    assert [name for name, trains in roles(layer).items() if not trains] == ["net/mean", "net/var"]
    np.testing.assert_array_equal(layer.variables[-1], STATISTICS["var"])
    layer(IMAGES, training=True)
    wanted = plain_loss(WEIGHTS, STATISTICS, IMAGES, TARGETS, True)[1]
    np.testing.assert_allclose(layer.variables[-1], wanted["var"], rtol=1e-5)


def test_replicas_keep_equal_statistics():
    configure(2)
    layer = Onnx(network(WEIGHTS | STATISTICS, True))

    def step(images):
        layer(images[ipu_ops.replication_index()], training=True)
        return ipu_ops.all_gather(layer.variables[-2], 2)

    (means,) = ipu_ops.compile(step, [IMAGES.reshape(2, 4, 1, 4, 4)])
    wanted = plain_loss(WEIGHTS, STATISTICS, IMAGES, TARGETS, True)[1]["mean"]
    np.testing.assert_allclose(means, [wanted, wanted], rtol=1e-5)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_frozen_layer_runs_as_for_inference(is_built):
    layer = Onnx(network(WEIGHTS | STATISTICS, True))
    if is_built:
        layer(IMAGES)
    layer.trainable = False
    (wanted,) = reference(network(WEIGHTS | STATISTICS, False), {"x": IMAGES})
    np.testing.assert_allclose(layer(IMAGES, training=True), wanted, atol=1e-5)
    np.testing.assert_array_equal(layer.variables[-1], STATISTICS["var"])
    assert not layer.trainable_variables
    layer.trainable = True
    assert len(layer.trainable_variables) == len(WEIGHTS)


def test_training_refuses_statistics_that_it_cannot_store():
    text = """(float[N, 1] x) => (y) <float[1] one = {1}, float[1] m = {0}, float[1] v = {1}> {
        copy = Identity(m) y, a, b = BatchNormalization<training_mode = 1>(x, one, one, copy, v)
    }"""
    with pytest.raises(errors.UnimplementedError, match="statistic 'm'"):
        Onnx(parse(text))([[1], [2]], training=True)


HASH = parse(
    """(int64[N] ids, double[N] time) => (int64[N] hash, double[N] y)
    <int64 factor = {2654435761}, int64 prime = {1000000007}, double w = {0.1}> {
        product = Mul(ids, factor) hash = Mod(product, prime) y = Mul(time, w)
    }"""
)


@pytest.mark.parametrize("wrap", [lambda fn: fn, ipu_ops.function], ids=["host", "device"])
def test_it_computes_in_the_declared_types(wrap):
    given = {"ids": np.array([3, 2**30 + 7]), "time": np.array([1.7e9 + 0.25, 1.7e9 + 1])}
    results = wrap(Onnx(HASH))(**given)
    for name, wanted in zip(("hash", "y"), reference(HASH, given), strict=True):
        np.testing.assert_array_equal(np.asarray(results[name]), wanted, strict=True)
    assert not jax.config.jax_enable_x64


def test_double_weights_get_double_gradients():
    layer, time = Onnx(HASH), np.array([1.7e9 + 0.25, 1.7e9 + 1])
    step = ipu_ops.function(lambda t: ipu_ops.gradients(layer([1, 2], t)["y"], layer.variables))
    assert step(time) == [time.sum()]


def test_an_input_does_not_wrap():
    layer = ipu_ops.function(Onnx(parse("(int32[N] x) => (y) { y = Neg(x) }")))
    with pytest.raises(errors.InvalidArgumentError, match=f"'x'.*cannot hold {2**32 + 1}"):
        layer(np.array([1, 2**32 + 1]))


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_an_estimator_fine_tunes_resumes_and_predicts(tmp_path, batch_statistics):
    path = tmp_path / "mon modèle.onnx"
    onnx.save(network(WEIGHTS | STATISTICS, batch_statistics), path)

    def model_fn(features, labels, mode):
        y = Onnx(path)(features, training=mode == ModeKeys.TRAIN)
        if mode == ModeKeys.PREDICT:
            return EstimatorSpec(mode, predictions=y)
        loss = jnp.mean((y - labels) ** 2)
        optimizer = ipu_ops.optimizers.CrossReplicaOptimizer(optax.sgd(0.05))
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    def input_fn():
        return ipu_ops.Dataset.from_tensor_slices((IMAGES, TARGETS)).batch(2).repeat()

    for steps in (2, 4):
        model = estimator(model_fn, tmp_path / "run", loop=2, replicas=2)
        model.train(input_fn, max_steps=steps)
    trained = {name: model.get_variable_value(f"onnx/{name}") for name in WEIGHTS | STATISTICS}
    for name, wanted in plain_loop(4, batch_statistics).items():
        np.testing.assert_allclose(trained[name], wanted, atol=1e-5, err_msg=name)

    predicted = list(model.predict(lambda: ipu_ops.Dataset.from_tensor_slices(IMAGES).batch(4)))
    tuned = network(trained, batch_statistics)
    wanted = [reference(tuned, {"x": batch})[0] for batch in np.split(IMAGES, 2)]
    np.testing.assert_allclose(predicted, np.concatenate(wanted), atol=1e-4)


@pytest.mark.parametrize(("setting", "wanted"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
@pytest.mark.parametrize("op", ["MatMul", "Conv"])
def test_products_and_their_gradients_are_exact_unless_jax_is_told_otherwise(op, setting, wanted):
    layer = Onnx(parse(f"(float[2, 2, 2] x) => (float[A, B, C] y) {{ y = {op}(x, x) }}"))
    with jax.default_matmul_precision(setting):
        program = jax.make_jaxpr(jax.grad(lambda x: layer(x).sum()))(jnp.ones((2, 2, 2)))
    precisions = [eqn.params["precision"] for eqn in program.eqns if "precision" in eqn.params]
    assert precisions == [(jax.lax.Precision[wanted],) * 2] * 3


def test_the_other_layers_need_no_onnx():
    script = """if True:
        import sys
        sys.modules["onnx"] = None
        from ipu_ops.layers import *
        print(Dense.__name__)
        from ipu_ops.layers import Onnx
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "Dense\n"
    assert "need the `onnx` extra" in result.stderr
