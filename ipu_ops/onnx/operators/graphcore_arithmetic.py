"""Graphcore's elementwise operators, normalization, recurrence and convolutions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._ranges import divisor
from ipu_ops.onnx.operators.convolution import conv
from ipu_ops.onnx.operators.elementwise import aligned, check_same_type
from ipu_ops.onnx.operators.recurrent import zero_padded
from ipu_ops.onnx.registry import GRAPHCORE, operator

_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Atan2": jnp.arctan2,
    "BitwiseAnd": jnp.bitwise_and,
    "BitwiseNot": jnp.invert,
    "BitwiseOr": jnp.bitwise_or,
    "BitwiseXnor": lambda x, y: ~(x ^ y),
    "BitwiseXor": jnp.bitwise_xor,
    "Detach": lax.stop_gradient,
    "Expm1": jnp.expm1,
    "Fmod": jnp.fmod,
    "Gelu": lambda x: jax.nn.gelu(as_float(x), approximate=True),
    "GeluErf": lambda x: jax.nn.gelu(as_float(x), approximate=False),
    "Log1p": jnp.log1p,
    "Nop": lambda x: x,
    "Remainder": jnp.remainder,
    "Round": lambda x: lax.round(x) if jnp.issubdtype(x.dtype, jnp.floating) else x,
    "Swish": jax.nn.silu,
}


@operator(*_ELEMENTWISE, domain=GRAPHCORE)
def elementwise(node: Node, *inputs: Array) -> Array:
    check_same_type(node, *inputs)
    if node.op_type in ("Fmod", "Remainder"):
        inputs = inputs[0], divisor(node, inputs[1])
    return _ELEMENTWISE[node.op_type](*jnp.broadcast_arrays(*inputs)).astype(inputs[0].dtype)


@operator("Scale", domain=GRAPHCORE)
def scale(node: Node, x: Array) -> Array:
    return (node.get("scale", 1.0) * as_float(x)).astype(x.dtype)


@operator("ScaledAdd", domain=GRAPHCORE)
def scaled_add(node: Node, a: Array, b: Array, scale0: Any = None, scale1: Any = None) -> Array:
    check_same_type(node, a, b)

    def scaled(x: Array, factor: Any, attribute: str) -> Array:
        factor = node.get(attribute, 1.0) if factor is None else factor.reshape(())
        return jnp.asarray(factor, as_float(x).dtype) * as_float(x)

    a, b = jnp.broadcast_arrays(a, b)
    return (scaled(a, scale0, "scale0") + scaled(b, scale1, "scale1")).astype(a.dtype)


@operator("ShapedDropout", domain=GRAPHCORE, folds=False)
def shaped_dropout(node: Node, x: Array) -> Array:
    ratio, shape = node.get("ratio", 0.5), tuple(node.get("shape", ()))
    if not 0 <= ratio < 1:
        raise node.invalid(f"the ratio must be in [0, 1), but got {ratio}")
    pairs = zip(reversed(shape), reversed(x.shape), strict=False)
    if len(shape) > x.ndim or any(size not in (1, full) for size, full in pairs):
        raise node.invalid(f"a mask of shape {list(shape)} does not broadcast to {list(x.shape)}")
    if not (node.training and ratio):
        return x
    shape = (1,) * (x.ndim - len(shape)) + shape
    mask = jax.random.bernoulli(node.key_source(None), np.float32(1 - ratio), shape)
    return jnp.where(mask, jnp.asarray(x) / (1 - ratio), 0)


@operator("GroupNormalization", domain=GRAPHCORE)
def group_normalization(node: Node, x: Array, scale: Array, bias: Array) -> tuple[Array, ...]:
    """Returns the normalized input, and each group's mean and inverse standard deviation."""
    groups = node["num_groups"]
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise node.invalid(f"axis 1 of shape {list(x.shape)} does not divide into {groups} groups")
    batch, channels, *space = x.shape
    _check_shape(node, "scale", scale, (channels,))
    _check_shape(node, "bias", bias, (channels,))
    if node["strided_channel_grouping"]:
        split, axes = (channels // groups, groups), (1, 3)
    else:
        split, axes = (groups, channels // groups), (2, 3)
    grouped = as_float(x).reshape(batch, *split, math.prod(space))
    mean = grouped.mean(axes, keepdims=True)
    inverse = lax.rsqrt(grouped.var(axes, keepdims=True) + node.get("epsilon", 1e-5))
    y = ((grouped - mean) * inverse).reshape(x.shape)
    y = y * aligned(as_float(scale), 1, x.ndim) + aligned(as_float(bias), 1, x.ndim)
    return tuple(value.astype(x.dtype) for value in (y, mean.ravel(), inverse.ravel()))


@operator("LSTM", domain=GRAPHCORE)
def lstm(
    node: Node, x: Array, w: Array, bias: Any = None, state: Any = None, lengths: Any = None
) -> tuple[Array, Array]:
    """Runs Graphcore's LSTM. Past a sequence's length, outputs are 0 and the state is kept."""
    if x.ndim != 3 or w.ndim != 3:
        raise node.invalid(
            f"it takes x[T, N, I] and w[4, I + H, H], not {list(x.shape)} and {list(w.shape)}"
        )
    (steps, batch, width), size = x.shape, w.shape[2]
    bias = np.zeros((4, size), x.dtype) if bias is None else bias
    state = np.zeros((2, batch, size), x.dtype) if state is None else state
    lengths = np.full(batch, steps, np.int32) if lengths is None else lengths
    check_same_type(node, x, w, bias, state)
    _check_shape(node, "weights", w, (4, width + size, size))
    _check_shape(node, "bias", bias, (4, size))
    _check_shape(node, "state", state, (2, batch, size))
    _check_shape(node, "lengths", lengths, (batch,))
    x, lengths = zero_padded(node, x, lengths)
    # The inputs' share of the gates is one large product, outside the loop.
    projected = jnp.einsum("tni,gih->tgnh", x, w[:, :width]) + bias[None, :, None]
    is_live = jnp.arange(steps, dtype=lengths.dtype)[:, None, None] < lengths[None, :, None]

    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        (h, c), (x, live) = state, inputs
        forget, in_, candidate, out = x + jnp.einsum("nj,gjh->gnh", h, w[:, width:])
        c = jax.nn.sigmoid(forget) * c + jax.nn.sigmoid(in_) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(out) * jnp.tanh(c)
        return jnp.where(live[None], jnp.stack([h, c]), state), jnp.where(live, h, 0)

    (h, c), outputs = lax.scan(step, jnp.asarray(state), (projected, is_live))
    return outputs if node.get("output_full_sequence", 1) else h, c


@operator("MultiConv", domain=GRAPHCORE)
def multi_conv(node: Node, *inputs: Any) -> tuple[Array, ...]:
    """Runs one convolution for each (data, weights, bias) triple in `inputs`.

    The attributes `strides`, `dilations` and `pads` list the values of each convolution in turn.
    """
    if any(n != 1 for n in node.get("inDilations", ())) or any(node.get("outPads", ())):
        raise node.unsupported("inDilations or outPads")
    results, start = [], 0
    for i in range(0, len(inputs), 3):
        x, w, *bias = inputs[i : i + 3]
        end = start + x.ndim - 2
        attributes = {
            name: node.get(name, [])[each * start : each * end]
            for name, each in {"strides": 1, "dilations": 1, "pads": 2}.items()
        }
        one = dataclasses.replace(node, attributes=attributes | {"group": x.shape[1] // w.shape[1]})
        results.append(conv(one, x, w, *bias))
        start = end
    return tuple(results)


def _check_shape(node: Node, what: str, x: Any, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise node.invalid(f"its {what} must have the shape {list(shape)}, not {list(x.shape)}")
