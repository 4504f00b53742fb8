"""Projections that optimizers apply to a weight after each update, with Keras' names and defaults.

A norm is the Euclidean norm over `axis`. For a `Dense` kernel, axis 0 holds the weights that lead
to one unit. For a `Conv2D` kernel, the axes `(0, 1, 2)` hold one filter.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_float

__all__ = ["max_norm", "min_max_norm", "non_neg", "unit_norm"]

Constraint: TypeAlias = Callable[[jax.Array], jax.Array]

_EPSILON = 1e-7


def non_neg() -> Constraint:
    """Returns the constraint that replaces negative weights with zero."""
    return lambda weights: jnp.maximum(weights, 0)


def max_norm(max_value: float = 2, axis: int | Sequence[int] = 0) -> Constraint:
    """Returns the constraint that scales down a norm above `max_value`.

    >>> max_norm(2.5)(jnp.array([3.0, 4.0])).tolist()
    [1.5, 2.0]
    """
    return min_max_norm(0, max_value, axis=axis)


def unit_norm(axis: int | Sequence[int] = 0) -> Constraint:
    """Returns the constraint that scales each norm to 1."""
    return min_max_norm(1, 1, axis=axis)


def min_max_norm(
    min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: int | Sequence[int] = 0
) -> Constraint:
    """Returns the constraint that moves each norm the fraction `rate` of its way into a range."""
    if not 0 <= min_value <= max_value:
        raise ValueError(f"A norm needs 0 <= min_value <= max_value, got {min_value}, {max_value}.")
    if not 0 <= rate <= 1:
        raise ValueError(f"`rate` must be a number from 0 to 1, got {rate!r}.")

    def constrain(weights: jax.Array) -> jax.Array:
        wide = as_float(weights)
        norms = jnp.sqrt(jnp.sum(wide * wide, axis, keepdims=True))
        wanted = rate * jnp.clip(norms, min_value, max_value) + (1 - rate) * norms
        return (wide * (wanted / (_EPSILON + norms))).astype(weights.dtype)

    return constrain
