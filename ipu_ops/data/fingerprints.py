"""Tells whether two inputs are the same, without running any of the user's code.

What a function or a generator returns is left out on purpose. It may be random, and no number of
looks at it can tell new data from new noise.
"""

import zlib
from collections.abc import Iterable, Sized
from typing import Any

import jax
import numpy as np

from ipu_ops.data.blocks import Block, Rows
from ipu_ops.data.dataset import Dataset, plan_of

_RUNS, _RUN_LENGTH = 64, 1024


def fingerprint(source: Iterable[Any]) -> dict[str, Any]:
    """The `length` of a source and a checksum of its `content`, each `None` if it is unknown.

    >>> fingerprint(Dataset.range(9).shuffle(4, 1)) == fingerprint(Dataset.range(9).shuffle(4, 2))
    False
    """
    if isinstance(source, Dataset):
        length = source.cardinality()
        return {"length": None if length == -2 else length, "content": _sum(plan_of(source).recipe)}
    content = None
    if isinstance(source, list | tuple):
        content = _sum([source[:1], source[-1:]])
    elif isinstance(source, np.ndarray):
        content = _sum(source)
    return {"length": known_length(source), "content": content}


def known_length(source: Iterable[Any]) -> int | None:
    # An iterator's length may be what is left of it. A loader's may be declared and then refused.
    if not isinstance(source, Sized) or hasattr(source, "__next__"):
        return None
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def _sum(nest: Any) -> int:
    checksum = 0
    for leaf in jax.tree.leaves(nest):
        for part in leaf.columns if isinstance(leaf, Block) else [leaf]:
            array = part.table if isinstance(part, Rows) else np.asarray(part)
            checksum = zlib.crc32(repr(array.shape).encode() + _sample(array), checksum)
    return checksum


def _sample(array: np.ndarray) -> bytes:
    """All of a small array, or evenly spaced runs of a large one, which may be on a disk."""
    if array.size > _RUNS * _RUN_LENGTH:
        starts = np.linspace(0, array.size - _RUN_LENGTH, _RUNS).astype(np.int64)
        array = array.flat[(starts[:, None] + np.arange(_RUN_LENGTH)).ravel()]
    if array.dtype.hasobject:  # The bytes of other objects are addresses.
        return ascii([x for x in array.flat if isinstance(x, str | bytes | int)]).encode()
    return array.tobytes()
