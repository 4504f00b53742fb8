"""Two uses of `lax.cond`: to stop XLA from fusing, and to fall back from an unsafe shortcut."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def unfused(fn: Callable[[], jax.Array]) -> jax.Array:
    """Computes `fn()` in a pass of its own, from operands in memory to a result in memory.

    XLA fuses across an optimization barrier, and then repeats a producer's work for each consumer.
    It cannot fuse across a `cond`, so `fn` runs in a `cond` whose predicate is hidden from XLA.
    """
    return lax.cond(lax.optimization_barrier(True), fn, lambda: jnp.zeros_like(jax.eval_shape(fn)))


def shortcut_if(
    is_safe: jax.Array, shortcut: Callable[[], jax.Array], direct: Callable[[], jax.Array]
) -> jax.Array:
    """Runs `shortcut` if `is_safe` (for all elements, under `vmap`), and otherwise `direct`."""
    return lax.cond(_for_all(is_safe), shortcut, direct)


@jax.custom_batching.custom_vmap
def _for_all(flag: jax.Array) -> jax.Array:
    return flag


@_for_all.def_vmap
def _(_size: int, _mapped: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _for_all(flags.all()), False  # With a flag for each, `cond` would run both sides.
