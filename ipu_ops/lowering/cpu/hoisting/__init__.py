"""Rewrites a recurrent network's `scan` so that each step does only what needs the step before.

A step's products have few rows, and its weight gradients are added up one step at a time. Outside
the loop they become a few large products. Apply this after differentiation. The results are those
of the original loop, up to the order in which floats are added.
"""

from typing import Any

from jax.extend.core import JaxprEqn

from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.cpu.hoisting import after, before, merging
from ipu_ops.lowering.cpu.hoisting.equations import multiplications
from ipu_ops.lowering.cpu.hoisting.loop import Loop
from ipu_ops.lowering.interpreter import Interpreter

FEWEST_MULTIPLICATIONS = 2**20
"""A loop whose products need fewer in all would save less time than the rewrite takes."""


def pays(eqn: JaxprEqn) -> bool:
    """Returns whether `scan` would change this `scan` equation."""
    length, eqns = eqn.params["length"], Body.of(eqn.params["jaxpr"]).eqns
    if eqn.effects or length < 2:
        return False
    if length * sum(map(multiplications, eqns)) < FEWEST_MULTIPLICATIONS:
        return False
    loop = Loop.of(eqn, eqn.invars)
    finders = before.invariants, before.input_products, after.plan, merging.groups
    return any(find(loop) for find in finders)


def scan(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """An interpreter rule for `scan`. It does not look inside the calls in the loop's body."""
    if not pays(eqn):
        return list(Interpreter().default(eqn, *operands))
    loop = before.hoist(Loop.of(eqn, operands))
    return after.run(loop, lambda rest: merging.merge(rest).run())
