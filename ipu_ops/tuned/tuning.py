"""The last pass over a program for the CPU, which hands its heavy equations to the kernels."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from ipu_ops.lowering import cpu
from ipu_ops.lowering.bodies import Body, inner_bodies, walk
from ipu_ops.lowering.cpu import products
from ipu_ops.lowering.cpu.hoisting import hoist
from ipu_ops.lowering.interpreter import Interpreter, with_params
from ipu_ops.lowering.jax_control import THREADED, scan_operands
from ipu_ops.tuned import calls
from ipu_ops.tuned.atoms import SMALL, size_of
from ipu_ops.tuned.expansions import expansion
from ipu_ops.tuned.flattening import flatten
from ipu_ops.tuned.fusion import fuse
from ipu_ops.tuned.library import Library, route
from ipu_ops.tuned.scans import RowScan

# XLA compiles a loop over small arrays to one function, which is faster than calls in a loop.
_SMALL_IN_A_LOOP = 2**15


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
    tuner = _Tuner(library, threads or len(os.sched_getaffinity(0)))
    return functools.wraps(fn)(_through(lambda body, args: tuner.run(hoist(body), args), fn))


def _through(
    run: Callable[[Body, list[Any]], list[Any]], fn: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns a function that traces `fn`, and has `run` evaluate the trace."""

    def traced(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = run(Body.of(jaxpr), jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return traced


class _Tuner(Interpreter):
    """What the kernels cannot compute gets the rewrites of the portable route."""

    def __init__(self, library: Library, threads: int) -> None:
        super().__init__()
        self._library, self._threads = library, threads
        self._caller = calls.Caller(library, threads)
        self.rules = {
            calls.call_p: self._caller,
            **{primitive: with_params(rule) for primitive, rule in cpu.RULES.items()},
            products.oriented_product_p: with_params(products.multiply),
            **dict.fromkeys(THREADED, self._control_flow),
        }

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        if _is_heavy(body, SMALL):
            body = products.orient(fuse(flatten(body, expansion), self._library.operations))
        return Interpreter.run(_Tuner(self._library, self._threads), body, args)  # A new caller.

    def _control_flow(self, eqn: JaxprEqn, *args: Any) -> Any:
        least = SMALL if eqn.primitive is primitives.cond_p else _SMALL_IN_A_LOOP
        if not any(_is_heavy(body, least) for body in inner_bodies(eqn)):
            return self.default(eqn, *args)
        if eqn.primitive is not primitives.scan_p or not eqn.params["length"]:
            return self.default(self.retrace(eqn), *args)
        if whole := RowScan.of(eqn, self._library.operations):
            return whole.run(self._caller, self._library.operations, args)
        return self._scan(eqn, args)

    def _scan(self, eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
        """Runs a scan as a plain loop, so that kernels use its stacked arrays in place."""
        constants, initial, xs = scan_operands(eqn, args)
        body, length, carried = Body.of(eqn.params["jaxpr"]), eqn.params["length"], len(initial)

        def step(state: Any, constants: Any, xs: Any) -> Any:
            count, carry, ys = state
            index = length - 1 - count if eqn.params["reverse"] else count
            at: dict[str, Any] = {"index": index, "axis": 0, "allow_negative_indices": False}
            rows = [lax.dynamic_index_in_dim(x, keepdims=False, **at) for x in xs]
            results = Interpreter().run(body, [*constants, *carry, *rows])
            pairs = zip(ys, results[carried:], strict=True)
            ys = [lax.dynamic_update_index_in_dim(y, row, **at) for y, row in pairs]
            return count + 1, results[:carried], ys

        blanks = calls.allocate(self._library, eqn.outvars[carried:], after=[*xs, *initial])
        _, carry, ys = lax.while_loop(
            lambda state: state[0] < length,
            lambda state: _through(self.run, step)(state, constants, xs),
            (np.int32(0), initial, blanks),
        )
        return [*carry, *ys]


def _is_heavy(body: Body, least: int) -> bool:
    """Returns whether it has a convolution, pooling, a sizable product or `least` elements."""

    def is_heavy(eqn: JaxprEqn) -> bool:
        size = max(map(size_of, [*eqn.invars, *eqn.outvars]), default=0)
        return size >= (SMALL if eqn.primitive is primitives.dot_general_p else least)

    return any(eqn.primitive in cpu.RULES or is_heavy(eqn) for eqn in walk(body.eqns))
