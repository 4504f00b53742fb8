"""Checks a saved value against the variable that loads it, and casts it to the variable's dtype."""

import numpy as np
from jax.core import ShapedArray

from ipu_ops import errors
from ipu_ops.execution.run import Distribution, Stored


def fitted(stored: Stored, aval: ShapedArray, name: str) -> Stored:
    """Casts a saved value to `aval`'s dtype, first merging any shards that replicas hold.

    Raises:
        errors.InvalidArgumentError: If its shape is not `aval`'s, or the cast changes a number.
    """
    if stored.shape != aval.shape:
        raise errors.InvalidArgumentError(
            f"Variable {name!r} has shape {aval.shape}, but its saved value has shape "
            f"{stored.shape}. Use the model that saved it, or train into another directory."
        )
    if stored.distribution is Distribution.SHARDED:
        stored = Stored(stored.merged)
    saved = np.asarray(stored.array)
    array = _converted(saved, aval.dtype)
    if array is not saved and (changed := _changed(saved, array)).any():
        raise errors.InvalidArgumentError(
            f"Variable {name!r} is {aval.dtype}, but its saved value is "
            f"{saved.dtype}, and {saved[changed][0]} would become {array[changed][0]}. Make the "
            f"variable {saved.dtype}, or read the saved value, cast it and `assign` it."
        )
    return Stored(array, stored.distribution, origin=stored.array)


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
