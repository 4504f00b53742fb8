"""Pooling and its gradients, in forms that XLA vectorises on the CPU.

XLA visits windows one element at a time. Here every window advances at once, as strided slices
of the whole array.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from ipu_ops.arrays import as_float
from ipu_ops.lowering.cpu.branches import unfused

# The most slices written out for one axis and for one window, to bound compile time.
_MAX_UNROLLED_AXIS = 16
_MAX_UNROLLED_WINDOW = 64
_TINY_WINDOW = 4  # Up to this many elements, going axis by axis saves nothing.
_NOWHERE = np.int32(np.iinfo(np.int32).max)  # A flat index beyond every element.

# For each pooling primitive, how it combines two values and the value that changes nothing.
REDUCTIONS = {
    primitives.reduce_window_max_p: (lax.max, -np.inf),
    primitives.reduce_window_min_p: (lax.min, np.inf),
    primitives.reduce_window_sum_p: (lax.add, 0.0),
}


def pool(primitive: Primitive, x: jax.Array, **params: Any) -> jax.Array:
    """Computes a max, min or sum over windows. Average pooling and its gradient use the sum."""
    original = partial(primitive.bind, **params)
    window = params["window_dimensions"]
    if not _are_floats(x, jax.eval_shape(original, x)) or _is_already_fast(x.shape, window):
        return original(x)

    combine, identity = REDUCTIONS[primitive]
    y = as_float(x)
    neutral = np.array(identity, y.dtype)
    edges = zip(params["padding"], params["base_dilation"], strict=True)
    y = lax.pad(y, neutral, [(low, high, dilation - 1) for (low, high), dilation in edges])
    y = _by_axis(combine, neutral, y, window, params["window_strides"], params["window_dilation"])
    return y.astype(x.dtype)


def unpool(cotangent: jax.Array, x: jax.Array, **params: Any) -> jax.Array:
    """Computes `select_and_scatter_add_p`, the gradient of max- and min-pooling.

    Each window sends its cotangent to its first extreme element in row-major order. If the window
    holds a NaN, which element gets the cotangent is unspecified.
    """
    window, padding = params["window_dimensions"], params["padding"]
    shape = tuple(n + low + high for n, (low, high) in zip(x.shape, padding, strict=True))
    along = zip(cotangent.shape, window, params["window_strides"], strict=True)
    strides = [n if count == 1 else stride for count, n, stride in along]  # One window: no overlap.
    overlapping = any(n > stride for n, stride in zip(window, strides, strict=True))
    too_large = overlapping and math.prod(window) > _MAX_UNROLLED_WINDOW
    if not _are_floats(x, cotangent) or too_large or math.prod(shape) >= _NOWHERE:
        return primitives.select_and_scatter_add_p.bind(cotangent, x, **params)

    scores = x if params["select_prim"] is lax.ge_p else -x
    scores = lax.pad(scores, np.array(-np.inf, x.dtype), [(low, high, 0) for low, high in padding])
    search = _argmax if overlapping or math.prod(window) <= _TINY_WINDOW else _argmax_disjoint
    # Fused, the search and all that feeds it would be repeated for each element of a window.
    indices = unfused(lambda: search(scores, window, strides))
    if overlapping:
        updates = as_float(cotangent).ravel()
        total = jax.ops.segment_sum(updates, indices.ravel(), scores.size)
        gradient = total.reshape(shape).astype(x.dtype)
    else:
        is_max = _upsample(indices, strides, shape) == _flat_indices(shape, shape)
        gradient = jnp.where(is_max, _upsample(cotangent, strides, shape), 0)
    return lax.pad(gradient, np.zeros((), x.dtype), [(-low, -high, 0) for low, high in padding])


def _are_floats(*arrays: jax.Array) -> bool:
    return all(jnp.issubdtype(array.dtype, jnp.floating) and array.size for array in arrays)


def _is_already_fast(shape: Sequence[int], window: Sequence[int]) -> bool:
    is_broadcast = all(n == 1 or size == 2 * n - 1 for size, n in zip(shape, window, strict=True))
    return math.prod(window) <= _TINY_WINDOW or is_broadcast


def _by_axis(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    neutral: Any,
    x: jax.Array,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> jax.Array:
    """Reduces windows one axis at a time: `2 * k` passes for a `k` by `k` window, not `k * k`."""
    for axis, (taps, stride, dilation) in enumerate(zip(window, strides, dilations, strict=True)):
        if taps <= _MAX_UNROLLED_AXIS:
            reach = x.shape[axis] - (taps - 1) * dilation
            starts = range(0, taps * dilation, dilation)
            x = reduce(combine, [lax.slice_in_dim(x, i, i + reach, stride, axis) for i in starts])
        else:
            line, steps, spacing = (
                [n if other == axis else 1 for other in range(x.ndim)]
                for n in (taps, stride, dilation)
            )
            x = lax.reduce_window(x, neutral, combine, line, steps, "VALID", None, spacing)
    return x


def _argmax(scores: jax.Array, window: Sequence[int], strides: Sequence[int]) -> jax.Array:
    """Returns the flat index of each window's first maximum, by one pass per window element."""
    reach = np.subtract(scores.shape, window) + 1
    best = lax.slice(scores, [0] * scores.ndim, reach.tolist(), strides)
    offsets = jnp.zeros(best.shape, np.int32)
    for tap in list(np.ndindex(*window))[1:]:
        candidate = lax.slice(scores, tap, (reach + tap).tolist(), strides)
        offsets = jnp.where(candidate > best, int(np.ravel_multi_index(tap, scores.shape)), offsets)
        best = lax.max(best, candidate)
    return _flat_indices(best.shape, scores.shape, strides) + offsets


def _argmax_disjoint(scores: jax.Array, window: Sequence[int], strides: Sequence[int]) -> jax.Array:
    """Returns the flat index of each window's first maximum, for windows that do not overlap."""
    shape, undilated = scores.shape, [1] * scores.ndim
    best = _by_axis(lax.max, np.array(-np.inf, scores.dtype), scores, window, strides, undilated)
    is_max = scores == _upsample(best, strides, shape)
    tied = jnp.where(is_max, _flat_indices(shape, shape), _NOWHERE)
    return _by_axis(lax.min, _NOWHERE, tied, window, strides, undilated)


def _upsample(pooled: jax.Array, strides: Sequence[int], shape: Sequence[int]) -> jax.Array:
    for axis, stride in enumerate(strides):
        pooled = jnp.repeat(pooled, stride, axis)
    margins = [(0, wanted - n, 0) for wanted, n in zip(shape, pooled.shape, strict=True)]
    return lax.pad(pooled, np.zeros((), pooled.dtype), margins)


def _flat_indices(
    grid: Sequence[int], shape: Sequence[int], strides: Sequence[int] | None = None
) -> jax.Array:
    # Unlike a reshaped `arange`, a sum of iotas fuses into its consumers without a division.
    indices = jnp.zeros(grid, np.int32)
    for axis, stride in enumerate(strides or [1] * len(grid)):
        step = int(stride) * math.prod(shape[axis + 1 :])
        indices += lax.broadcasted_iota(np.int32, grid, axis) * step
    return indices
