"""The last pass over a program for the CPU, which hands its heavy equations to the kernels."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, primitives

from ipu_ops.lowering.bodies import Body, inner_bodies, walk
from ipu_ops.lowering.cpu import convolution, hoisting
from ipu_ops.lowering.interpreter import Interpreter
from ipu_ops.lowering.jax_control import THREADED
from ipu_ops.tuned import calls
from ipu_ops.tuned.expansions import expansion
from ipu_ops.tuned.flattening import flatten
from ipu_ops.tuned.graph import SMALL, is_supported
from ipu_ops.tuned.library import Library, route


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

    @functools.wraps(fn)
    def tuned(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        interpreter = _Tuner(library, threads or _cores())
        results = interpreter.run(hoisting.hoist(Body.of(jaxpr)), jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return tuned


class _Tuner(Interpreter):
    def __init__(self, library: Library, threads: int) -> None:
        super().__init__()
        self._library, self._threads = library, threads
        self.rules = {
            calls.call_p: calls.Caller(library, threads),
            primitives.conv_general_dilated_p: lambda e, *xs: convolution.convolve(*xs, **e.params),
            **dict.fromkeys(THREADED, self._control_flow),
        }

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        if _is_heavy(body):
            body = calls.fuse(flatten(body, expansion), self._library)
        return Interpreter.run(_Tuner(self._library, self._threads), body, args)

    def _control_flow(self, eqn: JaxprEqn, *args: Any) -> Any:
        is_heavy = any(map(_is_heavy, inner_bodies(eqn)))
        return self.default(self.retrace(eqn) if is_heavy else eqn, *args)


def _is_heavy(body: Body) -> bool:
    return any(
        eqn.primitive is primitives.conv_general_dilated_p
        or any(
            is_supported(atom) and atom.aval.size >= SMALL for atom in [*eqn.invars, *eqn.outvars]
        )  # type: ignore[attr-defined]
        for eqn in walk(body.eqns)
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
