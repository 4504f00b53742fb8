"""One network, written with each library, trains to the weights of a plain JAX loop."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import nnx
from support import ipu_options

from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    RunConfig,
)
from ipu_ops import OptimizerFunctionOutput, layers
from ipu_ops.optimizers import CrossReplicaOptimizer

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 12, 2, 3)).astype("f")  # Twelve batches of two examples.
SHAPES = {"kernel": (3, 4), "bias": (4,), "scale": (4,), "offset": (4,), "out": (4, 3)}
INITIAL = {
    block: {name: RANDOM.normal(size=shape).astype("f") for name, shape in SHAPES.items()}
    for block in ("first", "second")
}
OPTIMIZER, BATCHES_IN_AN_UPDATE, EPSILON = optax.sgd(0.05, momentum=0.9), 4, 1e-3


def plain_block(w, x):
    """The network is two of these: a dense layer, layer norm, tanh and a projection."""
    x = jax.nn.standardize(x @ w["kernel"] + w["bias"], epsilon=EPSILON)
    return jnp.tanh(x * w["scale"] + w["offset"]) @ w["out"]


@functools.cache
def train_in_plain_loop():
    def loss(weights, x, y):
        return jnp.mean((plain_block(weights["second"], plain_block(weights["first"], x)) - y) ** 2)

    @jax.jit
    def update(weights, state, x, y):
        updates, state = OPTIMIZER.update(jax.grad(loss)(weights, x, y), state)
        return optax.apply_updates(weights, updates), state

    weights, state = INITIAL, OPTIMIZER.init(INITIAL)
    for x, y in zip(*(a.reshape(-1, 2 * BATCHES_IN_AN_UPDATE, 3) for a in (X, Y)), strict=True):
        weights, state = update(weights, state, x, y)
    return weights


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm(EPSILON, name="norm")(nn.Dense(4, name="hidden")(x))
        return nn.Dense(3, use_bias=False, name="out")(jnp.tanh(x))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(3, 4, rngs=rngs)
        self.norm = nnx.LayerNorm(4, epsilon=EPSILON, rngs=rngs)
        self.out = nnx.Linear(4, 3, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.out(jnp.tanh(self.norm(self.hidden(x))))


class EquinoxBlock(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.LayerNorm
    out: eqx.nn.Linear

    def __init__(self, key):
        self.hidden, self.norm = eqx.nn.Linear(3, 4, key=key), eqx.nn.LayerNorm(4, EPSILON)
        self.out = eqx.nn.Linear(4, 3, use_bias=False, key=key)

    def __call__(self, x):
        return self.out(jnp.tanh(self.norm(self.hidden(x))))


def keras_block():
    hidden = keras.layers.Dense(4, name="hidden")
    norm = keras.layers.LayerNormalization(epsilon=EPSILON, name="norm")
    out = keras.layers.Dense(3, use_bias=False, name="out")
    return keras.Sequential([hidden, norm, keras.layers.Activation("tanh"), out])


# Each library's layer, and its names for a matrix, a norm's scale and a norm's offset.
LIBRARIES = {
    "linen": (functools.partial(layers.Flax, LinenBlock()), "kernel", "scale", "bias"),
    "nnx": (functools.partial(layers.Flax, lambda r: NnxBlock(r)), "kernel", "scale", "bias"),
    "equinox": (
        functools.partial(layers.Equinox, lambda k: EquinoxBlock(k)),
        "weight",
        "weight",
        "bias",
    ),
    "keras": (functools.partial(layers.Keras, keras_block), "kernel", "gamma", "beta"),
}


def by_path(library, weights):
    _, matrix, scale, offset = LIBRARIES[library]
    paths = f"hidden/{matrix}", "hidden/bias", f"norm/{scale}", f"norm/{offset}", f"out/{matrix}"
    arrays = [weights[name].T if library == "equinox" else weights[name] for name in SHAPES]
    return dict(zip(paths, arrays, strict=True))


def on_replicas(block, directory):
    def model_fn(features, labels, mode):
        loss = jnp.mean((block("second", block("first", features)) - labels) ** 2)
        train_op = CrossReplicaOptimizer(OPTIMIZER).minimize(loss)
        return EstimatorSpec(mode, loss=loss, train_op=train_op)

    layout = IPURunConfig(3, ipu_options(4, devices=2), num_replicas=4)
    return IPUEstimator(model_fn, directory, RunConfig(layout))


def as_a_pipeline(block, directory):
    def model_fn(mode):
        return IPUPipelineEstimatorSpec(
            mode,
            computational_stages=[
                lambda x, y: (block("first", x), y),
                lambda x, y: jnp.mean((block("second", x) - y) ** 2) / BATCHES_IN_AN_UPDATE,
            ],
            gradient_accumulation_count=BATCHES_IN_AN_UPDATE,
            optimizer_function=lambda loss: OptimizerFunctionOutput(OPTIMIZER, loss),
        )

    layout = IPURunConfig(12, ipu_options(2, devices=2), num_shards=2)
    return IPUPipelineEstimator(model_fn, directory, RunConfig(layout))


@pytest.mark.parametrize("make_estimator", [on_replicas, as_a_pipeline])
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_trains_to_the_same_weights(tmp_path, library, make_estimator):
    def block(name, x):
        return LIBRARIES[library][0](name, variables=by_path(library, INITIAL[name]))(x)

    trained = make_estimator(block, tmp_path).train(lambda: list(zip(X, Y, strict=True)))
    for name, weights in train_in_plain_loop().items():
        for path, expected in by_path(library, weights).items():
            actual = trained.get_variable_value(f"{name}/{path}")
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
