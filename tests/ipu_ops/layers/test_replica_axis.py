"""Axis names that stand for the replicas."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose
from support import configure

import ipu_ops
from ipu_estimator import EstimatorSpec
from ipu_ops.layers import Flax
from ipu_ops.optimizers import SGD, CrossReplicaOptimizer

X = (np.random.default_rng(0).normal(size=(4, 3, 2)) + np.arange(4)[:, None, None]).astype("f")
KERNEL = np.float32([[1, 2], [-1, 3]])


class Linen(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x):
        x = x @ self.param("kernel", lambda _: KERNEL)
        return nn.BatchNorm(False, momentum=0.5, axis_name=self.axis_name, name="norm")(x)


class Nnx(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(KERNEL)
        self.norm = nnx.BatchNorm(2, momentum=0.5, axis_name="batch", rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(x @ self.kernel[...])


class Calls(nnx.Module):
    def __init__(self, fn):
        self.fn = fn

    def __call__(self, x):
        return self.fn(x)


@jax.jit
def step_on_one_batch(x):
    def loss(params):
        y, changed = Linen().apply(start | {"params": params}, x, mutable="batch_stats")
        return jnp.sin(y).mean(), changed["batch_stats"]["norm"]

    start = Linen().init(jax.random.key(0), x)
    grads, statistics = jax.grad(loss, has_aux=True)(start["params"])
    return {"kernel": KERNEL - grads["kernel"]} | {f"norm/{k}": x for k, x in statistics.items()}


@pytest.mark.parametrize(
    ("make", "devices", "sizes"),
    [
        (lambda: Flax(Linen("batch"), "net"), 1, [3, 3, 3, 3]),
        (lambda: Flax(Nnx(), "net"), 4, [3, 3, 3, 3]),
        (lambda: Flax(Linen("batch"), "net"), 1, [3, 3, 1]),
        (lambda: Flax(Linen("batch"), "net", replica_axis="batch"), 4, [3, 3, 3, 3]),
        (lambda: Flax(Nnx(), "net", replica_axis="batch"), 1, [3, 3, 1]),
    ],
)
def test_batch_norm_over_replicas_trains_as_one_large_batch(tmp_path, make, devices, sizes):
    def model_fn(features, mode):
        loss = jnp.sin(make()(features)).mean()
        return EstimatorSpec(
            mode, loss=loss, train_op=CrossReplicaOptimizer(SGD(1.0)).minimize(loss)
        )

    batches = [x[:size] for x, size in zip(X, sizes, strict=False)]
    model = estimator(model_fn, tmp_path, 1, 4, devices).train(lambda: batches)
    for path, expected in step_on_one_batch(np.concatenate(batches)).items():
        assert_allclose(model.get_variable_value(f"net/{path}"), expected, atol=1e-4)


def on_replicas(layer):
    def program(batches):
        x = batches[ipu_ops.replication_index()]
        y = layer(x)
        return ipu_ops.all_gather([y, *ipu_ops.gradients(jnp.sin(y), x)], 4)

    configure(4)
    return ipu_ops.compile(program, [X])


def test_index_groups_pool_consecutive_replicas():
    def norm(groups):
        return Flax(nn.BatchNorm(False, axis_name="i", axis_index_groups=groups))

    pairs = X.reshape(2, 6, 2)
    expected = (pairs - pairs.mean(1, keepdims=True)) / pairs.std(1, keepdims=True)
    assert_allclose(on_replicas(norm([[0, 1], [2, 3]]))[0], expected.reshape(X.shape), atol=1e-4)
    with pytest.raises(ipu_ops.errors.UnimplementedError, match="consecutive"):
        ipu_ops.compile(norm([[0, 2], [1, 3]]), [X[0]])


def test_a_name_that_the_module_binds_itself_is_not_the_replicas():
    shared = {"params": None, "batch_stats": None}
    mapped = nn.vmap(nn.BatchNorm, shared, split_rngs={"params": False}, axis_name="batch")
    y, _ = on_replicas(Flax(mapped(False, axis_name="batch")))
    assert_allclose(y, (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True), atol=1e-3)


def collectives(x):
    scanned = lax.scan(lambda c, row: (c + lax.pmean(row * c, "i"), None), x[0], x)[0] / 100
    both = jax.vmap(lambda row: row * lax.pmean(row, ("j", "i")), axis_name="j")(x)
    extremes = lax.pmax(lax.stop_gradient(x), "i") * lax.pmin(lax.stop_gradient(x), "i")
    gathered = lax.all_gather(x, "i", axis=1, tiled=True)[:, 3:5] + lax.all_gather(x, "i")[2]
    share = jax.checkpoint(jax.jit(lambda x: x / lax.psum(x * x, "i")))(x)
    counts = lax.axis_index("i") / lax.psum(1, "i") + lax.psum(x > 1, "i") / 4
    return scanned[None] + both + extremes + gathered + share + counts


def test_jaxs_collectives_and_their_gradients_equal_those_under_vmap():
    mapped = jax.vmap(collectives, axis_name="i")
    expected = jax.jit(lambda x: [mapped(x), jax.grad(lambda x: jnp.sin(mapped(x)).sum())(x)])(X)
    layer = Flax(Calls(collectives), replica_axis="i")
    assert_allclose(on_replicas(layer), expected, rtol=1e-3, atol=1e-3)


def test_the_axis_has_the_size_that_later_shards_leave():
    def program():
        with ipu_ops.ipu_shard(0):
            layer = Flax(Calls(lambda x: x * lax.axis_size("i")), replica_axis="i")
            size = layer(jnp.ones(()))
        with ipu_ops.ipu_shard(1):
            return size + 1

    configure(4)
    assert ipu_ops.compile(program) == [2 + 1]


def test_the_host_is_one_replica():
    configure(4)
    assert_allclose(Flax(Calls(lambda x: lax.pmean(x, "i")), replica_axis="i")(X), X)


def test_other_uses_of_an_axis_are_explained():
    with pytest.raises(NameError, match=r"(?s)unbound axis name: i.*replica_axis"):
        Flax(Calls(lambda x: lax.pmean(x, "i")))(X)
    with pytest.raises(ipu_ops.errors.UnimplementedError, match=r"ppermute.*replica axis 'i'"):
        Flax(Calls(lambda x: lax.ppermute(x, "i", [(0, 0)])), replica_axis="i")(X)
