"""The loss of many batches, as one large batch would give it.

A loss is taken to be a sum of terms, one for each weighted loss in it, and a rest. A term is
averaged by the number of weights that are not zero, and the rest by the number of examples.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ipu_estimator.estimator.engine.batches import batch_sizes
from ipu_estimator.estimator.engine.device_step import Outputs
from ipu_estimator.outlets import as_wide
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.program.divisors import dividing_on_host

LossOf: TypeAlias = Callable[[Sequence[np.ndarray]], float]
"""Takes arrays that steps sent, `[steps, replicas, ...]`, and returns their mean loss."""


class MeanLoss:
    """Keeps a (total, count) for each term, and for the rest of each shape of batch."""

    def __init__(self) -> None:
        self._terms = collections.defaultdict[Hashable, Any](lambda: np.zeros(2))
        self._rests = collections.defaultdict[ElementSpec, Any](lambda: np.zeros(2))

    def add(
        self,
        outputs: Outputs,
        loss: float,
        loss_of: LossOf,
        arrays: Sequence[np.ndarray],
        host_counts: Sequence[float] = (),
    ) -> None:
        """Adds the batches of some steps.

        `loss_of` may be the user's code, so a term is found by doubling it and calling that again.

        Args:
            loss: What `loss_of(arrays)` gives.
            host_counts: Those of the weighted losses that `loss_of` itself computes.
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

        rest = loss
        for key, count, total in doubled:
            if count and np.isfinite(term := total - loss):
                self._terms[key] += (term * count, count)
                rest -= term
        is_new, batches = outputs.element not in self._rests, outputs.steps * outputs.replicas
        self._rests[outputs.element] += (rest * batches, batches)
        if is_new:
            self._sizes = batch_sizes(self._rests)

    def result(self) -> float:
        rest: Any = sum(self._sizes[element] * sums for element, sums in self._rests.items())
        return float(sum(total / count for total, count in (rest, *self._terms.values())))


def _pooled(counts: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The total counts, the terms, and the terms as if divided by the batches' mean count."""
    counts, terms = as_wide(counts), np.where(np.isfinite(terms), as_wide(terms), 0)
    means = counts.mean((0, 1))
    ratios = counts / np.where(means > 0, means, 1)
    return counts.sum((0, 1)), terms, terms * ratios[:, :, None]


def _plus(arrays: Sequence[np.ndarray], changes: np.ndarray) -> list[np.ndarray]:
    """Adds `changes[:, :, i]` to array i, which is one float for each batch unless they are 0."""

    def changed(array: np.ndarray, change: np.ndarray) -> np.ndarray:
        dtype = np.float64 if array.dtype == np.float64 else np.float32
        return (array + change.reshape(array.shape)).astype(dtype)

    pairs = zip(arrays, np.moveaxis(changes, 2, 0), strict=True)
    return [changed(array, change) if change.any() else array for array, change in pairs]


def _halving(position: int) -> Callable[[float], float]:
    calls: Iterator[int] = itertools.count()
    return lambda count: count / 2 if next(calls) == position else count
