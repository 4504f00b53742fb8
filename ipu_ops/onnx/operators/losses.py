"""`NegativeLogLikelihoodLoss`, on which ONNX also builds `SoftmaxCrossEntropyLoss`."""

from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._ranges import class_labels
from ipu_ops.onnx.registry import operator


@operator("NegativeLogLikelihoodLoss")
def nll_loss(node: Node, log_p: Any, labels: Any, class_weights: Any = None) -> jax.Array:
    """Computes the loss, and refuses a negative label, which ONNX's function body would wrap."""
    if log_p.ndim < 2 or labels.shape != log_p.shape[:1] + log_p.shape[2:]:
        raise node.invalid(
            f"it takes scores [N, C, ...] and labels [N, ...], not {list(log_p.shape)} and "
            f"{list(labels.shape)}"
        )
    labels, is_kept = class_labels(node, labels, log_p.shape[1], node["ignore_index"])
    chosen = as_float(jnp.take_along_axis(log_p, labels[:, None], 1, mode="fill")[:, 0])
    weights = is_kept if class_weights is None else is_kept * as_float(class_weights)[labels]
    losses = jnp.where(is_kept, -chosen, 0) * weights
    match node["reduction"]:
        case "none":
            return losses.astype(log_p.dtype)
        case "sum":
            return losses.sum().astype(log_p.dtype)
        case "mean":
            return (losses.sum() / weights.sum(dtype=losses.dtype)).astype(log_p.dtype)
        case other:
            raise node.invalid(f"reduction must be none, sum or mean, not {other!r}")
