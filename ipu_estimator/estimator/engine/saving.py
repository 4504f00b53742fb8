"""Matches a checkpoint to a traced model, and caches the last checkpoint read."""

import functools
import os
from collections.abc import Hashable
from typing import Any

from ipu_estimator.checkpoints import Checkpoint, checkpoint_stamp, read_checkpoint
from ipu_ops import VariableStore, errors
from ipu_ops.extend import Program, Snapshot
from ipu_ops.files import PathLike
from ipu_ops.profiling.measuring import Part, timed


def state_for(saved: Snapshot, program: Program[Any], store: VariableStore) -> Snapshot:
    """Renames saved values to match `store`. Raises if one that `program` reads is missing."""
    state = saved.renamed_for(store)
    if missing := sorted(
        v.name for v in state.missing(store.variables.values()) if program.reads(v)
    ):
        raise errors.NotFoundError(
            f"The checkpoint has no value for {', '.join(map(repr, missing))}. It was saved by "
            "another model or optimizer. Use that one, or train into another `model_dir`, where "
            "`warm_start_from` can take the variables that it does have. A layer that is made "
            "outside `model_fn` needs a `name`, or each new one gets a number."
        )
    return state


class CheckpointCache:
    """Reads checkpoints, and caches the last one until its files change."""

    def __init__(self) -> None:
        self._read = functools.lru_cache(maxsize=1)(self._read_stamped)

    def read(self, prefix: PathLike) -> Checkpoint:
        return self._read(os.fspath(prefix), checkpoint_stamp(prefix))

    @staticmethod
    def _read_stamped(prefix: str, _stamp: Hashable) -> Checkpoint:
        with timed(Part.CHECKPOINTS):
            return read_checkpoint(prefix)
