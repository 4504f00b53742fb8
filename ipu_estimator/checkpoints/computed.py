"""Lazy arrays that are made from others: as a whole when they are needed, or a part at a time."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.extend import LazyArray, regions


class Computed(LazyArray):
    """An array that can only be made as a whole, such as a transposed or a compressed one.

    Readers go through it a slab at a time, so it is kept until its last element has been read.
    """

    def __init__(self, make: Callable[[], np.ndarray], shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(shape, dtype)
        self._make, self._lock = make, threading.Lock()
        self._whole: np.ndarray | None = None

    def read(self, region: tuple[range, ...]) -> np.ndarray:
        with self._lock:
            whole = self._make() if self._whole is None else self._whole
            is_last = tuple(axis.stop for axis in region) == self.shape
            self._whole = None if is_last else whole
        return regions.read(whole, region)

    def put(self, sharding: jax.sharding.Sharding) -> jax.Array:
        try:
            return super().put(sharding)
        finally:
            self._whole = None  # This process may not hold the last element.


class View(LazyArray):
    """Reads another array as `dtype`. A program that loads it gets a copy of its own."""

    def __init__(self, source: Any, dtype: np.dtype) -> None:
        super().__init__(tuple(source.shape), dtype)
        self._source = source

    def read(self, region: tuple[range, ...]) -> np.ndarray:
        return regions.read(self._source, region).astype(self.dtype, copy=False)


def rounded(array: Any, dtype: np.dtype, name: str) -> Any:
    """Converts floats to the float type `dtype`, lazily. Other arrays are returned as they are.

    Raises:
        errors.InvalidArgumentError: If a finite number is too large for `dtype`.
    """
    are_floats = all(jnp.issubdtype(x, jnp.floating) for x in (array.dtype, dtype))
    if array.dtype == dtype or not are_floats:
        return array
    if float(jnp.finfo(dtype).max) < float(jnp.finfo(array.dtype).max):
        for slab in regions.slabs(regions.whole(array.shape), array.dtype):
            values = regions.read(array, slab)
            with np.errstate(over="ignore", invalid="ignore"):
                overflows = np.isfinite(values) & ~np.isfinite(values.astype(dtype))
            if overflows.any():
                raise errors.InvalidArgumentError(
                    f"Variable {name!r} is {dtype}, which cannot hold the saved value "
                    f"{values[overflows][0]}. Make the variable {array.dtype}."
                )
    return View(array, dtype)
