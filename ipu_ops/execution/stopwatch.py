"""Splits wall time into parts. Unless a stopwatch is running, all of this does nothing.

The runtime marks the few places where it waits with `timed`. A moment belongs to the innermost
mark around it, so the parts never overlap and add up to the whole.
"""

import contextlib
import contextvars
import enum
import threading
import time
from collections.abc import Hashable, Iterator
from typing import Any, Self

import jax

_POLL_SECONDS = 0.001  # How precisely a wait for input is cut where the device falls idle.
_UNTIMED = contextlib.nullcontext()


class Part(enum.Enum):
    """What time is spent on. The values are a report's keys."""

    COMPILE = "compile"
    INPUT = "inputWait"
    COMPUTE = "compute"
    OUTFEED = "outfeed"
    CHECKPOINTS = "checkpoints"
    OTHER = "other"


class Stopwatch:
    """Times one thread, for as long as it is `running`. Several may run at once.

    Attributes:
        runs: How many times a program ran.
        programs: One of each distinct program among them.
    """

    def __init__(self) -> None:
        self.runs = 0
        self.programs: dict[Hashable, Any] = {}
        self.is_cancelled = False
        self._seconds = dict.fromkeys(Part, 0.0)
        self._part: Part | None = None
        self._since = 0.0
        self._in_flight: list[Any] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        """Never `yield` inside this, or the consumer's code would be timed too."""
        token = _running.set((*_running.get(), self))
        self._switch(Part.OTHER)
        try:
            yield self
        finally:
            self._switch(None)
            _running.reset(token)

    def cancel(self) -> None:
        """Stops early, once it is clear that nobody wants the result."""
        self.is_cancelled = True
        _running.set(tuple(watch for watch in _running.get() if watch is not self))

    def read(self) -> dict[Part, float]:
        """The seconds so far."""
        self._switch(self._part)
        return dict(self._seconds)

    def _switch(self, part: Part | None) -> Part | None:
        now, previous = time.perf_counter(), self._part
        if previous is not None:
            self._seconds[previous] += now - self._since
        self._part, self._since = part, now
        return previous

    def _device_is_busy(self) -> bool:
        self._in_flight = [result for result in self._in_flight if not result.is_ready()]
        return bool(self._in_flight)


_running = contextvars.ContextVar[tuple[Stopwatch, ...]]("stopwatches", default=())


def timed(part: Part) -> contextlib.AbstractContextManager[None]:
    """Charges a block to `part`. Input that comes while the device is busy holds nothing up."""
    if not (watches := _running.get()):
        return _UNTIMED
    return _charging(watches, Part.COMPUTE if part is Part.INPUT and _device_is_busy() else part)


def wait_for_input(arrival: threading.Condition, seconds: float) -> None:
    """`arrival.wait(seconds)`, which may return early, so call it in a loop."""
    is_overlapped = _device_is_busy()
    with timed(Part.COMPUTE if is_overlapped else Part.INPUT):
        arrival.wait(min(seconds, _POLL_SECONDS) if is_overlapped else seconds)


def dispatched(result: jax.Array) -> None:
    """Notes that the device is busy until `result`, which must never be donated, is ready."""
    for watch in _running.get():
        watch._device_is_busy()  # Forgets those that are done.
        watch._in_flight.append(result)


def finished(key: Hashable, program: Any) -> None:
    """Ends a run. Its last kernel is awaited now, or its time would fall to whoever waits next."""
    for watch in _running.get():
        jax.block_until_ready(watch._in_flight)
        watch.runs += 1
        watch.programs.setdefault(key, program)


def _device_is_busy() -> bool:
    return any(watch._device_is_busy() for watch in _running.get())


@contextlib.contextmanager
def _charging(watches: tuple[Stopwatch, ...], part: Part) -> Iterator[None]:
    outer = [watch._switch(part) for watch in watches]
    try:
        with jax.profiler.TraceAnnotation(part.value):
            yield
    finally:
        for watch, previous in zip(watches, outer, strict=True):
            watch._switch(previous)
