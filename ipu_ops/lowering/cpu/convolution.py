"""Convolutions that stay fast inside a loop on the CPU.

In a loop XLA only calls its tuned routine for a convolution that is already channels-last. Any
other, which includes both gradients, becomes a naive nest of loops. So each convolution is
transposed to ``x[batch, *space, feature]`` and ``kernel[*space, feature, output]``, and then
computed in the way that suits its shape.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p

from ipu_ops.lowering.cpu import filter_gradient
from ipu_ops.lowering.cpu.windows import FEW_CHANNELS, Axis, pad, view

_MAX_UNROLLED = 64  # The most slices written out for one convolution, to bound compile time.
_SHORT_CHUNK = 16  # With fewer examples than this in a chunk, XLA's routine gathers slowly.
_CHUNK_PRODUCTS = 2**12  # Products per chunk in one entry of a filter gradient.
_CHUNK_PATCHES = 2**19  # Elements per chunk in a matrix of patches.


def convolve(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """Computes `conv_general_dilated_p`, whatever its layout, groups and dilations."""
    original = partial(conv_general_dilated_p.bind, **params)
    result = jax.eval_shape(original, lhs, rhs)
    if 0 in (lhs.size, rhs.size, result.size):
        return original(lhs, rhs)

    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    sizes = [result.shape[axis] for axis in out_spec[2:]]
    fields = [params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]
    axes = [Axis(*values) for values in zip(sizes, *fields, strict=True)]
    groups = params["feature_group_count"] * params["batch_group_count"]

    dtype = result.dtype
    if jnp.issubdtype(dtype, jnp.floating):  # Half precision is summed in single, as XLA does.
        dtype = np.float64 if np.float64 in (lhs.dtype, dtype) else np.float32
    x = jnp.transpose(lhs, _channels_last(lhs_spec)).astype(dtype)
    x = _batch_groups_as_features(x, params["batch_group_count"])
    kernel = jnp.transpose(rhs, (*rhs_spec[2:], rhs_spec[1], rhs_spec[0])).astype(dtype)
    y = _by_shape(x, kernel, axes, groups)
    return y.astype(result.dtype).transpose(np.argsort(_channels_last(out_spec)))


def _channels_last(spec: Sequence[int]) -> tuple[int, ...]:
    batch, feature, *space = spec
    return (batch, *space, feature)


def _batch_groups_as_features(x: jax.Array, groups: int) -> jax.Array:
    return lax.collapse(jnp.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2), -2)


def _by_shape(x: jax.Array, kernel: jax.Array, axes: list[Axis], groups: int) -> jax.Array:
    for index, axis in enumerate(axes):
        if axis.input_dilation > 1 and axis.stride == axis.kernel_dilation == 1:
            return _by_phase(x, kernel, axes, groups, index)

    *window, features, _ = kernel.shape
    taps, positions = math.prod(window), math.prod(axis.size for axis in axes)
    if taps * features <= _MAX_UNROLLED and (features <= FEW_CHANNELS or groups > 1):
        return _sum_of_shifts(x, kernel, axes, groups)
    if taps <= positions:
        return _xla_routine(x, kernel, axes, groups)
    # A kernel larger than the result marks a filter gradient. Its "features" are the examples,
    # and its rows are the layer's input channels.
    gathers_slowly = len(x) <= FEW_CHANNELS or _CHUNK_PRODUCTS // taps < _SHORT_CHUNK
    if gathers_slowly and groups == 1 and positions <= _MAX_UNROLLED:
        y = filter_gradient.correlate(x.swapaxes(0, -1), jnp.moveaxis(kernel, -2, 0), axes)
        return jnp.moveaxis(y, -2, 0)
    if len(x) <= FEW_CHANNELS and positions <= _MAX_UNROLLED:
        chunk_size = _CHUNK_PATCHES // (groups * len(x) * positions * taps)
        return _in_chunks(_patch_product, chunk_size, x, kernel, axes, groups)
    return _in_chunks(_xla_routine, _CHUNK_PRODUCTS // taps, x, kernel, axes, groups)


def _by_phase(
    x: jax.Array, kernel: jax.Array, axes: list[Axis], groups: int, index: int
) -> jax.Array:
    """Convolves without one axis's input dilation, as in the input gradient of a strided layer.

    An input dilated by `d` is mostly zeros, and a position of the result meets only every `d`th
    kernel element. So the positions fall into `d` phases, by their index modulo `d`. The phases are
    computed as extra outputs of a shorter kernel, and then interleaved.
    """
    size, _, (low, _), phases, _ = axes[index]
    steps, grouped = math.ceil(size / phases), _split_groups(kernel, groups)

    def reach(phase: int) -> range:
        """Returns the offsets into `x` that one phase reads."""
        last = (kernel.shape[index] - 1 - low + phase) // phases
        return range(-((low - phase) // phases), last + 1)

    def compute(offsets: range, alike: list[int]) -> jax.Array:
        if not offsets:
            sizes = [steps if i == index else axis.size for i, axis in enumerate(axes)]
            return jnp.zeros_like(x, shape=(len(x), *sizes, groups, len(alike), grouped.shape[-1]))
        taps = jnp.take(grouped, np.array(offsets)[:, None] * phases + low - np.array(alike), index)
        taps = lax.collapse(jnp.moveaxis(taps, index + 1, -2), -3)
        undilated = Axis(steps, 1, (-offsets[0], steps + offsets[-1] - x.shape[index + 1]), 1, 1)
        y = _by_shape(x, taps, [*axes[:index], undilated, *axes[index + 1 :]], groups)
        return y.reshape(*y.shape[:-1], groups, len(alike), -1)

    # Filling out the shorter phases with zero taps would let a NaN into results that never read it.
    runs = itertools.groupby(range(phases), reach)
    parts = [jnp.moveaxis(compute(offsets, list(run)), -2, index + 2) for offsets, run in runs]
    y = lax.collapse(lax.collapse(jnp.concatenate(parts, index + 2), -2), index + 1, index + 3)
    return lax.slice_in_dim(y, 0, size, axis=index + 1)


def _sum_of_shifts(x: jax.Array, kernel: jax.Array, axes: list[Axis], groups: int) -> jax.Array:
    """Convolves by adding weighted, shifted views of `x`, which XLA fuses into one pass."""
    *window, features, _ = kernel.shape
    x = _split_groups(lax.optimization_barrier(pad(x, axes)), groups)
    kernel = _split_groups(kernel, groups)
    terms = []
    for tap in np.ndindex(*window):
        spans = [(t * a.kernel_dilation, a.size, a.stride) for t, a in zip(tap, axes, strict=True)]
        shifted = view(x, 1, spans)
        for feature in range(features):
            weights = lax.broadcast_to_rank(kernel[(*tap, feature)], x.ndim)
            terms.append(shifted[..., feature : feature + 1] * weights)
    return lax.optimization_barrier(lax.collapse(reduce(jnp.add, terms), -2))


def _in_chunks(
    method: Callable[..., jax.Array],
    chunk_size: int,
    x: jax.Array,
    kernel: jax.Array,
    axes: list[Axis],
    groups: int,
) -> jax.Array:
    """Convolves by `method` in chunks of features, so that temporary arrays fit in the cache."""
    features = kernel.shape[-2]
    count = math.ceil(features / max(chunk_size, 1))
    if count == 1:
        return method(x, kernel, axes, groups)

    # In a filter gradient, moving the features to the front undoes the caller's transposition.
    def split(array: jax.Array, axis: int) -> jax.Array:
        array = jnp.moveaxis(array, axis, 0)
        array = jnp.pad(array, [(0, -features % count)] + [(0, 0)] * (array.ndim - 1))
        return array.reshape(count, -1, *array.shape[1:])

    def apply(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, kernel = jnp.moveaxis(chunk[0], (0, -2), (-1, 0)), jnp.moveaxis(chunk[1], 0, -2)
        return method(lax.collapse(x, -2), kernel, axes, groups)

    x = jnp.moveaxis(_split_groups(x, groups), 0, -3)
    return lax.map(apply, (split(x, -1), split(kernel, -2))).sum(0, dtype=x.dtype)


def _patch_product(x: jax.Array, kernel: jax.Array, axes: list[Axis], groups: int) -> jax.Array:
    """Convolves by copying the input's windows into a matrix and multiplying it by the kernel."""
    *window, features, outputs = kernel.shape
    rows, sizes = len(x), [axis.size for axis in axes]
    x = _split_groups(pad(x, axes), groups)
    x = lax.optimization_barrier(jnp.moveaxis(x, (-1, -2), (0, 1)))
    patches = filter_gradient.shifts(x, window, axes, first_axis=3)
    matrix = jnp.stack(patches, 3).reshape(features, groups, rows * len(patches), -1)
    kernel = kernel.reshape(-1, features, groups, outputs // groups).transpose(1, 2, 0, 3)
    y = lax.optimization_barrier(lax.batch_matmul(matrix, kernel)).sum(0, dtype=x.dtype)
    return y.swapaxes(0, 1).reshape(rows, *sizes, outputs)


def _xla_routine(x: jax.Array, kernel: jax.Array, axes: list[Axis], groups: int) -> jax.Array:
    """Calls XLA's tuned convolution, keeping it channels-last under XLA's rewrites and `vmap`."""
    rank = len(axes)
    activations = (0, rank + 1, *range(1, rank + 1))
    layout = lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)

    @jax.custom_batching.custom_vmap
    def routine(x: jax.Array, kernel: jax.Array) -> jax.Array:
        # Without the barriers, XLA folds the transpositions back into the convolution.
        x, kernel = lax.optimization_barrier((x, kernel))
        y = lax.conv_general_dilated(
            x,
            kernel,
            window_strides=[axis.stride for axis in axes],
            padding=[axis.padding for axis in axes],
            lhs_dilation=[axis.input_dilation for axis in axes],
            rhs_dilation=[axis.kernel_dilation for axis in axes],
            dimension_numbers=layout,
            feature_group_count=groups,
        )
        return lax.optimization_barrier(y)

    @routine.def_vmap
    def _(size: int, mapped: list[bool], x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, bool]:
        if not mapped[1]:
            y = routine(lax.collapse(x, 0, 2), kernel)
            return y.reshape(size, -1, *y.shape[1:]), True
        # JAX would make each kernel a feature group, which is up to three times slower.
        if not mapped[0]:
            return lax.map(partial(routine, x), kernel), True
        return lax.map(lambda pair: routine(*pair), (x, kernel)), True

    return routine(x, kernel)


def _split_groups(array: jax.Array, groups: int) -> jax.Array:
    return array.reshape(*array.shape[:-1], groups, -1)
