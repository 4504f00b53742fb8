"""Reads one checkpoint, in our formats (a JSON index and its data) or in TensorFlow's."""

import dataclasses
import json
from collections.abc import Collection, Hashable

import numpy as np

from ipu_estimator.checkpoints import contents
from ipu_estimator.checkpoints.blocks import read_blocks
from ipu_estimator.checkpoints.bundles import EncodedBundle, bundle_stamp, load_bundle
from ipu_estimator.checkpoints.contents import Bundle, Checkpoint, array_checksum
from ipu_estimator.checkpoints.encoding import FORMAT_VERSION, EncodedCheckpoint
from ipu_estimator.checkpoints.layout import DATA_ID, find_index, head, index_path, is_bundle
from ipu_estimator.checkpoints.locks import await_write
from ipu_estimator.checkpoints.saved_arrays import open_arrays
from ipu_ops import errors
from ipu_ops.errors import check_format
from ipu_ops.files import ABSENT, AnyPath, PathLike, as_path

__all__ = [
    "FORMAT_VERSION",
    "Bundle",
    "Checkpoint",
    "DamagedCheckpointError",
    "EncodedCheckpoint",
    "array_checksum",
    "checkpoint_stamp",
    "encode",
    "index_path",
    "open_checkpoint",
    "read_checkpoint",
]

# Any other OSError, such as too many open files, says nothing about the checkpoint.
DAMAGE = (*ABSENT, IsADirectoryError, ValueError, LookupError, TypeError, AttributeError)


class DamagedCheckpointError(errors.InvalidArgumentError):
    """A checkpoint's files are truncated, modified or missing."""


def encode(checkpoint: Checkpoint) -> EncodedCheckpoint | EncodedBundle:
    """Validates a checkpoint and prepares it for writing, for TensorFlow if it has a `bundle`."""
    if checkpoint.bundle is None:
        return EncodedCheckpoint(checkpoint)
    return EncodedBundle(checkpoint, checkpoint.bundle)


def read_checkpoint(prefix: PathLike) -> Checkpoint:
    """Returns what `open_checkpoint` does, with every variable loaded as a NumPy array."""
    checkpoint = open_checkpoint(prefix)
    variables = {name: np.asarray(value) for name, value in checkpoint.variables.items()}
    return dataclasses.replace(checkpoint, variables=variables)


def open_checkpoint(prefix: PathLike, names: Collection[str] | None = None) -> Checkpoint:
    """Verifies a checkpoint in any format, and returns it.

    The arrays of format 2 are lazy, and stay readable if the checkpoint is deleted.

    Args:
        names: The only variables that are wanted. The others may have the value `None`.

    Raises:
        errors.NotFoundError: There is no checkpoint with this prefix.
        errors.InvalidArgumentError: It is damaged, or in a newer format.
        OSError: The operating system could not read the files, which may still be intact.
        ImportError: It is in TensorFlow's format, and TensorFlow is not installed.
    """
    prefix = as_path(prefix, "checkpoint_path")
    stamp, target = checkpoint_stamp(prefix), _followed(prefix)
    try:
        if not is_bundle(target):
            return _open(prefix, names)
        checkpoint = load_bundle(target)
    except DAMAGE as error:
        if checkpoint_stamp(prefix) != stamp:  # A writer replaced it during the read.
            return open_checkpoint(prefix, names)
        message = (
            f"The checkpoint {prefix} is damaged, or was not written by ipu-estimator or "
            f"TensorFlow ({type(error).__name__}: {error}). Use an earlier one, or restore it from "
            "a copy."
        )
        raise DamagedCheckpointError(message) from error
    # Otherwise the tensors and the extras may come from two different writes.
    return checkpoint if checkpoint_stamp(prefix) == stamp else open_checkpoint(prefix, names)


def checkpoint_stamp(prefix: PathLike) -> Hashable:
    """Returns a value that changes when a checkpoint is rewritten. Raises if there is none."""
    prefix = as_path(prefix, "checkpoint_path")
    await_write(prefix.parent)
    target = _followed(prefix)
    try:  # File times can be too coarse to tell.
        return bundle_stamp(target) if is_bundle(target) else head(index_path(target))
    except ABSENT:
        message = (
            f"There is no checkpoint {prefix}: {index_path(prefix)} does not exist. Pass a prefix "
            "such as 'model_dir/model.ckpt-100', or the result of latest_checkpoint(model_dir)."
        )
        raise errors.NotFoundError(message) from None


def _followed(prefix: AnyPath) -> AnyPath:
    """Returns the prefix that the checkpoint's index has. It differs if `prefix` is a link."""
    index = find_index(prefix)
    return index.parent / index.name.removesuffix(".index")


def _open(prefix: AnyPath, names: Collection[str] | None) -> Checkpoint:
    index = json.loads(find_index(prefix).read_text("utf-8"))
    check_format(f"The checkpoint {prefix}", index["format_version"], FORMAT_VERSION)
    if not DATA_ID.fullmatch(index["data_id"]):
        raise ValueError("the data id is malformed")
    if not contents.matches_checksum(index):
        raise ValueError("the index does not match its checksum")
    folder, entries = prefix / index["data_id"], index["variables"]
    if index["format_version"] == 1:
        return contents.decode(index, read_blocks(folder, sum(contents.variable_sizes(index))))
    arrays = open_arrays(folder, [x for x in entries if names is None or x["name"] in names])
    return contents.checkpoint_of(index, {x["name"]: arrays.get(x["name"]) for x in entries})
