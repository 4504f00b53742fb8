"""Rebuilds JAX's `scan`, `while` and `cond` to carry a record of failed runtime assertions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from ipu_ops.lowering.bodies import Body, inner_bodies

Evaluate: TypeAlias = Callable[[Body, Sequence[Any], Any], tuple[list[Any], Any]]
"""Takes a body, its arguments and the record, and returns its results and the new record.

The record is the failure record of `failures.py`, or `None` if checks are not being lowered.
"""


def scan_operands(eqn: JaxprEqn, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a list with an item for each operand of a `scan` into (constants, carry, xs)."""
    if "ft_in" in eqn.params:  # As in JAX 0.12.
        constants, carry, _ = eqn.params["ft_in"].unpack()
        return _cut(args, len(constants), len(carry))
    return _cut(args, eqn.params["num_consts"], eqn.params["num_carry"])


def while_operands(eqn: JaxprEqn, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a `while`'s operands into its condition's constants, its body's, and the carry."""
    return _cut(args, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def _scan(evaluate: Evaluate, eqn: JaxprEqn, args: Sequence[Any], record: Any) -> Any:
    params, (constants, initial, xs) = eqn.params, scan_operands(eqn, args)

    def step(before: Any, x: list[Any]) -> Any:
        carry, record = before
        results, record = evaluate(Body.of(params["jaxpr"]), [*constants, *carry, *x], record)
        return (results[: len(carry)], record), results[len(carry) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    (carry, record), ys = lax.scan(step, (initial, record), xs, **options)
    return [*carry, *ys], record


def _while(evaluate: Evaluate, eqn: JaxprEqn, args: Sequence[Any], record: Any) -> Any:
    condition, body = Body.of(eqn.params["cond_jaxpr"]), Body.of(eqn.params["body_jaxpr"])
    tested, constants, initial = while_operands(eqn, args)

    def test(carry: list[Any], record: Any) -> Any:
        (flag,), record = evaluate(condition, [*tested, *carry], record)
        return flag, carry, record

    def step(before: Any) -> Any:
        flag, carry, record = before
        results, record = evaluate(body, [*constants, *carry], record)
        if flag.ndim:  # After `vmap`, each element has a flag, and keeps its values once done.
            results = list(map(functools.partial(where_running, flag), results, carry))
        return test(results, record)

    def is_running(now: Any) -> Any:
        flag, _, record = now
        # The NaN that a failed check leaves could keep the loop going for ever.
        return flag.any() if record is None else flag.any() & (record[0] == 0)

    return lax.while_loop(is_running, step, test(initial, record))[1:]


def _cond(evaluate: Evaluate, eqn: JaxprEqn, args: Sequence[Any], record: Any) -> Any:
    index, *operands = args
    sides = [functools.partial(evaluate, body, operands) for body in inner_bodies(eqn)]
    return lax.switch(index, sides, record)


def _cut(args: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return list(args[:first]), list(args[first : first + second]), list(args[first + second :])


def where_running(flag: Any, new: Any, old: Any) -> Any:
    """Returns `new` for the elements of a mapped `while` that still run, and else `old`."""
    return lax.select(lax.broadcast_in_dim(flag, new.shape, range(flag.ndim)), new, old)


THREADED: Mapping[Primitive, Callable[[Evaluate, JaxprEqn, Sequence[Any], Any], Any]] = {
    primitives.scan_p: _scan,
    primitives.while_p: _while,
    primitives.cond_p: _cond,
}
"""For each primitive, a function that returns the equation's results and the failure record."""
