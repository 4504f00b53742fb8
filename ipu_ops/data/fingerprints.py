"""Fingerprints that detect a change of input data, without running any of the user's code.

The output of `map` functions and generators is left out. It may be random, so a difference in it
would not show that the data has changed.
"""

import zlib
from collections.abc import Iterable, Sized
from typing import Any

import jax
import numpy as np

from ipu_ops.data.blocks import Block, Rows
from ipu_ops.data.dataset import Dataset, plan_of

_SLICES, _SLICE_LENGTH = 64, 1024


def fingerprint(source: Iterable[Any]) -> dict[str, Any]:
    """Returns `{"length": ..., "content": checksum}` for input data. Unknown values are `None`.

    >>> fingerprint(Dataset.range(9).shuffle(4, 1)) == fingerprint(Dataset.range(9).shuffle(4, 2))
    False
    """
    if isinstance(source, Dataset):
        length = source.cardinality()
        return {
            "length": None if length == -2 else length,
            "content": _checksum(plan_of(source).recipe),
        }
    content = None
    if isinstance(source, list | tuple):
        content = _checksum([source[:1], source[-1:]])
    elif isinstance(source, np.ndarray):
        content = _checksum(source)
    return {"length": known_length(source), "content": content}


def known_length(source: Iterable[Any]) -> int | None:
    """Returns `len(source)`, or `None` if the source is an iterator or has no length."""
    if not isinstance(source, Sized) or hasattr(source, "__next__"):
        return None
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # A loader may define `__len__` only to raise.
        return None


def _checksum(nest: Any) -> int:
    checksum = 0
    for leaf in jax.tree.leaves(nest):
        for part in leaf.columns if isinstance(leaf, Block) else [leaf]:
            array = part.table if isinstance(part, Rows) else np.asarray(part)
            checksum = zlib.crc32(repr(array.shape).encode() + _sample(array), checksum)
    return checksum


def _sample(array: np.ndarray) -> bytes:
    if array.size > _SLICES * _SLICE_LENGTH:
        starts = np.linspace(0, array.size - _SLICE_LENGTH, _SLICES).astype(np.int64)
        array = array.flat[(starts[:, None] + np.arange(_SLICE_LENGTH)).ravel()]
    if array.dtype.hasobject:  # The bytes of other objects are addresses.
        return ascii([x for x in array.flat if isinstance(x, str | bytes | int)]).encode()
    return array.tobytes()
