"""Advises Linux on the pages of this process's memory. On other systems it does nothing."""

import contextlib
import ctypes
import mmap
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

_LARGE = 32 << 20
_BRIEF_SECONDS = 0.1  # Of processor time. A release takes some milliseconds.
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # The second moves pages that are in use already.


@contextlib.contextmanager
def releasing_freed_pages() -> Iterator[None]:
    """Returns the heap's free pages to the system after the block, unless the block was brief.

    A compilation frees tens of megabytes. glibc would keep them for the compiler's own threads,
    where no array can reuse them.
    """
    start = time.process_time()
    yield
    if sys.platform == "linux" and time.process_time() - start >= _BRIEF_SECONDS:
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has none.
            trim(ctypes.c_size_t(0))


def use_huge_pages(array: Any) -> None:
    """Moves the array's large shards in the background. Their addresses and values stay.

    With pages of 4 KiB, nearly every random row of a large table misses the processor's cache of
    addresses, which doubles the time of a sparse update. NumPy asks for huge pages; XLA does not.
    """
    if sys.platform == "linux" and isinstance(array, jax.Array) and array.nbytes >= _LARGE:
        shards = (x.data for x in array.addressable_shards if x.device.platform == "cpu")
        spans = [(shard.unsafe_buffer_pointer(), shard.nbytes) for shard in shards]
        threading.Thread(target=_advise, args=[spans], name="huge pages", daemon=True).start()


def _advise(spans: list[tuple[int, int]]) -> None:
    """It is only advice: a system may refuse it, and it does no harm to memory that was freed."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for address, size in spans:
        for advice in _MADV_HUGEPAGE, _MADV_COLLAPSE:
            madvise(address - address % mmap.PAGESIZE, size, advice)
