"""What goes wrong when a source of data, on its background thread, uses variables."""

import contextvars
import dataclasses
import logging

_logger = logging.getLogger("ipu_ops")

_STRAY = (
    "A generator made a new variable %r in the default store, where its thread starts, and not in "
    "the store that it feeds. To use that store's weights, call the layers inside `with store:` in "
    "the generator, and yield outside it."
)
_RACE = (
    "A generator changes %s, and so does a program that reads an infeed. They run at the same "
    "time, so changes get lost and random keys repeat. Give the generator its own state, and take "
    "its random numbers from NumPy or from its own JAX key."
)


@dataclasses.dataclass(frozen=True)
class _Source:
    feeds_default_store: bool
    warned: set[str] = dataclasses.field(default_factory=set)

    def warn_once(self, message: str, subject: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            _logger.warning(message, subject)


_source = contextvars.ContextVar[_Source | None]("source", default=None)


def source_context(*, feeds_default_store: bool) -> contextvars.Context:
    """A fresh context, for the thread that reads one source."""
    context = contextvars.Context()
    context.run(_source.set, _Source(feeds_default_store))
    return context


def is_prefetching() -> bool:
    """Whether the caller is part of a source that is being read ahead, for someone who may wait."""
    return _source.get() is not None


def warn_of_stray(name: str) -> None:
    """To be called for each variable that is made in the default store."""
    if (source := _source.get()) and not source.feeds_default_store:
        source.warn_once(_STRAY, name)


def warn_of_race(label: str) -> None:
    if source := _source.get():
        source.warn_once(_RACE, label)
