"""Lays out `dot_general` on arrays of more than two axes so that the last axis never moves.

XLA copies the operands of such a product into stacks of matrices in a fixed order, and `einsum`
often transposes the result. A copy that moves the last axis goes element by element, several times
slower than one that moves whole rows. A matrix product can read either operand transposed, and
swapping the operands transposes its result, so the slow copies can always be avoided.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, primitives

from ipu_ops.lowering.bodies import Atom, Body, variables
from ipu_ops.lowering.interpreter import abstract

# A key for the lowering's rules. Its equations are only interpreted, and never bound.
oriented_product_p = Primitive("ipu_oriented_product")


def orient(body: Body) -> Body:
    """Annotates each batched product in `body` with its operands' innermost axes in memory."""
    products = {id(eqn) for eqn in body.eqns if _needs_copies(eqn)}
    if not products:
        return body
    wanted = _wanted_last([eqn for eqn in body.eqns if id(eqn) not in products], body.outvars)
    last: dict[Atom, int] = {}

    def last_of(atom: Atom) -> int:
        axis: int = atom.aval.ndim - 1
        return axis if isinstance(atom, Literal) else last.get(atom, axis)

    eqns = list(body.eqns)
    for index, eqn in enumerate(eqns):
        if eqn.primitive is primitives.transpose_p and eqn.params["permutation"]:
            last[eqn.outvars[0]] = eqn.params["permutation"].index(last_of(eqn.invars[0]))
        elif id(eqn) in products:
            (result,), operands = eqn.outvars, [last_of(atom) for atom in eqn.invars]
            (lhs_summed, rhs_summed), (batch, _) = eqn.params["dimension_numbers"]
            rows = range(len(batch), abstract(eqn.invars[0]).ndim - len(lhs_summed))
            is_backwards = operands[0] not in lhs_summed and operands[1] in rhs_summed
            swap = bool(rows) and (wanted[result] in rows if result in wanted else is_backwards)
            if swap:
                last[result] = rows[-1]
            params = eqn.params | {"last": operands, "swap": swap}
            eqns[index] = eqn.replace(primitive=oriented_product_p, params=params)
    return body.replace(eqns=eqns)


def _wanted_last(eqns: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> dict[Atom, int]:
    """Maps each variable to the axis that its consumers read fastest if it is last in memory."""
    wanted: dict[Atom, int] = dict.fromkeys(variables(outputs), -1)
    for eqn in reversed(eqns):
        if eqn.primitive is not primitives.transpose_p or not eqn.params["permutation"]:
            wanted |= dict.fromkeys(variables(eqn.invars), -1)
        elif (axis := wanted.get(eqn.outvars[0])) is not None:
            wanted |= dict.fromkeys(variables(eqn.invars), eqn.params["permutation"][axis])
    return wanted


def _needs_copies(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not primitives.dot_general_p:
        return False
    shapes = [abstract(atom).shape for atom in eqn.invars]
    are_known = all(isinstance(size, int) for shape in shapes for size in shape)
    return are_known and min(map(len, shapes)) >= 2 and max(map(len, shapes)) > 2


def multiply(
    lhs: jax.Array, rhs: jax.Array, *, last: Sequence[int], swap: bool, **params: Any
) -> jax.Array:
    """Computes `dot_general_p`, given each operand's innermost axis in memory as `last`."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = params.pop("dimension_numbers")
    left, left_axis, rows = _as_matrices(lhs, lhs_batch, lhs_summed, last[0])
    right, right_axis, columns = _as_matrices(rhs, rhs_batch, rhs_summed, last[1])
    batch = tuple(range(len(lhs_batch)))
    params["out_sharding"] = None  # It would describe the result's own axes.
    if swap and isinstance(params["precision"], tuple):
        params["precision"] = params["precision"][::-1]

    def product(a: jax.Array, a_axis: int, b: jax.Array, b_axis: int) -> jax.Array:
        numbers = ((a_axis,), (b_axis,)), (batch, batch)
        return primitives.dot_general_p.bind(a, b, dimension_numbers=numbers, **params)

    shape = (*left.shape[:-2], *rows, *columns)
    if not swap:
        return product(left, left_axis, right, right_axis).reshape(shape)
    swapped = product(right, right_axis, left, left_axis).reshape(*left.shape[:-2], *columns, *rows)
    return swapped.transpose(*batch, *np.roll(np.arange(len(batch), len(shape)), len(rows)))


def _as_matrices(
    x: jax.Array, batch: Sequence[int], summed: Sequence[int], last: int
) -> tuple[jax.Array, int, list[int]]:
    """Returns `x` as a stack of matrices, their contracted axis, and the sizes of the free axes."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    is_summed_last = last not in free
    groups = (free, summed) if is_summed_last else (summed, free)
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    matrices = lax.transpose(x, (*batch, *groups[0], *groups[1]))
    matrices = matrices.reshape(*matrices.shape[: len(batch)], *sizes)
    return matrices, len(batch) + is_summed_last, [x.shape[axis] for axis in free]
