"""Averages an evaluation's loss over many batches, to the value that one large batch would give.

The loss is split into one term for each weighted loss in it, and a remainder. A term is averaged by
its number of nonzero weights, and the remainder by the number of examples.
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
    """The running mean loss: a total and a count for each term, and for each shape's remainder."""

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
        """Adds the batches of some steps.

        `loss_of` may be the user's code, which cannot be inspected. So each term is measured as
        the amount by which the loss grows when that term is doubled.

        Args:
            loss: What `loss_of(arrays)` gives.
            host_counts: The counts of the weighted losses that `loss_of` itself computes.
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
    """Returns the summed counts, the terms, and the terms rescaled to the batches' mean count."""
    counts, terms = as_wide(counts), np.where(np.isfinite(terms), as_wide(terms), 0)
    means = counts.mean((0, 1))
    ratios = counts / np.where(means > 0, means, 1)
    return counts.sum((0, 1)), terms, terms * ratios[:, :, None]


def _plus(arrays: Sequence[np.ndarray], changes: np.ndarray) -> list[np.ndarray]:
    """Adds `changes[:, :, i]` to `arrays[i]`. Only arrays of one float per batch have changes."""

    def changed(array: np.ndarray, change: np.ndarray) -> np.ndarray:
        dtype = np.float64 if array.dtype == np.float64 else np.float32
        return (array + change.reshape(array.shape)).astype(dtype)

    pairs = zip(arrays, np.moveaxis(changes, 2, 0), strict=True)
    return [changed(array, change) if change.any() else array for array, change in pairs]


def _halving(position: int) -> Callable[[float], float]:
    calls: Iterator[int] = itertools.count()
    return lambda count: count / 2 if next(calls) == position else count
