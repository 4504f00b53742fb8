"""Whether code is running as a source of data, on a background thread."""

import contextvars

_is_source = contextvars.ContextVar("is_source", default=False)


def source_context() -> contextvars.Context:
    """A fresh context, for the thread that reads one source."""
    context = contextvars.Context()
    context.run(_is_source.set, True)
    return context


def is_prefetching() -> bool:
    """Whether the caller is part of a source that is being read ahead, for someone who may wait."""
    return _is_source.get()
