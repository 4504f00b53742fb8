"""Array conversions that raise instead of overflowing or dropping a NumPy mask."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_estimator.popart.errors import popart_exception
from ipu_ops.arrays import as_numpy


def narrowed(value: Any, dtype: np.dtype, what: str, remedy: str) -> np.ndarray:
    """Casts a value to `dtype`. On overflow, the error names `what` and suggests `remedy`.

    >>> narrowed([1.0, 7e4], np.dtype(np.float16), "The sum", "Use float32.")
    Traceback (most recent call last):
    ipu_estimator.popart.errors.popart_exception: The sum has the value 70000.0, which does not \
fit in float16. Use float32.
    """
    wide = np.asarray(value)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype, copy=False)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    is_lost = np.isfinite(wide) & ~np.isfinite(narrow) if is_float else wide != narrow
    if is_lost.any():
        raise popart_exception(
            f"{what} has the value {wide[is_lost][0]}, which does not fit in {dtype}. {remedy}"
        )
    return narrow


def unmasked(what: str, value: Any) -> np.ndarray:
    """Returns a value as a NumPy array, and raises if the value has masked elements."""
    try:
        return as_numpy(value)
    except ValueError as error:
        raise popart_exception(f"{what} cannot be a tensor. {error}") from error
