"""Graphcore's operators that select, move or scatter elements."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from ipu_ops.onnx.node import Node, device_dtype
from ipu_ops.onnx.operators import shapes
from ipu_ops.onnx.operators._ranges import checked_starts, in_range
from ipu_ops.onnx.operators.elementwise import check_same_type
from ipu_ops.onnx.operators.indexing import scatter_elements
from ipu_ops.onnx.registry import GRAPHCORE, operator
from ipu_ops.tracing.checks import signed

operator("Reshape", domain=GRAPHCORE)(shapes.reshape)
operator("DepthToSpace", domain=GRAPHCORE)(shapes.depth_to_space)


@operator("Init", domain=GRAPHCORE)
def init(node: Node) -> np.ndarray:
    return np.zeros(node.get("shape", ()), device_dtype(node["data_type"]))


@operator("Subsample", domain=GRAPHCORE)
def subsample(node: Node, x: Array) -> Array:
    strides = node.get("strides", [])
    if len(strides) > x.ndim or min(strides, default=1) < 1:
        raise node.invalid(f"it needs a positive stride for each of {x.ndim} axes, not {strides}")
    return x[tuple(slice(None, None, stride) for stride in strides)]


@operator("Reverse", domain=GRAPHCORE)
def reverse(node: Node, x: Array) -> Array:
    return jnp.flip(x, normalize_axis_tuple(node.get("dimensions", ()), x.ndim))


@operator("DynamicSlice", domain=GRAPHCORE)
def dynamic_slice(node: Node, x: Array, offsets: Array) -> Array:
    return lax.dynamic_slice(x, *_window(node, x, offsets))


@operator("DynamicUpdate", "DynamicAdd", "DynamicZero", domain=GRAPHCORE)
def dynamic_update(node: Node, x: Array, offsets: Array, y: Any = None) -> Array:
    starts, sizes = _window(node, x, offsets)
    y = np.zeros(sizes, x.dtype) if node.op_type == "DynamicZero" else y
    check_same_type(node, x, y)
    if [n for n in y.shape if n != 1] != [n for n in sizes if n != 1]:
        raise node.invalid(f"the window has the shape {sizes}, but the update has {list(y.shape)}")
    y = y.reshape(sizes)
    if node.op_type == "DynamicAdd":
        y = lax.dynamic_slice(x, starts, sizes) + y
    return lax.dynamic_update_slice(x, y, starts)


def _window(node: Node, x: Array, offsets: Array) -> tuple[list[Any], list[int]]:
    """Returns the start and the size of a dynamic slice on every axis of `x`."""
    axes, lengths = normalize_axis_tuple(node["axes"], x.ndim), node["sizes"]
    if not len(axes) == len(lengths) == offsets.size:
        raise node.invalid(
            f"it needs a size and an offset for each of the axes {node['axes']}, but got the sizes "
            f"{lengths} and {offsets.size} offsets"
        )
    starts: list[Any] = [np.int32(0)] * x.ndim
    sizes = list(x.shape)
    for axis, offset, length in zip(axes, offsets.ravel(), lengths, strict=True):
        if not 0 <= length <= x.shape[axis]:
            raise node.invalid(f"a size of {length} does not fit on axis {axis} of {list(x.shape)}")
        problem = f"a window of {length} at {{value}} overhangs axis {axis} of {list(x.shape)}"
        start = in_range(node, offset[None], 0, x.shape[axis] - length + 1, problem)[0]
        starts[axis], sizes[axis] = start.astype(np.int32), length
    return starts, sizes


@operator("SequenceSlice", domain=GRAPHCORE)
def sequence_slice(node: Node, source: Array, target: Array, *runs: Array) -> Array:
    """Returns `target` with ranges of rows copied into it from `source`.

    `runs` is three arrays: each range's length, its start in `source` and its start in `target`.
    """
    check_same_type(node, source, target)
    lengths, origins, starts = (signed(jnp.asarray(x))[None] for x in runs)
    if source.shape[1:] != target.shape[1:]:
        raise node.invalid(f"the rows of {list(source.shape)} and {list(target.shape)} differ")
    origins = checked_starts(node, origins, lengths, source.shape)
    starts = checked_starts(node, starts, lengths, target.shape)
    places = jnp.arange(len(target), dtype=jnp.int32)[:, None] - starts
    is_inside = (places >= 0) & (places < lengths)
    rows = jnp.where(is_inside, origins + places, -1).max(1, initial=-1)
    is_copied = jnp.expand_dims(rows >= 0, range(1, target.ndim))
    return jnp.where(is_copied, jnp.take(source, rows, 0), 0 if node["zeroUnused"] else target)


@operator("ScatterReduce", domain=GRAPHCORE)
def scatter_reduce(node: Node, x: Array, indices: Array) -> Array:
    """Reduces the elements of `x` into bins by index. An empty bin is 0, or 1 for a product."""
    axis, size, reduction = node.get("axis", -1), node["axis_size"], node.get("reduction", "sum")
    if not -x.ndim <= axis < x.ndim:
        raise node.invalid(f"axis must be in [{-x.ndim}, {x.ndim - 1}], but got {axis}")
    if size < 1:
        raise node.invalid(f"axis_size must be at least 1, but got {size}")
    if indices.shape != x.shape:
        raise node.invalid(
            f"its indices must have the data's shape {list(x.shape)}, not {list(indices.shape)}"
        )
    shape = list(x.shape)
    shape[axis] = size

    def scattered(into: Any, reduction: str) -> Array:
        like_onnx = dataclasses.replace(node, attributes={"axis": axis, "reduction": reduction})
        return scatter_elements(like_onnx, into, indices, x)

    start = jnp.full(shape, reduction == "mul", x.dtype)
    if reduction in ("max", "min"):  # Start each element from one of the values scattered to it.
        start = scattered(start, "none")
    return scattered(start, "add" if reduction == "sum" else reduction)


@operator("ReduceMedian", domain=GRAPHCORE)
def reduce_median(node: Node, x: Array) -> tuple[Array, Array]:
    """Returns the lower median, and its row-major position among the reduced elements."""
    axes = sorted(normalize_axis_tuple(node.get("axes", range(x.ndim)), x.ndim))
    count, kept = math.prod(x.shape[axis] for axis in axes), x.ndim - len(axes)
    rows = jnp.moveaxis(x, axes, range(kept, x.ndim))
    rows = rows.reshape(*rows.shape[:kept], count)
    _, order = lax.sort_key_val(rows, lax.broadcasted_iota(jnp.int32, rows.shape, kept))
    indices = order[..., (count - 1) // 2]
    values = jnp.take_along_axis(rows, indices[..., None], -1)[..., 0]
    restored = axes if node.get("keepdims", 1) else ()
    return jnp.expand_dims(values, restored), jnp.expand_dims(indices, restored)
