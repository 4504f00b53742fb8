"""Arithmetic, comparisons and logic, element by element."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._precision import magnitude
from ipu_ops.onnx.operators._ranges import divisor
from ipu_ops.onnx.registry import operator


def _power(x: Any, y: Any) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.issubdtype(y.dtype, jnp.integer):
        is_fraction = (y < 0) & (jnp.abs(x) > 1)
        return jnp.where(is_fraction, 0, jnp.power(x, jnp.abs(y))).astype(x.dtype)
    if isinstance(y, np.ndarray) and y.ndim == 0 and y.item() in (2, 3):
        return lax.integer_pow(x, int(y))  # Exported norms and GELUs, for which `pow` is slow.
    if jnp.issubdtype(x.dtype, jnp.integer):  # A float32 would round the result.
        return jnp.power(x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)
    # JAX's derivative of 0 ** 0 is NaN.
    return jnp.power(jnp.where((x == 0) & (y == 0), 1, x), y).astype(x.dtype)


_UNARY: dict[str, Callable[..., jax.Array]] = {
    "Abs": magnitude,
    "Acos": jnp.arccos,
    "Acosh": jnp.arccosh,
    "Asin": jnp.arcsin,
    "Asinh": jnp.arcsinh,
    "Atan": jnp.arctan,
    "Atanh": jnp.arctanh,
    "BitwiseNot": jnp.invert,
    "Ceil": jnp.ceil,
    "Cos": jnp.cos,
    "Cosh": jnp.cosh,
    "Erf": lambda x: jax.scipy.special.erf(x).astype(x.dtype),
    "Exp": jnp.exp,
    "Expm1": jnp.expm1,
    "Floor": jnp.floor,
    "IsNaN": jnp.isnan,
    "Log": jnp.log,
    "Log1p": jnp.log1p,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Reciprocal": jnp.reciprocal,
    "Round": jnp.round,
    "Sign": jnp.sign,
    "Sin": jnp.sin,
    "Sinh": jnp.sinh,
    "Sqrt": jnp.sqrt,
    "Tan": jnp.tan,
    "Tanh": jnp.tanh,
}

_BINARY: dict[str, Callable[..., jax.Array]] = {
    "Add": jnp.add,
    "And": jnp.logical_and,
    "BitwiseAnd": jnp.bitwise_and,
    "BitwiseOr": jnp.bitwise_or,
    "BitwiseXor": jnp.bitwise_xor,
    "Div": lambda x, y: lax.div(*jnp.broadcast_arrays(x, y)),  # Integers round towards zero.
    "Equal": jnp.equal,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Mul": jnp.multiply,
    "Or": jnp.logical_or,
    "Pow": _power,
    "Sub": jnp.subtract,
    "Xor": jnp.logical_xor,
}

_VARIADIC: dict[str, Callable[..., jax.Array]] = {
    "Max": jnp.maximum,
    "Min": jnp.minimum,
    "Sum": jnp.add,
}


def aligned(y: Any, axis: int, rank: int) -> Any:
    """Shapes `y` to broadcast against an array of `rank` dimensions, starting at `axis`.

    >>> aligned(np.ones(3), axis=1, rank=4).shape
    (1, 3, 1, 1)
    """
    if y.size == 1:
        return y.reshape(())
    start = axis + rank if axis < 0 else axis
    if not 0 <= start <= rank - y.ndim:
        raise ValueError(f"shape {list(y.shape)} does not fit at axis {axis} of {rank} dimensions")
    return y.reshape((1,) * start + y.shape + (1,) * (rank - start - y.ndim))


def check_same_type(node: Node, *inputs: Any) -> None:
    """Raises `InvalidArgumentError` unless the inputs share one dtype, as ONNX requires."""
    if len(names := {x.dtype.name for x in inputs}) > 1:
        raise node.invalid(f"its inputs must have one type, not {sorted(names)}. Insert a Cast")


@operator(*_UNARY)
def unary(node: Node, x: Any) -> jax.Array:
    return _UNARY[node.op_type](x)


@operator(*_BINARY)
def binary(node: Node, x: Any, y: Any) -> jax.Array:
    if node.op_type != "Pow":
        check_same_type(node, x, y)
    if node.op_type == "Div":
        y = divisor(node, y)
    if node["broadcast"] and node["axis"] is not None:  # Before opset 7.
        y = aligned(y, node["axis"], x.ndim)
    return _BINARY[node.op_type](*_same_rank(x, y))


@operator(*_VARIADIC)
def variadic(node: Node, *inputs: Any) -> jax.Array:
    check_same_type(node, *inputs)
    return functools.reduce(_VARIADIC[node.op_type], jnp.broadcast_arrays(*inputs))


@operator("Mean")
def mean(node: Node, *inputs: Any) -> jax.Array:
    check_same_type(node, *inputs)
    return jnp.stack(jnp.broadcast_arrays(*inputs)).mean(0)


@operator("Mod")
def mod(node: Node, x: Any, y: Any) -> jax.Array:
    check_same_type(node, x, y)
    return (jnp.fmod if node["fmod"] else jnp.remainder)(*_same_rank(x, divisor(node, y)))


@operator("BitShift")
def bit_shift(node: Node, x: Any, y: Any) -> jax.Array:
    if node["direction"] not in ("LEFT", "RIGHT"):
        raise node.invalid(f"direction must be LEFT or RIGHT, not {node['direction']!r}")
    return (jnp.left_shift if node["direction"] == "LEFT" else jnp.right_shift)(*_same_rank(x, y))


@operator("IsInf")
def is_inf(node: Node, x: Any) -> jax.Array:
    is_wanted = jnp.where(x > 0, bool(node["detect_positive"]), bool(node["detect_negative"]))
    return jnp.isinf(x) & is_wanted


@operator("Where")
def where(node: Node, condition: Any, x: Any, y: Any) -> jax.Array:
    check_same_type(node, x, y)
    condition, x, y = _same_rank(condition, x, y)
    return jnp.where(condition, x, y)


@operator("Clip", since=11)
def clip(node: Node, x: Any, low: Any = None, high: Any = None) -> Any:
    # Unlike `jnp.clip`, this passes the whole gradient to a value that lies on a bound.
    for bound, is_beyond in ((low, jnp.less), (high, jnp.greater)):
        if bound is not None:
            bound = jnp.asarray(bound).astype(x.dtype).reshape(())
            x = jnp.where(is_beyond(x, bound), bound, x)
    return x


@operator("Clip")
def clip_by_attributes(node: Node, x: Any) -> Any:
    with np.errstate(over="ignore"):  # The default limits are infinite in float16.
        return clip(node, x, node["min"], node["max"])


def _same_rank(*arrays: Any) -> list[Any]:
    """Prepends axes of size 1, so that broadcasting works when JAX's rank promotion is off."""
    rank = max(x.ndim for x in arrays)
    return [x.reshape((1,) * (rank - x.ndim) + x.shape) if x.ndim else x for x in arrays]
