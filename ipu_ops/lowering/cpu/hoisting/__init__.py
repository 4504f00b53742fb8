"""Rewrites a recurrent network's `scan` so that each step does only what needs the step before.

A step's products have few rows, and its weight gradients are added up one step at a time. Outside
the loop they become a few large products. Apply this once, after differentiation, to a body whose
calls have been inlined. The results stay the same, up to the order in which floats are added.
"""

from collections.abc import Collection, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var, primitives

from ipu_ops.lowering.bodies import Body, inner_bodies
from ipu_ops.lowering.cpu.hoisting import after, before, merging, residuals
from ipu_ops.lowering.cpu.hoisting.equations import multiplications
from ipu_ops.lowering.cpu.hoisting.loop import Loop
from ipu_ops.lowering.interpreter import Interpreter, abstract

FEWEST_MULTIPLICATIONS = 2**20
"""A loop whose products need fewer in all would save less time than the rewrite takes."""


def hoist(body: Body) -> Body:
    """Returns `body` with its loops rewritten, at any depth, or `body` itself if none gains."""
    if not _has_gain(body):
        return body
    return Body.trace(lambda *args: _Hoister().run(body, args), map(abstract, body.invars)).prune()


class _Hoister(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self._residuals: set[Var] = set()

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        self._residuals |= residuals.of(body)
        return super().run(body, args)

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        if any(map(_has_gain, inner_bodies(eqn))):
            eqn = self.retrace(eqn)
        has_recipes = any(isinstance(x, residuals.Recipe) for x in args)
        if not (has_recipes or _gains(eqn, self._residuals)):
            return super().default(eqn, *args)
        return residuals.run(residuals.loop_of(eqn, args), _spare(eqn, self._residuals), _run)


def _run(loop: Loop) -> list[Any]:
    return after.run(before.hoist(loop), lambda rest: merging.merge(rest).run())


def _has_gain(body: Body) -> bool:
    spare = residuals.of(body)
    return any(_gains(eqn, spare) or any(map(_has_gain, inner_bodies(eqn))) for eqn in body.eqns)


def _gains(eqn: JaxprEqn, spare: Collection[Var]) -> bool:
    if eqn.primitive is not primitives.scan_p or eqn.effects:
        return False
    body, length = Body.of(eqn.params["jaxpr"]), eqn.params["length"]
    if length < 2 or length * sum(map(multiplications, body.eqns)) < FEWEST_MULTIPLICATIONS:
        return False
    loop = Loop.of(eqn, body, eqn.invars)
    finders = before.invariants, before.from_inputs, after.plan, merging.groups
    return any(find(loop) for find in finders) or bool(residuals.derived(loop, _spare(eqn, spare)))


def _spare(eqn: JaxprEqn, spare: Collection[Var]) -> set[int]:
    return {position for position, var in enumerate(eqn.outvars) if var in spare}
