"""Tells where the caller runs: in a trace, on the host, or on a thread that prefetches input."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from ipu_ops.contexts import setting

active_frame = contextvars.ContextVar[Any]("frame", default=None)
"""The `Frame` that is being traced, or `None` on the host."""
_is_source = contextvars.ContextVar("is_source", default=False)
is_prefetching = _is_source.get
"""Returns whether the caller is input code that runs on a prefetching thread."""

# JAX caches the trace of a `jit`, `scan`, `cond` or `checkpoint` function, with the values that it
# closed over. This context is part of the cache's key, and changes whenever those values may.
cache_generation = jax.make_user_context(default_value=0)

with jax.core.eval_context():
    _EAGER = core.find_top_trace(())
_STAY = contextlib.nullcontext()


def current_trace() -> Any:
    return core.find_top_trace(())


def is_on_host() -> bool:
    """Returns whether nothing is being traced, by a program or by one of JAX's transformations."""
    return active_frame.get() is None and core.find_top_trace(()) is _EAGER


def on_host() -> contextlib.AbstractContextManager[None]:
    """Returns a context that suspends all tracing, so that JAX operations run eagerly."""
    return _STAY if is_on_host() else _leaving_traces()


@contextlib.contextmanager
def _leaving_traces() -> Iterator[None]:
    with setting(active_frame, None), jax.core.eval_context(), cache_generation(0):
        yield


def require_plain_host(action: str) -> None:
    """Raises a `ValueError` that names `action` if called under a transformation such as `jit`."""
    if current_trace() is not _EAGER:
        raise ValueError(
            f"Cannot {action} under one of JAX's own transformations, such as `jit`, `vmap` or "
            "`grad`. Call it directly, or use `ipu_ops.function` in place of `jax.jit`."
        )


def source_context() -> contextvars.Context:
    """Returns a fresh `contextvars` context in which `is_prefetching` is true."""
    context = contextvars.Context()
    context.run(_is_source.set, True)
    return context
