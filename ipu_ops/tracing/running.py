"""Tracks the infeed and outfeed queues that running programs use, so a thread can wait."""

import contextlib
import threading
from collections.abc import Container, Iterator

from ipu_ops.tracing.host import is_prefetching

_runs: dict[threading.Event, Container[object]] = {}
"""The queues of each run, by the event that is set at its end."""


@contextlib.contextmanager
def using(queues: Container[object]) -> Iterator[None]:
    """Records, for the duration of the context, that a running program uses `queues`."""
    _runs[ended := threading.Event()] = queues
    try:
        yield
    finally:
        del _runs[ended]
        ended.set()


def wait_for_runs(queue: object) -> None:
    """Waits for the programs that are using `queue` now, but not for any that start later."""
    ends = [ended for ended, queues in _runs.copy().items() if queue in queues]
    if ends and is_prefetching():
        raise RuntimeError(
            "A generator cannot wait for a program to complete, since that may be waiting for the "
            "generator. Call `dequeue()` without `wait_for_completion`."
        )
    for ended in ends:
        ended.wait()
