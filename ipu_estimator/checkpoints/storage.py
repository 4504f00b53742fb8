"""One checkpoint on disk: its index and its data."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import operator
import os
import re
import secrets
import shutil
import warnings
import zlib
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_estimator.checkpoints.locks import await_write, replace_locked
from ipu_ops import errors
from ipu_ops.runtime import PathLike, check_format, sync

FORMAT_VERSION = 1
_BLOCK_BYTES = 64 << 20
_DATA_ID = re.compile(r"[0-9a-f]{32}")
_ORBAX_ENTRY = re.compile(r"\d+|_\w+|array_metadatas")


class DamagedCheckpointError(errors.InvalidArgumentError):
    """A checkpoint's files are cut short, changed or missing."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The state of training, on the host.

    Attributes:
        step: How many training steps the variables contain.
        variables: The values, by name. A name is any text.
        per_replica: The names whose array has a leading axis of one copy per replica.
        extras: Anything else that JSON can hold.
    """

    step: int
    variables: dict[str, np.ndarray]
    per_replica: frozenset[str] = frozenset()
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


class Encoded:
    """A checkpoint that is ready to store. Making one refuses bad contents, and touches no file."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._arrays = {name: _storable(name, x) for name, x in checkpoint.variables.items()}
        # Through JSON, so that the checksum covers what a reader will see.
        index = json.loads(json.dumps(_describe(checkpoint, self._arrays)))
        self._text = json.dumps(index | {"crc32": _checksum(index)}, indent=1)
        self.data_id = index["data_id"]

    def store(self, prefix: Path) -> None:
        """Commits it. After a failure, any earlier checkpoint with this prefix is as it was."""
        data = prefix / self.data_id
        try:
            _save_bytes(data, [_bytes_of(array) for array in self._arrays.values()])
            for path in (*data.rglob("*"), data, prefix):
                sync(path)
        except BaseException:
            shutil.rmtree(data, ignore_errors=True)
            raise
        replace_locked(index_path(prefix), self._text + "\n")


def read_checkpoint(prefix: PathLike) -> Checkpoint:
    """Loads a checkpoint and verifies every variable's checksum.

    Raises:
        errors.NotFoundError: There is none with this prefix.
        errors.InvalidArgumentError: It is damaged, or in a newer format.
    """
    stamp = checkpoint_stamp(prefix)
    try:
        return _load(Path(prefix))
    except (errors.OpError, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax reports damage with many types, `Exception` among them.
        if checkpoint_stamp(prefix) != stamp:  # A writer replaced it as we read.
            return read_checkpoint(prefix)
        message = (
            f"The checkpoint {prefix} is damaged, or was not written by ipu-estimator "
            f"({type(error).__name__}: {error}). Use an earlier one, or restore it from a copy."
        )
        raise DamagedCheckpointError(None, None, message) from error


def checkpoint_stamp(prefix: PathLike) -> Hashable:
    """Gives a value that changes whenever the checkpoint is rewritten, or raises NotFoundError."""
    index = index_path(prefix)
    await_write(index.parent)
    try:
        with index.open("rb", buffering=0) as file:
            return file.read(128)  # Holds the data id. File times can be too coarse to tell.
    except (FileNotFoundError, NotADirectoryError):
        message = (
            f"There is no checkpoint {prefix}: {index_path(prefix)} does not exist. Pass a prefix "
            "such as 'model_dir/model.ckpt-100', or the result of latest_checkpoint(model_dir)."
        )
        raise errors.NotFoundError(None, None, message) from None


def index_path(prefix: PathLike) -> Path:
    return Path(f"{Path(prefix)}.index")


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
    """An index need not have one."""
    rest = {key: value for key, value in index.items() if key != "crc32"}
    return index.get("crc32") in (None, _checksum(rest))


def variable_sizes(index: dict[str, Any]) -> list[int]:
    """In bytes."""
    return [math.prod(x["shape"]) * np.dtype(x["dtype"]).itemsize for x in index["variables"]]


def _load(prefix: Path) -> Checkpoint:
    index = json.loads(index_path(prefix).read_text("utf-8"))
    check_format(f"The checkpoint {prefix}", index["format_version"], FORMAT_VERSION)
    if not _DATA_ID.fullmatch(index["data_id"]):
        raise ValueError("the data id is malformed")
    if not matches_checksum(index):
        raise ValueError("the index does not match its checksum")
    entries, sizes = index["variables"], variable_sizes(index)
    stream = _load_bytes(prefix / index["data_id"]) if any(sizes) else np.empty(0, np.uint8)
    variables = {}
    for entry, data in zip(
        entries, np.split(stream, np.cumsum(sizes, dtype=int))[:-1], strict=True
    ):
        if array_checksum(data) != entry["crc32"]:
            raise ValueError(f"variable {entry['name']!r} does not match its checksum")
        # The copy is aligned for its type, and does not keep the whole stream alive.
        variables[entry["name"]] = data.copy().view(entry["dtype"]).reshape(entry["shape"])
    per_replica = frozenset(entry["name"] for entry in entries if entry["per_replica"])
    return Checkpoint(index["step"], variables, per_replica, index["extras"])


def _save_bytes(path: Path, parts: list[np.ndarray]) -> None:
    """Saves one stream in large blocks, since Orbax takes milliseconds for each array."""
    stream = np.concatenate([np.empty(0, np.uint8), *parts])
    starts = range(0, len(stream), _BLOCK_BYTES)
    blocks = {str(i): stream[start : start + _BLOCK_BYTES] for i, start in enumerate(starts)}
    path.mkdir(parents=True)
    if blocks:
        args = _orbax().args.PyTreeSave(blocks)
        _with_orbax(path, lambda handler, location: handler.save(location, args=args))


def _load_bytes(path: Path) -> np.ndarray:
    blocks = _with_orbax(path, lambda handler, location: handler.restore(location))
    return np.concatenate([blocks[str(i)] for i in range(len(blocks))])


def _with_orbax(path: Path, action: Callable[[Any, Any], Any]) -> Any:
    """Uses a bare handler: a `Checkpointer` would add its own commit and wait for other hosts."""
    # Orbax logs through absl, which configures the root logger if that has no handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        from etils import epath  # type: ignore[import-untyped]

        handler = _orbax().PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False)
        # It also unsets the event loop of the thread that calls it, so it gets a thread of its own.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(action, handler, epath.Path(path.resolve())).result()
    except Exception as error:
        # Its storage gives the system's errors, such as a full disk, only as text.
        if codes := re.findall(r"os_error_code='(\d+)'", f"{error} {error.__cause__}"):
            raise OSError(int(codes[-1]), os.strerror(int(codes[-1]))) from error
        raise
    finally:
        logging.root.removeHandler(placeholder)


@functools.cache
def _orbax() -> Any:
    """Imports Orbax on first use, as that takes a second, without its complaints about new JAX."""
    # `catch_warnings` would undo what other threads do to the filters in the meantime.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"orbax\.")
    import orbax.checkpoint

    return orbax.checkpoint


def delete_data(prefix: Path, *, keep: str | None = None) -> None:
    """Deletes only what a write made, in case the user has put other files there."""
    for data in prefix.glob("*"):
        if _is_data(data) and data.name != keep:
            shutil.rmtree(data, ignore_errors=True)
    with contextlib.suppress(OSError):
        prefix.rmdir()


def is_foreign_folder(prefix: Path) -> bool:
    """Whether a path holds files, and is neither a checkpoint nor what a killed write left."""
    return not index_path(prefix).exists() and not all(map(_is_data, prefix.glob("*")))


def _is_data(path: Path) -> bool:
    entries = (entry.name for entry in path.glob("*"))
    return bool(_DATA_ID.fullmatch(path.name)) and all(map(_ORBAX_ENTRY.fullmatch, entries))
