"""Converts between a variable store's state and a checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops.execution.run import Stored
from ipu_ops.state.snapshots import StoreState


@dataclasses.dataclass(frozen=True)
class SavedState(StoreState):
    """A checkpoint's values, with what `describe_unnamed` said of the model that saved."""

    unnamed: Sequence[Mapping[str, Any]] = ()


def to_checkpoint(state: StoreState, *, step: int, extras: dict[str, Any]) -> Checkpoint:
    arrays = {name: stored.array for name, stored in state.variables.items()}
    arrays[GLOBAL_STEP] = np.asarray(step, np.int64)
    per_replica = frozenset(name for name, stored in state.variables.items() if stored.per_replica)
    draws = 0 if state.draws is None else state.draws.array.tolist()
    return Checkpoint(step, arrays, per_replica, {**extras, "random_draws": draws})


def to_state(checkpoint: Checkpoint) -> SavedState:
    """All that the checkpoint holds, for training to go on from."""
    values = checkpoint.variables.items()
    variables = {name: Stored(array, name in checkpoint.per_replica) for name, array in values}
    draws = np.asarray(checkpoint.extras.get("random_draws", 0), np.uint32)
    unnamed = checkpoint.extras.get("unnamed", ())
    return SavedState(variables, Stored(draws, per_replica=bool(draws.ndim)), unnamed)


def to_weights(checkpoint: Checkpoint) -> SavedState:
    """One value of each variable, so that an example's result does not depend on where it runs."""
    state = to_state(checkpoint)
    variables = {name: Stored(stored.merged) for name, stored in state.variables.items()}
    return SavedState(variables, unnamed=state.unnamed)
