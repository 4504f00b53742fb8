"""Reads and writes the files of one checkpoint: its JSON index and its data."""

import contextlib
import dataclasses
import json
import math
import operator
import os
import re
import secrets
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_estimator.checkpoints.blocks import read_blocks, write_blocks
from ipu_estimator.checkpoints.locks import await_write, replace_locked, temporary_locked
from ipu_ops import errors
from ipu_ops.errors import check_format
from ipu_ops.files import PathLike, local_path, sync

FORMAT_VERSION = 1
_DATA_ID = re.compile(r"[0-9a-f]{32}")
_HEAD_BYTES = 128
_ABSENT = (FileNotFoundError, NotADirectoryError)
# Any other OSError, such as too many open files, says nothing about the checkpoint.
_DAMAGE = (*_ABSENT, IsADirectoryError, ValueError, LookupError, TypeError, AttributeError)


class DamagedCheckpointError(errors.InvalidArgumentError):
    """A checkpoint's files are truncated, modified or missing."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The contents of one checkpoint, as NumPy arrays and JSON.

    Attributes:
        step: The number of training steps done.
        variables: The value of each variable, by name.
        per_replica: The names of the variables whose first axis has one value per replica.
        extras: Other state, such as the position in the input, as JSON values.
    """

    step: int
    variables: dict[str, np.ndarray]
    per_replica: frozenset[str] = frozenset()
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


class EncodedCheckpoint:
    """A checkpoint that has been validated and is ready for `store` to write it to disk."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._arrays = {name: _storable(name, x) for name, x in checkpoint.variables.items()}
        # Through JSON, so that the checksum covers what a reader will see.
        index = json.loads(json.dumps(_describe(checkpoint, self._arrays)))
        self._text = json.dumps(index | {"crc32": _checksum(index)}, indent=1)
        self.data_id = index["data_id"]

    def store(self, prefix: Path) -> None:
        """Writes the checkpoint atomically. A failure leaves any earlier one at `prefix` intact."""
        stream = np.concatenate([np.empty(0, np.uint8), *map(_bytes_of, self._arrays.values())])
        with temporary_locked(prefix.parent, self.data_id) as data:
            write_blocks(data, stream)
            for path in (*data.rglob("*"), data):
                sync(path)
            if prefix.is_symlink():  # The folder that it points to may be another run's.
                prefix.unlink()
            prefix.mkdir(exist_ok=True)
            data.rename(prefix / self.data_id)
        sync(prefix)
        replace_locked(index_path(prefix), self._text + "\n")


def read_checkpoint(prefix: PathLike) -> Checkpoint:
    """Loads a checkpoint and verifies every variable's checksum.

    Raises:
        errors.NotFoundError: There is no checkpoint with this prefix.
        errors.InvalidArgumentError: It is damaged, or in a newer format.
        OSError: The operating system could not read the files, which may still be intact.
    """
    stamp = checkpoint_stamp(prefix)
    try:
        return _load(Path(prefix))
    except _DAMAGE as error:
        if checkpoint_stamp(prefix) != stamp:  # A writer replaced it during the read.
            return read_checkpoint(prefix)
        message = (
            f"The checkpoint {prefix} is damaged, or was not written by ipu-estimator "
            f"({type(error).__name__}: {error}). Use an earlier one, or restore it from a copy."
        )
        raise DamagedCheckpointError(message) from error


def checkpoint_stamp(prefix: PathLike) -> Hashable:
    """Returns a value that changes when a checkpoint is rewritten. Raises if there is none."""
    await_write(Path(local_path("checkpoint_path", prefix)).parent)
    try:
        return _head(find_index(prefix))  # File times can be too coarse to tell.
    except _ABSENT:
        message = (
            f"There is no checkpoint {prefix}: {index_path(prefix)} does not exist. Pass a prefix "
            "such as 'model_dir/model.ckpt-100', or the result of latest_checkpoint(model_dir)."
        )
        raise errors.NotFoundError(message) from None


def index_path(prefix: PathLike) -> Path:
    return Path(f"{Path(prefix)}.index")


def find_index(prefix: PathLike) -> Path:
    """Returns the path of a checkpoint's index, following `prefix` if it is a symbolic link."""
    index = index_path(prefix)
    if index.exists() or not Path(prefix).is_symlink():
        return index
    return index_path(os.path.realpath(prefix))


def indexed_id(prefix: Path) -> str | None:
    """Returns the data folder's name from an index, or `None` if the index is absent or damaged."""
    with contextlib.suppress(*_ABSENT):
        if match := _DATA_ID.search(_head(index_path(prefix)).decode(errors="replace")):
            return match[0]
    return None


def data_ids(prefix: Path) -> list[str]:
    """Returns the names of the data folders (32 hex digits each) in the folder `prefix`."""
    return list(filter(_DATA_ID.fullmatch, names_in(prefix)))


def names_in(folder: Path) -> list[str]:
    """Returns the names in a folder, or `[]` if it is missing. Other OS errors propagate."""
    try:
        return os.listdir(folder)  # noqa: PTH208 (every `predict` lists its `model_dir`)
    except _ABSENT:
        return []


def _head(index: Path) -> bytes:
    """Returns the first bytes of an index file, which include the name of its data folder."""
    with index.open("rb", buffering=0) as file:
        return file.read(_HEAD_BYTES)


def _storable(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(
            f"Checkpoints hold numbers, but variable {name!r} is of type {array.dtype}."
        )
    return array.astype(array.dtype.name, copy=False)  # The name implies the native byte order.


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def array_checksum(array: np.ndarray) -> int:
    return zlib.crc32(_bytes_of(array).data)


def _describe(checkpoint: Checkpoint, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "data_id": secrets.token_hex(16),
        "step": operator.index(checkpoint.step),
        "extras": checkpoint.extras,
        "variables": [
            {
                "name": name,
                "shape": array.shape,
                "dtype": array.dtype.name,
                "per_replica": name in checkpoint.per_replica,
                "crc32": array_checksum(array),
            }
            for name, array in arrays.items()
        ],
    }


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index).encode())


def matches_checksum(index: dict[str, Any]) -> bool:
    """Returns whether an index's checksum is correct. An index without a checksum passes."""
    rest = {key: value for key, value in index.items() if key != "crc32"}
    return index.get("crc32") in (None, _checksum(rest))


def variable_sizes(index: dict[str, Any]) -> list[int]:
    """Returns the size in bytes of each variable in an index."""
    return [math.prod(x["shape"]) * np.dtype(x["dtype"]).itemsize for x in index["variables"]]


def _load(prefix: Path) -> Checkpoint:
    index = json.loads(find_index(prefix).read_text("utf-8"))
    check_format(f"The checkpoint {prefix}", index["format_version"], FORMAT_VERSION)
    if not _DATA_ID.fullmatch(index["data_id"]):
        raise ValueError("the data id is malformed")
    if not matches_checksum(index):
        raise ValueError("the index does not match its checksum")
    entries, sizes = index["variables"], variable_sizes(index)
    stream = read_blocks(prefix / index["data_id"], sum(sizes))
    chunks = np.split(stream, np.cumsum(sizes, dtype=int))[:-1]
    variables = {}
    for entry, data in zip(entries, chunks, strict=True):
        if array_checksum(data) != entry["crc32"]:
            raise ValueError(f"variable {entry['name']!r} does not match its checksum")
        # The copy is aligned for its type, and does not keep the whole stream alive.
        variables[entry["name"]] = data.copy().view(entry["dtype"]).reshape(entry["shape"])
    per_replica = frozenset(entry["name"] for entry in entries if entry["per_replica"])
    return Checkpoint(index["step"], variables, per_replica, index["extras"])


def holds_other_files(prefix: Path) -> bool:
    """Returns whether `prefix` is a folder that holds files other than checkpoint data."""
    is_data = (_DATA_ID.fullmatch(x.name) and (x / "_METADATA").exists() for x in prefix.glob("*"))
    return not index_path(prefix).exists() and not all(is_data)
