"""A layer's `variables=`, and `trainable=` as a rule."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import ipu_ops
from ipu_estimator import EstimatorSpec
from ipu_ops import extend
from ipu_ops.layers import BatchNormalization, Dense, Flax
from ipu_ops.optimizers import SGD

X = np.random.default_rng(0).normal(size=(4, 2)).astype("f")
SHAPES = {"body/kernel": (2, 2), "head/kernel": (2, 1), "norm/scale": (2,), "norm/bias": (2,)}
SHAPES |= {"norm/mean": (2,), "norm/var": (2,)}
FLAT = {
    path: np.random.default_rng(seed).uniform(1, 2, shape).astype("f")
    for seed, (path, shape) in enumerate(SHAPES.items())
}
NESTED = {
    "params": {
        "body": {"kernel": FLAT["body/kernel"]},
        "head": {"kernel": FLAT["head/kernel"]},
        "norm": {"scale": FLAT["norm/scale"], "bias": FLAT["norm/bias"]},
    },
    "batch_stats": {"norm": {"mean": FLAT["norm/mean"], "var": FLAT["norm/var"]}},
}
HIDDEN = (X @ FLAT["body/kernel"] - FLAT["norm/mean"]) / np.sqrt(FLAT["norm/var"] + 1e-5)
Y = (HIDDEN * FLAT["norm/scale"] + FLAT["norm/bias"]) @ FLAT["head/kernel"]
ONES = {"use_bias": False, "kernel_init": nn.initializers.ones}


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        x = nn.BatchNorm(not training, name="norm")(nn.Dense(2, **ONES, name="body")(x))
        return nn.Dense(1, **ONES, name="head")(x)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = (nnx.Linear(2, n, **ONES, rngs=rngs) for n in (2, 1))
        self.norm, self.drop = nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(self.body(x)))


def trained_nnx():
    model = Nnx(nnx.Rngs(0))
    for path, value in FLAT.items():
        part, name = path.split("/")
        getattr(getattr(model, part), name)[...] = value
    return model


def factory(rngs):
    return Nnx(rngs)


def values(layer):
    return {v.name.partition("/")[2]: v.numpy() for v in layer.variables}


LAYERS = {
    "linen dict": lambda: Flax(Linen(), variables=NESTED),
    "linen flat": lambda: Flax(Linen(), variables=FLAT),
    "linen float64": lambda: Flax(Linen(), variables={k: x.astype("d") for k, x in FLAT.items()}),
    "linen boxed": lambda: Flax(
        Linen(), variables=jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), NESTED)
    ),
    "linen traced": lambda: Flax(Linen(), variables=jax.tree.map(lambda x: jnp.array(x) * 1, FLAT)),
    "nnx built": lambda: Flax(trained_nnx()),
    "nnx state": lambda: Flax(factory, variables=nnx.state(trained_nnx())),
    "nnx abstract": lambda: Flax(nnx.eval_shape(lambda: Nnx(nnx.Rngs(0))), variables=FLAT),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_the_layer_starts_from_the_given_values(make):
    assert_allclose(ipu_ops.compile(lambda x: make()(x, training=False), [X])[0], Y, rtol=1e-5)


def test_keras_layers_take_their_own_names_or_what_to_flax_gives():
    given = {"gamma": [2.0], "beta": [1.0], "moving_mean": [3.0], "moving_variance": [4.0]}
    first = BatchNormalization(epsilon=0, variables=given)
    assert first([[7]]) == 5
    assert BatchNormalization(epsilon=0, variables=first.to_flax())([[7]]) == 5


def test_none_leaves_a_part_to_its_initializer():
    layer = Flax(Linen(), variables=NESTED | {"params": NESTED["params"] | {"head": None}})
    layer(X)
    assert_array_equal(values(layer)["head/kernel"], 1)
    assert_array_equal(values(layer)["body/kernel"], FLAT["body/kernel"])


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        (FLAT | {"head/kernel": np.ones((1, 2))}, ValueError, r"head/kernel.*\(1, 2\).*Transpose"),
        (FLAT | {"pooler/w": X}, ValueError, "no variable for 'pooler/w'"),
        ({"params": NESTED["params"]}, ValueError, "lacks 'norm/mean', 'norm/var'.*None"),
        (
            {path.replace("body/", "body."): x for path, x in FLAT.items()},
            ValueError,
            "'body.kernel' meant to be 'body/kernel'",
        ),
        (FLAT | {"norm/var": "two"}, TypeError, "norm/var.*array of numbers"),
        (FLAT | {"norm/var": np.ones(2, complex)}, TypeError, "complex128.*float32"),
        (FLAT | {"norm/var": np.full(2, 1e300)}, ValueError, r"1e\+300.*float32 cannot hold"),
        ("model.safetensors", TypeError, "must be a dict"),
    ],
)
def test_values_that_do_not_fit_are_refused(variables, error, message):
    with pytest.raises(error, match=message):
        Flax(Linen(), variables=variables)(X)


def test_the_values_are_neither_constants_nor_read_before_they_are_needed():
    class Unread:
        shape, dtype, reads = (2, 1), np.dtype("f"), 0

        def __array__(self, dtype=None, copy=None):
            self.reads += 1
            return FLAT["head/kernel"]

    kernel = Unread()

    def model():
        return [Dense(1, use_bias=False, variables={"kernel": kernel})(jnp.ones((1, 2)))], None

    programs = [extend.Program(model, [], owner=model) for _ in range(2)]
    assert (kernel.reads, programs[0].constants) == (0, [])
    for program in programs:
        program()
    assert kernel.reads == 1


def test_a_checkpoint_wins_and_the_given_arrays_do_not_change(tmp_path):
    given = {"kernel": np.float32([[5]])}

    def model_fn(features, mode):
        loss = Dense(1, use_bias=False, name="net", variables=given)(features).sum()
        return EstimatorSpec(mode, loss=loss, train_op=SGD(1.0).minimize(loss))

    for expected in (4, 3):
        model = estimator(model_fn, tmp_path).train(lambda: [np.ones((1, 1), "f")])
        assert model.get_variable_value("net/kernel") == expected
    assert given["kernel"] == 5


@pytest.mark.parametrize("module", [Linen(), factory], ids=["linen", "nnx"])
def test_a_rule_chooses_the_weights_and_statistics_that_train(module):
    layer = Flax(module, variables=FLAT, trainable=lambda path: path.startswith("head/"))

    @ipu_ops.function
    def step():
        y = layer(X, training=True)
        SGD(0.1).minimize(jnp.sin(y).sum())
        return y

    def changed(old):
        return {path for path, value in values(layer).items() if (value != old[path]).any()}

    assert_allclose(step(), Y, rtol=1e-5)  # The frozen norm uses its moving statistics.
    assert changed(FLAT) == {"head/kernel"}
    before, layer.trainable = values(layer), lambda path: path.startswith("norm/")
    step()
    assert changed(before) == {path for path in FLAT if path.startswith("norm/")}


def test_a_rule_must_be_a_bool_or_a_function():
    with pytest.raises(TypeError, match="bool, or a function of a variable's path"):
        Flax(Linen(), trainable="head")


def test_an_onnx_layer_takes_values_and_a_rule_by_its_initializers_names():
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        line (float[N] x) => (float[N] y) <float w = {3}, float b = {1}>
        { h = Mul(x, w)  y = Add(h, b) }
    """)
    given = {"w": 5, "b": None}
    layer = ipu_ops.layers.Onnx(model, "net", variables=given, trainable=lambda path: path == "b")
    assert layer([1, 2]).tolist() == [6, 11]
    assert [variable.name for variable in layer.trainable_variables] == ["net/b"]
