"""Checks a saved value against the variable that loads it, and casts it to the variable's dtype."""

import weakref

import numpy as np
from jax.core import ShapedArray

from ipu_ops import errors
from ipu_ops.execution import regions
from ipu_ops.execution.lazy import LazyArray
from ipu_ops.execution.run import Stored


def fitted(stored: Stored, aval: ShapedArray, name: str) -> Stored:
    """Casts a saved value to `aval`'s dtype. A lazy array stays lazy.

    Raises:
        errors.InvalidArgumentError: If its shape is not `aval`'s, or the cast changes a number.
    """
    if stored.shape != aval.shape:
        raise errors.InvalidArgumentError(
            f"Variable {name!r} has shape {aval.shape}, but its saved value has shape "
            f"{stored.shape}. Use the model that saved it, or train into another directory."
        )
    saved = stored.array if isinstance(stored.array, LazyArray) else np.asarray(stored.array)
    array = saved
    if saved.dtype != aval.dtype:
        for slab in regions.slabs(regions.whole(saved.shape), saved.dtype):
            _check_cast(regions.read(saved, slab), aval.dtype, name)
        is_lazy = isinstance(saved, LazyArray)
        array = _Cast(saved, aval.dtype) if is_lazy else _converted(np.asarray(saved), aval.dtype)
    return Stored(array, stored.distribution, origin=weakref.ref(saved))


class _Cast(LazyArray):
    def __init__(self, source: LazyArray | np.ndarray, dtype: np.dtype) -> None:
        super().__init__(source.shape, dtype)
        self._source = source

    def read(self, region: regions.Region) -> np.ndarray:
        return _converted(regions.read(self._source, region), self.dtype)


def _check_cast(saved: np.ndarray, dtype: np.dtype, name: str) -> None:
    array = _converted(saved, dtype)
    if (changed := _changed(saved, array)).any():
        raise errors.InvalidArgumentError(
            f"Variable {name!r} is {dtype}, but its saved value is "
            f"{saved.dtype}, and {saved[changed][0]} would become {array[changed][0]}. Make the "
            f"variable {saved.dtype}, or read the saved value, cast it and `assign` it."
        )


def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind == "c" and dtype.kind != "c":
        array = array.real
    with np.errstate(invalid="ignore", over="ignore"):
        return array.astype(dtype, copy=False)


def _changed(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    back = _converted(new, old.dtype)
    is_nan = (old != old) & (new != new)
    overflowed = np.isfinite(old) & ~np.isfinite(new)  # -inf casts back to the lowest integer.
    return np.asarray(((back != old) & ~is_nan) | overflowed | ((new.real < 0) != (old.real < 0)))
