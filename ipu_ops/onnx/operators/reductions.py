"""Reductions and running totals."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.onnx.node import Node, index_dtype
from ipu_ops.onnx.operators._precision import log_sum_exp, magnitude
from ipu_ops.onnx.registry import operator

Axes = tuple[int, ...]


def _limits(dtype: np.dtype) -> tuple[Any, Any]:
    """The maximum and the minimum of no values."""
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min), dtype.type(jnp.iinfo(dtype).max)
    return (False, True) if dtype == np.bool_ else (-math.inf, math.inf)


def _mean(x: jax.Array, axes: Axes) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.mean(axes)
    total = x.sum(axes)  # A float would lose the low bits of large integers.
    return lax.div(total, jnp.full_like(total, math.prod(x.shape[axis] for axis in axes)))


def _l2(x: jax.Array, axes: Axes) -> jax.Array:
    """At zero the gradient is zero, where that of a plain square root would be NaN."""
    squares = jnp.square(x).sum(axes)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


_REDUCTIONS: dict[str, Callable[[jax.Array, Axes], jax.Array]] = {
    "ReduceL1": lambda x, axes: magnitude(x).sum(axes),
    "ReduceL2": _l2,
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
    """The axes are an attribute in older opsets, and an input in newer ones."""
    listed = node["axes"] if given_axes is None else given_axes.ravel().tolist()
    default = () if node["noop_with_empty_axes"] else range(x.ndim)
    axes = tuple({_axis(node, axis, x) for axis in listed or default})
    # Squares and partial sums overflow a half long before the result does.
    wide = jnp.asarray(x, jnp.float32 if x.dtype in (jnp.float16, jnp.bfloat16) else None)
    result = _REDUCTIONS[node.op_type](wide, axes).astype(x.dtype)
    return jnp.expand_dims(result, axes) if node["keepdims"] else result


@operator("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Any) -> jax.Array:
    axis, find = (
        _axis(node, node["axis"], x),
        jnp.argmax if node.op_type == "ArgMax" else jnp.argmin,
    )
    is_last = node["select_last_index"]
    index = find(jnp.flip(x, axis) if is_last else x, axis, keepdims=bool(node["keepdims"]))
    return (x.shape[axis] - 1 - index if is_last else index).astype(index_dtype())


@operator(*_RUNNING, static=[1])
def running(node: Node, x: Any, given_axis: np.ndarray) -> jax.Array:
    accumulate, identity = _RUNNING[node.op_type]
    axis, reverse = _axis(node, given_axis.item(), x), bool(node["reverse"])
    if node["exclusive"]:  # Shifts by one, as negative padding crops.
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        padding = [shift if i == axis else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, jnp.asarray(identity, x.dtype), padding)
    return accumulate(x, axis, reverse)


def _axis(node: Node, axis: int, x: Any) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise node.invalid(f"axis {axis} is out of range for {x.ndim} dimensions")
    return axis % x.ndim
