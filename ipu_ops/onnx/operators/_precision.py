"""Keeps sums over many elements accurate."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def widened(x: ArrayLike) -> jax.Array:
    """`x` in at least float32."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def root(total: jax.Array, p: float) -> jax.Array:
    """The `p`th root of a sum of powers, whose derivative at 0 is 0 and not infinite."""
    is_zero = total == 0
    return jnp.where(is_zero, 0, jnp.where(is_zero, 1, total) ** (1 / p))
