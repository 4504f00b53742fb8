"""Conversions between types."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.onnx.node import Node, device_dtype
from ipu_ops.onnx.registry import operator


def converted(node: Node, x: Any, dtype: np.dtype) -> jax.Array:
    """Casts `x` to `dtype`, following the node's `saturate` and `round_mode` attributes."""
    if any(t.name.startswith("float6_") for t in (x.dtype, dtype)):
        raise node.unsupported("6-bit floats")
    x = jnp.asarray(x)
    if x.dtype == dtype:
        return x
    if dtype.name == "float8_e8m0fnu":
        return _power_of_two(node, x.astype(jnp.float32))
    if dtype.name.startswith("float8") and node["saturate"]:
        x = _saturated(node, x if x.dtype == np.float64 else x.astype(jnp.float32), dtype)
    elif dtype.name in ("int4", "uint4", "int2", "uint2") and jnp.issubdtype(x.dtype, jnp.floating):
        # Out of range, ONNX leaves the result undefined, and its own test cases expect zero.
        x, limits = x.astype(jnp.int32), jnp.iinfo(dtype)
        x = jnp.where((limits.min <= x) & (x <= limits.max), x, 0)
    return x.astype(dtype)


@operator("Cast")
def cast(node: Node, x: Any) -> jax.Array:
    return converted(node, x, device_dtype(node["to"]))


@operator("CastLike")
def cast_like(node: Node, x: Any, like: Any) -> jax.Array:
    return converted(node, x, like.dtype)


@operator("BitCast")
def bit_cast(node: Node, x: Any) -> jax.Array:
    dtype = device_dtype(node["to"])
    if dtype.itemsize != x.dtype.itemsize:
        raise node.invalid(f"{x.dtype} and {dtype} must have the same width")
    return jnp.asarray(x).view(dtype)


def _saturated(node: Node, x: jax.Array, dtype: np.dtype) -> jax.Array:
    largest = float(jnp.finfo(dtype).max)
    clipped = jnp.clip(x, -largest, largest)
    if dtype.name.endswith("fnuz") and node.opset < 24:
        return jnp.where(jnp.isinf(x), jnp.nan, clipped)
    return clipped


def _power_of_two(node: Node, x: jax.Array) -> jax.Array:
    """Converts float32 to FLOAT8E8M0, which keeps only the 8 exponent bits. 255 is NaN."""
    carry = {"up": 2**23 - 1, "nearest": 2**22, "down": 0}.get(node["round_mode"])
    if carry is None:
        raise node.invalid(f"round_mode must be up, down or nearest, not {node['round_mode']!r}")
    bits = x.view(jnp.uint32) & (2**31 - 1)
    exponent = (bits + carry) >> 23
    smallest = 2**22  # The bits of 2**-127, which is subnormal in float32.
    if node["saturate"]:
        exponent = jnp.where(bits <= smallest, 0, jnp.minimum(exponent, 254))
    else:
        exponent = jnp.select([bits < smallest, bits == smallest], [255, 0], exponent)
    return jnp.where(jnp.isnan(x), 255, exponent).astype(jnp.uint8).view(jnp.float8_e8m0fnu)
