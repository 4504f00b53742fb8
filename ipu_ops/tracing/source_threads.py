"""Marks the background threads that prefetch input data."""

import contextvars

_is_source = contextvars.ContextVar("is_source", default=False)


def source_context() -> contextvars.Context:
    """Returns a fresh `contextvars` context in which `is_prefetching` is true."""
    context = contextvars.Context()
    context.run(_is_source.set, True)
    return context


def is_prefetching() -> bool:
    """Returns whether the caller is input code that runs on a prefetching thread."""
    return _is_source.get()
