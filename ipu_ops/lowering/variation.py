"""Finds which values are the same on every replica, and which may differ.

A uniform value is stored once and computed once per device. It also keeps control flow cheap: a
branch on a uniform predicate runs one side, where a per-replica predicate may run both.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipu_ops import errors
from ipu_ops.lowering import primitives as markers
from ipu_ops.lowering.bodies import CALLS, Atom, Body, callee, contains, refs, walk
from ipu_ops.lowering.jax_control import while_operands


class Variation:
    """The set of a program's jaxpr variables whose values may differ between replicas."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._varying: set[Var] = set()

    def __contains__(self, atom: Atom) -> bool:
        return not isinstance(atom, Literal) and atom in self._varying

    def flags(self, atoms: Iterable[Atom]) -> list[bool]:
        return [atom in self for atom in atoms]

    def visit(self, body: Body, inputs: Sequence[bool]) -> list[bool]:
        """Records which values of `body` vary if `inputs` do, and returns which outputs vary."""
        if self._replicas > 1:
            self._mark(body.invars, inputs)
            for eqn in body.eqns:
                self._mark(eqn.outvars, self._results(eqn, self.flags(eqn.invars)))
        return self.flags(body.outvars)

    def _mark(self, atoms: Sequence[Var], flags: Sequence[bool]) -> None:
        self._varying.update(var for var, flag in zip(atoms, flags, strict=True) if flag)

    def _results(self, eqn: JaxprEqn, operands: list[bool]) -> list[bool]:
        if eqn.primitive is markers.loop_p:
            return self._loop(eqn, operands)
        if eqn.primitive is markers.branch_p:
            predicate, *inputs = operands
            false, true = (self.visit(body, inputs) for body in eqn.params["branches"])
            return [predicate or a or b for a, b in zip(false, true, strict=True)]
        if eqn.primitive is markers.check_p:
            return eqn.params["check"].split(operands)[2]
        if eqn.primitive in CALLS:
            # JAX shares one jaxpr between calls, so its variables are marked apart for each.
            return Variation(self._replicas).visit(callee(eqn), operands)
        if eqn.primitive in markers.COLLECTIVES and not self._is_source(eqn):
            return [False]
        if (results := self._in_step(eqn, operands)) is not None:
            return results
        varies = any(operands) or any(map(self._is_source, walk([eqn])))
        if varies and eqn.primitive is primitives.while_p and contains([eqn], markers.COLLECTIVES):
            raise errors.UnimplementedError(
                "A collective inside `jax.lax.while_loop` would wait for ever if the replicas ran "
                "different numbers of iterations. Use `ipu_ops.while_loop` or `ipu_ops.repeat`, "
                "which keep them in step."
            )
        return [varies] * len(eqn.outvars)

    def _in_step(self, eqn: JaxprEqn, operands: list[bool]) -> list[bool] | None:
        """Follows a `lax.cond` or `lax.while_loop` with collectives, if all replicas go one way.

        A line search is such a loop. A failed check would end it on one replica only.
        """
        if eqn.primitive not in (primitives.cond_p, primitives.while_p):
            return None
        if not contains([eqn], markers.COLLECTIVES) or contains([eqn], [markers.check_p]):
            return None

        def visit(jaxpr: Any, inputs: list[bool]) -> list[bool]:
            return Variation(self._replicas).visit(Body.of(jaxpr), inputs)

        if eqn.primitive is primitives.cond_p:
            index, *inputs = operands
            sides = (visit(side, inputs) for side in eqn.params["branches"])
            return None if index else list(map(any, zip(*sides, strict=True)))
        tested, constants, carry = while_operands(eqn, operands)
        while True:
            results = visit(eqn.params["body_jaxpr"], [*constants, *carry])
            if (widened := list(map(operator.or_, carry, results))) == carry:
                return None if any(visit(eqn.params["cond_jaxpr"], [*tested, *carry])) else carry
            carry = widened

    def _loop(self, eqn: JaxprEqn, operands: list[bool]) -> list[bool]:
        body, form = eqn.params["body"], eqn.params["form"]
        count, constants, carry = form.split(operands)
        if count:
            raise errors.UnimplementedError(
                "A pipeline's `gradient_accumulation_count` and `repeat_count` must be the same on "
                "all replicas. Compute them from the program's inputs, not from an infeed."
            )
        while True:
            results = self.visit(body, [False, *constants, *carry])
            diverges = form.conditional and carry[0]
            widened = [diverges or a or b for a, b in zip(carry, results, strict=True)]
            if widened == carry:
                return carry
            carry = widened

    def _is_source(self, eqn: JaxprEqn) -> bool:
        """Returns whether the results may differ between replicas even if the operands do not."""
        if eqn.primitive in markers.COLLECTIVES:
            is_grouped = eqn.params["group"] not in (None, self._replicas)
            return is_grouped or eqn.primitive in markers.SCATTERS
        differs = eqn.primitive in (markers.dequeue_p, markers.replica_index_p)
        return differs or bool(refs(eqn.outvars))
