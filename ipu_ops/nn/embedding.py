"""Embedding lookups, with a range check of the ids."""

from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops import arguments
from ipu_ops.arrays import as_array, as_float
from ipu_ops.precision import explicit_dtypes
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.checks import checked_range


def embedding_lookup(
    params: Any,
    ids: Any,
    serialization_factor: int = 1,
    indices_are_sorted: bool = False,
    name: str | None = None,
) -> jax.Array:
    """Returns `params[ids]`. The gradients of a repeated id are summed.

    >>> embedding_lookup([[0, 1], [2, 3], [4, 5]], [2, 0]).tolist()
    [[4, 5], [0, 1]]

    An id that is negative or past the end raises `InvalidArgumentError`, in compiled code too.

    Args:
        params: The table, shaped `[rows, ...]`.
        ids: Integers of any shape.
        serialization_factor: Has no effect.
        indices_are_sorted: Has no effect.
        name: The table's name in error messages. By default, the name of its variable.
    """
    table, ids = jnp.asarray(as_array(params)), as_array(ids)
    arguments.count("serialization_factor", serialization_factor)
    if table.ndim == 0 or len(table) == 0:
        raise ValueError(f"`params` must have at least one row, but has shape {table.shape}.")
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"`ids` must be integers, got {ids.dtype}. Cast them with `astype`.")
    name = name or (params.name if isinstance(params, Variable) else None)
    rows = checked_range(ids, 0, len(table), _out_of_range_message(len(table), name))
    return table.at[rows].get(mode="fill", wrap_negative_indices=False)


def embedding_bag(
    params: Any,
    ids: Any,
    weights: Any = None,
    *,
    combiner: str = "mean",
    padding_id: int | None = None,
    name: str | None = None,
) -> jax.Array:
    """Looks up each bag of ids along the last axis of `ids`, and combines the bag's rows into one.

    >>> embedding_bag([[1.0], [3.0]], [[0, 1], [1, -1], [-1, -1]], padding_id=-1).tolist()
    [[2.0], [3.0], [0.0]]

    A bag that is empty, or whose divisor is zero, gives zeros. Ids are checked as in
    `embedding_lookup`.

    Args:
        params: The table, shaped `[rows, ...]`.
        ids: Integers, shaped `[..., bag size]`.
        weights: A factor for each id, in the shape of `ids`. The default is 1.
        combiner: `"sum"` adds up the weighted rows. `"mean"` divides that by the sum of the
            weights, and `"sqrtn"` by the root of the sum of their squares.
        padding_id: An id that fills up short bags, and is skipped. It need not be in the table.
        name: The table's name in error messages. By default, the name of its variable.
    """
    check_combiner(combiner)
    ids = as_array(ids)
    weights = jnp.ones(ids.shape) if weights is None else as_float(jnp.asarray(as_array(weights)))
    if ids.ndim == 0 or weights.shape != ids.shape:
        raise ValueError(
            f"`ids` must have an axis for the bags, and `weights` the same shape, got {ids.shape} "
            f"and {weights.shape}."
        )
    with explicit_dtypes():
        is_padding = jnp.zeros(ids.shape, bool) if padding_id is None else ids == padding_id
        rows = embedding_lookup(params, jnp.where(is_padding, jnp.zeros_like(ids), ids), name=name)
    weights = _shares(jnp.where(is_padding, 0, weights), combiner)
    is_padding, weights = (
        jnp.expand_dims(x, range(x.ndim, rows.ndim)) for x in (is_padding, weights)
    )
    total = (jnp.where(is_padding, 0, as_float(rows)) * weights).sum(ids.ndim - 1)
    return total.astype(rows.dtype) if jnp.issubdtype(rows.dtype, jnp.floating) else total


def check_combiner(combiner: str) -> None:
    if combiner not in ("sum", "mean", "sqrtn"):
        raise ValueError(f"`combiner` must be 'sum', 'mean' or 'sqrtn', got {combiner!r}.")


def _shares(weights: jax.Array, combiner: str) -> jax.Array:
    """Returns the factor of each row in its bag's result."""
    if combiner == "sum":
        return weights
    total = (weights if combiner == "mean" else weights**2).sum(-1, keepdims=True)
    divisor = jnp.where(total == 0, 1, total)  # Or the gradient would be NaN for an empty bag.
    return jnp.where(
        total == 0, 0, weights / (divisor if combiner == "mean" else jnp.sqrt(divisor))
    )


def checked_flax_ids(ids: Any, rows: int, name: str | None = None) -> Any:
    """Returns `ids`, or raises `InvalidArgumentError` if Flax's `Embed` would give NaN for one.

    Flax counts a negative id from the end, and accepts any id if the table has only one row.
    """
    if rows == 1 or not jnp.issubdtype(ids.dtype, jnp.integer):  # Flax refuses other types itself.
        return ids
    return checked_range(ids, -rows, rows, _out_of_range_message(rows, name))


def _out_of_range_message(rows: int, name: str | None) -> str:
    table = f"the table {name!r}" if name else "a table"
    return (
        f"The id {{value}} is outside {table} of {rows} rows. Use ids from 0 to {rows - 1}, or a "
        "larger table."
    )
