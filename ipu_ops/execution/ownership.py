"""Keeps each buffer in one place only, so that a kernel can update a variable in place.

A kernel's results are new buffers. But a loop or branch that runs in Python may return one of its
operands, or one value twice. Such a result is copied, unless it is a cell's own old value.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ipu_ops.execution.steps import BodySlice
from ipu_ops.lowering.bodies import Body, variables
from ipu_ops.lowering.primitives import assign_p, loop_p


def new_values(eqns: Sequence[JaxprEqn]) -> dict[int, Var]:
    """Returns the last value of each cell that the equations assign."""
    values = {}
    for eqn in eqns:
        if eqn.primitive is assign_p:
            values[eqn.params["cell"]] = eqn.outvars[0]
        elif eqn.primitive is loop_p:
            values |= eqn.params["form"].by_cell(eqn.outvars)
    return values


def branch_values(branch: JaxprEqn, body: Body) -> dict[int, Var]:
    """Returns the results of `branch` that the enclosing `body` goes on to assign, by cell."""
    eqns = (eqn for eqn in body.eqns if eqn.primitive is assign_p)
    cells = {var: eqn.params["cell"] for eqn in eqns for var in variables(eqn.invars)}
    return {cells[var]: var for var in branch.outvars if var in cells}


def given_up(part: BodySlice) -> dict[int, int]:
    """Returns the position of each operand of a loop or branch that it may overwrite, by cell."""
    (eqn,) = part.eqns
    uses = Counter(variables(eqn.invars))
    position = {id(atom): i for i, atom in enumerate(eqn.invars)}
    return {cell: position[id(old)] for cell, old in part.donatable.items() if uses[old] == 1}


def unshared(results: Sequence[Any], held: Sequence[Any], own: Mapping[int, Any]) -> list[Any]:
    """Copies each result that is `held` or is an earlier result, unless it is `own[position]`."""
    seen, separate = set(map(id, held)), []
    for position, result in enumerate(results):
        is_shared = id(result) in seen and result is not own.get(position)
        separate.append(jnp.copy(result) if is_shared else result)
        seen.add(id(result))
    return separate
