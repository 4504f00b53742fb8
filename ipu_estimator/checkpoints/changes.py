"""Adds and deletes checkpoints so that the next writer can finish what a kill cuts short.

A writer marks data, by its id, before it writes or drops it. Only marked data is ever deleted, and
never through a symbolic link. Call the functions that write inside `locks.writing_alone`.
"""

import contextlib
import re
import shutil
from pathlib import Path

from ipu_estimator.checkpoints.storage import Encoded, data_ids, index_path, indexed_id, names_in

_MARK = re.compile(r"\.(.+)\.([0-9a-f]{32})\.pending")


def add(encoded: Encoded, prefix: Path) -> None:
    """Stores a checkpoint. The data of one that it replaces stays until `finish`."""
    _mark(prefix, indexed_id(prefix))
    _mark(prefix, encoded.data_id)
    encoded.store(prefix)


def drop(prefix: Path) -> None:
    """Deletes a checkpoint's index, and leaves its data for `finish`.

    A linked folder stays as it is, and so does an index that names no data, such as TensorFlow's.
    """
    if not prefix.is_symlink() and (data_id := indexed_id(prefix)):
        _mark(prefix, data_id)
        index_path(prefix).unlink(missing_ok=True)


def finish(directory: Path) -> None:
    """Deletes the marked data that no index points to, and then the marks."""
    for name, data_id in marks(directory):
        prefix = directory / name
        if not prefix.is_symlink() and indexed_id(prefix) != data_id:
            shutil.rmtree(prefix / data_id, ignore_errors=True)
            with contextlib.suppress(OSError):  # It holds newer data, or the user's files.
                prefix.rmdir()
        _mark_path(prefix, data_id).unlink(missing_ok=True)


def marks(directory: Path) -> list[tuple[str, str]]:
    """The checkpoint's name and the data id of each change that is not finished."""
    matches = map(_MARK.fullmatch, sorted(names_in(directory)))
    return [(match[1], match[2]) for match in matches if match]


def has_unmarked_data(prefix: Path) -> bool:
    """Whether the folder holds data that no writer is in the middle of adding or deleting."""
    return any(not _mark_path(prefix, data_id).exists() for data_id in data_ids(prefix))


def _mark(prefix: Path, data_id: str | None) -> None:
    if data_id:
        _mark_path(prefix, data_id).touch()


def _mark_path(prefix: Path, data_id: str) -> Path:
    return prefix.with_name(f".{prefix.name}.{data_id}.pending")
