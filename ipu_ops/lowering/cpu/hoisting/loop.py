"""`Loop`, a `scan` with its operands, whose parts can be evaluated outside it."""

import collections
import dataclasses
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from ipu_ops.lowering.bodies import Atom, Body, nbytes, variables
from ipu_ops.lowering.cpu.hoisting.equations import MOVABLE, is_product, without_repeats
from ipu_ops.lowering.interpreter import Interpreter, lookup
from ipu_ops.lowering.jax_control import scan_operands

# New arrays may take this many times the memory of the loop's operands and results, or this many
# bytes. So a loop that was written to save memory, such as one over micro-batches, stays a loop.
GROWTH, ALLOWANCE = 2, 8 * 2**20

# An equation that calls its parameter `fn`. It is only interpreted, and never bound.
apply_p = Primitive("ipu_apply")
apply_p.multiple_results = True


class Carry(NamedTuple):
    """A value that each step reads as `var`, and passes to the next step as `result`."""

    var: Var
    result: Atom
    initial: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A `scan` and the values of its operands.

    Attributes:
        constants: The value of each variable that is the same in all steps.
        xs: For each variable that is known for all steps, its values stacked on a first axis.
        room: The bytes that new arrays may still take.
    """

    constants: Mapping[Var, Any]
    carries: Sequence[Carry]
    xs: Mapping[Var, Any]
    eqns: Sequence[JaxprEqn]
    ys: Sequence[Atom]
    length: int
    reverse: bool
    unroll: int
    room: int

    @classmethod
    def of(cls, eqn: JaxprEqn, body: Body, operands: Sequence[Any]) -> Self:
        """Returns a `scan` with this body and these operands. They may have more or fewer `xs`."""
        constants, carried, xs = scan_operands(eqn, list(map(_Input, body.invars, operands)))
        body = without_repeats(body, _repeats(constants) | _repeats(xs))
        pairs = zip(carried, body.outvars, strict=False)
        return cls(
            constants={**body.consts, **{x.var: x.value for x in constants}},
            carries=[Carry(x.var, result, x.value) for x, result in pairs],
            xs={x.var: x.value for x in xs},
            eqns=body.eqns,
            ys=body.outvars[len(carried) :],
            room=max(ALLOWANCE, GROWTH * nbytes([*eqn.invars, *eqn.outvars[len(carried) :]])),
            **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
        )

    def replace(self, **changes: Any) -> Self:
        """Returns a changed loop, without the equations that it no longer needs."""
        loop = dataclasses.replace(self, **changes)
        eqns = loop.needed(loop.outputs, {*loop.constants, *loop.xs})
        return dataclasses.replace(loop, eqns=eqns)

    # Analysis.

    @property
    def outputs(self) -> list[Atom]:
        return [*(carry.result for carry in self.carries), *self.ys]

    @functools.cached_property
    def producers(self) -> dict[Var, JaxprEqn]:
        return {var: eqn for eqn in self.eqns for var in eqn.outvars}

    @functools.cached_property
    def users(self) -> dict[Var, list[JaxprEqn | None]]:
        """An entry for each use of each variable: the equation, or `None` for an output."""
        users = collections.defaultdict[Var, list[JaxprEqn | None]](list)
        for eqn in (*self.eqns, None):
            for var in variables(eqn.invars if eqn else self.outputs):
                users[var].append(eqn)
        return users

    @functools.cached_property
    def invariant(self) -> set[Var]:
        """The variables that follow from the constants."""
        return self.following(self.constants)

    def following(
        self, sources: Iterable[Var], through: Container[Primitive] = MOVABLE
    ) -> set[Var]:
        """Returns `sources`, and the variables that these primitives compute from them alone."""
        known = set(sources)
        for eqn in self.eqns:
            if eqn.primitive in through and known.issuperset(variables(eqn.invars)):
                known.update(eqn.outvars)
        return known

    def varies(self, atom: Atom) -> bool:
        return not isinstance(atom, Literal) and atom not in self.invariant

    def applies_weights(self, eqn: JaxprEqn) -> bool:
        """Returns whether `eqn` multiplies a value that varies by a matrix that does not."""
        return is_product(eqn) and sum(map(self.varies, eqn.invars)) == 1

    def needed(self, atoms: Iterable[Atom], known: Container[Var] = ()) -> list[JaxprEqn]:
        """Returns the equations that compute `atoms` from the `known` variables and the inputs."""
        wanted, eqns = set(variables(atoms)), []
        for eqn in reversed(self.eqns):
            if any(var in wanted and var not in known for var in eqn.outvars):
                eqns.append(eqn)
                wanted.update(variables(eqn.invars))
        return eqns[::-1]

    def bytes_to_map(self, eqns: Sequence[JaxprEqn], stacked: Iterable[Var] = ()) -> int:
        """Estimates the new memory needed to run `eqns` for all steps at once, and for `stacked`.

        The results of products are stored. Those of other equations are mostly fused or brief.
        """
        existing = {*self.xs, *self.invariant, *variables(self.ys)}
        stored = {*stacked, *(eqn.outvars[0] for eqn in eqns if is_product(eqn))} - existing
        brief = {var for eqn in eqns for var in eqn.outvars} - stored - existing
        return self.length * (nbytes([*stored]) + max((nbytes([x]) for x in brief), default=0))

    # Evaluation.

    def evaluate(self, atoms: Sequence[Atom], known: Mapping[Var, Any]) -> list[Any]:
        """Computes `atoms` from the constants and the `known` values."""
        env, interpreter = {**self.constants, **known}, Interpreter()
        interpreter.rules[apply_p] = lambda eqn, *operands: eqn.params["fn"](*operands)
        interpreter.execute(self.needed(atoms, env), env)
        return lookup(env, atoms)

    def for_all_steps(self, atoms: Sequence[Atom], stacks: Mapping[Var, Any]) -> list[Any]:
        """Computes the stacked values of `atoms` from the constants, the `xs` and more `stacks`."""
        stacks = {**self.xs, **stacks}

        def step(*values: Any) -> list[Any]:
            return self.evaluate(atoms, dict(zip(stacks, values, strict=True)))

        return list(jax.vmap(step, axis_size=self.length)(*stacks.values()))

    def run(self) -> list[Any]:
        """Binds a `scan`, and returns the last value of each carry and then the stacked `ys`."""
        xs = {var: stack for var, stack in self.xs.items() if self.users[var]}
        inputs, count = [*(carry.var for carry in self.carries), *xs], len(self.carries)

        def step(carried: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.evaluate(self.outputs, dict(zip(inputs, carried + items, strict=True)))
            return results[:count], results[count:]

        initial = [carry.initial for carry in self.carries]
        last, ys = lax.scan(step, initial, [*xs.values()], self.length, self.reverse, self.unroll)
        return [*last, *ys]


@dataclasses.dataclass
class _Input:
    var: Var
    value: Any


def _repeats(inputs: Sequence[_Input]) -> dict[Var, Var]:
    """Maps each input to the first that has the same value."""
    first: dict[Any, Var] = {}
    return {x.var: first.setdefault((id(x.value), x.var.aval), x.var) for x in inputs}
