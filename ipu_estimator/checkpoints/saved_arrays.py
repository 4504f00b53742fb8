"""The arrays of an opened checkpoint, which are verified at once but loaded only when needed.

Rotation may delete the checkpoint in between. So a large local file is held open, which keeps its
contents readable. Every other chunk is copied to one unnamed temporary file as it is verified.
"""

import io
import math
import os
import sys
import tempfile
import threading
import weakref
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ipu_estimator.checkpoints import chunks, trees
from ipu_ops.extend import LazyArray, regions
from ipu_ops.files import AnyPath

_MOST_IN_MEMORY = 16 << 20
_MOST_OPEN_FILES = 0 if sys.platform == "win32" else min(512, os.sysconf("SC_OPEN_MAX") // 4)


class SharedFile:
    """An open file that threads can share. It is closed when no array needs it any more."""

    def __init__(self, file: IO[bytes], name: object) -> None:
        self._file, self._name, self._lock = file, name, threading.Lock()
        weakref.finalize(self, file.close)

    def read(self, start: int, size: int) -> bytes:
        with self._lock, chunks.naming(self._name):
            self._file.seek(start)
            if len(data := self._file.read(size)) < size:
                raise OSError(f"{self._name} was cut short after it had been verified.")
        return data

    def write(self, start: int, data: bytes) -> None:
        with self._lock, chunks.naming(self._name):
            self._file.seek(start)
            self._file.write(data)
            self._file.flush()


class Place(NamedTuple):
    file: SharedFile
    start: int


class _Chunk(NamedTuple):
    name: str
    region: tuple[range, ...]
    path: AnyPath
    size: int
    checksum: int


class SavedArray(LazyArray):
    """A variable's value in a checkpoint of format 2."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        super().__init__(tuple(entry["shape"]), np.dtype(entry["dtype"]))
        shape = entry["chunk_shape"]
        self._strides = [math.prod(shape[i + 1 :]) * self.dtype.itemsize for i in range(len(shape))]
        self.places: dict[tuple[range, ...], Place] = {}

    def read(self, region: tuple[range, ...]) -> np.ndarray:
        return regions.assemble(region, self.dtype, list(self.places), self._read_chunk)

    def _read_chunk(self, chunk: tuple[range, ...], wanted: tuple[range, ...]) -> np.ndarray:
        (file, start), size = self.places[chunk], self.dtype.itemsize
        for axis, part, stride in zip(chunk, wanted, self._strides, strict=True):
            start, size = (
                start + (part.start - axis.start) * stride,
                size + (len(part) - 1) * stride,
            )
        data = file.read(start, size)
        return np.ndarray(regions.shape_of(wanted), self.dtype, data, strides=self._strides)


def open_arrays(folder: AnyPath, entries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Verifies some variables of an index, and returns them as lazy arrays or, if 0-d, NumPy's.

    Raises:
        ValueError: If a file does not match the index.
    """
    found = [chunk for entry in entries for chunk in _chunks(folder, entry)]
    found.sort(key=lambda chunk: -chunk.size)
    held = sum(chunk.size >= regions.LARGE_BYTES for chunk in found[:_MOST_OPEN_FILES])
    held = held if isinstance(folder, Path) else 0
    places = [Place(SharedFile(chunk.path.open("rb"), chunk.path), 0) for chunk in found[:held]]
    copies = _room_for([chunk.size for chunk in found[held:]])
    jobs = list(zip(found, [None] * held + copies, strict=True))
    chunks.in_parallel(lambda job: _verify(*job), jobs)
    arrays = {entry["name"]: SavedArray(entry) for entry in entries}
    for chunk, place in zip(found, places + copies, strict=True):
        arrays[chunk.name].places[chunk.region] = place
    return {name: array if array.shape else np.asarray(array) for name, array in arrays.items()}


def _chunks(folder: AnyPath, entry: Mapping[str, Any]) -> list[_Chunk]:
    if not trees.is_plain(entry["key"]):
        raise ValueError(f"the key of variable {entry['name']!r} is malformed")
    size, pairs = trees.chunk_size(entry), zip(trees.chunks_of(entry), entry["crc32"], strict=True)
    return [_Chunk(entry["name"], at, folder / file, size, crc) for (file, at), crc in pairs]


def _room_for(sizes: Sequence[int]) -> list[Place]:
    is_small = sum(sizes) <= _MOST_IN_MEMORY
    file = io.BytesIO() if is_small else tempfile.TemporaryFile()  # noqa: SIM115
    shared = SharedFile(
        file, "memory" if is_small else f"a temporary file in {tempfile.gettempdir()}"
    )
    return [Place(shared, int(start)) for start in np.cumsum([0, *sizes])[:-1]]


def _verify(chunk: _Chunk, copy: Place | None) -> None:
    size = checksum = 0
    for data in chunks.read_file(chunk.path, chunk.size):
        if copy and size + len(data) <= chunk.size:
            copy.file.write(copy.start + size, data)
        size, checksum = size + len(data), zlib.crc32(data, checksum)
    if size != chunk.size:
        raise ValueError(f"{chunk.path} has {size} bytes, not {chunk.size}")
    if checksum != chunk.checksum:
        raise ValueError(f"variable {chunk.name!r} does not match its checksum in {chunk.path}")
