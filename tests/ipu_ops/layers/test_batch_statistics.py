"""Batch normalization on replicas, and in layers that are frozen."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from support import ipu_options

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, RunConfig
from ipu_ops.layers import BatchNormalization, Flax
from ipu_ops.optimizers import SGD, CrossReplicaOptimizer

X = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("f") + np.arange(4)[:, None, None]
OPTIONS = {"momentum": 0.5, "epsilon": 0.1}


class LinenNorm(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.BatchNorm(not training, **OPTIONS)(x)


NORMS = {
    "keras": lambda: BatchNormalization(**OPTIONS),
    "linen": lambda: Flax(LinenNorm()),
    "nnx": lambda: Flax(lambda rngs: nnx.BatchNorm(2, **OPTIONS, rngs=rngs)),
}
every_norm = pytest.mark.parametrize("make", NORMS.values(), ids=NORMS)


def options(group, devices=1):
    config = ipu_options(4, devices)
    config.norms.experimental.distributed_batch_norm_replica_group_size = group
    return config


def configure(group, devices=1):
    options(group, devices).configure_ipu_system()


def statistics(layer):
    ends = "mean", "var", "variance"
    return [variable for variable in layer.variables if variable.name.endswith(ends)]


@every_norm
@pytest.mark.parametrize(("group", "devices"), [(1, 1), (2, 4), (4, 1)])
def test_a_group_normalizes_as_one_batch_and_all_replicas_keep_the_mean(make, group, devices):
    configure(group, devices)
    layer = make()

    def program(batches):
        x = batches[ipu_ops.replication_index()]
        y = layer(x, training=True)
        (gradient,) = ipu_ops.gradients(jnp.sin(y), x)
        return ipu_ops.all_gather([y, gradient, *statistics(layer)], 4)

    y, gradient, means, variances = ipu_ops.compile(program, [X])
    pooled = X.reshape(4 // group, 3 * group, 2)
    mean, variance = pooled.mean(1, keepdims=True), pooled.var(1, keepdims=True)
    unit = (pooled - mean) / np.sqrt(variance + 0.1)
    up = np.cos(unit)
    down = up - up.mean(1, keepdims=True) - unit * (up * unit).mean(1, keepdims=True)
    assert_allclose(y, unit.reshape(X.shape), atol=1e-4)
    assert_allclose(gradient, (down / np.sqrt(variance + 0.1)).reshape(X.shape), atol=1e-4)
    assert_allclose(means, np.tile(mean.mean(0) / 2, (4, 1)), atol=1e-4)
    assert_allclose(variances, np.tile((1 + variance.mean(0)) / 2, (4, 1)), atol=1e-4)


@every_norm
def test_a_group_pools_batches_of_different_sizes(tmp_path, make):
    def model_fn(features, mode):
        loss = jnp.sin(make()(features, training=True)).mean()
        return EstimatorSpec(mode, loss=loss, train_op=CrossReplicaOptimizer(SGD()).minimize(loss))

    config, batches = RunConfig(IPURunConfig(1, options(4), num_replicas=4)), [*X[:2], X[2, :1]]
    model = IPUEstimator(model_fn, tmp_path, config).train(lambda: batches)
    (name,) = [name for name in model.get_variable_names() if "var" in name]
    assert_allclose(model.get_variable_value(name), (1 + np.concatenate(batches).var(0)) / 2, 1e-5)


def test_a_group_pools_flaxs_masks():
    configure(4)
    layer, mask = Flax(nn.BatchNorm(False, momentum=0)), X[..., :1] > 1

    def program(batches, masks):
        index = ipu_ops.replication_index()
        return layer(batches[index], mask=masks[index])

    ipu_ops.compile(program, [X, mask])
    assert_allclose(statistics(layer)[0], X[mask[..., 0]].mean(0), rtol=1e-5)


def test_a_group_counts_as_one_batch_in_bessels_correction():
    configure(4)
    layer, images = BatchNormalization(momentum=0), X[:, :, None, None]
    ipu_ops.compile(lambda x: layer(x[ipu_ops.replication_index()], training=True), [images])
    assert_allclose(statistics(layer)[1], X.var((0, 1), ddof=1), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axis", "in_keras"),
    [
        ((4, 1), -1, 1.25),
        ((2, 2, 1), -1, 1.25),
        ((1, 2, 2, 1), -1, 5 / 3),
        ((1, 1, 2, 2), 1, 5 / 3),
        ((1, 2, 1, 2), 2, 1.25),
        ((2, 1, 2, 1), (1, 3), 1.25),
        ((1, 1, 2, 2, 1), -1, 5 / 3),
        ((1, 1, 1, 1), -1, 0),
    ],
)
def test_the_moving_variance_is_that_of_keras(shape, axis, in_keras):
    layer, x = BatchNormalization(axis, momentum=0), np.arange(np.prod(shape)).reshape(shape)
    ipu_ops.compile(lambda: layer(x, training=True))
    assert statistics(layer)[1].numpy().item() == pytest.approx(in_keras)


@every_norm
def test_a_frozen_layer_uses_its_moving_statistics_until_it_is_unfrozen(make):
    layer, scale = make(), ipu_ops.Variable(1.0)

    @ipu_ops.function
    def step(x):
        y = layer(x, training=True)
        SGD(0.1).minimize(scale * jnp.sin(y))
        return y

    step(X[0])
    layer.trainable = False
    before = [variable.numpy() for variable in layer.variables]
    assert not layer.trainable_variables
    assert_allclose(step(X[1]), layer(X[1], training=False), atol=1e-5)
    assert_allclose([variable.numpy() for variable in layer.variables], before)
    layer.trainable = True
    step(X[1])
    assert len(layer.trainable_variables) == 2
    assert all((v.numpy() != old).all() for v, old in zip(layer.variables, before, strict=True))


def test_an_empty_batch_leaves_the_statistics_alone():
    layer = BatchNormalization()
    assert ipu_ops.compile(lambda: layer(np.ones((0, 1)), training=True))[0].shape == (0, 1)
    assert [variable.numpy().item() for variable in statistics(layer)] == [0, 1]
