"""Operators that rearrange a tensor's elements, read its shape, or make a constant tensor."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from onnx import helper

from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators.elementwise import check_same_type
from ipu_ops.onnx.registry import operator


def namespace(*arrays: Any) -> Any:
    """Returns `np` if all the arrays are NumPy arrays, which avoids compiling, or else `jnp`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def integers(node: Node, attribute: str, value: np.ndarray | None) -> Any:
    """Returns the input `value` as a list, or the node's `attribute` if `value` is `None`."""
    return node[attribute] if value is None else value.ravel().tolist()


@operator("Reshape", static=[1])
def reshape(node: Node, x: Any, shape: np.ndarray | None = None) -> Any:
    sizes = integers(node, "shape", shape)
    if not node["allowzero"]:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if min(sizes, default=0) < -1 or (-1 in sizes and 0 in sizes):
        raise node.invalid(f"{sizes} does not determine a shape")
    return x.reshape(sizes)


@operator("Flatten")
def flatten(node: Node, x: Any) -> Any:
    if abs(axis := node["axis"]) > x.ndim:
        raise node.invalid(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", static=[1])
def squeeze(node: Node, x: Any, axes: np.ndarray | None = None) -> Any:
    chosen = integers(node, "axes", axes)
    return x.squeeze(None if chosen is None else tuple(chosen))


@operator("Unsqueeze", static=[1])
def unsqueeze(node: Node, x: Any, axes: np.ndarray | None = None) -> Any:
    return namespace(x).expand_dims(x, tuple(integers(node, "axes", axes)))


@operator("Transpose")
def transpose(node: Node, x: Any) -> Any:
    return x.transpose(node["perm"])


@operator("Concat")
def concat(node: Node, *parts: Any) -> Any:
    check_same_type(node, *parts)
    return namespace(*parts).concatenate(parts, 1 if node["axis"] is None else node["axis"])


@operator("Split", static=[1])
def split(node: Node, x: Any, lengths: np.ndarray | None = None) -> tuple[Any, ...]:
    axis = node["axis"] or 0
    total, sizes = x.shape[axis], integers(node, "split", lengths)
    if not sizes:
        share = -(-total // node.outputs)
        last = total - share * (node.outputs - 1) if node["num_outputs"] else share
        sizes = [share] * (node.outputs - 1) + [last]
    if sum(sizes) != total or min(sizes) < 0 or len(sizes) != node.outputs:
        raise node.invalid(f"a length of {total} does not split into {node.outputs} parts {sizes}")
    return tuple(namespace(x).split(x, np.cumsum(sizes[:-1]).tolist(), axis))


_NO_END = (2**31 - 1, 2**63 - 1)  # As in onnxruntime, also where the step is negative.


@operator("Slice", static=[1, 2, 3, 4])
def slice_(node: Node, x: Any, *bounds: np.ndarray | None) -> Any:
    names = ("starts", "ends", "axes", "steps")
    given = dict(zip(names, bounds, strict=False))
    starts, ends, axes, steps = (integers(node, name, given.get(name)) for name in names)
    axes = normalize_axis_tuple(axes or range(len(starts)), x.ndim)
    window = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        end = None if end in _NO_END else end
        # Going backwards from before the first element, Python takes nothing but ONNX takes it.
        window[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(window)]


@operator("Tile", since=6, static=[1])
def tile(node: Node, x: Any, repeats: np.ndarray) -> Any:
    if repeats.shape != (x.ndim,):
        raise node.invalid(f"it needs a count for each of {x.ndim} axes, not {repeats.tolist()}")
    return namespace(x).tile(x, repeats.tolist())


@operator("Expand", static=[1])
def expand(node: Node, x: Any, shape: np.ndarray) -> Any:
    return namespace(x).broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist()))


@operator("Pad", since=2, static=[1, 3])
def pad(
    node: Node,
    x: Any,
    pads: np.ndarray | None = None,
    value: Any = None,
    axes: np.ndarray | None = None,
) -> Any:
    mode, xp = node["mode"], namespace(x, value)
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise node.unsupported(f"the mode {mode!r}")
    widths = np.zeros((x.ndim, 2), int)
    chosen = np.arange(x.ndim) if axes is None else axes
    widths[chosen] = np.reshape(integers(node, "pads", pads), (2, len(chosen))).T
    if mode != "constant":
        return xp.pad(_cropped(x, widths), widths.clip(0), mode)
    fill = np.asarray(node["value"] or 0, x.dtype) if value is None else value.reshape(())
    return _cropped(xp.pad(x, widths.clip(0), constant_values=fill), widths)


def _cropped(x: Any, widths: np.ndarray) -> Any:
    return x[tuple(slice(-before, after or None) for before, after in widths.clip(max=0).tolist())]


# The axes of an image as [batch, channel, row, row in block, column, column in block], in the
# order that they have once the blocks are in the channels.
_DEPTH_ORDERS = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}


def _depth_order(node: Node) -> Sequence[int]:
    if (mode := node["mode"] or "DCR") not in _DEPTH_ORDERS:
        raise node.unsupported(f"the mode {mode!r}")
    return _DEPTH_ORDERS[mode]


@operator("DepthToSpace")
def depth_to_space(node: Node, x: Any) -> Any:
    (batch, depth, height, width), block, order = x.shape, node["blocksize"], _depth_order(node)
    sizes = (batch, depth // block**2, height, block, width, block)
    blocks = x.reshape([sizes[axis] for axis in order]).transpose(np.argsort(order).tolist())
    return blocks.reshape(batch, depth // block**2, height * block, width * block)


@operator("SpaceToDepth")
def space_to_depth(node: Node, x: Any) -> Any:
    (batch, depth, height, width), block = x.shape, node["blocksize"]
    rows, columns = height // block, width // block
    blocks = x.reshape(batch, depth, rows, block, columns, block).transpose(_depth_order(node))
    return blocks.reshape(batch, depth * block**2, rows, columns)


@operator("Trilu")
def trilu(node: Node, x: Any, k: Any = None) -> Any:
    xp, (rows, columns) = namespace(x, k), x.shape[-2:]
    diagonal = xp.arange(columns) - xp.arange(rows)[:, None]
    k = 0 if k is None else k.reshape(())
    kept = diagonal >= k if node["upper"] else diagonal <= k
    return xp.where(xp.broadcast_to(kept, x.shape), x, np.zeros((), x.dtype))


@operator("ConstantOfShape", static=[0])
def constant_of_shape(node: Node, shape: np.ndarray) -> np.ndarray:
    value = np.zeros((), np.float32) if node["value"] is None else node["value"].reshape(())
    return np.broadcast_to(value, shape.tolist())


@operator("Range", static=[0, 1, 2])
def range_(node: Node, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray:
    if not delta.item():
        raise node.invalid("its step is zero")
    if start.dtype.kind == "i":
        return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)
    count = math.ceil((limit.item() - start.item()) / delta.item())
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)


@operator("EyeLike", folds=False)
def eye_like(node: Node, x: Any) -> np.ndarray:
    rows, columns = x.shape
    dtype = helper.tensor_dtype_to_np_dtype(node["dtype"]) if node["dtype"] else x.dtype
    return np.eye(rows, columns, node["k"], dtype)


@operator("OneHot", static=[1])
def one_hot(node: Node, indices: Any, depth: np.ndarray, values: Any) -> Any:
    classes, (off, on) = int(depth.item()), values
    indices = jnp.asarray(indices).astype(int)
    if node.opset >= 11:
        indices = jnp.where(indices < 0, indices + classes, indices)
    axis = normalize_axis_index(node["axis"], indices.ndim + 1)
    return jnp.where(jax.nn.one_hot(indices, classes, dtype=bool, axis=axis), on, off)


_CONSTANT_TYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@operator("Constant", folds=False)
def constant(node: Node) -> np.ndarray:
    for name, dtype in _CONSTANT_TYPES.items():
        if node[name] is not None and (array := np.asarray(node[name], dtype)).dtype.kind != "O":
            return array
    raise node.unsupported("a string or a sparse tensor")


@operator("Identity")
def identity(node: Node, x: Any) -> Any:
    return x


@operator("Shape", folds=False)
def shape_of(node: Node, x: Any) -> np.ndarray:
    return np.array(x.shape[node["start"] : node["end"]], np.int64)


@operator("Size", folds=False)
def size_of(node: Node, x: Any) -> np.ndarray:
    return np.array(x.size, np.int64)
