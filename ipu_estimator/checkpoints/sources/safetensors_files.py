"""Reads and writes safetensors files, a few megabytes at a time.

A file is the length of its header in 8 bytes, the header as JSON, and each tensor's bytes. The
safetensors library checks a file, but does not move the data: its NumPy interface lacks some float
types, maps the whole file into memory, and writes only from arrays that are all loaded.
"""

import contextlib
import json
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp

from ipu_estimator.checkpoints import chunks
from ipu_estimator.checkpoints.saved_arrays import Place, SavedArray, SharedFile
from ipu_ops import errors
from ipu_ops.extend import regions
from ipu_ops.files import AnyPath, RemotePath, copy_file, local_copy, names_in, replacing

SUFFIX, _INDEX = ".safetensors", ".safetensors.index.json"
ENDINGS = (SUFFIX, _INDEX)

_METADATA = "__metadata__"
_PICKLE_STARTS = (b"\x80", b"PK\x03\x04")  # PyTorch puts its pickle in a zip file.
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": jnp.dtype(jnp.bfloat16).name,
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def file_in(folder: AnyPath) -> AnyPath | None:
    """Returns a folder's safetensors file or index, or `None` if it has none."""
    names = sorted(names_in(folder))
    found = (
        [name for name in names if name in (f"model{SUFFIX}", f"model{_INDEX}")]
        or [name for name in names if name.endswith(_INDEX)]
        or [name for name in names if name.endswith(SUFFIX)]
    )
    if len(found) > 1:
        raise ValueError(f"{folder} holds several models: {found!s:.300}. Pass the path of one.")
    return folder / found[0] if found else None


def open_file(path: AnyPath) -> dict[str, Any]:
    """Returns the lazy arrays of a safetensors file, or of all the shards that an index lists."""
    if not path.name.endswith(_INDEX):
        return _open_shard(path)
    with _must_exist(path):
        text = path.read_bytes()
    try:
        homes = json.loads(text)["weight_map"]
        if strays := [x for x in homes.values() if "/" in x or "\\" in x or x in ("", ".", "..")]:
            raise ValueError(f"{strays[0]!r} is not a file in its folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"{path} is not an index of safetensors files ({type(error).__name__}: {error})."
        raise errors.InvalidArgumentError(message) from error
    shards = {file: _open_shard(path.with_name(file)) for file in dict.fromkeys(homes.values())}
    for name, file in homes.items():
        if name not in shards[file]:
            message = f"{path} says that {name!r} is in {file}, but it is not. Download both again."
            raise errors.InvalidArgumentError(message)
    return {name: shards[file][name] for name, file in homes.items()}


def pickle_error(path: AnyPath) -> ValueError:
    return ValueError(
        f"{path} is a pickle, which can run any code when it is read. Use the model's safetensors "
        "file. If it has none and you trust this file, convert it with "
        "`safetensors.torch.save_file(torch.load(path), 'model.safetensors')`."
    )


def write_file(path: AnyPath, arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Writes a file that appears only once it is whole."""
    # With the widest types first, every tensor is aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    header = _header(arrays, metadata)

    def pieces() -> Iterator[Any]:
        yield len(header).to_bytes(8, "little") + header
        for array in arrays.values():
            yield from chunks.chunk_bytes(array, regions.whole(array.shape), array.shape)

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) if isinstance(path, Path) else _uploading(path) as temporary:
        chunks.write_file(temporary, pieces(), sum(map(regions.nbytes, arrays.values())))


def _open_shard(path: AnyPath) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        with _must_exist(path):
            local = stack.enter_context(local_copy(path))
            file = stack.enter_context(local.open("rb"))
        header, start = _checked_header(file, local, path)
        shared = SharedFile(file, path)
        weakref.finalize(shared, stack.pop_all().close)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise errors.InvalidArgumentError(
                f"{name!r} in {path} has the type {entry['dtype']}, which is not supported. Use "
                "weights that are not quantized."
            )
        shape, dtype = entry["shape"], _DTYPES[entry["dtype"]]
        array = arrays[name] = SavedArray({"shape": shape, "chunk_shape": shape, "dtype": dtype})
        array.places[regions.whole(shape)] = Place(shared, start + entry["data_offsets"][0])
    return arrays


def _checked_header(file: IO[bytes], local: Path, path: AnyPath) -> tuple[dict[str, Any], int]:
    """Returns the description of each tensor, and the position at which their bytes start."""
    import safetensors

    head = file.read(9)
    if head[8:] != b"{" and head.startswith(_PICKLE_STARTS) and path.suffix != ".npz":
        raise pickle_error(path)
    try:
        with safetensors.safe_open(local, framework="numpy"):
            size = int.from_bytes(head[:8], "little")
    except safetensors.SafetensorError as error:
        raise errors.InvalidArgumentError(
            f"{path} is damaged, or is not a safetensors file ({error}). Weights come from a "
            "safetensors file, a checkpoint's prefix or folder, an Orbax folder or a dict."
        ) from error
    header = json.loads(head[8:] + file.read(size - 1))
    header.pop(_METADATA, None)
    return header, 8 + size


def _header(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    position = 0
    for name, array in arrays.items():
        if array.dtype.name not in _CODES or name == _METADATA:
            raise ValueError(f"A safetensors file cannot hold {name!r}, of type {array.dtype}.")
        span = [position, position := position + regions.nbytes(array)]
        code = _CODES[array.dtype.name]
        entries[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


@contextlib.contextmanager
def _uploading(path: RemotePath) -> Iterator[Path]:
    """Yields a local file to write, and then puts it at `path` in one step."""
    with tempfile.TemporaryDirectory() as folder:
        yield (local := Path(folder, "weights"))
        if path.is_object_store:
            return copy_file(local, path)
        hidden = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            copy_file(local, hidden)
            if not _rename(hidden, path):
                _write_in_place(local, path)
        finally:
            hidden.unlink()


def _rename(source: RemotePath, target: RemotePath) -> bool:
    """Has the store move or copy a file by itself, and returns whether it could."""
    from fsspec import AbstractFileSystem

    with source.store() as (store, old), target.store() as (_, new):
        # The default `mv` only copies and deletes, and reads `[` in a name as a pattern.
        move = store.cp_file if type(store).mv is AbstractFileSystem.mv else store.mv
        with contextlib.suppress(NotImplementedError):
            move(old, new)
            return True
        return False


def _write_in_place(local: Path, path: RemotePath) -> None:
    """A failure may leave a file that is too short, which every reader refuses."""
    if path.exists():
        raise FileExistsError(
            f"{path} exists, and its store cannot replace a file in one step. Delete it first, or "
            "use another name."
        )
    copy_file(local, path)


@contextlib.contextmanager
def _must_exist(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise errors.NotFoundError(f"There is no file {path}.") from error
