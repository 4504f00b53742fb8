"""ONNX's and Graphcore's losses. They are computed in at least float32.

ONNX builds `SoftmaxCrossEntropyLoss` on `NegativeLogLikelihoodLoss`. Graphcore's `reduction` is
`Sum` or `Mean` for a scalar, `None` for no reduction, or `Sample` for a sum per first-axis entry.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node, device_dtype
from ipu_ops.onnx.operators._precision import magnitude
from ipu_ops.onnx.operators._ranges import checked_lengths, in_range, integers
from ipu_ops.onnx.registry import GRAPHCORE, operator


@operator("NegativeLogLikelihoodLoss")
def nll_loss(node: Node, log_p: Any, labels: Any, class_weights: Any = None) -> Array:
    """Computes the negative log-likelihood. A label out of range raises `InvalidArgumentError`."""
    if log_p.ndim < 2 or labels.shape != log_p.shape[:1] + log_p.shape[2:]:
        raise node.invalid(
            f"it takes scores [N, C, ...] and labels [N, ...], not {list(log_p.shape)} and "
            f"{list(labels.shape)}"
        )
    labels, is_kept = _class_labels(node, labels, log_p.shape[1], node["ignore_index"])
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


@operator("IdentityLoss", domain=GRAPHCORE)
def identity_loss(node: Node, x: Array) -> Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return _reduced(node, as_float(x) if is_float else jnp.asarray(x)).astype(x.dtype)


@operator("L1", domain=GRAPHCORE)
def l1_loss(node: Node, x: Array) -> Array:
    return _reduced(node, node.get("lambda", 1.0) * magnitude(as_float(x))).astype(x.dtype)


@operator("Nll", domain=GRAPHCORE)
def graphcore_nll_loss(node: Node, p: Array, labels: Array, logits: Array | None = None) -> Array:
    """Computes the negative log-likelihood of `labels` under the probabilities `p`.

    If `p` is the softmax of the given `logits`, the gradient skips `p` and flows to `logits`.
    """
    if p.ndim == 0 or labels.shape != p.shape[:-1]:
        raise node.invalid(
            f"for probabilities of shape {list(p.shape)}, with the classes last, the labels must "
            f"have the shape {list(p.shape[:-1])}, not {list(labels.shape)}"
        )
    labels = integers(node, "labels", labels)
    labels, is_kept = _class_labels(node, labels, p.shape[-1], node["ignoreIndex"])
    log_p = _picked(p, labels)
    if not node["inputIsLogProbability"]:
        value_floor, slope_floor = (6.104e-5,) * 2 if p.dtype == np.float16 else (1e-7, 1e-10)
        chosen = lax.stop_gradient(log_p)
        if logits is None:
            source = log_p / jnp.maximum(chosen, slope_floor)
        else:
            source = _picked(_log_softmax(node, logits), labels)
        log_p = _with_derivative_of(source, jnp.log(jnp.maximum(chosen, value_floor)))
    losses = jnp.where(is_kept, -log_p, 0)
    if node["reduction"] != "Sample":
        losses = _reduced(node, losses, jnp.maximum(is_kept.sum(dtype=losses.dtype), 1))
    return losses.astype(p.dtype)


@operator("Ctc", domain=GRAPHCORE)
def ctc_loss(
    node: Node, log_p: Array, targets: Array, lengths: Array, target_lengths: Array
) -> tuple[Array, ...]:
    """Computes the CTC loss, and its gradient with respect to `log_p` if the node outputs that."""
    batch, blank = log_p.shape[1:2], node.get("blank", 0)
    shapes = [list(x.shape) for x in (log_p, targets, lengths, target_lengths)]
    if (log_p.ndim, targets.ndim) != (3, 2) or any(
        shape != batch for shape in (targets.shape[:1], lengths.shape, target_lengths.shape)
    ):
        raise node.invalid(f"it takes the shapes [T, N, C], [N, S], [N] and [N], not {shapes}")
    if not 0 <= blank < log_p.shape[2]:
        raise node.invalid(f"blank must be in [0, {log_p.shape[2]}), but got {blank}")
    lengths = checked_lengths(node, integers(node, "lengths", lengths), len(log_p))
    target_lengths = integers(node, "lengths", target_lengths)
    target_lengths = checked_lengths(node, target_lengths, targets.shape[1])
    is_padding = jnp.indices(targets.shape, jnp.int32)[1] >= target_lengths[:, None]
    targets = jnp.where(is_padding, blank, integers(node, "targets", targets))
    targets, _ = _class_labels(node, targets, log_p.shape[2], None)

    def of_items(log_p: Array) -> Array:
        return _ctc(log_p, targets, lengths, target_lengths, blank)

    losses = of_items(as_float(log_p))
    if node.get("reduction", "Mean") == "Mean":
        losses /= jnp.maximum(target_lengths, 1).astype(losses.dtype)
    dtype = device_dtype(node["outDataType"]) if node["outDataType"] else log_p.dtype
    gradients = [jax.grad(lambda x: of_items(x).sum())(as_float(log_p))] if node.outputs > 1 else []
    return tuple(y.astype(dtype) for y in (_reduced(node, losses), *gradients))


def _ctc(log_p: Array, targets: Array, lengths: Array, target_lengths: Array, blank: int) -> Array:
    """Returns each example's CTC loss, which is infinite if its target is too long to align."""
    log_zero = np.asarray(-1e30, log_p.dtype)  # Finite, so that gradients are never NaN.
    # An alignment walks along the target with a blank before and after each label.
    states = lax.pad(targets.astype(np.int32), np.int32(blank), [(0, 0, 0), (1, 1, 1)])
    emissions = jnp.maximum(jnp.take_along_axis(log_p, states[None], 2), log_zero)

    def earlier(x: Array, by: int, fill: Any) -> Array:
        return jnp.pad(x, [(0, 0), (by, 0)], constant_values=fill)[:, :-by]

    may_skip = states != earlier(states, 2, blank)

    def advance(alpha: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        time, emission = step
        skipped = jnp.where(may_skip, earlier(alpha, 2, log_zero), log_zero)
        arrived = jax.nn.logsumexp(jnp.stack([alpha, earlier(alpha, 1, log_zero), skipped]), 0)
        return jnp.where(time < lengths[:, None], arrived + emission, alpha), None

    start = jnp.full(states.shape, log_zero).at[:, 0].set(0)
    alpha, _ = lax.scan(advance, start, (jnp.arange(len(log_p), dtype=jnp.int32), emissions))
    endings = jnp.logaddexp(alpha, earlier(alpha, 1, log_zero))
    losses = -_picked(endings, 2 * target_lengths)
    return jnp.where(losses > -log_zero / 2, jnp.inf, losses)


def _reduced(node: Node, losses: Array, count: Any = None) -> Array:
    match node.get("reduction", "Mean"):
        case "Sum":
            return losses.sum()
        case "Mean":
            return losses.sum() / (losses.size if count is None else count)
        case "None":
            return losses
        case "Sample":
            return losses.sum(tuple(range(1, losses.ndim)))
        case other:
            raise node.invalid(f"reduction must be Sum, Mean or None, not {other!r}")


def _class_labels(
    node: Node, labels: Any, classes: int, ignored: int | None
) -> tuple[Array, Array]:
    """Returns range-checked labels with `ignored` replaced by 0, and a mask that is false there."""
    is_kept = jnp.ones(labels.shape, bool) if ignored is None else jnp.asarray(labels != ignored)
    problem = f"the label {{value}} is not one of the {classes} classes"
    return in_range(node, jnp.where(is_kept, labels, 0), 0, classes, problem), is_kept


def _picked(scores: Array, labels: Array) -> Array:
    return as_float(jnp.take_along_axis(scores, labels[..., None], -1, mode="fill")[..., 0])


def _log_softmax(node: Node, logits: Array) -> Array:
    axis, wide = node["softmax_axis"], as_float(logits)
    if node["softmax_flattens"]:
        wide, axis = wide.reshape(*wide.shape[:axis], math.prod(wide.shape[axis:])), -1
    return jax.nn.log_softmax(wide, axis).reshape(logits.shape)


@jax.custom_jvp
def _with_derivative_of(source: Array, value: Array) -> Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
