"""A run-time choice between a shortcut, which some inputs would spoil, and the direct method."""

from collections.abc import Callable

import jax
from jax import lax


def shortcut_if(
    is_safe: jax.Array, shortcut: Callable[[], jax.Array], direct: Callable[[], jax.Array]
) -> jax.Array:
    """Runs just one of the two. Under `vmap` it takes the shortcut if that is safe for all."""
    return lax.cond(_for_all(is_safe), shortcut, direct)


@jax.custom_batching.custom_vmap
def _for_all(flag: jax.Array) -> jax.Array:
    return flag


@_for_all.def_vmap
def _(_size: int, _mapped: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _for_all(flags.all()), False  # With a flag for each, `cond` would run both sides.
