"""The jaxpr interpreter that the compiler passes subclass."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from ipu_ops.lowering.bodies import Atom, Body, callee, map_jaxprs

Env: TypeAlias = MutableMapping[Var, Any]
Rule: TypeAlias = Callable[..., Any]
"""Takes the equation and its operands' values, and returns what the primitive would."""


def lookup(env: Env, atoms: Iterable[Atom]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def abstract(atom: Atom) -> ShapedArray:
    """Returns an atom's type as a `ShapedArray`, which JAX does not narrow from 64 to 32 bits."""
    aval = atom.aval
    return ShapedArray(aval.shape, aval.dtype, aval.weak_type)


def forward(_: JaxprEqn, value: Any) -> Any:
    """An interpreter rule that returns the equation's only operand unchanged."""
    return value


def with_params(fn: Callable[..., Any]) -> Rule:
    """Returns the rule that calls `fn` with an equation's operands and parameters."""
    return lambda eqn, *args: fn(*args, **eqn.params)


class Interpreter:
    """Evaluates a body, calling `rules[primitive]` in place of each primitive that has a rule.

    Attributes:
        active: In a branch or loop that all replicas execute but only some have taken, a flag that
            is true on the replicas that took it. Elsewhere it is `None`.
    """

    def __init__(self) -> None:
        self.rules: dict[Primitive, Rule] = {}
        self.active: Any = None

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        env = body.environment(args)
        self.execute(body.eqns, env)
        return lookup(env, body.outvars)

    def execute(self, eqns: Iterable[JaxprEqn], env: Env) -> None:
        """Evaluates equations in order, adding their results to `env`."""
        for eqn in eqns:
            rule = self.rules.get(eqn.primitive, self.default)
            # New equations keep the source line and the name scopes of `eqn`.
            scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes):
                results = rule(eqn, *lookup(env, eqn.invars))
            if not eqn.primitive.multiple_results:
                results = [results]
            env.update(zip(eqn.outvars, results, strict=True))

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        return eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))

    def inline(self, eqn: JaxprEqn, *args: Any) -> list[Any]:
        return self.run(callee(eqn), args)

    def retrace(self, eqn: JaxprEqn) -> JaxprEqn:
        """Returns a copy of `eqn` in whose inner jaxprs the rules have been applied."""

        def traced(jaxpr: Any) -> Any:
            body = Body.of(jaxpr)
            closed = jax.make_jaxpr(lambda *args: self.run(body, args))(*map(abstract, body.invars))
            return closed if isinstance(jaxpr, type(closed)) else closed.jaxpr

        return eqn.replace(params={name: map_jaxprs(traced, x) for name, x in eqn.params.items()})

    def masked(self, flag: Any) -> Any:
        """Returns `flag`, made false on each replica that has not taken the current branch."""
        return flag if self.active is None else jnp.logical_and(self.active, flag)

    def or_inactive(self, ok: Any) -> Any:
        """Returns `ok`, made true on each replica that has not taken the current branch."""
        return ok if self.active is None else jnp.logical_or(jnp.logical_not(self.active), ok)

    @contextlib.contextmanager
    def only_where(self, active: Any) -> Iterator[None]:
        outer, self.active = self.active, active
        try:
            yield
        finally:
            self.active = outer
