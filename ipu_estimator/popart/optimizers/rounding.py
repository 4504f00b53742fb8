"""Stochastic rounding, which lets updates that are too small for half precision add up."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops import Variable


class StochasticRounding:
    """The random stream for rounding. All replicas share it, so their weights stay equal."""

    def __init__(self) -> None:
        self._key = Variable(np.zeros(2, np.uint32), False, "stochasticRoundingKey___")

    def seed(self, seed: int) -> None:
        self._key.assign(np.array(divmod(seed % 2**64, 2**32), np.uint32))

    def next_key(self) -> jax.Array:
        """Returns a new random key and advances the stream, in device code."""
        key = jax.random.wrap_key_data(jnp.asarray(self._key), impl="threefry2x32")
        self._key.assign(jax.random.key_data(jax.random.fold_in(key, 0)))
        return jax.random.fold_in(key, 1)


def round_stochastically(key: jax.Array, x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds `x` up or down to `dtype` at random, so that the expected result is `x`.

    >>> x = jnp.full(10_000, 2048.5)
    >>> round(float(round_stochastically(jax.random.key(0), x, np.float16).mean(dtype="f4")), 1)
    2048.5
    """
    nearest = lax.optimization_barrier(x.astype(dtype))  # Or XLA may skip the rounding.
    error = x - nearest.astype(x.dtype)
    other = lax.nextafter(nearest, jnp.where(error > 0, jnp.inf, -jnp.inf).astype(dtype))
    chance = error / (other.astype(x.dtype) - nearest.astype(x.dtype))
    return jnp.where(jax.random.uniform(key, x.shape, x.dtype) < chance, other, nearest)
