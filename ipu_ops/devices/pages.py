"""Asks Linux to keep a large array of a CPU device in huge pages.

With pages of 4 KiB, nearly every random row of a large table misses the processor's cache of
addresses, which doubles the time of a sparse update. NumPy asks for huge pages; XLA does not.
"""

import ctypes
import mmap
import sys
import threading
from typing import Any

import jax

_LARGE = 32 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # The second moves pages that are in use already.


def use_huge_pages(array: Any) -> None:
    """Moves the array's large shards in the background. Their addresses and values stay."""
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
