"""Checks of indices, lengths and divisors, which may be known only at run time."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_ops.onnx.node import Node
from ipu_ops.tracing.checks import checked, checked_range, signed


def integers(node: Node, what: str, values: Any) -> Any:
    """Returns `values` as signed integers, or raises `InvalidArgumentError` for another type."""
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise node.invalid(f"its {what} must be integers, not {values.dtype}")
    return signed(jnp.asarray(values))


def in_range(node: Node, values: Any, start: int, stop: int, problem: str) -> Any:
    """Returns `values`, or raises `InvalidArgumentError` if one is outside `[start, stop)`.

    `problem` is the error message, in which `{value}` stands for the first value out of range.
    """
    if not isinstance(values, np.ndarray):
        return checked_range(values, start, stop, node.invalid(problem).message)
    if (outside := values[(values < start) | (values >= stop)]).size:
        raise node.invalid(problem.replace("{value}", str(outside[0])))
    return values


def checked_lengths(node: Node, lengths: Any, most: int) -> Any:
    return in_range(node, lengths, 0, most + 1, f"the length {{value}} is not from 0 to {most}")


def checked_starts(node: Node, starts: Any, lengths: Any, shape: tuple[int, ...]) -> Any:
    """Returns `starts`, or raises unless each run of `lengths` rows lies inside `shape`."""
    fits = (lengths == 0) | ((lengths > 0) & (starts >= 0) & (lengths <= shape[0] - starts))
    error = node.invalid(f"a run of {{length}} rows at {{start}} overhangs {list(shape)}")
    return checked(starts, fits, error.message, length=lengths, start=starts)


def divisor(node: Node, values: Any) -> Any:
    """Returns `values`, or raises `InvalidArgumentError` if they are integers and one is zero."""
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return values
    error = node.invalid("an integer is divided by zero")
    if not isinstance(values, np.ndarray):
        return checked(values, values != 0, error.message)
    if not values.all():
        raise error
    return values
