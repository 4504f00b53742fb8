"""Converts between a `Snapshot` of variables and a `Checkpoint`."""

from typing import Any

import numpy as np

from ipu_estimator.checkpoints import bookkeeping
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops.extend import Distribution, LazyArray, Snapshot, Stored, regions


def to_arrays(snapshot: Snapshot) -> tuple[dict[str, Any], frozenset[str]]:
    """Returns a snapshot's arrays by name, and the names of those with one value per replica."""
    values = snapshot.variables.items()
    arrays = {name: x.array for name, x in values}
    return arrays, frozenset(name for name, x in values if x.per_replica)


def to_checkpoint(snapshot: Snapshot, *, step: int, extras: dict[str, Any]) -> Checkpoint:
    """Returns an estimator's checkpoint for a snapshot that was taken at global step `step`."""
    arrays, per_replica = to_arrays(snapshot)
    arrays[GLOBAL_STEP] = np.asarray(step, np.int64)
    draws = 0 if snapshot.draws is None else snapshot.draws.array.tolist()
    extras = {**extras, "unnamed": snapshot.unnamed, "random_draws": draws}
    extras |= bookkeeping.record(snapshot)
    return Checkpoint(step, arrays, per_replica, extras)


def to_state(checkpoint: Checkpoint) -> Snapshot:
    """Returns a snapshot to resume training from, with every replica's values and random state."""
    variables = {
        name: Stored(array, Distribution.of(varies=name in checkpoint.per_replica))
        for name, array in checkpoint.variables.items()
    }
    draws = np.asarray(checkpoint.extras.get("random_draws", 0), np.uint32)
    unnamed = checkpoint.extras.get("unnamed", ())
    return Snapshot(variables, Stored(draws, Distribution.of(varies=draws.ndim > 0)), unnamed)


def to_weights(checkpoint: Checkpoint) -> Snapshot:
    """Returns a snapshot for inference, in which all replicas share one value of each variable."""
    state = to_state(checkpoint)
    variables = {name: Stored(_merged(stored)) for name, stored in state.variables.items()}
    return Snapshot(variables, unnamed=state.unnamed)


def value_of(checkpoint: Checkpoint, name: str) -> np.ndarray:
    """Returns a new array with the value that a variable has in `to_weights`."""
    distribution = Distribution.of(varies=name in checkpoint.per_replica)
    return regions.copy(_merged(Stored(checkpoint.variables[name], distribution)))


def _merged(stored: Stored) -> Any:
    if not stored.per_replica:
        return stored.array
    return _Merged(stored) if stored.shape and regions.is_large(stored.array) else stored.merged


class _Merged(LazyArray):
    """`Stored.merged`, for an array such as a gradient accumulator that may never be needed."""

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored.shape, stored.array.dtype)
        self._copies = stored.array

    def read(self, region: tuple[range, ...]) -> np.ndarray:
        copies = regions.read(self._copies, (range(self._copies.shape[0]), *region))
        return np.asarray(Stored(copies, Distribution.PER_REPLICA).merged)
