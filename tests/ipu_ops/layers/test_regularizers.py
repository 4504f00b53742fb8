"""Regularizers and constraints."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import ipu_options

import ipu_ops
from ipu_estimator import IPUPipelineEstimator, IPUPipelineEstimatorSpec, IPURunConfig, RunConfig
from ipu_ops import layers
from ipu_ops.layers import constraints, regularizers
from ipu_ops.losses import get_regularization_loss
from ipu_ops.optimizers import SGD

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 2, 2, 2)).astype("f")
ONE = np.ones((1, 1), "f")
CASES = {
    "Dense": ((2,), X[:, 0, 0], ["kernel", "bias"]),
    "Conv2D": ((2, 1), X, ["kernel", "bias"]),
    "Embedding": ((4, 2), np.int32([[0], [2], [2]]), ["embeddings"]),
    "LayerNormalization": ((), X[:, 0], ["gamma", "beta"]),
    "BatchNormalization": ((), X[:, 0], ["gamma", "beta"]),
    "LSTM": ((1,), X[:, 0], ["kernel", "recurrent", "bias"]),
    "GRU": ((1,), X[:, 0], ["kernel", "recurrent", "bias"]),
}


@pytest.mark.parametrize("kind", CASES)
def test_losses_and_a_constrained_step_are_those_of_keras(kind):
    args, x, weights = CASES[kind]
    options = {"activity_regularizer": "l2"}
    for weight, penalty, limit in zip(
        weights, ("l1", "l2", "l1"), ("unit_norm", "non_neg", "MaxNorm"), strict=False
    ):
        options |= {f"{weight}_regularizer": penalty, f"{weight}_constraint": limit}
    zeros = {f"{weight}_initializer": "zeros" for weight in weights}
    theirs = keras.Sequential([getattr(keras.layers, kind)(*args, **options, **zeros)])
    theirs.build(x.shape)
    rng = np.random.default_rng(1)
    values = {w.name: rng.uniform(-2, 2, w.shape).astype("f") for w in theirs.trainable_weights}
    moving = {w.name: w.numpy() for w in theirs.non_trainable_weights}
    layer = getattr(layers, kind)(*args, **options, variables=values | moving)

    @jax.jit
    @jax.value_and_grad
    def keras_loss(arrays):
        state = [v.value for v in theirs.non_trainable_variables]
        y, _, losses = theirs.stateless_call(arrays, state, x, return_losses=True)
        return y.mean() + 10 * sum(losses)

    def step():
        loss = layer(x).mean() + 10 * sum(layer.losses)
        SGD(0.5).minimize(loss)
        return loss

    expected, grads = keras_loss(list(values.values()))
    assert_allclose(ipu_ops.compile(step)[0], expected, rtol=1e-5)
    found = {v.name.partition("/")[2]: v.numpy() for v in layer.variables}
    for weight, grad in zip(theirs.trainable_weights, grads, strict=True):
        updated = weight.constraint(values[weight.name] - 0.5 * grad)
        assert_allclose(found[weight.name], updated, atol=1e-5)


def test_the_makers_take_keras_arguments():
    pairs = [
        (regularizers.l1_l2(0.3, 0.7), keras.regularizers.L1L2(0.3, 0.7)),
        (constraints.max_norm(1, (0, 1, 2)), keras.constraints.MaxNorm(1, (0, 1, 2))),
        (constraints.min_max_norm(1, 1.5, 0.5, 1), keras.constraints.MinMaxNorm(1, 1.5, 0.5, 1)),
    ]
    for ours, theirs in pairs:
        assert_allclose(jax.jit(ours)(X), jax.jit(theirs)(X), rtol=1e-5)
    assert jax.grad(regularizers.l1())(0.0) == 0


def scale(name="net", weight=2.0, **options):
    """Returns a layer that multiplies by `weight`, and has the penalty `weight**2`."""
    options = {"kernel_regularizer": regularizers.l2(1), **options}
    return layers.Dense(1, use_bias=False, name=name, variables={"kernel": [[weight]]}, **options)


class Sows(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "size", 1000 * x)
        return x


def test_the_total_counts_a_weight_once_and_each_calls_outputs():
    def program():
        twice = scale("a", activity_regularizer=regularizers.l1(10))
        twice(twice(ONE))
        layers.Flax(Sows(), "b")(ONE)
        scale("c", trainable=False)(ONE)
        return [get_regularization_loss(scope) for scope in (None, None, "a", "c")]

    assert ipu_ops.compile(program) == [1064, 1064, 4 + 20 + 40, 0]


def test_each_step_of_one_function_has_its_own_total():
    layer = scale(activity_regularizer=regularizers.l1(1))

    def step():
        layer(ONE)
        SGD(0.1).minimize(loss := get_regularization_loss())
        return loss

    found = ipu_ops.compile(lambda: [step(), step(), ipu_ops.repeat(1, lambda _: step(), [0.0])])
    assert_allclose(np.hstack(found), [4 + 2, 2.25 + 1.5, 1.21 + 1.1], rtol=1e-6)
    assert layer.variables[0].numpy() == pytest.approx(0.78)


def test_a_forgotten_penalty_is_refused_but_one_reading_covers_all_calls():
    layer = scale()
    with pytest.raises(ValueError, match=r"regularizer of 'net/kernel'.*get_regularization_loss"):
        ipu_ops.compile(lambda: SGD().minimize(layer(ONE)))

    def step():
        loss = layer(layer(ONE)).sum() + sum(layer.losses)
        layer(ONE)
        SGD(0.1).minimize(loss)

    ipu_ops.compile(step)
    assert layer.losses == [pytest.approx(1.2**2)]


@pytest.mark.parametrize(
    "around",
    [jax.checkpoint, jax.vmap, lambda fn: lambda x: ipu_ops.repeat(2, fn, [x])],
    ids=["checkpoint", "vmap", "repeat"],
)
def test_a_weights_penalty_outlives_a_transformation_but_an_outputs_does_not(around):
    def program(**options):
        layer = scale(**options)
        around(lambda x: layer(x))(jnp.asarray(ONE))
        return ipu_ops.gradients(get_regularization_loss(), layer.variables)

    assert ipu_ops.compile(program) == [4]
    with pytest.raises(ValueError, match="cannot reach the activity regularizer"):
        ipu_ops.compile(lambda: program(activity_regularizer="l1"))


@pytest.mark.parametrize(("devices", "in_stage"), [(1, True), (2, True), (2, False)])
def test_a_pipeline_adds_the_losses_of_all_its_stages(tmp_path, devices, in_stage):
    def added(loss, is_here):
        return loss + get_regularization_loss() if is_here else loss

    def model_fn(mode):
        first = scale("first", 2.0, activity_regularizer=regularizers.l1(1))
        last = scale("last", 3.0, kernel_constraint="non_neg")
        return IPUPipelineEstimatorSpec(
            mode,
            [lambda x: first(x), lambda x: added(last(x).sum(), in_stage or mode == "eval")],
            gradient_accumulation_count=4,
            eval_metrics_fn=lambda loss: {"loss": loss},
            optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(
                SGD(0.1), added(loss, not in_stage)
            ),
        )

    config = RunConfig(IPURunConfig(4, ipu_options(2, devices), num_shards=2))
    model = IPUPipelineEstimator(model_fn, tmp_path, config).train(lambda: [ONE] * 4)
    weights = [model.get_variable_value(f"{name}/kernel").item() for name in ("first", "last")]
    assert weights == pytest.approx([2 - 0.4 * (3 + 4 + 1), max(0, 3 - 0.4 * (2 + 6))])
    assert model.evaluate(lambda: [ONE] * 4)["loss"] == pytest.approx(1.2**2 + 1.2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.GRU(1, recurrent_constraint="l2"), "`recurrent_constraint`.*'max_norm'"),
        (lambda: layers.Dense(1, bias_regularizer=0.1), "`bias_regularizer` must be a function"),
        (lambda: layers.Dense(1, kernel_regularizer=regularizers.l2), r"needs `l2\(\)`"),
        (lambda: regularizers.l2(float("nan")), "finite"),
        (lambda: constraints.min_max_norm(2, 1), "min_value <= max_value"),
        (get_regularization_loss, "only in device code"),
    ],
)
def test_misuse_is_explained(make, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        make()
