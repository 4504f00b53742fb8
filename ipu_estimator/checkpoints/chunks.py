"""Writes and reads the files of format 2's chunks, a slab at a time and several files at once."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ipu_estimator.checkpoints.contents import bytes_of, native
from ipu_ops.extend import regions
from ipu_ops.files import AnyPath, RemotePath

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 8
_MOST_PARTS = 5000  # S3 takes a file in up to 10,000 parts, of at least 5 MiB each.
_LEAST_PART_BYTES = 8 << 20


def chunk_bytes(array: Any, region: tuple[range, ...], shape: Sequence[int]) -> Iterator[Any]:
    """Yields the bytes of a region of `array`, padded with zeros to `shape`."""
    dtype = native(array.dtype)
    padded = tuple(range(x.start, x.start + size) for x, size in zip(region, shape, strict=True))
    for slab in regions.slabs(padded, dtype):
        if (present := regions.overlap(slab, region)) == slab:
            values = regions.read(array, slab).astype(dtype, copy=False)
        else:
            values = np.zeros(regions.shape_of(slab), dtype)
            if all(present):
                values[regions.index(present, slab)] = regions.read(array, present)
        yield bytes_of(values).data


def write_file(path: AnyPath, pieces: Iterable[Any], size: int) -> int:
    """Writes `size` bytes, and returns their checksum. A failure may leave a part of the file."""
    checksum = 0
    with contextlib.ExitStack() as stack:
        if isinstance(path, RemotePath):
            store, key = stack.enter_context(path.store())
            part = max(_LEAST_PART_BYTES, size // _MOST_PARTS)
            file = stack.enter_context(store.open(key, "wb", block_size=part))
        else:
            stack.enter_context(naming(path))
            file = stack.enter_context(path.open("wb"))
        for piece in pieces:
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
    return checksum


def read_file(path: AnyPath, size: int) -> Iterator[bytes]:
    """Yields a file's bytes in pieces. `size` is the number to expect."""
    if size <= regions.LARGE_BYTES:  # At a URL, this is one request.
        with naming(path):
            data = path.read_range() if isinstance(path, RemotePath) else path.read_bytes()
        yield data
    elif isinstance(path, RemotePath):
        with path.store() as (store, key), store.open(key, "rb", cache_type="none") as file:
            yield from iter(lambda: file.read(regions.SLAB_BYTES), b"")
    else:
        with naming(path), path.open("rb") as file:
            yield from iter(lambda: file.read(regions.LARGE_BYTES), b"")


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Adds `path` to an `OSError` that names no file, as one from `read` or `write` does not."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.strerror:
            error.filename = str(path)
        raise


def in_parallel(fn: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps `fn` over `items` on threads. After an error, no more calls start, and it is raised."""
    waiting, results, failures = enumerate(items), dict[int, R](), list[BaseException]()

    def work() -> None:
        try:
            while not failures and (job := next(waiting, None)):
                results[job[0]] = fn(job[1])
        except BaseException as error:
            failures.append(error)

    # An executor would refuse the work once the main thread has ended.
    helpers = [threading.Thread(target=work) for _ in range(min(_THREADS, len(items)) - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return [results[position] for position in range(len(items))]
