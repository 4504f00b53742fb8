"""A directory of copies, listed by merit, so that its "latest" checkpoint is the best."""

from collections.abc import Sequence
from pathlib import Path

from ipu_estimator.checkpoints import locks
from ipu_estimator.checkpoints.listing import write_listing
from ipu_estimator.checkpoints.storage import Encoded, delete_data, index_path, read_checkpoint


def copy_checkpoint(prefix: Path, directory: Path) -> None:
    """Stores a verified copy under the same name, without listing it."""
    encoded, copy = Encoded(read_checkpoint(prefix)), directory / prefix.name
    directory.mkdir(parents=True, exist_ok=True)
    with locks.writing_alone(directory):
        encoded.store(copy)
        delete_data(copy, keep=encoded.data_id)


def rank_checkpoints(directory: Path, kept: Sequence[str], dropped: Sequence[str]) -> None:
    """Lists the names in `kept`, which has the best first, and only then deletes the others."""
    with locks.writing_alone(directory):
        write_listing(directory, [*reversed(kept)])
        for name in dropped:
            index_path(directory / name).unlink(missing_ok=True)
            delete_data(directory / name)
