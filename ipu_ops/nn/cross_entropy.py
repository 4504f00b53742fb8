"""Softmax cross-entropy, one value per example."""

from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_array, as_float
from ipu_ops.precision import explicit_dtypes
from ipu_ops.tracing.checks import checked

_LABEL_ADVICE = "Number the classes from 0, add logits, or give the example a weight of 0."


def sparse_softmax_cross_entropy_with_logits(labels: Any, logits: Any) -> jax.Array:
    """Computes the negative log-probability of each example's label under `softmax(logits)`.

    >>> print(sparse_softmax_cross_entropy_with_logits(labels=[1], logits=[[0, 0]]))
    [0.6931472]

    A label that is not one of the classes raises `InvalidArgumentError`, in compiled code too.

    Args:
        labels: Class ids, shaped `[...]` or `[..., 1]`.
        logits: Unnormalised scores, shaped `[..., classes]`.

    Returns:
        The losses, shaped `[...]`, in float32 or wider.
    """
    labels, log_probabilities = as_array(labels), _log_softmax(logits)
    *batch, classes = log_probabilities.shape
    if labels.shape not in ((*batch,), (*batch, 1)):
        raise ValueError(
            f"Logits of shape {log_probabilities.shape} need one class id per example, so labels "
            f"of shape {(*batch,)}, but got {labels.shape}. Pass the labels first, and use "
            "softmax cross-entropy without `sparse_` if they are one-hot."
        )
    message = f"The label {{label}} is not one of the {classes} classes. {_LABEL_ADVICE}"
    with explicit_dtypes():
        labels = jnp.asarray(labels).reshape(*batch, 1)
        ids = jnp.clip(labels.astype(jnp.int32), 0, classes - 1)
        is_class = ids == labels
        ids = checked(ids, is_class, message, label=labels)
    chosen = jnp.take_along_axis(log_probabilities, ids, axis=-1, mode="promise_in_bounds")
    return jnp.where(is_class, -chosen, jnp.nan).squeeze(-1)  # Plain JAX may drop the check.


def softmax_cross_entropy_with_logits(labels: Any, logits: Any) -> jax.Array:
    """Computes the cross-entropy between each example's labels and the softmax of its logits.

    >>> print(softmax_cross_entropy_with_logits(labels=[[0.5, 0.5]], logits=[[0, 0]]))
    [0.6931472]

    Args:
        labels: Probabilities, such as one-hot rows, shaped `[..., classes]`.
        logits: Unnormalised scores of the same shape. `-inf` rules a class out.

    Returns:
        The losses, shaped `[...]`, in float32 or wider.
    """
    labels, log_probabilities = as_float(labels), _log_softmax(logits)
    if labels.shape != log_probabilities.shape:
        raise ValueError(
            f"Labels must have the shape of the logits, {log_probabilities.shape}, but got "
            f"{labels.shape}. Use sparse softmax cross-entropy if they are class ids."
        )
    ruled_out = (labels == 0) & jnp.isneginf(log_probabilities)  # 0 * -inf would be NaN.
    return -jnp.sum(labels * jnp.where(ruled_out, 0, log_probabilities), axis=-1)


def _log_softmax(logits: Any) -> jax.Array:
    logits = as_float(logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"Logits must have the shape [..., classes], but got {logits.shape}.")
    return jax.nn.log_softmax(logits)
