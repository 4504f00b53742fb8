"""Penalties on a layer's weights or outputs, with Keras' names and defaults."""

import math
import numbers

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_float
from ipu_ops.state.extra_losses import Regularizer

__all__ = ["l1", "l1_l2", "l2"]


def l1(l1: float = 0.01) -> Regularizer:
    """Returns the regularizer `l1 * sum(abs(x))`."""
    return l1_l2(l1, 0)


def l2(l2: float = 0.01) -> Regularizer:
    """Returns the regularizer `l2 * sum(x ** 2)`, with no factor of one half.

    >>> print(l2(0.5)(jnp.array([3.0, 4.0])))
    12.5
    """
    return l1_l2(0, l2)


def l1_l2(l1: float = 0.01, l2: float = 0.01) -> Regularizer:
    """Returns the sum of the regularizers `l1` and `l2`."""
    l1, l2 = _factor("l1", l1), _factor("l2", l2)

    def penalty(x: jax.Array) -> jax.Array:
        x = as_float(x)
        # `jnp.abs` has the gradient 1 at zero, which would push a weight off it.
        sizes = l1 * jnp.sum(x * jnp.sign(x)) if l1 else jnp.zeros((), x.dtype)
        return sizes + l2 * jnp.sum(x * x) if l2 else sizes

    return penalty


def _factor(argument: str, value: float) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= value < math.inf):
        raise ValueError(f"`{argument}` must be a finite number of at least 0, got {value!r}.")
    return float(value)
