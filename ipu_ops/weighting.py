"""The rules for labels, predictions and weights that losses and metrics share."""

import contextvars
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_float
from ipu_ops.contexts import setting

_replace_count = contextvars.ContextVar[Callable[[float], float] | None]("divisor", default=None)


def match_shapes(labels: jax.Array, predictions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adds a last axis of size 1 to labels or predictions if only the other has it; returns both.

    Any other difference between their shapes raises `ValueError`.
    """
    if labels.shape == (*predictions.shape, 1):
        return labels, predictions[..., None]
    if predictions.shape == (*labels.shape, 1):
        return labels[..., None], predictions
    if labels.shape != predictions.shape:
        raise ValueError(
            "Labels and predictions must have the same shape, apart from a last axis of size 1, "
            f"but got {labels.shape} and {predictions.shape}. Reshape one of them, or take "
            "`argmax(-1)` of predictions that are class scores."
        )
    return labels, predictions


def broadcast_weights(weights: Any, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts weights to `shape` from the left, so that `[batch]` always means per example."""
    weights = as_float(1.0 if weights is None else weights)
    rank = max(weights.ndim, len(shape))
    given, wanted = ((*axes, *[1] * (rank - len(axes))) for axes in (weights.shape, shape))
    if any(size not in (1, full) for size, full in zip(given, wanted, strict=True)):
        raise ValueError(
            f"Weights of shape {weights.shape} do not fit values of shape {shape}. Counting from "
            "the first axis, each of their sizes must be 1 or that of the values."
        )
    return jnp.broadcast_to(weights.reshape(given), wanted).reshape(shape)


def weighted_sum(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Sums `weights * values`, leaving out values whose weight is zero, even NaNs."""
    return jnp.sum(weights * jnp.where(weights == 0, 0, values))


def host_divisor(count: jax.Array) -> Any:
    """Returns what a loss's sum is divided by, given the `count` of its nonzero weights.

    Inside `dividing_on_host(replace)`, a concrete `count` gives `replace(count)`. In every other
    case the divisor is `count`.
    """
    replace = _replace_count.get()
    return count if replace is None or isinstance(count, jax.core.Tracer) else replace(float(count))


def dividing_on_host(replace: Callable[[float], float]) -> AbstractContextManager[None]:
    """Returns a context in which untraced losses divide their sum by `replace(count)`.

    `count` is the number of nonzero weights, which is the usual divisor.
    """
    return setting(_replace_count, replace)
