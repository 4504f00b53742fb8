"""Elementwise operations: activations and dropout."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import arguments
from ipu_ops.arrays import as_array
from ipu_ops.state.randomness import next_rng_key


def gelu(x: Any, approximate: bool = True, name: str | None = None) -> jax.Array:
    """Computes the Gaussian error linear unit (GELU), by default with the tanh approximation."""
    return jax.nn.gelu(_inexact(x), approximate=approximate)


def swish(x: Any, name: str | None = None) -> jax.Array:
    """Computes `x * sigmoid(x)`."""
    return jax.nn.silu(_inexact(x))


def dropout(
    x: Any,
    rate: float = 0.5,
    noise_shape: Sequence[int | None] | None = None,
    seed: Any = None,
    name: str | None = None,
) -> jax.Array:
    """Zeroes a random fraction `rate` of the values, and divides the rest by `1 - rate`.

    Dropout always applies, so call this only in training. Each call, step and replica gets its own
    mask, and `reset_ipu_seed` makes the masks repeatable.

    >>> np.unique(dropout(np.ones(1000), rate=0.75))
    array([0., 4.], dtype=float32)

    Args:
        rate: A number that is at least 0 and below 1.
        noise_shape: The mask's shape, which is broadcast to the input's shape. An entry of `None`
            means the input's size on that axis.
        seed: An integer or an array of them. It is mixed into the key from `next_rng_key`, to
            choose another sequence of masks.
    """
    x, keep = _inexact(x), 1 - arguments.proportion("rate", rate)
    if keep == 0:
        raise ValueError("`rate` is the share of values to drop, so it must be below 1, but is 1.")
    shape, words = _mask_shape(noise_shape, x.shape), _seed_words(seed)
    if keep == 1:
        return x
    key = next_rng_key()
    for word in words:
        key = jax.random.fold_in(key, word)
    kept = jax.random.bernoulli(key, np.float32(keep), shape)
    return jnp.where(jnp.broadcast_to(kept, x.shape), x / keep, 0)


def _inexact(values: Any) -> jax.Array:
    x = jnp.asarray(as_array(values))
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)


def _mask_shape(noise_shape: Sequence[int | None] | None, full: tuple[int, ...]) -> tuple[int, ...]:
    if noise_shape is None:
        return full
    wanted = (1,) * (len(full) - len(noise_shape)) + tuple(noise_shape)
    pairs = list(zip(wanted, full, strict=False))
    if len(wanted) > len(full) or any(n not in (None, 1, size) for n, size in pairs):
        raise ValueError(
            f"`noise_shape` {tuple(noise_shape)} does not broadcast to the input's shape {full}. "
            "Along each axis, give 1, the input's size or None."
        )
    return tuple(1 if n == 1 else size for n, size in pairs)


def _seed_words(seed: Any) -> list[Any]:
    if seed is None:
        return []
    words = as_array(seed % 2**32, np.uint32) if isinstance(seed, int) else as_array(seed)
    if not jnp.issubdtype(words.dtype, jnp.integer):
        raise TypeError(f"`seed` must be an integer or an array of them, got {seed!r}.")
    return list(words.astype(np.uint32).ravel())
