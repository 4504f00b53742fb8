"""Metrics that are exact over any split of the data into batches and replicas.

A metric turns one batch into sums. The estimator adds those up and divides only at the end.
`weights` is a scalar, one number per example, or one per element; a weight of zero leaves the
element out. A ratio of 0/0 is 0.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.runtime import as_float, broadcast_weights, match_shapes, weighted_sum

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

_Sums = dict[str, np.ndarray]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """One batch's share of a metric, and the way to turn all shares into its value.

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


def mean(values: Any, weights: Any = None) -> Metric:
    """The weighted mean of all elements.

    >>> metric = mean([1, 2, 6], weights=[1, 1, 2])
    >>> print(metric.finalize(metric.state))
    3.75
    """
    values = as_float(values)
    weights = broadcast_weights(weights, values.shape)
    return Metric({"total": weighted_sum(values, weights), "count": weights.sum()}, _ratio)


def accuracy(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The share of predictions that equal their label. It takes classes, not scores."""
    labels, predictions = match_shapes(_comparable(labels), _comparable(predictions))
    return mean(labels == predictions, weights)


def precision(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The share of true predictions whose label is true. Anything but zero counts as true."""
    labels, predictions = match_shapes(jnp.asarray(labels), jnp.asarray(predictions))
    return mean(labels != 0, broadcast_weights(weights, labels.shape) * (predictions != 0))


def recall(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The share of true labels whose prediction is true. Anything but zero counts as true."""
    labels, predictions = match_shapes(jnp.asarray(labels), jnp.asarray(predictions))
    return mean(predictions != 0, broadcast_weights(weights, labels.shape) * (labels != 0))


def mean_absolute_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The mean of `abs(predictions - labels)`."""
    return mean(jnp.abs(_errors(labels, predictions)), weights)


def mean_squared_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The mean of `(predictions - labels) ** 2`."""
    return mean(jnp.square(_errors(labels, predictions)), weights)


def root_mean_squared_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The root of the mean squared error of all the data, not the mean of each batch's root."""
    return Metric(mean_squared_error(labels, predictions, weights).state, _root_of_ratio)


def recall_at_k(
    labels: Any, predictions: Any, k: int, class_id: int | None = None, weights: Any = None
) -> Metric:
    """The share of labels that are among their example's `k` best-scored classes.

    >>> metric = recall_at_k([2, 0], [[0.5, 0.1, 0.4], [0.1, 0.5, 0.4]], k=2)
    >>> print(metric.finalize(metric.state))
    0.5

    Args:
        labels: One class id per example, `[...]`, or a set of them, `[..., ids]`. A repeated id
            counts once, and one that is not a class is never found.
        predictions: Scores, `[..., classes]`. Ties go to the lower class id.
        k: How many classes to pick.
        class_id: If given, only labels of this class count.
        weights: A scalar, or one number per example.
    """
    scores = _comparable(predictions)
    ids = _label_sets(jnp.asarray(labels), scores.shape)
    _check_between("k", k, 1, scores.shape[-1])
    counted = ~jnp.tril(ids[..., :, None] == ids[..., None, :], -1).any(-1)
    if class_id is not None:
        _check_between("class_id", class_id, 0, scores.shape[-1] - 1)
        counted &= ids == class_id
    weights = broadcast_weights(weights, scores.shape[:-1])
    return mean(_in_top_k(ids, scores, k), weights[..., None] * counted)


def auc(
    labels: Any,
    predictions: Any,
    weights: Any = None,
    num_thresholds: int = 200,
    curve: str = "ROC",
) -> Metric:
    """The area under a curve, by trapezoids between evenly spaced thresholds.

    >>> metric = auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> print(metric.finalize(metric.state))
    0.75

    Args:
        labels: Anything but zero is a positive.
        predictions: Probabilities. Any outside [0, 1] make `finalize` raise a `ValueError`.
        weights: A scalar, one number per example, or one per element.
        num_thresholds: How many points the curve has, both ends included.
        curve: `"ROC"`, or `"PR"` for precision against recall.
    """
    areas = {"ROC": _area_under_roc, "PR": _area_under_pr}
    if curve not in areas:
        raise ValueError(f"curve must be 'ROC' or 'PR', but got {curve!r}.")
    if operator.index(num_thresholds) < 2:
        raise ValueError(f"num_thresholds must be at least 2, but got {num_thresholds}.")
    labels, predictions = match_shapes(jnp.asarray(labels), as_float(predictions))
    weights = broadcast_weights(weights, labels.shape)
    # A histogram per label holds the counts at every threshold, without a comparison for each.
    inner_thresholds = np.linspace(0, 1, num_thresholds)[1:-1].astype(predictions.dtype)
    buckets = jnp.searchsorted(inner_thresholds, predictions, method="scan_unrolled")
    empty = jnp.zeros(num_thresholds - 1, weights.dtype)
    in_range = (predictions >= 0) & (predictions <= 1)
    state = {
        "positives": empty.at[buckets].add(weights * (labels != 0)),
        "negatives": empty.at[buckets].add(weights * (labels == 0)),
        "out_of_range": jnp.sum(~in_range & (weights != 0), dtype=jnp.float32),
    }
    return Metric(state, areas[curve])


def _comparable(values: Any) -> jax.Array:
    """Widens narrow floats, which would otherwise round the integers that they are compared to."""
    array = jnp.asarray(values)
    return as_float(array) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _errors(labels: Any, predictions: Any) -> jax.Array:
    labels, predictions = match_shapes(as_float(labels), as_float(predictions))
    return predictions - labels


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
    return sets.astype(jnp.int32)


def _in_top_k(ids: jax.Array, scores: jax.Array, k: int) -> jax.Array:
    """Counts the classes that beat each label, which is cheaper than sorting them."""
    classes = jnp.arange(scores.shape[-1])
    own = jnp.take_along_axis(scores, ids, axis=-1, mode="clip")
    rivals = scores[..., None, :]
    beaten = jnp.where(classes < ids[..., None], rivals >= own[..., None], rivals > own[..., None])
    return (beaten.sum(-1) < k) & (ids >= 0) & (ids < len(classes)) & ~jnp.isnan(own)


def _divide(numerator: Any, denominator: Any, *, undefined: float = 0.0) -> Any:
    result = np.full(np.shape(numerator), undefined)
    return np.divide(numerator, denominator, out=result, where=np.asarray(denominator) != 0)[()]


def _ratio(state: _Sums) -> np.float64:
    return _divide(state["total"], state["count"])


def _root_of_ratio(state: _Sums) -> np.float64:
    return np.sqrt(_ratio(state))


def _positives_by_threshold(state: _Sums) -> tuple[np.ndarray, np.ndarray]:
    """Gives the true and the false positives as the threshold falls from above 1 to below 0."""
    if state["out_of_range"]:
        raise ValueError(
            f"auc needs probabilities, but {int(state['out_of_range'])} predictions were NaN or "
            "outside [0, 1]. Apply a sigmoid or softmax to logits first."
        )
    true, false = (np.append(0, state[key][::-1]).cumsum() for key in ("positives", "negatives"))
    return true, false


def _area_under_roc(state: _Sums) -> Any:
    true, false = _positives_by_threshold(state)
    return np.trapezoid(_divide(true, true[-1]), _divide(false, false[-1]))


def _area_under_pr(state: _Sums) -> Any:
    true, false = _positives_by_threshold(state)
    # The curve starts at precision 1, or a perfect classifier could score one half.
    return np.trapezoid(_divide(true, true + false, undefined=1.0), _divide(true, true[-1]))
