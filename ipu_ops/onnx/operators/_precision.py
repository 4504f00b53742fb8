"""Numerically safe forms of `abs`, log-sum-exp and roots."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ipu_ops.arrays import as_float


def magnitude(x: ArrayLike) -> jax.Array:
    """Computes `abs(x)` with a derivative of 0 at 0, where `jnp.abs` has a derivative of 1."""
    return jnp.where(x == 0, 0, jnp.abs(x))


def log_sum_exp(x: ArrayLike, axes: int | tuple[int, ...]) -> jax.Array:
    """Computes `log(sum(exp(x)))` over `axes`, with `keepdims`, and accurately near zero."""
    x = as_float(x)
    top = jax.lax.stop_gradient(x.max(axes, keepdims=True, initial=-jnp.inf))
    top = jnp.where(jnp.isfinite(top), top, 0)
    is_top = (x == top).astype(x.dtype)
    rest = (jnp.exp(x - top) - is_top).sum(axes, keepdims=True)
    excess = rest + (is_top.sum(axes, keepdims=True) - 1)
    is_masked = excess == -1  # Every term is -inf, and would get a NaN for a gradient.
    return jnp.where(is_masked, -jnp.inf, top + jnp.log1p(jnp.where(is_masked, 0, excess)))


def root(total: jax.Array, p: float) -> jax.Array:
    """Computes the `p`th root of `total`, with a derivative of 0, not infinity, at 0."""
    is_zero = total == 0
    safe = jnp.where(is_zero, 1, total)
    return jnp.where(is_zero, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))
