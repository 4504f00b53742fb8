"""Losses that reduce a batch to one number, as `tf.losses` does.

Each loss of labels returns `sum(weights * losses)` divided by the number of losses whose weight is
not zero, or 0 if there are none. `weights` is a scalar, one number per example, or one per loss.

The nonzero weights are counted over all the batches of a weight update or of an evaluation. The
mean over replicas, accumulated mini-batches or evaluation batches therefore equals the loss of one
large batch.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_array, as_float
from ipu_ops.nn.cross_entropy import (
    softmax_cross_entropy_with_logits,
    sparse_softmax_cross_entropy_with_logits,
)
from ipu_ops.precision import explicit_dtypes
from ipu_ops.program.divisors import divisor
from ipu_ops.state import extra_losses
from ipu_ops.tracing.checks import checked
from ipu_ops.weighting import broadcast_weights, match_shapes, weighted_sum

__all__ = [
    "get_regularization_loss",
    "mean_squared_error",
    "sigmoid_cross_entropy",
    "softmax_cross_entropy",
    "sparse_softmax_cross_entropy",
]


def mean_squared_error(labels: Any, predictions: Any, weights: Any = 1.0) -> jax.Array:
    """Averages the squared differences, with no factor of one half.

    >>> errors = [[1, 2], [3, 4]]
    >>> print(mean_squared_error(jnp.zeros((2, 2)), errors))
    7.5
    >>> print(mean_squared_error(jnp.zeros((2, 2)), errors, weights=[[2], [0]]))
    5.0
    """
    with explicit_dtypes():  # Or the host would round timestamps before it subtracts them.
        labels, predictions = match_shapes(*(as_float(as_array(x)) for x in (labels, predictions)))
        return _reduce(jnp.square(_masked(predictions - labels, weights, labels.shape)), weights)


def sparse_softmax_cross_entropy(labels: Any, logits: Any, weights: Any = 1.0) -> jax.Array:
    """Averages the cross-entropy of `[..., classes]` logits against `[...]` class ids.

    A label must be one of the classes, unless its weight is zero:

    >>> print(sparse_softmax_cross_entropy([1, -1], jnp.zeros((2, 2)), weights=[1, 0]))
    0.6931472
    """
    labels, logits = as_array(labels), as_float(logits)
    labels, logits = (_masked(x, weights, logits.shape[:-1]) for x in (labels, logits))
    return _reduce(sparse_softmax_cross_entropy_with_logits(labels, logits), weights)


def softmax_cross_entropy(
    onehot_labels: Any, logits: Any, weights: Any = 1.0, label_smoothing: float = 0
) -> jax.Array:
    """Averages the cross-entropy of `[..., classes]` logits against labels of the same shape.

    `label_smoothing` is the fraction of each label's probability to spread over all classes.

    >>> print(softmax_cross_entropy([[0, 1]], [[0, 0]], label_smoothing=0.5))
    0.6931472
    """
    _check_smoothing(label_smoothing)
    labels = as_float(onehot_labels)
    if labels.ndim:  # A scalar is refused below.
        labels = labels * (1 - label_smoothing) + jnp.divide(label_smoothing, labels.shape[-1])
    logits = as_float(logits)
    labels, logits = (_masked(x, weights, logits.shape[:-1]) for x in (labels, logits))
    return _reduce(softmax_cross_entropy_with_logits(labels, logits), weights)


def sigmoid_cross_entropy(
    multi_class_labels: Any, logits: Any, weights: Any = 1.0, label_smoothing: float = 0
) -> jax.Array:
    """Averages the cross-entropy of each logit, as a yes or no of its own, against its label.

    A label is a probability, usually 0 or 1. `label_smoothing` is the fraction of the way by which
    to move it towards one half.

    >>> print(sigmoid_cross_entropy([1, 0], [1000.0, 1000.0]))
    500.0
    """
    _check_smoothing(label_smoothing)
    labels, logits = match_shapes(*(as_float(as_array(x)) for x in (multi_class_labels, logits)))
    labels, logits = (_masked(x, weights, x.shape) for x in (labels, logits))
    problem = "A label must be from 0 to 1, got {label}. If it is padding, weight it by 0."
    labels = checked(labels, (labels >= 0) & (labels <= 1), problem, label=labels)
    labels = labels * (1 - label_smoothing) + label_smoothing / 2
    # A term whose probability is 0 is left out, so that an infinite logit can be right.
    sides = (labels, -logits), (1 - labels, logits)
    yes, no = (p * jax.nn.softplus(jnp.where(jnp.isinf(x) & (p == 0), 0, x)) for p, x in sides)
    return _reduce(yes + no, weights)


def get_regularization_loss(scope: str | None = None, name: str | None = None) -> jax.Array:
    """Returns the sum of the `losses` of the layers that this device code has called so far.

    A weight's penalty counts once, however often its layer is called. An activity regularizer or a
    sown loss counts for each call. Once those have been summed, the layer's next call replaces
    them, so each of several steps in one function gets its own.

    Args:
        scope: Counts only the layers whose names start with this.
        name: Has no effect.
    """
    return extra_losses.total(scope or "")


def _check_smoothing(label_smoothing: Any) -> None:
    if isinstance(label_smoothing, int | float) and not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, but got {label_smoothing}.")


def _is_unmasked(weights: Any) -> bool:
    return weights is None or (isinstance(weights, numbers.Real) and weights != 0)


def _masked(values: jax.Array, weights: Any, shape: tuple[int, ...]) -> jax.Array:
    """Zeroes the inputs of losses whose weight is 0, so that a NaN there cannot reach a gradient.

    Values that do not match the losses' `shape` are returned unchanged: the loss checks shapes.
    """
    if _is_unmasked(weights) or values.shape[: len(shape)] != shape:
        return values
    is_left_out = broadcast_weights(weights, shape) == 0
    extra_axes = range(len(shape), values.ndim)
    with explicit_dtypes():
        return jnp.where(jnp.expand_dims(is_left_out, extra_axes), jnp.zeros_like(values), values)


def _reduce(losses: jax.Array, weights: Any) -> jax.Array:
    each = broadcast_weights(weights, losses.shape)
    if _is_unmasked(weights):
        return jnp.sum(each * losses) / jnp.maximum(losses.size, 1)
    count = divisor(jnp.count_nonzero(each).astype(jnp.float32))
    return weighted_sum(losses, each) / jnp.where(count > 0, count, 1)
