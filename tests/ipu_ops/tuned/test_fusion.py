"""How a step is divided among calls, which decides how often it passes through memory."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from ipu_ops import tuned

pytestmark = pytest.mark.usefixtures("libraries")


def large_results(fn, *shapes, size):
    """Lists what computes each array of at least `size` elements. A call is listed once."""
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    eqns = jax.make_jaxpr(tuned.tune(fn))(*args).eqns
    counts = [
        (eqn.primitive.name, sum(var.aval.size >= size for var in eqn.outvars)) for eqn in eqns
    ]
    return [(name, count) for name, count in counts if count]


def test_batch_norm_and_relu_store_one_array_in_each_direction():
    def loss(x, first, second):
        norm = nn.BatchNorm(use_running_average=False, use_bias=False, use_scale=False)
        y = lax.conv(x, first, (1, 1), "SAME")
        y = nn.relu(
            norm.clone(axis=1).apply(
                norm.clone(axis=1).init(jax.random.key(0), y), y, mutable=True
            )[0]
        )
        return lax.conv(y, second, (4, 4), "SAME").sum()

    shapes = (32, 3, 16, 16), (24, 3, 3, 3), (8, 24, 3, 3)
    found = large_results(jax.value_and_grad(loss, (1, 2)), *shapes, size=32 * 24 * 16 * 16)
    # Both results of the forward pass, and their gradients. The layout is never changed.
    assert [pair for pair in found if pair[0] != "transpose"] == [("ffi_call", 1)] * 4


def test_a_loss_and_its_gradient_never_store_the_logits():
    def loss(x, w):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, jnp.arange(256)).mean()

    found = large_results(jax.value_and_grad(loss, 1), (256, 32), (32, 1000), size=256_000)
    assert found == [("ffi_call", 1)]


def test_an_optimizer_updates_a_weight_in_place_in_its_gradients_call():
    def step(x, w, m, v):
        of_x, of_w = jax.grad(lambda x, w: jnp.tanh(x @ w).sum(), (0, 1))(x, w)
        update, state = optax.scale_by_adam().update(of_w, optax.ScaleByAdamState(1, m, v))
        return of_x, w - 0.1 * update, state.mu, state.nu

    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(12, 96), *[(96, 80)] * 3]]
    jaxpr = jax.make_jaxpr(tuned.tune(step))(*args).jaxpr
    (call,) = [eqn for eqn in jaxpr.eqns if any(var.aval.size == 96 * 80 for var in eqn.outvars)]
    overwritten = {call.invars[i]: call.outvars[j] for i, j in call.params["input_output_aliases"]}
    assert overwritten == dict(zip(jaxpr.invars[1:], jaxpr.outvars[1:], strict=True))


def test_a_small_program_is_left_as_it_is():
    def fn(x):
        return jnp.tanh(x @ x).sum(0)

    x = np.ones((16, 16), np.float32)
    assert str(jax.make_jaxpr(tuned.tune(fn))(x)) == str(jax.make_jaxpr(fn)(x))


def test_a_loop_over_small_arrays_is_left_to_xla():
    def fn(x):
        return lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x) * 2, x)

    assert "ffi_call" not in str(jax.make_jaxpr(tuned.tune(fn))(np.ones((64, 64), np.float32)))


def test_effects_keep_their_order_around_the_calls():
    seen = []

    def fn(x):
        late = jnp.tanh(x @ x)
        jax.debug.callback(lambda y: seen.append(y.shape), late, ordered=True)
        jax.debug.callback(lambda y: seen.append(y.shape), x[0], ordered=True)
        return late

    jax.jit(tuned.tune(fn))(np.ones((64, 64), np.float32))
    jax.effects_barrier()
    assert seen == [(64, 64), (64,)]
