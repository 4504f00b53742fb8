"""Activation functions."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import nn
from numpy.lib.array_utils import normalize_axis_index

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._precision import log_sum_exp
from ipu_ops.onnx.operators.elementwise import aligned
from ipu_ops.onnx.registry import operator


def _gelu(node: Node, x: jax.Array) -> jax.Array:
    if node["approximate"] not in ("none", "tanh"):
        raise node.invalid(f"approximate must be none or tanh, not {node['approximate']!r}")
    if node["approximate"] == "none":
        return nn.gelu(x, approximate=False)
    x = as_float(x)  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where u is negative.
    return x * nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _shrink(node: Node, x: jax.Array) -> jax.Array:
    bias, limit = node["bias"], node["lambd"]
    return jnp.where(x < -limit, x + bias, jnp.where(x > limit, x - bias, 0))


def _log_softmax(x: jax.Array, axis: int) -> jax.Array:
    shifted = as_float(x) - jax.lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf))
    return (shifted - log_sum_exp(shifted, axis)).astype(x.dtype)


def _hardmax(x: jax.Array, axis: int) -> jax.Array:
    return nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)


_ACTIVATIONS: dict[str, Callable[[Node, jax.Array], jax.Array]] = {
    "Celu": lambda node, x: nn.celu(x, node["alpha"]),
    "Elu": lambda node, x: nn.elu(x, node["alpha"]),
    "Gelu": _gelu,
    "HardSigmoid": lambda node, x: jnp.clip(node["alpha"] * x + node["beta"], 0, 1),
    "HardSwish": lambda node, x: nn.hard_swish(x),
    "LeakyRelu": lambda node, x: nn.leaky_relu(x, node["alpha"]),
    "Mish": lambda node, x: nn.mish(x),
    "Relu": lambda node, x: nn.relu(x),
    "Selu": lambda node, x: node["gamma"] * nn.elu(x, node["alpha"]),
    "Shrink": _shrink,
    "Sigmoid": lambda node, x: nn.sigmoid(x),
    "Softplus": lambda node, x: nn.softplus(x),
    "Softsign": lambda node, x: nn.soft_sign(x),
    "Swish": lambda node, x: x * nn.sigmoid(node["alpha"] * x),
    "ThresholdedRelu": lambda node, x: jnp.where(x > node["alpha"], x, 0),
}

_ALONG_AN_AXIS: dict[str, Callable[..., jax.Array]] = {
    "Hardmax": _hardmax,
    "LogSoftmax": _log_softmax,
    "Softmax": nn.softmax,
}


@operator(*_ACTIVATIONS)
def activation(node: Node, x: Any) -> jax.Array:
    return _ACTIVATIONS[node.op_type](node, jnp.asarray(x)).astype(x.dtype)


@operator("PRelu", since=7)
def prelu(node: Node, x: Any, slope: Any) -> jax.Array:
    return jnp.where(x < 0, jnp.broadcast_to(slope, x.shape) * x, x)


@operator("PRelu")
def prelu_by_channel(node: Node, x: Any, slope: Any) -> jax.Array:
    """Implements `PRelu` before opset 7, where a 1-D `slope` has one value per channel."""
    return prelu(node, x, aligned(slope, 1, x.ndim) if slope.ndim == 1 < x.ndim else slope)


@operator(*_ALONG_AN_AXIS, since=13)
def along_an_axis(node: Node, x: Any) -> jax.Array:
    return _ALONG_AN_AXIS[node.op_type](jnp.asarray(x), node["axis"])


@operator(*_ALONG_AN_AXIS)
def along_trailing_axes(node: Node, x: Any) -> jax.Array:
    """Implements the softmax family before opset 13, which flattens the axes from `axis` on."""
    axis = normalize_axis_index(node["axis"], x.ndim)
    rows = jnp.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return _ALONG_AN_AXIS[node.op_type](rows, -1).reshape(x.shape)
