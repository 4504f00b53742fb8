"""A limit to XLA's fusion on the CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def unfused(fn: Callable[[], jax.Array]) -> jax.Array:
    """Computes `fn()` in a pass of its own, from operands in memory to a result in memory.

    XLA fuses across a barrier, and then repeats a producer's work for each of its readers. It
    cannot fuse across a branch, so this takes one whose outcome is hidden from it.
    """
    return lax.cond(lax.optimization_barrier(True), fn, lambda: jnp.zeros_like(jax.eval_shape(fn)))
