"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray, arXiv:1509.09308).

Along one axis, `m` results need `3 * m` products directly, but only `m + 2` once the input and the
filter have been transformed. Over two axes, tiles of 4x4 results take a quarter of the products.
Transforming the filter on each call would cancel the gain, so the filter must be a constant.

Rounding errors are a few times those of the direct sum, but in proportion to a whole tile's input.
So a NaN or a huge value would spoil results that do not read it, which `is_accurate` detects.
"""

import functools
import math
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.lowering.cpu.branches import unfused

Padding = Sequence[tuple[int, int]]

# The interpolation points for each tile size. They give smaller rounding errors than 1 and 2.
_POINTS = {4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), 2: (0, 1, -1)}
_MIN_CHANNELS = 32  # With fewer, transforming the data takes longer than the products saved.
_MIN_TILES = {4: 32, 2: 16}  # With fewer, reading the transformed filter costs too much.
_MAX_ELEMENTS = 2**23  # With a larger transformed input, memory traffic costs too much.
_MAX_CONTRAST = 16  # The largest ratio of a tile's mean window norm to its smallest.


def tile_size(x: jax.Array, kernel: np.ndarray, padding: Padding) -> int | None:
    """Returns the fastest side length for a tile of results, or `None` if Winograd is slower."""
    if kernel.shape[:-2] != (3, 3) or min(kernel.shape[-2:]) < _MIN_CHANNELS:
        return None
    if not x.dtype == kernel.dtype == np.float32 or x.shape[-1] != kernel.shape[-2]:
        return None
    if not np.isfinite(kernel).all():
        return None
    for tile, fewest in _MIN_TILES.items():
        count = len(x) * math.prod(math.ceil(size / tile) for size in _sizes(x, padding))
        if fewest <= count <= _MAX_ELEMENTS / ((tile + 2) ** 2 * max(kernel.shape[-2:])):
            return tile
    return None


def is_accurate(x: jax.Array, kernel: np.ndarray, padding: Padding, tile: int) -> jax.Array:
    """Returns whether `x` is finite, and no tile mixes inputs of very different magnitudes.

    >>> x, ones = jnp.ones((1, 6, 6, 1)), np.ones((3, 3, 1, 1), np.float32)
    >>> [bool(is_accurate(x.at[0, 0, 0].set(v), ones, [(0, 0)] * 2, 4)) for v in (9, -9999)]
    [True, False]
    """
    gains = np.abs(kernel).max((0, 1, 3))
    pixels = jnp.pad(jnp.square(x) @ jnp.square(gains), [(0, 0), *padding])
    rows = pixels[:, :-2] + pixels[:, 1:-1] + pixels[:, 2:]
    windows = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    windows = jnp.pad(windows, [(0, 0), *((0, -n % tile) for n in windows.shape[1:])], "edge")
    tiles = windows.reshape(len(x), windows.shape[1] // tile, tile, -1, tile)
    # An infinity makes the difference NaN or positive, so it fails too.
    return jnp.all(tiles.mean((2, 4), keepdims=True) - _MAX_CONTRAST**2 * tiles <= 0)


def convolve(x: jax.Array, kernel: np.ndarray, padding: Padding, tile: int) -> jax.Array:
    """Convolves `x[batch, row, column, feature]` with `kernel[3, 3, feature, output]`.

    >>> ones = np.ones((3, 3, 1, 1), np.float32)
    >>> convolve(jnp.ones((1, 2, 3, 1)), ones, [(1, 1), (1, 1)], tile=2)[0, :, :, 0]
    Array([[4., 6., 4.],
           [4., 6., 4.]], dtype=float32)
    """
    of_input, of_filter, of_result = _transforms(tile)
    height, width = sizes = _sizes(x, padding)
    margins = [(low, high + -n % tile) for (low, high), n in zip(padding, sizes, strict=True)]
    rows = _tile_slices(jnp.pad(x, [(0, 0), *margins, (0, 0)]), tile, axis=1)

    def band(part: np.ndarray) -> jax.Array:
        """Transforms rows `part` of each tile, applies the filter, and transforms them back."""
        both_axes = np.kron(of_filter[part], of_filter).astype(kernel.dtype)
        filters = np.einsum("nt,tfo->nfo", both_axes, kernel.reshape(-1, *kernel.shape[2:]))
        half = _transform(of_input[part], rows, axis=0)
        tiles = unfused(lambda: _transform(of_input, _tile_slices(half, tile, axis=3), axis=1))
        products = tiles.reshape(len(filters), -1, x.shape[-1]) @ filters
        columns = jnp.unstack(products.reshape(*tiles.shape[:-1], -1), axis=1)
        return _transform(of_result, columns, axis=4)

    # XLA may keep a batch of small products on one core, but it runs separate batches side by side.
    parts = np.array_split(np.arange(tile + 2), min(tile + 2, os.cpu_count() or 1))
    lines = [line for part in parts for line in band(part)]
    y = unfused(lambda: _transform(of_result, lines, axis=2))
    return lax.collapse(lax.collapse(y, 3, 5), 1, 3)[:, :height, :width]


def _sizes(x: jax.Array, padding: Padding) -> list[int]:
    return [low + n + high - 2 for n, (low, high) in zip(x.shape[1:3], padding, strict=True)]


def _transforms(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the Winograd transform matrices for the input, the filter and the result.

    Filtering is the transpose of multiplying two polynomials, which can be done by evaluating
    both at some points and at infinity, multiplying the values, and interpolating.
    """

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T


def _tile_slices(x: jax.Array, tile: int, axis: int) -> list[jax.Array]:
    """Returns `tile + 2` slices of `x`. Slice i has element i of every tile along `axis`."""
    reach = x.shape[axis] - tile - 1
    return [lax.slice_in_dim(x, start, start + reach, tile, axis) for start in range(tile + 2)]


def _transform(matrix: np.ndarray, arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """Multiplies `matrix` by the stack of `arrays` on a new `axis`, in one fused pass."""
    others = [other for other in range(arrays[0].ndim + 1) if other != axis]
    terms = (
        lax.mul(lax.expand_dims(array, [axis]), np.expand_dims(column, others).astype(array.dtype))
        for array, column in zip(arrays, matrix.T, strict=True)
    )
    return functools.reduce(lax.add, terms)
