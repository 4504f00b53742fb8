"""Reductions and running totals."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._precision import log_sum_exp, magnitude, root
from ipu_ops.onnx.registry import operator

Axes = tuple[int, ...]


def _limits(dtype: np.dtype) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min), dtype.type(jnp.iinfo(dtype).max)
    return (False, True) if dtype == np.bool_ else (-math.inf, math.inf)


def _mean(x: jax.Array, axes: Axes) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.mean(axes)
    total = x.sum(axes)  # A float would lose the low bits of large integers.
    return lax.div(total, jnp.full_like(total, math.prod(x.shape[axis] for axis in axes)))


_REDUCTIONS: dict[str, Callable[[jax.Array, Axes], jax.Array]] = {
    "ReduceL1": lambda x, axes: magnitude(x).sum(axes),
    "ReduceL2": lambda x, axes: root(jnp.square(x).sum(axes), 2),
    "ReduceLogSum": lambda x, axes: jnp.log(x.sum(axes)),
    "ReduceLogSumExp": lambda x, axes: log_sum_exp(x, axes).squeeze(axes),
    "ReduceMax": lambda x, axes: x.max(axes, initial=_limits(x.dtype)[0]),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: x.min(axes, initial=_limits(x.dtype)[1]),
    "ReduceProd": jnp.prod,
    "ReduceSum": jnp.sum,
    "ReduceSumSquare": lambda x, axes: jnp.square(x).sum(axes),
}

_RUNNING: dict[str, tuple[Callable[..., jax.Array], int]] = {
    "CumProd": (lax.cumprod, 1),
    "CumSum": (lax.cumsum, 0),
}


@operator(*_REDUCTIONS, static=[1])
def reduce(node: Node, x: Any, given_axes: np.ndarray | None = None) -> jax.Array:
    """Implements the `Reduce*` operators. `axes` is an attribute or, in newer opsets, an input."""
    listed = node["axes"] if given_axes is None else given_axes.ravel().tolist()
    default = () if node["noop_with_empty_axes"] else range(x.ndim)
    axes = tuple({normalize_axis_index(axis, x.ndim) for axis in listed or default})
    if node.op_type == "ReduceL2" and jnp.issubdtype(x.dtype, jnp.integer):
        return reduce(node, x.astype(np.float64), given_axes).astype(x.dtype)  # Squares would wrap.
    # Squares and partial sums overflow float16 long before the result does.
    wide = jnp.asarray(x, jnp.float32 if x.dtype in (jnp.float16, jnp.bfloat16) else None)
    result = _REDUCTIONS[node.op_type](wide, axes).astype(x.dtype)
    return jnp.expand_dims(result, axes) if node["keepdims"] else result


@operator("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Any) -> jax.Array:
    axis = normalize_axis_index(node["axis"], x.ndim)
    find = jnp.argmax if node.op_type == "ArgMax" else jnp.argmin
    is_last = node["select_last_index"]
    index = find(jnp.flip(x, axis) if is_last else x, axis, keepdims=bool(node["keepdims"]))
    return (x.shape[axis] - 1 - index if is_last else index).astype(np.int64)


@operator(*_RUNNING, static=[1])
def running(node: Node, x: Any, given_axis: np.ndarray) -> jax.Array:
    accumulate, identity = _RUNNING[node.op_type]
    axis, reverse = normalize_axis_index(given_axis.item(), x.ndim), bool(node["reverse"])
    if node["exclusive"]:  # Shifts by one, as negative padding crops.
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        padding = [shift if i == axis else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, jnp.asarray(identity, x.dtype), padding)
    return accumulate(x, axis, reverse)
