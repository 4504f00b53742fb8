"""Normalizations. Their statistics are computed in at least float32."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node, device_dtype
from ipu_ops.onnx.operators._precision import magnitude, root
from ipu_ops.onnx.registry import operator


@operator("BatchNormalization")
def batch_normalization(node: Node, x: Array, *parameters: Array) -> tuple[Array, ...]:
    """Normalizes `x`. In training, also returns the running, then the batch, mean and variance."""
    if x.ndim == 1:  # ONNX reads this as one channel.
        y, *rest = batch_normalization(node, x[:, None], *parameters)
        return y[:, 0], *rest
    features = x.shape[1:] if node["spatial"] == 0 else x.shape[1:2]
    axes = (0, *range(1 + len(features), x.ndim))
    scale, bias, *running = (_per_feature(node, p, features, axes) for p in parameters)
    is_training = node["training_mode"] if node.opset >= 14 else node.outputs > 1
    mean, variance = batch = _moments(x, axes) if is_training else running
    y = (as_float(x) - mean) * (scale * lax.rsqrt(variance + node["epsilon"])) + bias
    if not is_training:
        return (y.astype(x.dtype),)
    momentum = node["momentum"]
    moved = [momentum * old + (1 - momentum) * new for old, new in zip(running, batch, strict=True)]
    statistics = (s.reshape(features).astype(parameters[2].dtype) for s in (*moved, *batch))
    return y.astype(x.dtype), *statistics


@operator("InstanceNormalization")
def instance_normalization(node: Node, x: Array, scale: Array, bias: Array) -> Array:
    axes = range(2, x.ndim)
    scale, bias = (_per_feature(node, p, x.shape[1:2], (0, *axes)) for p in (scale, bias))
    mean, variance = _moments(x, axes)
    y = (as_float(x) - mean) * (scale * lax.rsqrt(variance + node["epsilon"])) + bias
    return y.astype(x.dtype)


@operator("LayerNormalization")
def layer_normalization(
    node: Node, x: Array, scale: Array, bias: Array | None = None
) -> tuple[Array, Array, Array]:
    mean, variance = _moments(x, range(normalize_axis_index(node["axis"], x.ndim), x.ndim))
    inverse = lax.rsqrt(variance + node["epsilon"])
    y = ((as_float(x) - mean) * inverse).astype(x.dtype) * jnp.broadcast_to(scale, x.shape)
    if bias is not None:
        y += jnp.broadcast_to(bias, x.shape)
    stash = device_dtype(node["stash_type"])
    return y, mean.astype(stash), inverse.astype(stash)


@operator("LpNormalization")
def lp_normalization(node: Node, x: Array) -> Array:
    p, wide = node["p"], as_float(x)
    if p not in (1, 2):
        raise node.invalid(f"p must be 1 or 2, but got {p}")
    norm = root(jnp.sum(magnitude(wide) ** p, node["axis"], keepdims=True), p)
    return (wide / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


@operator("LRN")
def local_response_normalization(node: Node, x: Array) -> Array:
    size, wide, ones = node["size"], as_float(x), (1,) * x.ndim
    padding = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    total = lax.reduce_window(wide**2, 0.0, lax.add, (1, size, *ones[2:]), ones, padding)
    return (wide * (node["bias"] + node["alpha"] / size * total) ** -node["beta"]).astype(x.dtype)


def _moments(x: Array, axes: Sequence[int]) -> list[Array]:
    return [moment(as_float(x), tuple(axes), keepdims=True) for moment in (jnp.mean, jnp.var)]


def _per_feature(node: Node, values: Array, shape: tuple[int, ...], axes: Sequence[int]) -> Array:
    if values.shape != shape:
        raise node.invalid(f"its parameters must have the shape {shape}, not {values.shape}")
    return jnp.expand_dims(as_float(values), axes)
