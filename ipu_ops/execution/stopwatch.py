"""Divides wall time among activities. Everything here is a no-op unless a stopwatch is running.

The runtime wraps each activity in `timed`. Time is charged to the innermost `timed` block, so
the activities never overlap and add up to the total.
"""

import contextlib
import contextvars
import enum
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import jax

from ipu_ops.arrays import is_key

_POLL_SECONDS = 0.001  # How often a wait for input checks whether the device has gone idle.
_UNTIMED = contextlib.nullcontext()


class Part(enum.Enum):
    """An activity to which time is charged. The values are the keys in a report."""

    COMPILE = "compile"
    INPUT = "inputWait"
    COMPUTE = "compute"
    OUTFEED = "outfeed"
    CHECKPOINTS = "checkpoints"
    OTHER = "other"


class Stopwatch:
    """Records the time that one thread spends on each `Part`. Stopwatches may be nested.

    Attributes:
        runs: The number of program runs that it timed.
        programs: The programs that ran, keyed by their `Executable`.
        in_flight: Results that the device may still be computing.
    """

    def __init__(self) -> None:
        self.runs = 0
        self.programs: dict[Hashable, Any] = {}
        self.is_cancelled = False
        self._seconds = dict.fromkeys(Part, 0.0)
        self._part: Part | None = None
        self._since = 0.0
        self.in_flight: list[Any] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        """Times a `with` block. A `yield` in the block would time the generator's caller too."""
        token = _running.set((*_running.get(), self))
        self.switch_to(Part.OTHER)
        try:
            yield self
        finally:
            self.switch_to(None)
            _running.reset(token)

    def cancel(self) -> None:
        """Stops timing before the `running` block ends, when the result is no longer wanted."""
        self.is_cancelled = True
        _running.set(tuple(stopwatch for stopwatch in _running.get() if stopwatch is not self))

    def read(self) -> dict[Part, float]:
        """Returns the seconds charged to each activity so far."""
        self.switch_to(self._part)
        return dict(self._seconds)

    def switch_to(self, part: Part | None) -> Part | None:
        """Charges time to `part` from now on, and returns the previous activity."""
        now, previous = time.perf_counter(), self._part
        if previous is not None:
            self._seconds[previous] += now - self._since
        self._part, self._since = part, now
        return previous

    def device_is_busy(self) -> bool:
        self.in_flight = [result for result in self.in_flight if _is_pending(result)]
        return bool(self.in_flight)


_running = contextvars.ContextVar[tuple[Stopwatch, ...]]("stopwatches", default=())
running_stopwatches = _running.get


def timed(part: Part) -> contextlib.AbstractContextManager[None]:
    """Charges a `with` block to `part`. Input time counts as compute while the device is busy."""
    if not (stopwatches := _running.get()):
        return _UNTIMED
    is_overlapped = part is Part.INPUT and _device_is_busy()
    return _charging(stopwatches, Part.COMPUTE if is_overlapped else part)


def wait_for_input(arrival: threading.Condition, seconds: float) -> None:
    """Times `arrival.wait(seconds)` as input time. It may return early, so call it in a loop."""
    is_overlapped = _device_is_busy()
    with timed(Part.COMPUTE if is_overlapped else Part.INPUT):
        arrival.wait(min(seconds, _POLL_SECONDS) if is_overlapped else seconds)


def dispatched(results: Any) -> None:
    """Records that the device is busy until a call's `results`, a nest of arrays, are ready."""
    for stopwatch in _running.get():
        stopwatch.device_is_busy()  # Drops the results that are ready.
        arrays = jax.tree.leaves(results)[-1:]
        stopwatch.in_flight += (x for x in arrays if not is_key(x))  # A key has no `is_ready`.


def record_run(key: Hashable, program: Any) -> None:
    """Counts a program's run, and waits for the device so that the wait counts as compute time."""
    for stopwatch in _running.get():
        while stopwatch.in_flight:
            _unless_donated(jax.block_until_ready, stopwatch.in_flight.pop())
        stopwatch.runs += 1
        stopwatch.programs.setdefault(key, program)


def _is_pending(result: jax.Array) -> bool:
    return bool(_unless_donated(lambda x: not x.is_ready(), result))


def _unless_donated(fn: Callable[[Any], Any], result: jax.Array) -> Any:
    """A donated result belongs to a later call, which is waited for in its place."""
    try:
        return fn(result)
    except RuntimeError:
        if not result.is_deleted():
            raise


def _device_is_busy() -> bool:
    return any(stopwatch.device_is_busy() for stopwatch in _running.get())


@contextlib.contextmanager
def _charging(stopwatches: tuple[Stopwatch, ...], part: Part) -> Iterator[None]:
    outer = [stopwatch.switch_to(part) for stopwatch in stopwatches]
    try:
        with jax.profiler.TraceAnnotation(part.value):
            yield
    finally:
        for stopwatch, previous in zip(stopwatches, outer, strict=True):
            stopwatch.switch_to(previous)
