"""Evaluates JAX's own `scan`, `while` and `cond` anew, with some state threaded through them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from ipu_ops.lowering.bodies import Body, inner_bodies

Evaluate: TypeAlias = Callable[[Body, Sequence[Any], Any], tuple[list[Any], Any]]
"""Takes a body, its arguments and the state, and returns its results and the new state."""


def _scan(evaluate: Evaluate, eqn: JaxprEqn, args: Sequence[Any], state: Any) -> Any:
    params = eqn.params
    if "ft_in" in params:  # As in JAX 0.12.
        constants, initial, xs = map(list, params["ft_in"].update(args).unpack())
    else:
        constants, initial, xs = _cut(args, params["num_consts"], params["num_carry"])

    def step(before: Any, x: list[Any]) -> Any:
        carry, state = before
        results, state = evaluate(Body.of(params["jaxpr"]), [*constants, *carry, *x], state)
        return (results[: len(carry)], state), results[len(carry) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    (carry, state), ys = lax.scan(step, (initial, state), xs, **options)
    return [*carry, *ys], state


def _while(evaluate: Evaluate, eqn: JaxprEqn, args: Sequence[Any], state: Any) -> Any:
    condition, body = Body.of(eqn.params["cond_jaxpr"]), Body.of(eqn.params["body_jaxpr"])
    tested, constants, initial = _cut(args, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])

    def test(carry: list[Any], state: Any) -> Any:
        (flag,), state = evaluate(condition, [*tested, *carry], state)
        return flag, carry, state

    def step(before: Any) -> Any:
        flag, carry, state = before
        results, state = evaluate(body, [*constants, *carry], state)
        if flag.ndim:  # After `vmap`, each element has a flag, and keeps its values once done.
            results = list(map(functools.partial(_where_running, flag), results, carry))
        return test(results, state)

    return lax.while_loop(lambda now: now[0].any(), step, test(initial, state))[1:]


def _cond(evaluate: Evaluate, eqn: JaxprEqn, args: Sequence[Any], state: Any) -> Any:
    index, *operands = args
    sides = [functools.partial(evaluate, body, operands) for body in inner_bodies(eqn)]
    return lax.switch(index, sides, state)


def _cut(args: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return list(args[:first]), list(args[first : first + second]), list(args[first + second :])


def _where_running(flag: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(flag, new.shape, range(flag.ndim)), new, old)


THREADED: Mapping[Primitive, Callable[[Evaluate, JaxprEqn, Sequence[Any], Any], Any]] = {
    primitives.scan_p: _scan,
    primitives.while_p: _while,
    primitives.cond_p: _cond,
}
"""Each returns the equation's results and the last state."""
