"""Adds and deletes checkpoints so that the next writer can clean up after a crash.

Before it writes or deletes checkpoint data, a writer creates a `.pending` marker file for the
data id, which is the name of the data's folder, or `bundle` for TensorFlow's files. Only marked
data is ever deleted, and never through a symbolic link. Hold `locks.write_lock` when calling the
functions that write.
"""

import contextlib
import re
from pathlib import Path

from ipu_estimator.checkpoints import bundles, locks
from ipu_estimator.checkpoints.encoding import EncodedCheckpoint, staged_data
from ipu_estimator.checkpoints.layout import (
    data_ids,
    has_shards,
    index_path,
    indexed_id,
    is_bundle,
)
from ipu_ops.files import AnyPath, names_in, remove_tree

_MARK = re.compile(rf"\.(.+)\.([0-9a-f]{{32}}|{bundles.DATA_ID})\.pending")


def add(encoded: EncodedCheckpoint | bundles.EncodedBundle, prefix: AnyPath) -> None:
    """Writes a checkpoint. If one was already at `prefix`, its data remains until `finish` runs."""
    is_shared = isinstance(encoded, EncodedCheckpoint) and encoded.shares
    if is_shared and not _mark_path(prefix, encoded.data_id).exists():
        mark(prefix, encoded.data_id)  # Some of the data may have been written since.
        raise FileNotFoundError("another writer to the same folder deleted the unfinished data")
    try:
        if replaced := indexed_id(prefix):
            mark(prefix, replaced)
        mark(prefix, encoded.data_id)
        encoded.store(prefix)
    except Exception:
        discard(prefix, encoded.data_id)
        raise


def discard(prefix: AnyPath, data_id: str) -> None:
    """Tries to delete the data of a failed write, which may have filled the disk."""
    with contextlib.suppress(OSError):
        if data_id != bundles.DATA_ID and indexed_id(prefix) != data_id:
            _settle(prefix, data_id)


def mark(prefix: AnyPath, data_id: str) -> None:
    """Lets `finish` delete some data, unless the checkpoint's index then refers to it."""
    _mark_path(prefix, data_id).touch()


def drop(prefix: AnyPath, *, even_bundle: bool) -> None:
    """Deletes a checkpoint's `.index` file, and marks its data for `finish` to delete.

    Does nothing if `prefix` is a symbolic link. A checkpoint in TensorFlow's format is deleted
    only with `even_bundle`.
    """
    is_droppable_bundle = even_bundle and (is_bundle(prefix) or has_shards(prefix))
    data_id = indexed_id(prefix) or (bundles.DATA_ID if is_droppable_bundle else None)
    if data_id and not prefix.is_symlink():
        mark(prefix, data_id)
        index_path(prefix).unlink(missing_ok=True)


def finish(directory: AnyPath) -> None:
    """Deletes the data that has a `.pending` marker and no index, then the markers."""
    locks.check_trainer(directory)  # The markers might be those of a save in progress.
    for name, data_id in marks(directory):
        _settle(directory / name, data_id)


def _settle(prefix: AnyPath, data_id: str) -> None:
    if data_id == bundles.DATA_ID:
        for path in (*bundles.stale_files(prefix), *bundles.orphaned_extras(prefix.parent)):
            path.unlink(missing_ok=True)
    elif not prefix.is_symlink() and indexed_id(prefix) != data_id:
        remove_tree(prefix / data_id)
        with contextlib.suppress(OSError):  # It holds newer data, or the user's files.
            prefix.rmdir()
    if isinstance(prefix, Path):
        remove_tree(staged_data(prefix, data_id))
    _mark_path(prefix, data_id).unlink(missing_ok=True)


def marks(directory: AnyPath) -> list[tuple[str, str]]:
    """Returns the checkpoint name and data id of each `.pending` file in `directory`."""
    matches = map(_MARK.fullmatch, sorted(names_in(directory)))
    return [(match[1], match[2]) for match in matches if match]


def has_unmarked_data(prefix: AnyPath) -> bool:
    """Returns whether a checkpoint has data that is not being written or deleted."""
    present = data_ids(prefix) + ([bundles.DATA_ID] if has_shards(prefix) else [])
    return any(not _mark_path(prefix, data_id).exists() for data_id in present)


def _mark_path(prefix: AnyPath, data_id: str) -> AnyPath:
    return prefix.with_name(f".{prefix.name}.{data_id}.pending")
