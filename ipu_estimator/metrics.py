"""Metrics whose value does not depend on how the data is split into batches and replicas.

A metric turns one batch into float64 sums. The estimator adds up the sums and divides only at the
end. `weights` is a scalar, one number per example, or one per element; a weight of zero leaves the
element out. A ratio of 0/0 is 0. Invalid data, such as a NaN label in `accuracy`, makes `finalize`
raise a `ValueError`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from ipu_estimator import curves
from ipu_ops import arguments
from ipu_ops.arrays import as_array
from ipu_ops.weighting import broadcast_weights, match_shapes, weighted_sum

__all__ = [
    "Metric",
    "accuracy",
    "auc",
    "mean",
    "mean_absolute_error",
    "mean_squared_error",
    "precision",
    "recall",
    "recall_at_k",
    "root_mean_squared_error",
]

P = ParamSpec("P")
_Sums = dict[str, Any]

_INVALID_DATA_MESSAGES = {
    "nan": "{} labels or predictions were NaN. Look for the cause in the model or the data, and "
    "give a missing label a weight of zero.",
    "not_binary_labels": "{} labels were negative, fractional or NaN, where 0 means false and 1 "
    "true. Convert them first, as in `labels > 0`.",
    "not_binary_predictions": "{} predictions were negative, fractional or NaN, where 0 means "
    "false and 1 true. Apply a threshold first, as in `probabilities > 0.5`.",
    "not_ids": "{} labels were fractional or NaN, but `recall_at_k` takes class ids.",
    "out_of_range": "auc needs probabilities, but {} predictions were NaN or outside [0, 1]. Apply "
    "a sigmoid or softmax to logits first.",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """A metric's sums for one batch, and the function that turns the total sums into its value.

    >>> def geometric_mean(values):
    ...     state = {"logs": jnp.log(values).sum(), "count": jnp.float32(values.size)}
    ...     return Metric(state, lambda state: np.exp(state["logs"] / state["count"]))
    >>> metric = geometric_mean(jnp.array([2.0, 8.0]))
    >>> print(metric.finalize(metric.state))
    4.0

    Attributes:
        state: A nest of arrays to sum over steps and replicas. Their shapes must not depend on
            the batch size.
        finalize: Maps the summed state, as NumPy float64 arrays, to the value. It runs on the
            host after tracing has ended, so it must not close over device values.
    """

    state: Any
    finalize: Callable[[Any], Any] = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        if not callable(self.finalize):
            raise TypeError(
                "Metric(state, finalize) needs a function from the summed state to the value, "
                f"but `finalize` is of type {type(self.finalize).__name__}."
            )


def _in_64_bits(metric: Callable[P, Metric]) -> Callable[P, Metric]:
    """Decorates a metric to run in JAX's 64-bit mode, so that counts above 2**24 stay exact."""

    @functools.wraps(metric)
    def wide(*args: P.args, **kwargs: P.kwargs) -> Metric:
        with jax.enable_x64(True):
            return metric(*args, **kwargs)

    return wide


@_in_64_bits
def mean(values: Any, weights: Any = None) -> Metric:
    """Computes the weighted mean of all elements.

    >>> metric = mean([1, 2, 6], weights=[1, 1, 2])
    >>> print(metric.finalize(metric.state))
    3.75
    """
    values = _float64(values)
    return Metric(_sums(values, _weights(weights, values.shape)), _ratio)


@_in_64_bits
def accuracy(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """Computes the fraction of predictions that equal their label. Pass classes, not scores."""
    labels, predictions = match_shapes(_comparable(labels), _comparable(predictions))
    weights = _weights(weights, labels.shape)
    counts = _counts(
        weights,
        nan=jnp.isnan(labels) | jnp.isnan(predictions),
        fractional_labels=~_is_whole(labels),
        fractional_predictions=~_is_whole(predictions),
    )
    return Metric(_sums(labels == predictions, weights) | counts, _accuracy)


@_in_64_bits
def precision(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """Computes `true positives / (true positives + false positives)`.

    In `labels` and `predictions`, 0 is negative and any greater integer is positive.
    """
    labels, predictions, weights, invalid = _binary(labels, predictions, weights)
    return Metric(_sums(labels, weights * predictions) | invalid, _ratio)


@_in_64_bits
def recall(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """Computes `true positives / (true positives + false negatives)`. See also `precision`."""
    labels, predictions, weights, invalid = _binary(labels, predictions, weights)
    return Metric(_sums(predictions, weights * labels) | invalid, _ratio)


@_in_64_bits
def mean_absolute_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """Computes the mean of `abs(predictions - labels)`."""
    return mean(jnp.abs(_errors(labels, predictions)), weights)


@_in_64_bits
def mean_squared_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """Computes the mean of `(predictions - labels) ** 2`."""
    return mean(jnp.square(_errors(labels, predictions)), weights)


def root_mean_squared_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """Computes the square root of the mean squared error over all batches together."""
    return Metric(mean_squared_error(labels, predictions, weights).state, _root_of_ratio)


@_in_64_bits
def recall_at_k(
    labels: Any, predictions: Any, k: int, class_id: int | None = None, weights: Any = None
) -> Metric:
    """Computes the fraction of labels that are among their example's `k` top-scoring classes.

    >>> metric = recall_at_k([2, 0], [[0.5, 0.1, 0.4], [0.1, 0.5, 0.4]], k=2)
    >>> print(metric.finalize(metric.state))
    0.5

    Args:
        labels: One class id per example, `[...]`, or a set of them, `[..., ids]`. A repeated id
            counts once, and an id that is not a class counts as a miss.
        predictions: Scores, `[..., classes]`. Ties go to the lower class id, and an example
            with a NaN score counts as a miss.
        k: How many classes to pick.
        class_id: If given, only labels of this class count.
        weights: A scalar, or one number per example.
    """
    scores = jnp.asarray(as_array(predictions))
    ids = _label_sets(_comparable(labels), scores.shape)
    _check_between("k", k, 1, scores.shape[-1])
    counted = ~jnp.tril(ids[..., :, None] == ids[..., None, :], -1).any(-1)
    if class_id is not None:
        _check_between("class_id", class_id, 0, scores.shape[-1] - 1)
        counted &= ids == class_id
    weights = _weights(weights, scores.shape[:-1])[..., None]
    invalid = _counts(weights, not_ids=~_is_whole(ids))
    return Metric(_sums(_in_top_k(ids, scores, k), weights * counted) | invalid, _ratio)


@_in_64_bits
def auc(
    labels: Any,
    predictions: Any,
    weights: Any = None,
    num_thresholds: int | None = None,
    curve: str = "ROC",
) -> Metric:
    """Computes the area under the ROC curve or the precision-recall curve.

    >>> metric = auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> print(metric.finalize(metric.state))
    0.75

    Args:
        labels: 0 for a negative, and 1 or any greater integer for a positive.
        predictions: Probabilities. Any outside [0, 1] make `finalize` raise a `ValueError`.
        weights: A scalar, one number per example, or one per element.
        num_thresholds: A number of evenly spaced thresholds, both ends included, as in TensorFlow.
            The default is about 16,000 thresholds, which are densest near 0 and 1.
        curve: `"ROC"` or `"PR"`.
    """
    areas = {"ROC": _area_under_roc, "PR": _area_under_pr}
    if curve not in areas:
        raise ValueError(f"curve must be 'ROC' or 'PR', but got {curve!r}.")
    labels, predictions = match_shapes(_comparable(labels), _float64(predictions))
    weights = _weights(weights, labels.shape)
    # A histogram per label holds the counts at every threshold, without a comparison for each.
    thresholds = _inner_thresholds(num_thresholds)
    buckets = jnp.searchsorted(thresholds, predictions, method="scan_unrolled")
    empty = jnp.zeros(len(thresholds) + 1, weights.dtype)
    histograms = {
        "positives": empty.at[buckets].add(weights * (labels != 0)),
        "negatives": empty.at[buckets].add(weights * (labels == 0)),
    }
    is_probability = (predictions >= 0) & (predictions <= 1)
    invalid = _counts(weights, not_binary_labels=~_is_binary(labels), out_of_range=~is_probability)
    return Metric(histograms | invalid, areas[curve])


def _float64(values: Any) -> jax.Array:
    array = jnp.asarray(as_array(values))
    return array.astype(jnp.promote_types(array.dtype, jnp.float64))


def _comparable(values: Any) -> jax.Array:
    """Widens floats to float64, so that comparing them with large integers is exact."""
    array = jnp.asarray(as_array(values))
    return _float64(array) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _weights(weights: Any, shape: tuple[int, ...]) -> jax.Array:
    return broadcast_weights(_float64(1.0 if weights is None else weights), shape)


def _sums(values: jax.Array, weights: jax.Array) -> _Sums:
    return {"total": weighted_sum(_float64(values), weights), "count": weights.sum()}


def _counts(weights: jax.Array, **masks: jax.Array) -> _Sums:
    """Counts the true elements of each mask, leaving out elements whose weight is zero."""
    return {name: jnp.sum(x & (weights != 0), dtype=jnp.float64) for name, x in masks.items()}


def _is_whole(values: jax.Array) -> jax.Array:
    return values == jnp.floor(values)


def _is_binary(values: jax.Array) -> jax.Array:
    return _is_whole(values) & (values >= 0)


def _binary(
    labels: Any, predictions: Any, weights: Any
) -> tuple[jax.Array, jax.Array, jax.Array, _Sums]:
    """Returns `(labels != 0, predictions != 0, weights, counts of the invalid values)`."""
    labels, predictions = match_shapes(_comparable(labels), _comparable(predictions))
    weights = _weights(weights, labels.shape)
    invalid = _counts(
        weights,
        not_binary_labels=~_is_binary(labels),
        not_binary_predictions=~_is_binary(predictions),
    )
    return labels != 0, predictions != 0, weights, invalid


def _errors(labels: Any, predictions: Any) -> jax.Array:
    labels, predictions = match_shapes(_float64(labels), _float64(predictions))
    return predictions - labels


def _inner_thresholds(count: int | None) -> np.ndarray:
    if count is None:
        return curves.fine_thresholds()
    count = arguments.integer("num_thresholds", count, minimum=2)
    return np.linspace(0, 1, count, dtype=np.float32)[1:-1].astype(np.float64)


def _check_between(name: str, value: int, low: int, high: int) -> None:
    if not low <= operator.index(value) <= high:
        raise ValueError(
            f"{name} must be from {low} to {high}, given the number of classes on the last axis "
            f"of the predictions, but got {value}."
        )


def _label_sets(labels: jax.Array, scores_shape: tuple[int, ...]) -> jax.Array:
    sets = labels[..., None] if labels.shape == scores_shape[:-1] else labels
    if not scores_shape or not sets.ndim or sets.shape[:-1] != scores_shape[:-1]:
        raise ValueError(
            "recall_at_k needs predictions of shape [..., classes] and labels of shape [...] or "
            f"[..., ids], but got predictions {scores_shape} and labels {labels.shape}."
        )
    return sets


def _in_top_k(ids: jax.Array, scores: jax.Array, k: int) -> jax.Array:
    classes = jnp.arange(scores.shape[-1])
    own = jnp.take_along_axis(scores, ids.astype(jnp.int32), axis=-1, mode="clip")
    others = scores[..., None, :]
    beaten = jnp.where(classes < ids[..., None], others >= own[..., None], others > own[..., None])
    is_class = (ids >= 0) & (ids <= classes[-1])
    return (beaten.sum(-1) < k) & is_class & ~jnp.isnan(scores).any(-1, keepdims=True)


def _checked(state: _Sums) -> _Sums:
    """Returns a metric's sums as NumPy arrays. Raises `ValueError` if any data was invalid."""
    for name, message in _INVALID_DATA_MESSAGES.items():
        if count := int(state.get(name, 0)):
            raise ValueError(message.format(count))
    return jax.tree.map(np.asarray, state)


def _ratio(state: _Sums) -> np.float64:
    state = _checked(state)
    return state["total"] / state["count"] if state["count"] else np.float64(0)


def _accuracy(state: _Sums) -> np.float64:
    state = _checked(state)
    if state["fractional_predictions"] and not state["fractional_labels"]:
        raise ValueError(
            f"accuracy takes classes, but {int(state['fractional_predictions'])} predictions were "
            "fractions, which no label is. Take `argmax(-1)` of scores, or apply a threshold, as "
            "in `probabilities > 0.5`."
        )
    return _ratio(state)


def _root_of_ratio(state: _Sums) -> np.float64:
    return np.sqrt(_ratio(state))


def _area_under_roc(state: _Sums) -> np.float64:
    state = _checked(state)
    return curves.area_under_roc(state["positives"], state["negatives"])


def _area_under_pr(state: _Sums) -> np.float64:
    state = _checked(state)
    return curves.area_under_pr(state["positives"], state["negatives"])
