"""`Body`, an editable jaxpr, and helpers for its equations and atoms (variables or literals)."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, primitives

from ipu_ops.precision import explicit_dtypes

Atom: TypeAlias = Any  # A `Var` or a `Literal`, whose `aval` is always that of an array here.

# Primitives that only call one jaxpr, and the parameter that holds it.
CALLS: Mapping[Primitive, str] = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Body:
    """A jaxpr that compiler passes can slice and rebuild: equations, inputs and outputs.

    JAX's own class is not used because its constructor differs between releases.
    """

    invars: Sequence[Atom]
    eqns: Sequence[JaxprEqn]
    outvars: Sequence[Atom]
    consts: Mapping[Var, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, jaxpr: Any) -> Self:
        """Views an open or closed jaxpr as a body."""
        if isinstance(jaxpr, cls):
            return jaxpr
        if not isinstance(jaxpr, core.ClosedJaxpr):
            return cls(jaxpr.invars, jaxpr.eqns, jaxpr.outvars)
        inner = jaxpr.jaxpr
        consts = dict(zip(inner.constvars, jaxpr.consts, strict=True))
        return cls(inner.invars, inner.eqns, inner.outvars, consts)

    @classmethod
    def trace(cls, fn: Callable[..., Any], types: Iterable[Any]) -> Self:
        """Traces `fn` on arguments of these types, keeping 64-bit values as they are."""
        # JAX 0.10 would narrow a 64-bit `ShapeDtypeStruct`, but not an abstract value.
        avals = [ShapedArray(x.shape, x.dtype, getattr(x, "weak_type", False)) for x in types]
        with explicit_dtypes():
            return cls.of(jax.make_jaxpr(fn)(*avals))

    @property
    def has_effects(self) -> bool:
        return any(eqn.effects for eqn in self.eqns)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def environment(self, args: Sequence[Any]) -> dict[Var, Any]:
        """Maps the body's constants to their values, and its inputs to `args`."""
        return {**self.consts, **dict(zip(self.invars, args, strict=True))}

    def prune(self, *, keep_effects: bool = True) -> Self:
        """Drops the equations and constants that neither an output nor an effect needs."""
        live = set(variables(self.outvars))
        kept = []
        for eqn in reversed(self.eqns):
            if (keep_effects and eqn.effects) or not live.isdisjoint(eqn.outvars):
                kept.append(eqn)
                live.update(variables(eqn.invars))
        consts = {var: value for var, value in self.consts.items() if var in live}
        return self.replace(eqns=kept[::-1], consts=consts)

    def slice(self, outvars: Sequence[Atom]) -> Self:
        """Returns a body with only the equations that `outvars` depend on, ignoring effects."""
        waiting, positions, consts = list(variables(outvars)), set[int](), {}
        while waiting:
            if (var := waiting.pop()) in self.consts:
                consts[var] = self.consts[var]
            elif var in self._producers and (position := self._producers[var]) not in positions:
                positions.add(position)
                waiting += variables(self.eqns[position].invars)
        eqns = [self.eqns[position] for position in sorted(positions)]
        return self.replace(eqns=eqns, outvars=outvars, consts=consts)

    @functools.cached_property
    def _producers(self) -> dict[Var, int]:
        return {var: position for position, eqn in enumerate(self.eqns) for var in eqn.outvars}

    def __repr__(self) -> str:
        return f"Body({', '.join(eqn.primitive.name for eqn in self.eqns)})"


def variables(atoms: Iterable[Atom]) -> Iterator[Var]:
    """Yields the atoms that are variables, skipping literals, which cannot be hashed."""
    return (atom for atom in atoms if not isinstance(atom, Literal))


def refs(atoms: Iterable[Atom]) -> list[Var]:
    """Returns the atoms of type `jax.Ref`. An equation can write to one without any output."""
    return [atom for atom in atoms if isinstance(atom.aval, jax.ref.AbstractRef)]


def free_variables(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """Returns the variables that `eqns` use but do not define, in order of first use."""
    defined = {var for eqn in eqns for var in eqn.outvars}
    used = (var for eqn in eqns for var in variables(eqn.invars) if var not in defined)
    return list(dict.fromkeys(used))


def computation(eqn: JaxprEqn, operands: Sequence[Atom]) -> Hashable:
    """Returns a key that equations share if they apply one operation to the same `operands`."""
    values = (
        (x.aval, np.asarray(x.val).tobytes()) if isinstance(x, Literal) else x for x in operands
    )
    return eqn.primitive, *values, *sorted(eqn.params.items())


def nbytes(atoms: Sequence[Atom]) -> int:
    return sum(atom.aval.size * atom.aval.dtype.itemsize for atom in atoms)


def is_jaxpr(value: object) -> bool:
    return isinstance(value, Body | core.Jaxpr | core.ClosedJaxpr)


def inner_bodies(eqn: JaxprEqn) -> Iterator[Body]:
    """Yields the jaxprs in an equation's parameters, such as a loop's body, as `Body` objects."""
    for param in eqn.params.values():
        for item in param if isinstance(param, tuple) else (param,):
            if is_jaxpr(item):
                yield Body.of(item)


def map_jaxprs(transform: Callable[[Any], Any], param: Any) -> Any:
    """Applies `transform` to the jaxprs in an equation's parameter, leaving other values alone."""
    if is_jaxpr(param):
        return transform(param)
    if isinstance(param, tuple) and any(map(is_jaxpr, param)):
        return getattr(param, "_make", tuple)(map_jaxprs(transform, item) for item in param)
    return param


def callee(eqn: JaxprEqn) -> Body:
    """Returns the body that a call equation, such as `jit` or `checkpoint`, runs."""
    return Body.of(eqn.params[CALLS[eqn.primitive]])


def walk(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yields the equations, and recursively the equations of their inner jaxprs."""
    for eqn in eqns:
        yield eqn
        for body in inner_bodies(eqn):
            yield from walk(body.eqns)


def contains(eqns: Iterable[JaxprEqn], wanted: Collection[Primitive]) -> bool:
    return any(eqn.primitive in wanted for eqn in walk(eqns))
