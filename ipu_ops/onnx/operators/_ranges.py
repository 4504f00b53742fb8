"""Checks of indices, labels, lengths and divisors, which may be known only at run time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.onnx.node import Node
from ipu_ops.tracing.checks import checked, checked_range


def in_range(node: Node, values: Any, start: int, stop: int, problem: str) -> Any:
    """Returns `values`, and raises if one is outside `[start, stop)`. Constants stay constants.

    `problem` is the error message, in which `{value}` stands for the first value out of range.
    """
    if not isinstance(values, np.ndarray):
        return checked_range(values, start, stop, node.invalid(problem).message)
    if (outside := values[(values < start) | (values >= stop)]).size:
        raise node.invalid(problem.replace("{value}", str(outside[0])))
    return values


def checked_lengths(node: Node, lengths: Any, most: int) -> Any:
    return in_range(node, lengths, 0, most + 1, f"the length {{value}} is not from 0 to {most}")


def divisor(node: Node, values: Any) -> Any:
    """Returns `values`, and raises if they are integers and one of them is zero."""
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return values
    error = node.invalid("an integer is divided by zero")
    if not isinstance(values, np.ndarray):
        return checked(values, values != 0, error.message)
    if not values.all():
        raise error
    return values


def class_labels(
    node: Node, labels: Any, classes: int, ignored: int | None
) -> tuple[jax.Array, jax.Array]:
    """Checks labels. Returns them with 0 for each ignored label, and a mask of the others."""
    is_kept = jnp.ones(labels.shape, bool) if ignored is None else jnp.asarray(labels != ignored)
    problem = f"the label {{value}} is not one of the {classes} classes"
    return in_range(node, jnp.where(is_kept, labels, 0), 0, classes, problem), is_kept
