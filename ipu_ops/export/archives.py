"""An export's `.npz` archive, which is written and read without a second copy of its arrays."""

import hashlib
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ipu_ops.arrays import aligned_array
from ipu_ops.files import AnyPath, copy_file, local_copy, replacing

_PIECE = 2**22


def write_archive(path: AnyPath, arrays: Mapping[str, Any]) -> str:
    """Writes the archive, and returns its SHA-256. At a URL, a failure may leave a part of it."""
    if not isinstance(path, Path):
        with tempfile.TemporaryDirectory() as folder:
            checksum = write_archive(local := Path(folder, path.name), arrays)
            copy_file(local, path)
        return checksum
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, temporary.open("w+b") as file:
        np.savez(file, **arrays)
        return _checksum(file)


def read_archive(path: AnyPath, checksum: str) -> dict[str, np.ndarray] | None:
    """Returns the archive's arrays by name, or `None` if its SHA-256 is not `checksum`."""
    with local_copy(path) as local, local.open("rb") as file:
        if _checksum(file) != checksum:
            return None
        with zipfile.ZipFile(file) as archive:
            return {x.removesuffix(".npy"): _read_array(archive, x) for x in archive.namelist()}


def _checksum(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Reads an entry into aligned memory. A CPU device would have to copy what `np.load` gives."""
    with archive.open(name) as entry:
        np.lib.format.read_magic(entry)
        shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(entry)
        if dtype.hasobject:
            raise ValueError(f"The export's entry {name} holds pickles, which are never loaded.")
        array = aligned_array(shape[::-1] if is_transposed else shape, dtype)
        _fill(array.reshape(-1).view(np.uint8), entry)
    return array.T if is_transposed else array


def _fill(memory: np.ndarray, entry: IO[bytes]) -> None:
    for start in range(0, len(memory), _PIECE):
        piece = memory[start : start + _PIECE]
        piece.data[:] = entry.read(len(piece))
