"""Computes before a loop what does not depend on its carries."""

from jax.extend.core import Var

from ipu_ops.lowering.bodies import nbytes
from ipu_ops.lowering.cpu.hoisting.equations import EXPANSIONS
from ipu_ops.lowering.cpu.hoisting.loop import Loop


def hoist(loop: Loop) -> Loop:
    """Returns the loop with its `invariants` as constants, and its `input_products` as `xs`."""
    fixed = invariants(loop)
    constants = {**loop.constants, **dict(zip(fixed, loop.evaluate(fixed, {}), strict=True))}
    loop = loop.replace(constants=constants, room=loop.room - nbytes(fixed))
    if not (products := input_products(loop)):
        return loop
    xs = {**loop.xs, **dict(zip(products, loop.for_all_steps(products, {}), strict=True))}
    return loop.replace(xs=xs, room=loop.room - loop.length * nbytes(products))


def invariants(loop: Loop) -> list[Var]:
    """Returns the results that are the same in each step, except broadcasts, which cost nothing."""
    eqns = (eqn for eqn in loop.eqns if eqn.primitive not in EXPANSIONS)
    found = [var for eqn in eqns for var in eqn.outvars if not loop.varies(var)]
    return found if nbytes(found) <= loop.room else []


def input_products(loop: Loop) -> list[Var]:
    """Returns the products of constant weights with values that follow from the `xs`."""
    known = loop.following([*loop.constants, *loop.xs])
    products = (eqn.outvars[0] for eqn in loop.eqns if loop.applies_weights(eqn))
    found = [var for var in products if var in known]
    return found if loop.bytes_to_map(loop.needed(found)) <= loop.room else []
