"""A directory of copies, listed by merit, so that its "latest" checkpoint is the best."""

from collections.abc import Sequence
from pathlib import Path

from ipu_estimator.checkpoints import changes, locks
from ipu_estimator.checkpoints.listing import write_listing
from ipu_estimator.checkpoints.storage import Encoded, read_checkpoint


def copy_checkpoint(prefix: Path, directory: Path) -> None:
    """Stores a verified copy under the same name, without listing it."""
    encoded = Encoded(read_checkpoint(prefix))
    directory.mkdir(parents=True, exist_ok=True)
    with locks.writing_alone(directory):
        changes.add(encoded, directory / prefix.name)
        changes.finish(directory)


def rank_checkpoints(directory: Path, kept: Sequence[str], dropped: Sequence[str]) -> None:
    """Lists the names in `kept`, which has the best first, and only then deletes the others."""
    with locks.writing_alone(directory):
        write_listing(directory, [*reversed(kept)])
        for name in dropped:
            changes.drop(directory / name)
        changes.finish(directory)
