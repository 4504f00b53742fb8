"""Replicas on one device sum their gradients inside the product, with the same result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import configure

import ipu_ops
from ipu_ops.lowering import contraction


def convolve(x, w, **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=numbers, **options)


MODELS = {
    "dense": ((3, 5), (5, 2), jnp.dot, 1),
    "sequence": ((3, 4, 5), (5, 2), jnp.dot, 1),
    "heads": ((3, 2, 5), (2, 5, 4), lambda x, w: jnp.einsum("bhi,hio->bho", x, w), 1),
    "convolution": ((3, 6, 5, 2), (3, 2, 2, 4), convolve, 1),
    "grouped": ((3, 6, 5, 4), (3, 2, 2, 6), lambda x, w: convolve(x, w, feature_group_count=2), 1),
    "outer product": ((5,), (5, 2), jnp.dot, 0),
    "used twice": ((3, 5), (5, 5), lambda x, w: x @ w @ w, 0),
}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_mean_gradient_equals_that_of_the_whole_batch(model, devices, monkeypatch):
    x_shape, w_shape, apply, products = MODELS[model]
    rng = np.random.default_rng(0)
    xs, start = np.float32(rng.normal(size=(4, *x_shape))), np.float32(rng.normal(size=w_shape))
    joined, join = [], contraction.join
    monkeypatch.setattr(contraction, "join", lambda *args: joined.append(1) or join(*args))
    configure(4, devices)
    w, infeed = ipu_ops.Variable(start), ipu_ops.IPUInfeedQueue(list(xs))

    def step():
        loss = jnp.sin(apply(next(infeed), jnp.asarray(w))).sum()
        return ipu_ops.cross_replica_mean(ipu_ops.gradients(loss, [w])[0])

    expected = jax.grad(lambda w: sum(jnp.sin(apply(x, w)).sum() for x in xs) / 4)(start)
    np.testing.assert_allclose(ipu_ops.compile(step)[0], expected, rtol=1e-4, atol=1e-4)
    assert len(joined) == 2 * products


def test_a_product_with_another_use_stays_per_replica():
    configure(2)
    infeed = ipu_ops.IPUInfeedQueue([np.float32([1, 2]), np.float32([3, 4])])

    def step():
        x = next(infeed)
        square = jnp.dot(x, x)
        return square, ipu_ops.cross_replica_sum(square)

    assert ipu_ops.compile(step) == [5, 30]
