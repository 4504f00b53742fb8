"""The outfeeds through which an estimator's steps send values to the host."""

from typing import Any, Self

import jax
import numpy as np

from ipu_ops.arrays import as_arrays
from ipu_ops.extend import Keep, enqueue
from ipu_ops.precision import wide_dtype


class Outlet:
    """Enqueues a nest of arrays in each step, and collects them as `[steps, replicas, ...]`."""

    def __init__(self, nest: Any, keep: Keep = Keep.ALL) -> None:
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(as_arrays(nest))
        self._blocks: list[list[np.ndarray]] = []
        enqueue(self, self, leaves, keep)

    def connect(self, replicas: int) -> Self:
        return self

    def receive(self, leaves: list[np.ndarray]) -> None:
        self._blocks.append(leaves)

    def take(self) -> Any:
        """Removes and returns the arrays that have reached the host, or `None` if none have."""
        blocks, self._blocks = self._blocks, []
        if not blocks:
            return None
        return self._tree.unflatten(map(np.concatenate, zip(*blocks, strict=True)))


def as_wide(array: Any) -> np.ndarray:
    return np.asarray(array, wide_dtype(array))


def squeeze_replica_axis(nest: Any, replicas: int) -> Any:
    """Drops axis 1 of each `[steps, replicas, ...]` array in `nest` if `replicas` is 1."""
    return nest if replicas > 1 else jax.tree.map(lambda leaf: leaf[:, 0], nest)
