"""Dropout and random numbers.

Keys come from the variable store's random stream, so they differ for each step and replica. A
node's `seed` attribute replaces the stream's seed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node, device_dtype
from ipu_ops.onnx.registry import operator


@operator("Dropout", folds=False)
def dropout_before_opset_12(node: Node, x: Array) -> tuple[Array, Array]:
    y, mask = _dropout(node, x, node["ratio"], node.training and not node["is_test"])
    return y, mask if node.opset >= 10 else mask.astype(jnp.result_type(x))


@operator("Dropout", since=12, static=[1], folds=False)
def dropout(node: Node, x: Array, ratio: Any = None, training: Any = False) -> tuple[Array, Array]:
    return _dropout(node, x, 0.5 if ratio is None else ratio.item(), training)


def _dropout(node: Node, x: Array, ratio: float, training: Any) -> tuple[Array, Array]:
    if not 0 <= ratio < 1:
        raise node.invalid(f"the ratio must be in [0, 1), but got {ratio}")
    if ratio == 0 or not (isinstance(training, Array) or training):
        return x, jnp.ones(x.shape, bool)
    training = jnp.reshape(training, ())
    mask = jax.random.bernoulli(node.next_key(), np.float32(1 - ratio), x.shape) | ~training
    scaled = jnp.where(training, jnp.asarray(x) / (1 - ratio), x)
    return jnp.where(mask, scaled, 0), mask


@operator("RandomNormal", "RandomNormalLike", folds=False)
def random_normal(node: Node, like: Array | None = None) -> Array:
    shape, dtype = _shape_and_dtype(node, like)
    sample = jax.random.normal(node.next_key(), shape, jnp.promote_types(dtype, jnp.float32))
    return (node["mean"] + node["scale"] * sample).astype(dtype)


@operator("RandomUniform", "RandomUniformLike", folds=False)
def random_uniform(node: Node, like: Array | None = None) -> Array:
    shape, dtype = _shape_and_dtype(node, like)
    return jax.random.uniform(node.next_key(), shape, dtype, node["low"], node["high"])


@operator("Bernoulli", folds=False)
def bernoulli(node: Node, p: Array) -> Array:
    _, dtype = _shape_and_dtype(node, p)
    return jax.random.bernoulli(node.next_key(), as_float(p)).astype(dtype)


@operator("Multinomial", folds=False)
def multinomial(node: Node, logits: Array) -> Array:
    batch, _ = logits.shape
    shape = (batch, node["sample_size"])
    sample = jax.random.categorical(node.next_key(), as_float(logits)[:, None], shape=shape)
    return sample.astype(device_dtype(node["dtype"]))


def _shape_and_dtype(node: Node, like: Array | None) -> tuple[tuple[int, ...], np.dtype]:
    if like is None:
        return tuple(node["shape"]), device_dtype(node["dtype"])
    return like.shape, device_dtype(node["dtype"]) if node["dtype"] else like.dtype
