"""Pooling operators, and `MaxUnpool` and `Col2Im`, which scatter windows back into an image."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._precision import magnitude, root
from ipu_ops.onnx.operators._ranges import in_range
from ipu_ops.onnx.operators._windows import Window, is_for_cpu, sliding_windows, stated_windows
from ipu_ops.onnx.registry import operator


@operator("MaxPool")
def max_pool(node: Node, x: Array) -> Array | tuple[Array, Array]:
    windows = _pool_windows(node, x)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    lowest = np.array(-np.inf if is_float else jnp.iinfo(x.dtype).min, x.dtype)
    # JAX cannot differentiate a dilated `reduce_window` maximum.
    if node.outputs == 1 and all(window.dilation == 1 for window in windows):
        return _reduce(node, x, lowest, lax.max, windows)
    positions = _argmax(x, lowest, windows)
    y = jnp.take_along_axis(_flat(x), _flat(positions), axis=2).reshape(positions.shape)
    sizes = x.shape[2:]
    if node["storage_order"]:
        transposed = np.arange(math.prod(sizes)).reshape(sizes, order="F")
        positions = jnp.asarray(transposed.ravel(), np.int64)[positions]
    images = jnp.arange(math.prod(x.shape[:2]), dtype=np.int64)
    return y, positions + images.reshape(x.shape[:2] + (1,) * len(sizes)) * math.prod(sizes)


@operator("AveragePool")
def average_pool(node: Node, x: Array) -> Array:
    windows = _pool_windows(node, x)
    total = _reduce(node, as_float(x), 0.0, lax.add, windows)
    counted = windows
    # ONNX's own cases count the overhang of `ceil_mode` as padding, but show it only with
    # dilations. PyTorch has no dilations here and, like onnxruntime, leaves the overhang out.
    if all(w.dilation == 1 for w in windows):
        counted = sliding_windows(node, x.shape[2:], node["kernel_shape"])
    counts = []
    for w, edges in zip(windows, counted, strict=True):
        before, after = (edges.before, edges.after) if node["count_include_pad"] else (0, 0)
        counts.append(((w.taps() >= -before) & (w.taps() < w.size + after)).sum(axis=1))
    count = functools.reduce(np.multiply.outer, counts)[None, None]
    return (total / np.maximum(count, 1).astype(total.dtype)).astype(x.dtype)


@operator("LpPool")
def lp_pool(node: Node, x: Array) -> Array:
    total = _reduce(node, magnitude(as_float(x)) ** node["p"], 0.0, lax.add, _pool_windows(node, x))
    return root(total, node["p"]).astype(x.dtype)


@operator("GlobalMaxPool", "GlobalAveragePool")
def global_pool(node: Node, x: Array) -> Array:
    pool = jnp.max if node.op_type == "GlobalMaxPool" else jnp.mean
    return pool(x, range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(node: Node, x: Array) -> Array:
    total = jnp.sum(magnitude(as_float(x)) ** node["p"], range(2, x.ndim), keepdims=True)
    return root(total, node["p"]).astype(x.dtype)


@operator("MaxUnpool", static=[2])
def max_unpool(node: Node, x: Array, indices: Array, output_shape: Any = None) -> Array:
    """Scatters `x` into zeros. `indices` are flat positions in the whole output, as in MaxPool."""
    windows = stated_windows(node, x.shape[2:], node["kernel_shape"])
    inferred = [*x.shape[:2], *(w.spread - w.before - w.after for w in windows)]
    shape = inferred if output_shape is None else output_shape.tolist()
    zeros = jnp.zeros(math.prod(shape), x.dtype)
    problem = f"the index {{value}} is outside an output of {zeros.size} elements"
    indices = in_range(node, indices, 0, zeros.size, problem)
    return zeros.at[jnp.ravel(indices)].set(jnp.ravel(x)).reshape(shape)


@operator("Col2Im", static=[1, 2])
def col2im(node: Node, x: Array, image_shape: np.ndarray, block_shape: np.ndarray) -> Array:
    sizes = image_shape.tolist()
    positions = _positions(stated_windows(node, sizes, block_shape.tolist()))
    positions = positions.reshape(-1, positions.shape[-1]).T
    if x.shape[2] != positions.shape[1]:
        raise node.invalid(f"the image has {positions.shape[1]} blocks, but got {x.shape[2]}")
    blocks = jnp.reshape(x, (len(x), x.shape[1] // len(positions), *positions.shape))
    image = jnp.zeros((*blocks.shape[:2], math.prod(sizes)), x.dtype)
    return image.at[:, :, positions].add(blocks, mode="drop").reshape(*blocks.shape[:2], *sizes)


def _pool_windows(node: Node, x: Array) -> list[Window]:
    padded = sliding_windows(node, x.shape[2:], node["kernel_shape"])
    windows = [w.rounded_up() if node["ceil_mode"] else w for w in padded]
    if any(window.steps < 1 for window in windows):
        raise node.invalid(
            f"the kernel {node['kernel_shape']} does not fit in the padded input {x.shape}"
        )
    return windows


def _reduce(node: Node, x: Array, neutral: Any, combine: Callable, windows: list[Window]) -> Array:
    channels, untouched = x.ndim - 1 if is_for_cpu(node) else 1, (1, 1, 1, 1, 0, 0)
    rows = [untouched, *map(dataclasses.astuple, windows)]
    rows.insert(channels, untouched)
    _, kernel, strides, dilations, before, after = zip(*rows, strict=True)
    padding = list(zip(before, after, strict=True))
    x = jnp.moveaxis(x, 1, channels)
    y = lax.reduce_window(x, neutral, combine, kernel, strides, padding, None, dilations)
    return jnp.moveaxis(y, channels, 1)


def _positions(windows: Sequence[Window]) -> Array:
    """Returns the flat image index of each element of each pooling window.

    The shape is `[*output_shape, window_size]`. Padding gets the index just past the image's end.
    """
    rank, flat, inside = len(windows), jnp.zeros((), np.int64), jnp.array(True)
    for axis, window in enumerate(windows):
        others = [i for i in range(2 * rank) if i not in (axis, rank + axis)]
        taps = jnp.expand_dims(jnp.asarray(window.taps(), np.int64), others)
        flat, inside = flat * window.size + taps, inside & (taps >= 0) & (taps < window.size)
    return lax.collapse(jnp.where(inside, flat, math.prod(w.size for w in windows)), rank)


def _argmax(x: Array, lowest: np.ndarray, windows: Sequence[Window]) -> Array:
    """Returns the flat index, within its image, of each window's first maximum."""
    positions, images = _positions(windows), _flat(lax.stop_gradient(x))
    taps = jnp.pad(images, [(0, 0), (0, 0), (0, 1)], constant_values=lowest)[:, :, positions]
    is_best = (taps == taps.max(axis=-1, keepdims=True)) | jnp.isnan(taps)
    return jnp.where(is_best, positions[None, None], images.shape[2]).min(axis=-1)


def _flat(x: Array) -> Array:
    return lax.collapse(jnp.asarray(x), 2)
