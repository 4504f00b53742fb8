"""Recognises the equations that read whole rows of a table, or add to them."""

import math
from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn, Var, primitives

from ipu_ops.lowering.bodies import Atom, callee, variables
from ipu_ops.lowering.interpreter import abstract

SAME_ROWS = (primitives.convert_element_type_p, primitives.copy_p, primitives.name_p)
# A function with a custom derivative is not among them, since its gradient could be anything.
_PLAIN_CALLS = (primitives.jit_p, primitives.remat_p)


def count_lookups(
    eqns: Sequence[JaxprEqn], tables: Iterable[Var], results: Sequence[Atom]
) -> dict[Var, int]:
    """Returns how many rows `eqns` look up in each of `tables` that they use in no other way."""
    counts = dict.fromkeys(tables, 0)
    aliases = {table: table for table in counts}
    for eqn in eqns:
        for position, operand in enumerate(eqn.invars):
            table = aliases.get(operand) if isinstance(operand, Var) else None
            if table is None or table not in counts:
                continue
            if eqn.primitive in SAME_ROWS and eqn.outvars[0] not in aliases:
                aliases[eqn.outvars[0]] = table
            elif (count := _lookups_in(eqn, position)) is None:
                del counts[table]
            else:
                counts[table] += count
    returned = set(map(aliases.get, variables(results)))
    return {table: count for table, count in counts.items() if table not in returned}


def adds_rows(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` is like `table.at[ids].add(rows)`."""
    if eqn.primitive is not primitives.scatter_add_p:
        return False
    table, ids, rows = map(abstract, eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    return (
        tuple(numbers.scatter_dims_to_operand_dims) == (0,)
        and _has_ids_first(numbers.update_window_dims, ids, rows)
        and (0 in numbers.inserted_window_dims or rows.shape[ids.ndim - 1] == 1)
        and rows.size == ids.size * math.prod(table.shape[1:])
        and not numbers.operand_batching_dims
    )


def _lookups_in(eqn: JaxprEqn, position: int) -> int | None:
    if eqn.primitive in _PLAIN_CALLS:
        body = callee(eqn)
        table = body.invars[position]
        return count_lookups(body.eqns, [table], body.outvars).get(table)
    if eqn.primitive is not primitives.gather_p:
        return None
    table, ids = map(abstract, eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    reads_rows = (
        tuple(numbers.start_index_map) == (0,)
        and tuple(eqn.params["slice_sizes"]) == (1, *table.shape[1:])
        and _has_ids_first(numbers.offset_dims, ids, eqn.outvars[0].aval)
        and not numbers.operand_batching_dims
    )
    return ids.size if reads_rows else None


def _has_ids_first(row_axes: Sequence[int], ids: Atom, rows: Atom) -> bool:
    """Returns whether the axes of `ids` lead those of `rows`, as they do in `table[ids]`."""
    return tuple(row_axes) == tuple(range(ids.ndim - 1, rows.ndim))
