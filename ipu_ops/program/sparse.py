"""Arrays that are zero but for a few rows, as the gradient of a lookup is.

To device code they are ordinary arrays. `lowering/sparse/` computes with their used rows alone.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ipu_ops.devices.system import ipu_count
from ipu_ops.lowering.bodies import Body, contains, free_variables, variables
from ipu_ops.lowering.primitives import gradients_p
from ipu_ops.lowering.sparse.markers import few_rows_p, to_rows_p
from ipu_ops.lowering.sparse.rewrite import capacities
from ipu_ops.lowering.sparse.rows import pays_off
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.tracing.frames import current_frame, require_frame
from ipu_ops.tracing.probing import probe

tables = weakref.WeakSet[Variable]()
"""The variables that some loss has used only by looking up rows."""


def with_few_rows(array: jax.Array, capacity: int) -> jax.Array:
    """Returns `array`, with the promise that at most `capacity` of its rows are not zero."""
    is_sparse = jnp.issubdtype(array.dtype, jnp.floating) and pays_off(capacity, len(array))
    return few_rows_p.bind(array, capacity=capacity) if is_sparse and current_frame() else array


def from_rows(ids: Any, rows: Any, num_rows: int) -> jax.Array:
    """Returns `num_rows` rows of zeros plus `rows` at `ids`, dropping any id out of range.

    >>> from_rows(jnp.array([2, 0, 2]), jnp.array([1.0, 2.0, 4.0]), 3).tolist()
    [2.0, 0.0, 5.0]

    Like the gradient of a lookup, the result stays ids and rows through elementwise arithmetic,
    sums, collectives and accumulation, and updates a variable in place.
    """
    zeros = jnp.zeros((num_rows, *rows.shape[ids.ndim :]), rows.dtype)
    array = zeros.at[ids].add(rows, mode="drop", wrap_negative_indices=False)
    return with_few_rows(array, ids.size)


def to_rows(array: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Returns the ids and the rows of an array in which at most `capacity` rows are not zero.

    No id is repeated. Both are padded to `capacity`, with the id `len(array)` and rows of zeros.
    A row that is all zeros may be listed or not.
    """
    require_frame("`to_rows`")
    ids, rows = to_rows_p.bind(lax.stop_gradient(array), capacity=capacity)
    return ids, rows


def row_capacities(arrays: Sequence[Any]) -> list[int | None]:
    """Returns the most rows that each array can have other than zeros, or `None` if it is dense."""
    frame, replicas = require_frame("`row_capacities`"), most_replicas()
    own = [x for x in arrays if frame.owner_of(x) is frame]
    eqns, atoms = probe(frame, own) if own and replicas else ([], [])
    if not (replicas and contains(eqns, [few_rows_p])):
        return [None] * len(arrays)
    # Without the gradients' equations, the slice ends where the forward pass would begin.
    part = Body([], [eqn for eqn in eqns if eqn.primitive is not gradients_p], []).slice(atoms)
    computed = {var for eqn in part.eqns for var in eqn.outvars}
    inputs = {*free_variables(part.eqns), *variables(atoms)} - computed
    sizes = capacities(part.replace(invars=list(inputs)), replicas)
    found = dict(zip(map(id, own), sizes, strict=True))
    return [found.get(id(x)) for x in arrays]


def most_replicas() -> int | None:
    """Returns an upper bound on the replicas of the program that is being traced.

    Returns `None` if their batches differ in shape. They then exchange whole arrays, not rows.
    """
    frame = require_frame("`most_replicas`")
    if frame.uneven:
        return None
    tracing = frame.tracing
    return 1 if tracing.single_replica else tracing.replicas or ipu_count(current_ordinal())


def used_rows(grad: jax.Array, var: Variable) -> jax.Array | None:
    """Returns a mask of the rows in which a table has a gradient. For other variables, `None`."""
    return (grad != 0).any(range(1, grad.ndim), keepdims=True) if var in tables else None


def where_used(used: jax.Array | None, new: jax.Array, old: Any) -> jax.Array:
    """Returns `new` in the rows that the result of `used_rows` selects, and `old` in the rest."""
    return new if used is None else jnp.where(used, new, old)
