"""Looking rows up in a table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.arrays import as_array
from ipu_ops.devices import checks


def embedding_lookup(
    params: Any,
    ids: Any,
    serialization_factor: int = 1,
    indices_are_sorted: bool = False,
    name: str | None = None,
) -> jax.Array:
    """Gives `params[ids]`. The gradients of a repeated id add up.

    >>> embedding_lookup([[0, 1], [2, 3], [4, 5]], [2, 0]).tolist()
    [[4, 5], [0, 1]]

    An id that is negative or past the end raises `InvalidArgumentError` if it is known at the call.
    Compiled code cannot raise, so there its row is NaN, or the lowest integer, and has no gradient.

    Args:
        params: The table, shaped `[rows, ...]`, of floats or int32.
        ids: Integers of any shape.
        serialization_factor: Has no effect.
        indices_are_sorted: Has no effect.
    """
    table, ids = jnp.asarray(as_array(params)), as_array(ids)
    checks.count("serialization_factor", serialization_factor)
    _check_table(table)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"`ids` must be integers, got {ids.dtype}. Cast them with `astype`.")
    if not isinstance(ids, jax.core.Tracer):
        _check_range(np.asarray(ids), len(table))
    # A narrow type could not hold the number of rows, with which the ids are compared.
    ids = ids if ids.dtype == np.int64 else ids.astype(np.int32)
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


def _check_table(table: jax.Array) -> None:
    if table.ndim == 0 or len(table) == 0:
        raise ValueError(f"`params` must have at least one row, but has shape {table.shape}.")
    if not (jnp.issubdtype(table.dtype, jnp.inexact) or table.dtype in (np.int32, np.int64)):
        raise TypeError(
            f"`params` must hold floats or int32, since no {table.dtype} value could mark an id "
            "that is out of range. Cast the table with `astype`."
        )


def _check_range(ids: np.ndarray, rows: int) -> None:
    outside = ids[(ids < 0) | (ids >= rows)]
    if outside.size:
        raise errors.InvalidArgumentError(
            None,
            None,
            f"The id {outside[0]} is outside a table of {rows} rows. Use ids from 0 to {rows - 1}, "
            "or a larger table.",
        )
