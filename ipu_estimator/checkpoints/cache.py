"""Keeps the last checkpoint that an estimator opened, so that it is verified only once."""

from collections.abc import Collection, Hashable

from ipu_estimator.checkpoints.storage import Checkpoint, checkpoint_stamp, open_checkpoint
from ipu_ops.files import PathLike, as_path
from ipu_ops.profiling.measuring import Part, timed


class CheckpointCache:
    """An `open_checkpoint` that returns the same object until the checkpoint's files change."""

    _last: tuple[Hashable, Checkpoint] | None = None

    def __call__(self, prefix: PathLike, names: Collection[str] | None = None) -> Checkpoint:
        key = str(as_path(prefix)), checkpoint_stamp(prefix)
        if (last := self._last) and last[0] == key:
            return last[1]
        with timed(Part.CHECKPOINTS):
            checkpoint = open_checkpoint(prefix, names)
        if all(value is not None for value in checkpoint.variables.values()):
            self._last = key, checkpoint
        return checkpoint

    def clear(self) -> None:
        self._last = None
