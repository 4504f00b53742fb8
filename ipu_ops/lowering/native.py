"""Converts this library's `loop` and `branch` primitives to `jax.lax`, for JAX to transform."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from ipu_ops import errors
from ipu_ops.lowering import primitives as markers
from ipu_ops.lowering.bodies import Body, contains, inner_bodies
from ipu_ops.lowering.interpreter import Interpreter, forward
from ipu_ops.lowering.jax_control import THREADED


class Native(Interpreter):
    """Evaluates `loop` and `branch` equations with `jax.lax`, so that JAX can differentiate them.

    If `silent` is true, prints are left out, so that equations evaluated again do not print twice.
    """

    def __init__(self, *, silent: bool = False) -> None:
        super().__init__()
        self._silent = silent
        self.rules = {
            markers.loop_p: lambda eqn, *args: self.loop(*args, **eqn.params),
            markers.branch_p: lambda eqn, *args: self.branch(*args, **eqn.params),
            markers.assign_p: lambda _, value: lax.stop_gradient(value),
            markers.detach_p: forward,
            markers.dequeue_p: self._refuse_feed,
            markers.enqueue_p: self._refuse_feed,
            markers.print_p: self._print,
            markers.check_p: lambda eqn, ok, *rest: self.default(eqn, self.or_inactive(ok), *rest),
            primitives.jit_p: self._call,
            primitives.remat_p: self._call,
        }

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        if eqn.primitive in THREADED and self._has_masked_checks(eqn):
            rebuild = THREADED[eqn.primitive]
            return rebuild(lambda body, xs, _: (self.run(body, xs), None), eqn, args, None)[0]
        if any(contains(body.eqns, [markers.print_p]) for body in inner_bodies(eqn)):
            eqn = Native(silent=self._silent).retrace(eqn)
        return super().default(eqn, *args)

    def loop(self, *operands: Any, body: Body, form: markers.LoopForm) -> list[Any]:
        stop, constants, initial = form.split(operands)

        def advance(index: Any, carry: list[Any]) -> list[Any]:
            with self.only_where(self.masked(carry[0]) if form.conditional else self.active):
                return self.run(body, [index, *constants, *carry])

        def advance_if_running(index: Any, carry: list[Any]) -> list[Any]:
            return lax.cond(carry[0], lambda: advance(index, carry), lambda: carry)

        if form.bound is None:
            return lax.while_loop(
                lambda state: (state[0] < stop) & (not form.conditional or state[1][0]),
                lambda state: (state[0] + 1, advance(*state)),
                (jnp.int32(0), initial),
            )[1]
        step = advance_if_running if form.conditional else advance
        indices = jnp.arange(form.bound, dtype=jnp.int32)
        return lax.scan(lambda carry, index: (step(index, carry), None), initial, indices)[0]

    def branch(self, predicate: Any, *operands: Any, branches: tuple[Body, Body]) -> list[Any]:
        def take(side: bool) -> list[Any]:
            with self.only_where(self.masked(predicate == side)):
                return self.run(branches[side], operands)

        return lax.cond(predicate, lambda: take(True), lambda: take(False))

    def _print(self, eqn: JaxprEqn, value: Any, active: Any) -> list[Any]:
        return [] if self._silent else self.default(eqn, value, self.masked(active))

    def _call(self, eqn: JaxprEqn, *args: Any) -> list[Any]:
        """Inlines a `jit` or `checkpoint` that prints, since recomputing it would print again."""
        if eqn.effects:
            return self.inline(eqn, *args)
        if not self._has_masked_checks(eqn):
            return self.default(eqn, *args)
        call: Callable[..., Any] = functools.partial(self.inline, eqn)
        if eqn.primitive is primitives.remat_p:
            call = jax.checkpoint(call, policy=eqn.params["policy"])
        return call(*args)

    def _has_masked_checks(self, eqn: JaxprEqn) -> bool:
        """Returns whether `eqn` has checks in a branch that `vmap` may run without taking it."""
        return self.active is not None and contains([eqn], [markers.check_p])

    def _refuse_feed(self, *_: Any) -> NoReturn:
        raise errors.UnimplementedError(
            "A loop or `cond` that uses an infeed or outfeed cannot be differentiated from "
            "outside, or run under one of JAX's transformations. Take the gradient inside its "
            "body, or dequeue before it and enqueue after it."
        )
