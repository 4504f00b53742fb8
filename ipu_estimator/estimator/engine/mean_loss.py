"""Averages an evaluation's loss over many batches, to the value that one large batch would give.

The loss is treated as a sum. Each weighted loss in it (from `ipu_ops.losses`) is a "term", and is
averaged by its "count" of nonzero weights. What is left is averaged by the number of examples.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ipu_estimator.estimator.engine.batches import batch_sizes
from ipu_estimator.outlets import as_wide
from ipu_estimator.outputs import Outputs
from ipu_ops.extend import ElementSpec
from ipu_ops.weighting import dividing_on_host

LossOf: TypeAlias = Callable[[Sequence[np.ndarray]], float]
"""Takes arrays that steps sent, `[steps, replicas, ...]`, and returns their mean loss."""


class MeanLoss:
    """Accumulates the losses of an evaluation's batches, and computes their overall mean."""

    def __init__(self) -> None:
        self._terms = collections.defaultdict[Hashable, Any](lambda: np.zeros(2))
        self._remainders = collections.defaultdict[ElementSpec, Any](lambda: np.zeros(2))

    def add(
        self,
        outputs: Outputs,
        loss: float,
        loss_of: LossOf,
        arrays: Sequence[np.ndarray],
        host_counts: Sequence[float] = (),
    ) -> None:
        """Adds the loss of the steps in `outputs` to the mean.

        `loss_of` may be the user's code, which cannot be inspected. So the share of each weighted
        loss is measured as the amount by which the total loss grows when that weighted loss is
        doubled.

        Args:
            loss: What `loss_of(arrays)` gives.
            host_counts: The number of nonzero weights in each weighted loss that `loss_of`
                computes.
        """
        doubled: list[tuple[Hashable, float, float]] = []
        if "terms" in outputs.values:
            counts, own, pooled = _pooled(*outputs.values["terms"])
            arrays = _plus(arrays, (pooled - own).sum(-1))
            loss = loss_of(arrays)
            for k, count in enumerate(counts):
                doubled.append((("device", k), count, loss_of(_plus(arrays, pooled[..., k]))))
        for k, count in enumerate(host_counts):
            with dividing_on_host(_halving(k)):
                doubled.append((("host", k), count, loss_of(arrays)))

        remainder = loss
        for key, count, total in doubled:
            if count and np.isfinite(term := total - loss):
                self._terms[key] += (term * count, count)
                remainder -= term
        is_new, batches = outputs.element not in self._remainders, outputs.steps * outputs.replicas
        self._remainders[outputs.element] += (remainder * batches, batches)
        if is_new:
            self._sizes = batch_sizes(self._remainders)

    def result(self) -> float:
        remainder: Any = sum(
            self._sizes[element] * sums for element, sums in self._remainders.items()
        )
        return float(sum(total / count for total, count in (remainder, *self._terms.values())))


def _pooled(counts: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Prepares weighted losses (`terms`) for averaging, given their numbers of nonzero weights.

    Returns the `counts` summed over batches, the `terms` with non-finite values set to 0, and those
    terms multiplied by `count in their batch / mean count per batch`.
    """
    counts, terms = as_wide(counts), np.where(np.isfinite(terms), as_wide(terms), 0)
    means = counts.mean((0, 1))
    ratios = counts / np.where(means > 0, means, 1)
    return counts.sum((0, 1)), terms, terms * ratios[:, :, None]


def _plus(arrays: Sequence[np.ndarray], changes: np.ndarray) -> list[np.ndarray]:
    """Returns `arrays[i] + changes[:, :, i]` for each i. An all-zero change is skipped."""

    def changed(array: np.ndarray, change: np.ndarray) -> np.ndarray:
        dtype = np.float64 if array.dtype == np.float64 else np.float32
        return (array + change.reshape(array.shape)).astype(dtype)

    pairs = zip(arrays, np.moveaxis(changes, 2, 0), strict=True)
    return [changed(array, change) if change.any() else array for array, change in pairs]


def _halving(position: int) -> Callable[[float], float]:
    calls: Iterator[int] = itertools.count()
    return lambda count: count / 2 if next(calls) == position else count
