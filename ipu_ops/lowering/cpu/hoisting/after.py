"""Computes after a loop what no later step reads: products that feed only `ys`, and sums.

In the gradient of a recurrent layer, those are the gradients of the input and of the weights.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipu_ops.lowering.bodies import Atom, variables
from ipu_ops.lowering.contraction import join
from ipu_ops.lowering.cpu.hoisting.equations import ADDITIONS, LINEAR, MOVABLE, VIEWS, is_product
from ipu_ops.lowering.cpu.hoisting.loop import Carry, Loop
from ipu_ops.lowering.interpreter import Interpreter, abstract, lookup


@dataclasses.dataclass(frozen=True)
class Plan:
    """What leaves a loop.

    Attributes:
        sums: The terms of each carry that becomes a sum after the loop, by the carry's variable.
        stacked: The variables that the loop must stack, for those sums and for its `ys`.
    """

    sums: dict[Var, list[Var]]
    stacked: list[Var]


def run(loop: Loop, run_rest: Callable[[Loop], list[Any]]) -> list[Any]:
    """Returns what `loop.run` would, and calls `run_rest` on the part that has to stay a loop."""
    moved = plan(loop) or Plan({}, _sources(loop, loop.ys, late=set()))
    kept = [carry for carry in loop.carries if carry.var not in moved.sums]
    results = run_rest(loop.replace(carries=kept, ys=moved.stacked))
    last = dict(zip((carry.var for carry in kept), results, strict=False))
    stacks = dict(zip(moved.stacked, results[len(kept) :], strict=True))

    terms = list(dict.fromkeys(term for terms in moved.sums.values() for term in terms))
    operands = _operands(loop, terms)
    mapped = loop.for_all_steps([*operands, *loop.ys], stacks)
    stacks = dict(zip(operands, mapped, strict=False))
    totals = {term: _total(loop, term, stacks) for term in terms}
    sums = [carry for carry in loop.carries if carry.var in moved.sums]
    totals |= {carry.var: carry.initial for carry in sums}
    last |= zip(moved.sums, loop.evaluate([carry.result for carry in sums], totals), strict=True)
    return [*(last[carry.var] for carry in loop.carries), *mapped[len(operands) :]]


def plan(loop: Loop) -> Plan | None:
    """Returns what to compute after the loop, or `None` if no product can leave it."""
    terms = {carry.var: _terms(loop, carry) for carry in loop.carries if _accumulates(loop, carry)}
    sums = {var for var in terms if any(_is_joint(loop, term) for term in terms[var])}
    late = _late(loop, [carry.result for carry in loop.carries if carry.var not in sums])
    wanted = [*loop.ys, *_operands(loop, [x for var in terms if var in sums for x in terms[var]])]
    stacked = _sources(loop, wanted, late)
    eqns = loop.needed(wanted, {*stacked})
    if not (sums or any(map(loop.applies_weights, eqns))):
        return None
    if loop.bytes_to_map(eqns, stacked) > loop.room:
        return None
    # A sum with no product, such as a bias's gradient, leaves only if it needs no further stack.
    sums |= {x for x in terms if {*_sources(loop, _operands(loop, terms[x]), late)} <= {*stacked}}
    return Plan({var: terms[var] for var in terms if var in sums}, stacked)


def _late(loop: Loop, carried: Sequence[Atom]) -> set[Var]:
    """Returns the variables to compute from stacks: views, and what follows from a free product."""
    fixed = (var for eqn in loop.eqns if eqn.primitive not in MOVABLE for var in eqn.invars)
    inside = {id(eqn) for eqn in loop.needed([*carried, *fixed])}
    late: set[Var] = set()
    for eqn in loop.eqns:
        is_free = eqn.primitive in MOVABLE and id(eqn) not in inside
        if is_free and (loop.applies_weights(eqn) or not late.isdisjoint(variables(eqn.invars))):
            late.update(eqn.outvars)
    return late | {eqn.outvars[0] for eqn in loop.eqns if eqn.primitive in VIEWS}


def _sources(loop: Loop, atoms: Sequence[Atom], late: set[Var]) -> list[Var]:
    """Returns what the loop must stack, so that `atoms` can be computed after it."""
    eqns = loop.needed(atoms, loop.producers.keys() - late)
    used = variables([*atoms, *(atom for eqn in eqns for atom in eqn.invars)])
    return [x for x in dict.fromkeys(used) if loop.varies(x) and x not in late and x not in loop.xs]


# Sums over the steps.


def _accumulates(loop: Loop, carry: Carry) -> bool:
    """Returns whether the steps only add to a carry, and never read it for anything else."""
    if abstract(carry.var).dtype not in (np.float32, np.float64):  # A narrower sum rounds too much.
        return False
    var = carry.var
    while len(users := loop.users[var]) == 1 and (eqn := users[0]):
        subtracts = eqn.primitive is primitives.sub_p and eqn.invars[0] is var
        if not (_is_linear(eqn) and (eqn.primitive in ADDITIONS or subtracts)):
            return False
        (var,) = eqn.outvars
    return len(users) == 1 and var is carry.result


def _is_linear(eqn: JaxprEqn) -> bool:
    if eqn.primitive is primitives.reduce_sum_p:  # One that shrinks its operand is a term itself.
        return abstract(eqn.invars[0]).size == abstract(eqn.outvars[0]).size
    literals = (atom for atom in eqn.invars if isinstance(atom, Literal))
    return eqn.primitive in LINEAR and not any(np.any(atom.val) for atom in literals)


def _terms(loop: Loop, carry: Carry) -> list[Var]:
    """Returns the variables of which a step adds a linear function to the carry."""
    linear = {x for eqn in loop.eqns if _is_linear(eqn) for x in eqn.outvars if loop.varies(x)}
    eqns = loop.needed([carry.result], loop.producers.keys() - linear)
    used = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars))
    return [var for var in used if var not in linear and var is not carry.var]


def _is_joint(loop: Loop, term: Var) -> bool:
    """Returns whether `term` is a product of two values that vary, as a weight's gradient is."""
    eqn = loop.producers.get(term)
    return eqn is not None and is_product(eqn) and all(map(loop.varies, eqn.invars))


def _summation(loop: Loop, term: Var) -> JaxprEqn | None:
    """Returns the equation that computes `term`, if it is a sum that can span the steps too."""
    eqn = loop.producers.get(term)
    is_sum = eqn is not None and eqn.primitive is primitives.reduce_sum_p and loop.varies(term)
    return eqn if is_sum or _is_joint(loop, term) else None


def _operands(loop: Loop, terms: Sequence[Var]) -> list[Var]:
    """Returns the variables whose stacks `_total` needs."""
    each = (eqn.invars if (eqn := _summation(loop, term)) else [term] for term in terms)
    return list(dict.fromkeys(x for atoms in each for x in variables(atoms) if loop.varies(x)))


def _total(loop: Loop, term: Var, stacks: dict[Var, Any]) -> Any:
    """Returns the sum of `term` over all steps."""
    if not loop.varies(term):
        (value,) = loop.evaluate([term], {})
        return lax.mul(value, lax.full_like(value, loop.length, shape=()))
    if not (eqn := _summation(loop, term)):
        return lax.reduce_sum(stacks[term], [0])
    operands = lookup(stacks, eqn.invars)
    if not is_product(eqn):
        return lax.reduce_sum(operands[0], [0, *(axis + 1 for axis in eqn.params["axes"])])
    summed, batch = eqn.params["dimension_numbers"]
    if summed[0]:
        return Interpreter().default(eqn, *map(join, operands, (axes[0] for axes in summed)))
    numbers = ((0,), (0,)), tuple(tuple(axis + 1 for axis in axes) for axes in batch)
    return eqn.primitive.bind(*operands, **eqn.params | {"dimension_numbers": numbers})
