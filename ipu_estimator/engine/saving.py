"""Between a store's state and a checkpoint."""

import dataclasses
import functools
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_estimator.checkpoints import Checkpoint, checkpoint_stamp, read_checkpoint
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops import VariableStore, errors, runtime
from ipu_ops.runtime import Part, PathLike, Program, Stored, StoreState, timed


@dataclasses.dataclass(frozen=True)
class SavedState(StoreState):
    """A checkpoint's values, with what `runtime.describe_unnamed` said of the model that saved."""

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


def state_for(saved: SavedState, program: Program[Any], store: VariableStore) -> StoreState:
    """The saved values by the store's names. Raises if one that the program reads is missing."""
    state = runtime.renamed_for(store, saved, saved.unnamed)
    absent = [v for name, v in sorted(store.variables.items()) if name not in state.variables]
    if missing := [v.name for v in absent if program.reads(v) and not v._may_be_unsaved]:
        raise errors.NotFoundError(
            None,
            None,
            f"The checkpoint has no value for {', '.join(map(repr, missing))}. It was saved by "
            "another model or optimizer. Use that one, or train into another `model_dir`, where "
            "`warm_start_from` can take the variables that it does have. A layer that is made "
            "outside `model_fn` needs a `name`, or each new one gets a number.",
        )
    return state


class CheckpointCache:
    """Reads checkpoints, and keeps the last for as long as its files do not change."""

    def __init__(self) -> None:
        self._read = functools.lru_cache(maxsize=1)(self._read_stamped)

    def read(self, prefix: PathLike) -> Checkpoint:
        return self._read(os.fspath(prefix), checkpoint_stamp(prefix))

    @staticmethod
    def _read_stamped(prefix: str, _stamp: Hashable) -> Checkpoint:
        with timed(Part.CHECKPOINTS):
            return read_checkpoint(prefix)
