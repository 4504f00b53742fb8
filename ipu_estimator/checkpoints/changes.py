"""Adds and deletes checkpoints so that the next writer can clean up after a crash.

Before it writes or deletes checkpoint data, a writer creates a `.pending` marker file for the
data's id. Only marked data is ever deleted, and never through a symbolic link. Hold
`locks.write_lock` when calling the functions that write.
"""

import contextlib
import re
import shutil
from pathlib import Path

from ipu_estimator.checkpoints.storage import (
    EncodedCheckpoint,
    data_ids,
    index_path,
    indexed_id,
    names_in,
)

_MARK = re.compile(r"\.(.+)\.([0-9a-f]{32})\.pending")


def add(encoded: EncodedCheckpoint, prefix: Path) -> None:
    """Writes a checkpoint. If it replaces another, the old data remains until `finish`."""
    _mark(prefix, indexed_id(prefix))
    _mark(prefix, encoded.data_id)
    encoded.store(prefix)


def drop(prefix: Path) -> None:
    """Deletes a checkpoint's index. Its data remains until `finish`.

    It skips symbolic links, and indexes that have no data id, such as TensorFlow's.
    """
    if not prefix.is_symlink() and (data_id := indexed_id(prefix)):
        _mark(prefix, data_id)
        index_path(prefix).unlink(missing_ok=True)


def finish(directory: Path) -> None:
    """Deletes all marked data that no index refers to, and then the marker files."""
    for name, data_id in marks(directory):
        prefix = directory / name
        if not prefix.is_symlink() and indexed_id(prefix) != data_id:
            shutil.rmtree(prefix / data_id, ignore_errors=True)
            with contextlib.suppress(OSError):  # It holds newer data, or the user's files.
                prefix.rmdir()
        _mark_path(prefix, data_id).unlink(missing_ok=True)


def marks(directory: Path) -> list[tuple[str, str]]:
    """Returns the checkpoint name and the data id of each marker file in `directory`."""
    matches = map(_MARK.fullmatch, sorted(names_in(directory)))
    return [(match[1], match[2]) for match in matches if match]


def has_unmarked_data(prefix: Path) -> bool:
    """Returns whether a checkpoint has data that is not being written or deleted."""
    return any(not _mark_path(prefix, data_id).exists() for data_id in data_ids(prefix))


def _mark(prefix: Path, data_id: str | None) -> None:
    if data_id:
        _mark_path(prefix, data_id).touch()


def _mark_path(prefix: Path, data_id: str) -> Path:
    return prefix.with_name(f".{prefix.name}.{data_id}.pending")
