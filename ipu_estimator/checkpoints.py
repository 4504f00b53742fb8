"""Checkpoint files: atomic writes, checked reads and rotation.

```
checkpoint                which checkpoints are kept, and which is the latest
model.ckpt-7.index        JSON: the step, the extras, each variable's layout, and a data id
model.ckpt-7/<data id>/   the bytes of all variables, saved by Orbax
```

Every write has a new data id, so it never touches data that an index points to, and replacing
the index commits it in one rename.
"""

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
import sys
import time
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import errors

_FORMAT_VERSION = 1
_BLOCK_BYTES = 64 << 20
_NAME = re.compile(r"model\.ckpt-\d+")
_DATA_ID = re.compile(r"[0-9a-f]{32}")

_PathLike = str | os.PathLike[str]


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


def write_checkpoint(
    directory: _PathLike,
    checkpoint: Checkpoint,
    *,
    keep_max: int | None,
    keep_every_n_hours: float | None,
) -> str:
    """Saves `checkpoint`, makes it the latest, and gives its prefix.

    Args:
        directory: Created if need be.
        checkpoint: Replaces any other of the same step.
        keep_max: How many of the most recently written checkpoints stay; 0 or `None` for all.
        keep_every_n_hours: One older checkpoint per this many hours also stays, unlisted.
    """
    if jax.process_index() != 0:  # Elsewhere, Orbax would silently write no data.
        raise RuntimeError("Only process 0 of a jax.distributed job can write checkpoints.")
    if checkpoint.step < 0 or (keep_max or 0) < 0:
        raise ValueError(f"Neither {checkpoint.step=} nor {keep_max=} may be negative.")
    arrays = {name: _storable(name, value) for name, value in checkpoint.variables.items()}
    index = _describe(checkpoint, arrays)
    index_text = json.dumps(index, indent=1)  # Refuses bad extras before any file is touched.
    prefix = Path(directory, f"model.ckpt-{index['step']}")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with _locked(prefix.parent):
        _save_bytes(prefix / index["data_id"], [_bytes_of(array) for array in arrays.values()])
        _replace(_index_path(prefix), index_text)
        _list_and_rotate(prefix, keep_max, keep_every_n_hours)
        _delete_data(prefix, keep=index["data_id"])
        for other in prefix.parent.iterdir():  # Rotated just now, or left by a killed write.
            if _NAME.fullmatch(other.name) and not _index_path(other).exists():
                _delete_data(other)
    return str(prefix)


def read_checkpoint(prefix: _PathLike) -> Checkpoint:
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
        raise errors.InvalidArgumentError(None, None, message) from error


def checkpoint_stamp(prefix: _PathLike) -> Hashable:
    """Gives a value that changes whenever the checkpoint is rewritten, or raises NotFoundError."""
    try:
        with _index_path(prefix).open("rb") as file:
            return file.read(128)  # Holds the data id. File times can be too coarse to tell.
    except (FileNotFoundError, NotADirectoryError):
        message = (
            f"There is no checkpoint {prefix}: {_index_path(prefix)} does not exist. Pass a prefix "
            "such as 'model_dir/model.ckpt-100', or the result of latest_checkpoint(model_dir)."
        )
        raise errors.NotFoundError(None, None, message) from None


def latest_checkpoint(directory: _PathLike) -> str | None:
    """Gives the prefix of the checkpoint last written to `directory`, or `None` if it has none."""
    listing = _read_listing(Path(directory))
    names = listing["model_checkpoint_path"] + listing["all_model_checkpoint_paths"][::-1]
    prefixes = (Path(directory, name) for name in names)
    return next((str(prefix) for prefix in prefixes if _index_path(prefix).exists()), None)


def _index_path(prefix: _PathLike) -> Path:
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


def _describe(checkpoint: Checkpoint, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {
        "format_version": _FORMAT_VERSION,
        "data_id": secrets.token_hex(16),
        "step": operator.index(checkpoint.step),
        "extras": checkpoint.extras,
        "variables": [
            {
                "name": name,
                "shape": array.shape,
                "dtype": array.dtype.name,
                "per_replica": name in checkpoint.per_replica,
                "crc32": zlib.crc32(_bytes_of(array).data),
            }
            for name, array in arrays.items()
        ],
    }


def _load(prefix: Path) -> Checkpoint:
    index = json.loads(_index_path(prefix).read_text("utf-8"))
    if index["format_version"] > _FORMAT_VERSION:
        message = (
            f"The checkpoint {prefix} has format version {index['format_version']}, but this "
            f"release reads up to version {_FORMAT_VERSION}. Upgrade ipu-estimator."
        )
        raise errors.InvalidArgumentError(None, None, message)
    if not _DATA_ID.fullmatch(index["data_id"]):
        raise ValueError("the data id is malformed")
    entries = index["variables"]
    sizes = [math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize for entry in entries]
    stream = _load_bytes(prefix / index["data_id"]) if any(sizes) else np.empty(0, np.uint8)
    variables = {}
    for entry, data in zip(
        entries, np.split(stream, np.cumsum(sizes, dtype=int))[:-1], strict=True
    ):
        if zlib.crc32(data.data) != entry["crc32"]:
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
        _with_orbax(path, lambda handler, location: handler.save(location, blocks))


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
    finally:
        logging.root.removeHandler(placeholder)


@functools.cache
def _orbax() -> Any:
    """Imports Orbax on first use, as that takes a second, without its complaints about new JAX."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import orbax.checkpoint
    return orbax.checkpoint


def _delete_data(prefix: Path, *, keep: str | None = None) -> None:
    """Deletes only what a write made, in case the user has put other files there."""
    for data in prefix.glob("*"):
        if _DATA_ID.fullmatch(data.name) and data.name != keep:
            shutil.rmtree(data, ignore_errors=True)
    with contextlib.suppress(OSError):
        prefix.rmdir()


def _read_listing(directory: Path) -> defaultdict[str, list[str]]:
    """Parses the file `checkpoint`, skipping lines that give neither a checkpoint nor a time."""
    listing = defaultdict(list)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        text = (directory / "checkpoint").read_text("utf-8", errors="replace")
        for key, name in re.findall(rf'^(\w+_paths?): "(?:.*/)?({_NAME.pattern})"', text, re.M):
            listing[key].append(name)
        for key, seconds in re.findall(r"^(\w+_timestamps?): (\d+\.?\d*)", text, re.M):
            listing[key].append(seconds)
    return listing


def _list_and_rotate(latest: Path, keep_max: int | None, keep_every_n_hours: float | None) -> None:
    """Lists `latest` in the file `checkpoint`, and only then deletes the indexes it displaces."""
    directory, now = latest.parent, time.time()
    listing = _read_listing(directory)
    times = map(float, listing["all_model_checkpoint_timestamps"])
    written = {name: next(times, now) for name in listing["all_model_checkpoint_paths"]}
    written.pop(latest.name, None)
    written[latest.name] = now
    names = [name for name in written if _index_path(directory / name).exists()]
    kept = names[-keep_max:] if keep_max else names
    last_preserved = float(next(iter(listing["last_preserved_timestamp"]), now))
    expired = []
    for name in names[: -len(kept)]:
        if keep_every_n_hours and written[name] >= last_preserved + 3600 * keep_every_n_hours:
            last_preserved = written[name]
        else:
            expired.append(name)
    lines = [
        f'model_checkpoint_path: "{latest.name}"',
        *(f'all_model_checkpoint_paths: "{name}"' for name in kept),
        *(f"all_model_checkpoint_timestamps: {written[name]:.3f}" for name in kept),
        f"last_preserved_timestamp: {last_preserved:.3f}",
    ]
    _replace(directory / "checkpoint", "\n".join(lines))
    for name in expired:
        _index_path(directory / name).unlink(missing_ok=True)


def _replace(path: Path, text: str) -> None:
    temporary = path.with_name(".checkpoint.tmp")
    with temporary.open("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        os.fsync(file.fileno())
    temporary.replace(path)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Makes writers take turns, or one would take the other's unfinished data for litter."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not release it if a data loader has forked in the meantime.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
