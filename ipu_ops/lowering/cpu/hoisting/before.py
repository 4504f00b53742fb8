"""Computes before a loop what does not depend on its carries."""

from jax.extend.core import JaxprEqn, Var

from ipu_ops.lowering.bodies import nbytes
from ipu_ops.lowering.cpu.hoisting.equations import COMPARISONS, EXPANSIONS, compares_floats
from ipu_ops.lowering.cpu.hoisting.loop import Loop


def hoist(loop: Loop) -> Loop:
    """Returns the loop with its `invariants` as constants, and what is `from_inputs` as `xs`."""
    fixed = invariants(loop)
    constants = {**loop.constants, **dict(zip(fixed, loop.evaluate(fixed, {}), strict=True))}
    loop = loop.replace(constants=constants, room=loop.room - nbytes(fixed))
    if not (found := from_inputs(loop)):
        return loop
    xs = {**loop.xs, **dict(zip(found, loop.for_all_steps(found, {}), strict=True))}
    return loop.replace(xs=xs, room=loop.room - loop.length * nbytes(found))


def invariants(loop: Loop) -> list[Var]:
    """Returns the results that are the same in each step, except broadcasts, which cost nothing."""
    eqns = (eqn for eqn in loop.eqns if eqn.primitive not in EXPANSIONS)
    found = [var for eqn in eqns for var in eqn.outvars if not loop.varies(var)]
    return found if nbytes(found) <= loop.room else []


def from_inputs(loop: Loop) -> list[Var]:
    """Returns what is worth computing from the `xs` for all steps at once.

    That is their products with constant weights, and masks such as `time < lengths`. Without the
    integers, a native kernel can run the whole loop.
    """
    known = loop.following([*loop.constants, *loop.xs])
    results = (eqn.outvars[0] for eqn in loop.eqns if loop.applies_weights(eqn) or _is_mask(eqn))
    found = [var for var in results if var in known and loop.varies(var)]
    return found if loop.bytes_to_map(loop.needed(found), found) <= loop.room else []


def _is_mask(eqn: JaxprEqn) -> bool:
    return eqn.primitive in COMPARISONS and not compares_floats(eqn)
