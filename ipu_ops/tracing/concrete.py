"""Lets the Python code of a step see the numbers behind its tracers, while it is being traced.

The step is traced as always, so the program does not change. When `print`, `float` or `if` asks a
tracer for its value, the equations that led to it are run on the step's batch and the variables.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import io
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.contexts import setting
from ipu_ops.lowering.introspection import wrapped_by
from ipu_ops.tracing.host import on_host

_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "__bool__": bool,
    "__int__": int,
    "__float__": float,
    "__complex__": complex,
    "__index__": operator.index,
    "__array__": lambda x, dtype=None, copy=None: np.array(x, dtype),
    "item": lambda x, *index: x.item(*index),
    "tolist": lambda x: x.tolist(),
}
_TEXTS: dict[str, Callable[..., Any]] = {"__repr__": repr, "__str__": str, "__format__": format}
# These test whether a value is traced, and must decide as they do for a compiled step.
_LIBRARIES = ("ipu_ops", "ipu_estimator", "jax", "equinox", "flax", "keras", "optax")
_VARIABLES = "ipu_ops.state.variables"  # A variable only passes on the user's `float` or `if`.


class NoValueError(TypeError):
    """Raised if Python asks for the value of a tracer that has no single value."""


@dataclasses.dataclass(frozen=True)
class _Showing:
    value_of: Callable[[Any], Any]
    mutes_dry_runs: bool
    is_muted: bool = False


_showing = contextvars.ContextVar[_Showing | None]("showing", default=None)


@contextlib.contextmanager
def showing(value_of: Callable[[Any], Any], *, mutes_dry_runs: bool) -> Iterator[None]:
    """Makes tracers answer with `value_of(tracer)`, and runs `jit` and `scan` as plain Python."""
    _teach_tracers()
    with setting(_showing, _Showing(value_of, mutes_dry_runs)), jax.disable_jit():
        yield


def is_showing() -> bool:
    return _showing.get() is not None


def values_of(tracers: Sequence[Any]) -> list[Any]:
    """Returns the current values of some tracers."""
    return [_value_of(tracer, stacks=False) for tracer in tracers]


def text_of(tracer: Any, convert: Callable[[Any], str] = str) -> str:
    """Returns a tracer's value as text, or else the reason why it has no value."""
    if (current := _showing.get()) and current.is_muted:
        return "<traced>"
    try:
        value = _value_of(tracer, stacks=True)
    except NoValueError as error:
        return f"<traced {jax.typeof(tracer).str_short()}. {error}>"
    with on_host():
        return convert(value) if value.shape == tracer.shape else f"<mapped: {value}>"


def _value_of(tracer: Any, *, stacks: bool) -> Any:
    """Under `vmap`, it returns the values of all the mapped elements if `stacks`, or raises."""
    if not isinstance(tracer, jax.core.Tracer):
        return tracer if hasattr(tracer, "shape") else np.asarray(tracer)
    if (current := _showing.get()) is None:
        raise NoValueError("A value of a program is needed before the program has been traced.")
    inner, axis = wrapped_by(tracer)
    if inner is None:
        return current.value_of(tracer)
    if axis is not None and not stacks:
        raise NoValueError("It has no single value under `vmap`. `print` shows all its values.")
    value = _value_of(inner, stacks=stacks)
    outer = value.ndim - inner.ndim  # The axes of enclosing `vmap`s.
    with on_host():
        return value if axis is None else jnp.moveaxis(value, outer + axis, outer)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Turns off `print` and breakpoints, for a call of the user's code that is not a step."""
    import pdb
    from unittest import mock

    current = _showing.get()
    with (
        setting(_showing, current and dataclasses.replace(current, is_muted=True)),
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(sys, "breakpointhook", _ignore),
        mock.patch.object(pdb, "set_trace", _ignore),
    ):
        yield


def muted_dry_run() -> contextlib.AbstractContextManager[None]:
    """Mutes the call that finds a module's initial values, which would show zeros in each step."""
    current = _showing.get()
    return muted() if current and current.mutes_dry_runs else contextlib.nullcontext()


def _ignore(*_args: Any, **_keywords: Any) -> None:
    pass


@functools.cache
def _teach_tracers() -> None:
    """Wraps the conversions of JAX's tracers. Outside `showing`, they behave as before."""
    kinds: set[type] = set()

    def note(x: Any) -> Any:
        kinds.add(type(x))
        return x

    with on_host():
        for fn in (note, jax.grad(note), lambda x: jax.jvp(note, [x], [x])):
            jax.make_jaxpr(fn)(0.0)
        jax.make_jaxpr(jax.vmap(note))(np.zeros(1, np.float32))
    for kind, (name, convert) in itertools.product(kinds, (_CONVERSIONS | _TEXTS).items()):
        setattr(kind, name, _converting(name, convert, getattr(kind, name)))


def _converting(name: str, convert: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def method(tracer: Any, *args: Any, **keywords: Any) -> Any:
        caller = _calling_module(inspect.currentframe())
        is_library = caller.partition(".")[0] in _LIBRARIES and caller != _VARIABLES
        if is_library or not is_showing():
            return original(tracer, *args, **keywords)
        if name in _TEXTS:
            return text_of(tracer, lambda value: convert(value, *args))
        (value,) = values_of([tracer])
        with on_host():
            return convert(value, *args, **keywords)

    return method


def _calling_module(frame: Any) -> str:
    return str(frame.f_back.f_globals.get("__name__"))
