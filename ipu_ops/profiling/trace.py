"""The event trace: a process-wide buffer of unread compilation, execution and transfer events."""

import collections
import heapq
import itertools
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from ipu_ops.profiling.events import EventType, IpuTraceEvent

_lock = threading.Lock()
_numbers = itertools.count()
# A full buffer drops its oldest events. Compilations have their own buffer, so that a long run
# does not drop the compilation report from its start.
_compilations = collections.deque[tuple[int, IpuTraceEvent]](maxlen=1_000)
_others = collections.deque[tuple[int, IpuTraceEvent]](maxlen=10_000)


def record(event: IpuTraceEvent) -> None:
    is_compilation = event.type in (EventType.COMPILE_BEGIN, EventType.COMPILE_END)
    with _lock:
        (_compilations if is_compilation else _others).append((next(_numbers), event))


def get_ipu_reports() -> list[IpuTraceEvent]:
    """Removes and returns the unread trace events, oldest first (none if tracing is off)."""
    with _lock:
        events = [event for _, event in heapq.merge(_compilations, _others)]
        _compilations.clear()
        _others.clear()
    return events


class EventTrace(Sequence[IpuTraceEvent]):
    """A sequence that takes all the process's unread trace events when it is first read."""

    def __init__(self) -> None:
        self._events: list[IpuTraceEvent] | None = None

    def fetch(self) -> list[IpuTraceEvent]:
        """Replaces this sequence's contents with the unread trace events, and returns them."""
        self._events = get_ipu_reports()
        return list(self._events)

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __len__(self) -> int:
        return len(self._read())

    def __eq__(self, other: object) -> bool:
        return self._read() == list(other) if isinstance(other, Sequence) else NotImplemented

    def __jax_array__(self) -> NoReturn:
        raise TypeError(
            "An event trace is not a device value. Call `ipu_event_trace()` on the host, and read "
            "it after the program has run."
        )

    def __repr__(self) -> str:  # Printing it, as a debugger does, must not drain the events.
        return f"<event trace: {'unread' if self._events is None else f'{len(self)} events'}>"

    def _read(self) -> list[IpuTraceEvent]:
        return self.fetch() if self._events is None else self._events


def ipu_event_trace() -> EventTrace:
    """Returns a sequence that takes all the unread trace events when it is first read.

    You can therefore create it before running the program. If a hook fetches it with `session.run`,
    each fetch returns the events since the previous one.
    """
    return EventTrace()
