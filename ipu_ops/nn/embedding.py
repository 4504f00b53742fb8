"""Embedding lookups, with a range check of the ids."""

from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops import arguments
from ipu_ops.arrays import as_array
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
