"""Describes a sum or maximum to the kernels, which can reduce along rows or sum down columns."""

from typing import Any

from jax.extend.core import JaxprEqn

from ipu_ops.tuned.atoms import NARROW, shape_of
from ipu_ops.tuned.nodes import ColumnSum, Node, RowReduction, Value
from ipu_ops.tuned.walks import View

_LONGEST_ROW = 2**16  # A row that is reduced must fit in the cache, several times over.


def describe(eqn: JaxprEqn, value: Value) -> Node | None:
    """Returns `None` if the reduced axes do not lie in memory in either way."""
    shape, (result,), order = shape_of(eqn.invars[0]), eqn.outvars, value.view.memory_order()
    operand = value.read(order)
    if value.view.distinct < operand.walk.size or (operand.is_pointwise and value.node.row_length):
        return None
    kept = [axis for axis in range(len(shape)) if axis not in eqn.params["axes"]]
    result_order = [kept.index(axis) for axis in order if axis in kept]
    target = View.dense(shape_of(result), result_order).broadcast(shape, kept).walk(order)
    common: dict[str, Any] = {"atom": result, "order": result_order, "operands": [operand]}
    match eqn.primitive.name, target.loops:
        case name, [(_, 1), (columns, 0)] if NARROW <= columns <= _LONGEST_ROW:
            return RowReduction(**common, operation=name, row_length=columns)
        case "reduce_sum", [*_, (run, 0), (columns, 1)] if min(run, columns) >= NARROW:
            return ColumnSum(**common, target=target)
    return None
