import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import ipu_ops
from ipu_ops import Dataset, IPUInfeedQueue, Variable, compile, layers, repeat, trainable_variables
from ipu_ops.optimizers import SGD, GradientAccumulationOptimizerV2, LossScaleOptimizer

STEPS, WINDOW, SCALE = 4, 2, 256.0
XS = np.random.default_rng(0).normal(size=(STEPS, 8, 3)).astype(np.float32)


def keras_model(dtype):
    first, second = layers.Dense(4, "relu"), layers.Dense(1)
    return lambda x: second(first(x.astype(dtype)))


def flax_model(dtype):
    return layers.Flax(nn.Sequential([nn.Dense(4, dtype=dtype), nn.relu, nn.Dense(1, dtype=dtype)]))


def squared_error(x, outputs):
    return jnp.mean((outputs.astype(jnp.float32) - x[:, :1]) ** 2)


def weights():
    """Each layer's bias and kernel."""
    return [v.numpy() for v in sorted(trainable_variables(), key=lambda v: v.name)]


def plain_loop(params, dtype):
    @jax.jit
    @jax.grad
    def scaled_gradients(params, x):
        b1, k1, b2, k2 = (p.astype(dtype) for p in params)
        return SCALE * squared_error(x, jax.nn.relu(x.astype(dtype) @ k1 + b1) @ k2 + b2)

    velocity = [0 * p for p in params]
    for window in XS.reshape(-1, WINDOW, *XS.shape[1:]):
        grads = zip(*(scaled_gradients(params, x) for x in window), strict=True)
        velocity = [0.9 * v + np.sum(g, 0) / SCALE for v, g in zip(velocity, grads, strict=True)]
        params = [p - 0.05 * v for p, v in zip(params, velocity, strict=True)]
    return params


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("make", [keras_model, flax_model])
def test_half_precision_compute_matches_a_plain_loop(make, dtype):
    model, infeed = make(dtype), IPUInfeedQueue(Dataset.from_tensor_slices(XS))
    assert compile(model, [XS[0]])[0].dtype == dtype
    expected = plain_loop(weights(), dtype)
    accumulating = GradientAccumulationOptimizerV2(optax.sgd(0.05, momentum=0.9), WINDOW)
    optimizer = LossScaleOptimizer(accumulating, SCALE)
    repeat(STEPS, lambda x: optimizer.minimize(squared_error(x, model(x))), [], infeed)
    # A GPU may keep the values inside a fused kernel in float32, and so round at other places.
    tolerance = 1e-6 if jax.default_backend() == "cpu" else float(jnp.finfo(dtype).eps)
    for got, wanted in zip(weights(), expected, strict=True):
        assert_allclose(got, wanted, atol=tolerance)
    state = [*trainable_variables(), *optimizer.variables()]
    assert {str(v.dtype) for v in state} == {"float32", "int32"}


@pytest.mark.parametrize(
    ("compute", "storage", "is_scaled", "survives"),
    [
        (jnp.float16, jnp.float32, False, False),
        (jnp.float16, jnp.float32, True, True),
        (jnp.float16, jnp.float16, True, True),
        (jnp.bfloat16, jnp.float32, False, True),
    ],
)
def test_a_tiny_gradient(compute, storage, is_scaled, survives):
    tiny, w = 2.0**-30, Variable(1.0, dtype=storage)
    optimizer = LossScaleOptimizer(SGD(2.0**29)) if is_scaled else SGD(2.0**29)
    compile(lambda x: optimizer.minimize((w.astype(compute) ** 2).astype("f4") * x / 2), [tiny])
    assert float(w) == (0.5 if survives else 1.0)


def test_a_dynamic_scale_falls_until_float16_holds_the_gradient():
    w, optimizer = Variable(0.0), LossScaleOptimizer(SGD(1.0))
    repeat(5, lambda: optimizer.minimize(w.astype(jnp.float16) * 8))
    assert (float(optimizer.loss_scale), float(w)) == (2**12, -16)  # 8 * 2**13 would overflow.


def test_float32_buffers_keep_what_float16_would_round_away():
    def total(dtype):
        w, infeed = Variable(0.0, dtype=jnp.float16), IPUInfeedQueue(np.float16([2048, 1, 1]))
        optimizer = GradientAccumulationOptimizerV2(SGD(1.0), 3, dtype=dtype)
        repeat(3, lambda x: optimizer.minimize(w * x), [], infeed)
        return -float(w)

    assert (total(jnp.float16), total(None)) == (2048, 2050)


@pytest.mark.parametrize("method", ["mean", "running_mean", "sum"])
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_half_precision_gradients_accumulate_in_float32(method, is_pipeline):
    w, sums = ipu_ops.Variable(jnp.zeros((), jnp.bfloat16)), ipu_ops.IPUOutfeedQueue()
    sgd = ipu_ops.optimizers.GradientDescentOptimizer(1 / 512 if method == "sum" else 1.0)
    if is_pipeline:
        ipu_ops.pipeline(
            [lambda: w * 1, lambda x: (x + 1, jnp.int8(1))],
            512,
            outfeed_queue=sums,
            optimizer_function=lambda loss, _: ipu_ops.OptimizerFunctionOutput(sgd, loss),
            device_mapping=[0, 0],
            accumulate_outfeed=True,
            reduction_method=method,
        )
        assert [total.tolist() for total in sums.dequeue()] == [[512], [512]]
    else:
        kind = ipu_ops.optimizers.GradientAccumulationOptimizerV2
        optimizer = kind(sgd, 512, reduction_method=method)
        ipu_ops.repeat(512, lambda: optimizer.minimize(w * 1))
    assert float(w) == -1
