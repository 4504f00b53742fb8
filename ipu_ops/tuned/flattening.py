"""Prepares a body for fusion: one list of equations, each of which is computed once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipu_ops.lowering.bodies import CALLS, Atom, Body, computation, inner_bodies, variables

Expansion: TypeAlias = Callable[[JaxprEqn], Callable[..., Any] | None]
"""Returns a function of the operands that should take an equation's place, if there is one."""

# A `checkpoint` is not among them, because merging its equations with the originals would undo it.
_CALLS = {primitive.name: key for primitive, key in CALLS.items()} | {"custom_vmap_call": "call"}
del _CALLS[primitives.remat_p.name]
# For each operation, the operand that changes nothing, and the sides that it may be on.
_NEUTRAL = {
    "add": (0, (0, 1)),
    "add_any": (0, (0, 1)),
    "sub": (0, (1,)),
    "mul": (1, (0, 1)),
    "div": (1, (1,)),
}


def flatten(body: Body, expansion: Expansion) -> Body:
    """Inlines calls and expansions, merges equal equations, and drops those that are not needed."""
    flat = _Flattener(expansion)
    outvars = flat.inline(body, body.invars)
    return Body(body.invars, flat.eqns, outvars, flat.consts).prune()


class _Flattener:
    def __init__(self, expansion: Expansion) -> None:
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, Any] = {}
        self._expansion, self._shortcuts = expansion, _Shortcuts()
        self._known: dict[Hashable, list[Atom]] = {}

    def inline(self, body: Body, args: Sequence[Atom], expanded: Any = None) -> list[Atom]:
        """Adds `body`'s equations. If it is an expansion, `expanded` is the primitive it is of."""
        self.consts |= body.consts
        renamed = dict(zip(body.invars, args, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [x if isinstance(x, Literal) else renamed.get(x, x) for x in atoms]

        for eqn in body.eqns:
            results = self._add(eqn, read(eqn.invars), expanded)
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(body.outvars)

    def _add(self, eqn: JaxprEqn, operands: list[Atom], expanded: Any) -> list[Atom]:
        if key := _CALLS.get(eqn.primitive.name):
            return self.inline(Body.of(eqn.params[key]), operands, expanded)
        if eqn.primitive is not expanded and (fn := self._expansion(eqn)):
            with eqn.ctx.manager:
                body = Body.trace(functools.partial(_as_list, eqn, fn), [x.aval for x in operands])
            return self.inline(body, operands, eqn.primitive)
        if same := self._shortcuts.unchanged(eqn, operands):
            return same
        operands = self._shortcuts.cheaper(eqn, operands)
        identity = computation(eqn, operands) if _can_merge(eqn) else None
        if identity in self._known:
            return self._known[identity]
        results: list[Atom] = [Var(var.aval) for var in eqn.outvars]
        self.eqns.append(eqn.replace(invars=operands, outvars=results))
        self._shortcuts.note(self.eqns[-1])
        if identity:
            self._known[identity] = results
        return results


class _Shortcuts:
    """The algebra that XLA would apply, and that matters once each operation is a pass of ours."""

    def __init__(self) -> None:
        self._numbers: dict[Var, Any] = {}  # Of the arrays that repeat one literal.
        self._rectified: dict[Var, Var] = {}
        self._untransposed: dict[tuple[Atom, tuple[int, ...]], Atom] = {}

    def note(self, eqn: JaxprEqn) -> None:
        name = eqn.primitive.name
        if name == "broadcast_in_dim":
            self._numbers[eqn.outvars[0]] = self._number(eqn.invars[0])
        elif name == "transpose":
            inverse = tuple(np.argsort(eqn.params["permutation"]).tolist())
            self._untransposed[eqn.outvars[0], inverse] = eqn.invars[0]
        elif name == "max" and self._number(eqn.invars[1]) == 0 and _keeps_type(eqn, eqn.invars[0]):
            self._rectified.update(dict.fromkeys(variables(eqn.invars[:1]), eqn.outvars[0]))

    def unchanged(self, eqn: JaxprEqn, operands: Sequence[Atom]) -> list[Atom] | None:
        """Returns the `x` of an equation such as `x + 0` or `x.T.T`, which is also its result."""
        if eqn.primitive is primitives.transpose_p and isinstance(operands[0], Var):
            key = operands[0], tuple(eqn.params["permutation"])
            return [self._untransposed[key]] if key in self._untransposed else None
        neutral, sides = _NEUTRAL.get(eqn.primitive.name, (None, ()))
        for side in sides:
            if self._number(operands[side]) == neutral and _keeps_type(eqn, operands[1 - side]):
                return [operands[1 - side]]
        return None

    def cheaper(self, eqn: JaxprEqn, operands: list[Atom]) -> list[Atom]:
        """Takes a ReLU's mask from its result, so that its input need not be stored as well."""
        if eqn.primitive is not primitives.gt_p or self._number(operands[1]) != 0:
            return operands
        x, zero = operands
        return [self._rectified.get(x, x) if isinstance(x, Var) else x, zero]

    def _number(self, atom: Atom) -> Any:
        if not isinstance(atom, Literal):
            return self._numbers.get(atom)
        return None if np.ndim(atom.val) else np.asarray(atom.val).item()


def _keeps_type(eqn: JaxprEqn, operand: Atom) -> bool:
    result: Any = eqn.outvars[0].aval
    return bool((operand.aval.shape, operand.aval.dtype) == (result.shape, result.dtype))


def _as_list(eqn: JaxprEqn, fn: Callable[..., Any], *operands: Any) -> list[Any]:
    return fn(*operands) if eqn.primitive.multiple_results else [fn(*operands)]


def _can_merge(eqn: JaxprEqn) -> bool:
    is_pure = not eqn.effects and eqn.primitive is not primitives.rng_uniform_p
    return is_pure and not any(inner_bodies(eqn))
