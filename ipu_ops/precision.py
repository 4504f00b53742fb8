"""Decides when data stays 64-bit, and provides the JAX settings that keep it 64-bit.

Device code is traced with JAX's usual defaults, float32 and int32, but an explicit 64-bit dtype is
honoured. A program that then holds a 64-bit value is lowered and run in JAX's 64-bit mode. Every
setting applies only to the current call and thread.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ipu_ops.contexts import setting

NARROW = {
    np.dtype(np.float64): np.dtype(np.float32),
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.uint64): np.dtype(np.uint32),
    np.dtype(np.complex128): np.dtype(np.complex64),
}
"""The 32-bit counterpart of each 64-bit dtype."""

WHOLE_LIMIT = 2.0**24
"""The limit up to which float32 represents every integer exactly."""

_FLOAT32 = np.finfo(np.float32)
_SMALLEST, _LARGEST = float(_FLOAT32.smallest_normal), float(_FLOAT32.max)

_NO_CHANGE = contextlib.nullcontext()
_is_exact = contextvars.ContextVar("is_exact", default=False)
is_exact = _is_exact.get


def explicit_dtypes() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which JAX keeps explicit 64-bit dtypes and 64-bit operands."""
    # JAX exports no context for this setting, and `config.update` would change every thread.
    setting: Any = jax.config._value_holders["jax_explicit_x64_dtypes"]  # noqa: SLF001
    return setting("allow")


@contextlib.contextmanager
def exact_dtypes() -> Iterator[None]:
    """Keeps float64 and int64 arrays 64-bit on the device, whatever their values.

    Inside the `with` block, this applies to arguments, infeeds, initial values and the inputs of
    exports. Python's numbers and JAX's default dtypes stay 32-bit.

    >>> from ipu_ops import compile
    >>> with exact_dtypes():
    ...     compile(lambda x, y: (x / 3, y / 3), [np.float64(1), 1.0])
    [array(0.33333333), array(0.33333334, dtype=float32)]
    """
    with setting(_is_exact, True), explicit_dtypes():
        yield


def wide_dtype(array: Any) -> type:
    """Returns the dtype in which to sum `array`: complex128 if it is complex, or else float64."""
    return np.complex128 if np.iscomplexobj(array) else np.float64


def keeps_dtypes() -> bool:
    """Returns whether all 64-bit data stays 64-bit, due to `exact_dtypes` or JAX's 64-bit mode."""
    return is_exact() or jax.enable_x64.value


def x64_if(is_wide: bool) -> contextlib.AbstractContextManager[None]:
    """Returns a context that turns on JAX's 64-bit mode if `is_wide`, and else does nothing."""
    return jax.enable_x64(True) if is_wide else _NO_CHANGE


def array_type(shape: Sequence[Any], dtype: Any) -> jax.ShapeDtypeStruct:
    """Returns a `ShapeDtypeStruct` that keeps a 64-bit dtype, which JAX 0.12 would narrow."""
    with explicit_dtypes():
        return jax.ShapeDtypeStruct(shape, dtype)


def native(dtype: np.dtype) -> np.dtype:
    """Returns `dtype` in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder()


def narrowest_dtype(array: np.ndarray) -> np.dtype:
    """Returns the 32-bit form of an array's dtype, or the dtype itself if a value needs 64 bits."""
    dtype = native(array.dtype)
    return NARROW[dtype] if dtype in NARROW and lost_value(array) is None else dtype


def lost_value(array: np.ndarray) -> Any:
    """Returns a value of a 64-bit array that narrowing to 32 bits would destroy, or `None`.

    A value is destroyed if it is out of range, looks like an id, date or Unix time above 2**24, or
    is in an array of values so close that they would become equal. Other rounding does not count.

    >>> lost_value(np.array([0.1, 3e7 + 0.25, 1e30])), lost_value(np.array([7.0, 20240103.0]))
    (None, 20240103.0)
    """
    if not array.size:
        return None
    if array.dtype.kind == "c":
        return lost_value(array.real) or lost_value(array.imag)
    low, high = extremes(array)
    if array.dtype.kind in "iu":
        stop = 2**31 if array.dtype.kind == "i" else 2**32
        return high if high >= stop else low if low < -stop else None
    peak = max(low, high, key=abs)
    if abs(peak) == np.inf:
        return lost_value(np.where(np.isinf(array), np.nan, array))
    if abs(peak) > _LARGEST or 0 < abs(peak) < _SMALLEST:
        return peak
    if abs(peak) > WHOLE_LIMIT and (lost := _lost_id_or_time(as_columns(array))):
        return lost
    # Values that differ only in float64's last bits are one value, computed in two ways.
    are_close = abs(peak) * 2**-44 < high - low < abs(peak) * 2**-10
    return peak if are_close and _would_merge(sample(array.reshape(-1), 1024)) else None


def extremes(array: np.ndarray) -> tuple[Any, Any]:
    """Returns the minimum and the maximum as Python numbers, ignoring NaNs."""
    if array.size == 1:
        return array.item(), array.item()
    return np.fmin.reduce(array, None).item(), np.fmax.reduce(array, None).item()


def as_columns(array: np.ndarray) -> np.ndarray:
    """Reshapes an array to a matrix that keeps its last axis. A vector becomes one column."""
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)


def sample(array: np.ndarray, count: int) -> np.ndarray:
    """Returns at most `count` evenly spaced rows, including the first and the last."""
    if len(array) <= count:
        return array
    return array[np.linspace(0, len(array) - 1, count).astype(np.intp)]


def _lost_id_or_time(columns: np.ndarray) -> float | None:
    sizes = np.abs(columns)
    is_large, highest = sizes > WHOLE_LIMIT, np.fmax.reduce(sizes, 0)
    # Beyond 2**53 every float64 is an integer, so being an integer does not suggest an id.
    are_ids = (highest <= 2.0**53) & ~(is_large & (columns != np.rint(columns))).any(0)
    # Times since 1970, in seconds to nanoseconds, lie close together. 0 and -1 stand for no time.
    lowest = np.where(sizes > 1, sizes, np.inf).min(0)
    are_times = (lowest > np.maximum(2.0**29, 0.75 * highest)) & (highest < 2.0**63)
    lost = is_large & (columns.astype(np.float32) != columns) & (are_ids | are_times)
    return columns[lost][0].item() if lost.any() else None


def _would_merge(values: np.ndarray) -> bool:
    distinct = np.unique(values)
    return len(np.unique(distinct.astype(np.float32))) < 0.9 * len(distinct)
