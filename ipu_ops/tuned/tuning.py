"""The last pass over a program for the CPU, which hands its heavy equations to the kernels."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from ipu_ops.lowering import cpu
from ipu_ops.lowering.bodies import Body, inner_bodies, walk
from ipu_ops.lowering.cpu import hoisting, products
from ipu_ops.lowering.interpreter import Interpreter
from ipu_ops.lowering.jax_control import THREADED, scan_operands
from ipu_ops.tuned import calls
from ipu_ops.tuned.expansions import expansion
from ipu_ops.tuned.flattening import flatten
from ipu_ops.tuned.fusion import fuse
from ipu_ops.tuned.graph import SMALL, shape_of
from ipu_ops.tuned.library import Library, route
from ipu_ops.tuned.scans import RowScan


def is_available(platform: str) -> bool:
    return platform == "cpu" and route().library is not None


def tune(
    fn: Callable[..., Any], library: Library | None = None, threads: int | None = None
) -> Callable[..., Any]:
    """Returns a function with the results of `fn`, up to rounding, that calls the native kernels.

    It is for a function that is about to be compiled, and cannot be differentiated or mapped.

    Args:
        library: By default, that of the route in use.
        threads: The most that share a call. By default, one for each core that the process may use.
    """
    library = library or route().library
    assert library
    return functools.wraps(fn)(_Tuner(library, threads or _cores()).traced(fn, hoisting.hoist))


class _Tuner(Interpreter):
    def __init__(self, library: Library, threads: int) -> None:
        super().__init__()
        self._library, self._threads = library, threads
        self._caller = calls.Caller(library, threads)
        self.rules = {
            calls.call_p: self._caller,
            **dict.fromkeys(cpu.RULES, lambda e, *xs: cpu.RULES[e.primitive](*xs, **e.params)),
            products.oriented_product_p: lambda e, *xs: products.multiply(*xs, **e.params),
            **dict.fromkeys(THREADED, self._control_flow),
        }

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        if _is_heavy(body):
            body = products.orient(fuse(flatten(body, expansion), self._library.operations))
        return Interpreter.run(_Tuner(self._library, self._threads), body, args)

    def _control_flow(self, eqn: JaxprEqn, *args: Any) -> Any:
        if not any(map(_is_heavy, inner_bodies(eqn))):
            return self.default(eqn, *args)
        if eqn.primitive is primitives.scan_p and eqn.params["length"]:
            if whole := RowScan.of(eqn, self._library.operations):
                return whole.run(self._caller, self._library.operations, args)
            return self._scan(eqn, args)
        return self.default(self.retrace(eqn), *args)

    def _scan(self, eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
        """Runs a scan as a plain loop, so that kernels use its stacked arrays in place."""
        constants, initial, xs = scan_operands(eqn, args)
        body, length, carried = Body.of(eqn.params["jaxpr"]), eqn.params["length"], len(initial)

        def step(count: Any, constants: Any, carry: Any, xs: Any, ys: Any) -> list[Any]:
            at = {"index": length - 1 - count if eqn.params["reverse"] else count, "axis": 0}
            at |= {"allow_negative_indices": False}
            x = [lax.dynamic_index_in_dim(x, keepdims=False, **at) for x in xs]
            results = Interpreter().run(body, [*constants, *carry, *x])
            pairs = zip(ys, results[carried:], strict=True)
            return [
                count + 1,
                results[:carried],
                [lax.dynamic_update_index_in_dim(*pair, **at) for pair in pairs],
            ]

        types = [
            jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.outvars[carried:]
        ]
        native = [x for x in types if x.dtype in (np.float32, np.bool_)]
        known = [x for x in [*xs, *initial] if jnp.result_type(x) == np.float32]
        blanks = iter(calls.allocate(self._library, native, known))
        ys = [
            next(blanks) if x.dtype in (np.float32, np.bool_) else lax.empty(x.shape, x.dtype)
            for x in types
        ]
        tuned_step = self.traced(step)
        _, carry, ys = lax.while_loop(
            lambda state: state[0] < length,
            lambda state: tuned_step(state[0], constants, state[1], xs, state[2]),
            [np.int32(0), initial, ys],
        )
        return [*carry, *ys]

    def traced(
        self, fn: Callable[..., Any], prepare: Callable[[Body], Body] = lambda body: body
    ) -> Callable[..., Any]:
        def tuned(*args: Any) -> Any:
            jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
            results = self.run(prepare(Body.of(jaxpr)), jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return tuned


def _is_heavy(body: Body) -> bool:
    return any(
        eqn.primitive in cpu.RULES
        or any(math.prod(shape_of(atom)) >= SMALL for atom in [*eqn.invars, *eqn.outvars])
        for eqn in walk(body.eqns)
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
