"""Linear quantization: a real value is `(quantized - zero_point) * scale`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.onnx.node import Node, device_dtype
from ipu_ops.onnx.operators.casts import converted
from ipu_ops.onnx.operators.elementwise import aligned
from ipu_ops.onnx.registry import operator

_FLOAT32 = np.dtype(np.float32)


@operator("QuantizeLinear")
def quantize_linear(node: Node, x: Any, scale: Any, zero_point: Any = None) -> jax.Array:
    dtype = _dtype_or(node["output_dtype"], np.uint8 if zero_point is None else zero_point.dtype)
    is_divisible = jnp.issubdtype(scale.dtype, jnp.floating) and scale.dtype.itemsize > 1
    precision = _dtype_or(node["precision"], scale.dtype if is_divisible else _FLOAT32)
    steps = jnp.asarray(x).astype(precision) / _expand(node, scale, x).astype(precision)
    return _quantized(node, steps, 0 if zero_point is None else _expand(node, zero_point, x), dtype)


@operator("DequantizeLinear")
def dequantize_linear(node: Node, x: Any, scale: Any, zero_point: Any = None) -> jax.Array:
    steps = converted(node, x, _FLOAT32)
    if zero_point is not None:
        steps -= _expand(node, zero_point, x)
    return (steps * _expand(node, scale, x)).astype(_dtype_or(node["output_dtype"], scale.dtype))


@operator("MatMulInteger")
def matmul_integer(node: Node, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> jax.Array:
    return jnp.matmul(_centered(a, _by_row(a_zero), jnp.int32), _centered(b, b_zero, jnp.int32))


@operator("QLinearMatMul")
def qlinear_matmul(node: Node, *inputs: Any) -> jax.Array:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    are_integers = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (a, b))
    exact = jnp.int32 if are_integers else jnp.float32
    product = jnp.matmul(_centered(a, _by_row(a_zero), exact), _centered(b, b_zero, exact))
    a_scale, b_scale, y_scale, zero = (
        jnp.broadcast_to(x, product.shape).astype(jnp.float32)
        for x in (_by_row(a_scale), b_scale, _by_row(y_scale), _by_row(y_zero))
    )
    return _quantized(node, product * (a_scale * b_scale / y_scale), zero, y_zero.dtype)


def _dtype_or(element_type: int | None, default: Any) -> np.dtype:
    return device_dtype(element_type) if element_type else np.dtype(default)


def _quantized(node: Node, steps: jax.Array, zero_point: Any, dtype: np.dtype) -> jax.Array:
    steps = steps.astype(jnp.float32)
    if not jnp.issubdtype(dtype, jnp.integer):
        return converted(node, steps + zero_point, dtype)
    limits = jnp.iinfo(dtype)
    return jnp.clip(jnp.round(steps) + zero_point, limits.min, limits.max).astype(dtype)


def _expand(node: Node, parameter: Any, x: Any) -> jax.Array:
    """Shapes a per-tensor, per-axis or per-block scale or zero point to broadcast against `x`."""
    if parameter.dtype != np.float64:
        parameter = converted(node, parameter, _FLOAT32)
    axis, block_size = node["axis"] or 0, node["block_size"]
    if not block_size or parameter.size == 1:
        return aligned(parameter, axis if x.ndim > 1 else 0, x.ndim)
    if parameter.shape[axis] != (blocks := -(-x.shape[axis] // block_size)):
        raise node.invalid(f"axis {axis} has {blocks} blocks, but {parameter.shape[axis]} scales")
    return jnp.take(parameter, np.arange(x.shape[axis]) // block_size, axis)


def _by_row(parameter: Any) -> Any:
    return parameter if parameter is None or parameter.ndim != 1 else aligned(parameter, 0, 2)


def _centered(x: Any, zero_point: Any, dtype: Any) -> jax.Array:
    x = jnp.asarray(x).astype(dtype)
    return x if zero_point is None else x - jnp.broadcast_to(zero_point, x.shape).astype(dtype)
