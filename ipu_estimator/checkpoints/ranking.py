"""A directory of checkpoint copies ranked by a metric, whose "latest" checkpoint is the best."""

from collections.abc import Sequence
from pathlib import Path

from ipu_estimator.checkpoints import changes, locks
from ipu_estimator.checkpoints.listing import write_listing
from ipu_estimator.checkpoints.storage import EncodedCheckpoint, read_checkpoint


def copy_checkpoint(prefix: Path, directory: Path) -> None:
    """Verifies a checkpoint and copies it to `directory`, without adding it to the listing."""
    encoded = EncodedCheckpoint(read_checkpoint(prefix))
    directory.mkdir(parents=True, exist_ok=True)
    with locks.write_lock(directory):
        changes.add(encoded, directory / prefix.name)
        changes.finish(directory)


def rank_checkpoints(directory: Path, kept: Sequence[str], dropped: Sequence[str]) -> None:
    """Writes a listing of `kept`, given best first, and then deletes the `dropped` checkpoints."""
    with locks.write_lock(directory):
        write_listing(directory, [*reversed(kept)])
        for name in dropped:
            changes.drop(directory / name)
        changes.finish(directory)
