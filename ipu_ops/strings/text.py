"""Turns strings and integer ids, in any container, into bytes and then into fingerprints.

A string stands for its UTF-8 bytes, an integer for its decimal text, and a missing value for the
empty string. So a column has the same fingerprints whichever of these a reader made of it.
"""

import contextlib
import math
import numbers
from typing import Any

import numpy as np

from ipu_ops.strings.farmhash import hash_slices

_CHUNK = 2**14  # The temporary arrays of this many strings fit the processor's cache.
_MISSING_TYPES = ("NoneType", "NAType", "MaskedConstant")  # By name, to import no pandas.


def holds_strings(dtype: Any) -> bool:
    """Returns whether arrays of a dtype hold strings. Arrays of objects are assumed to."""
    return getattr(dtype, "kind", "?") in "OSUT"


def as_values(values: Any) -> np.ndarray:
    """Converts a value, a list or a column to an array of integers or of Python objects."""
    if getattr(values, "null_count", 0) and hasattr(values, "to_pylist"):
        values = values.to_pylist()  # Arrow would round its integers to floats.
    elif isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), "", values.data.astype(object))
    elif hasattr(values, "isna") and np.any(values.isna()):
        return np.asarray(values.astype(object))  # So would pandas.
    if isinstance(values, list | tuple | str | bytes):
        return np.asarray(values, object)
    array = np.asarray(values)
    if array.dtype.kind == "f":
        _check_precise(array)
    elif array.dtype.kind not in "iu" and not holds_strings(array.dtype):
        raise TypeError(f"Expected strings or integer ids, got an array of {array.dtype}.")
    return array if array.dtype.kind in "iu" else array.astype(object, copy=False)


def fingerprints(values: Any) -> np.ndarray:
    """Returns the uint64 fingerprint of each string or integer, in an array of the same shape.

    >>> len(set(fingerprints(["7", b"7", 7]))), len(set(fingerprints(["", None, np.nan])))
    (1, 1)
    """
    array = as_values(values)
    flat, hashes = array.reshape(-1), np.empty(array.size, np.uint64)
    for start in range(0, len(flat), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        hashes[chunk] = hash_slices(*_packed(flat[chunk]))
    return hashes.reshape(array.shape)


def encode(value: Any) -> bytes:
    """Returns the bytes that a string, an integer or a missing value stands for."""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return value
    if type(value).__name__ in _MISSING_TYPES:
        return b""
    if isinstance(value, float | np.floating):  # pandas makes floats of integers that have gaps.
        if math.isnan(value):
            return b""
        if float(value).is_integer():
            _check_precise(value)
            return b"%d" % value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return b"%d" % int(value)
    raise TypeError(
        f"Expected strings or integer ids, got the {type(value).__name__} {value!r:.80}."
    )


def _packed(values: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
    """Returns the bytes of all the values in one string, and each value's start and length."""
    if values.dtype.kind in "iu":
        texts = values.astype("S20")
        return texts.tobytes(), np.arange(len(texts)) * texts.itemsize, np.strings.str_len(texts)
    items = values.tolist()
    with contextlib.suppress(TypeError):  # All of one type, as is usual, they need no Python loop.
        data = b"\0".join(items) if isinstance(items[0], bytes) else encode("\0".join(items))
        ends = np.append(np.flatnonzero(np.frombuffer(data, np.uint8) == 0), len(data))
        if len(ends) == len(items):
            lengths = np.diff(ends, prepend=-1) - 1
            return data, ends - lengths, lengths
    parts = list(map(encode, items))
    lengths = np.fromiter(map(len, parts), np.intp, len(parts))
    return b"".join(parts), np.cumsum(lengths) - lengths, lengths


def _check_precise(ids: Any) -> None:
    limit = 2 ** (np.finfo(np.result_type(ids)).nmant + 1)
    if np.any(np.abs(ids) >= limit):
        raise ValueError(
            f"The id {np.nanmax(np.abs(ids))} is a float, which may have lost its last digits. "
            "Read the column as strings or as integers."
        )
