"""Tracks the infeed and outfeed queues that running programs use, so a thread can wait."""

import threading
from collections.abc import Container

from ipu_ops.tracing.host import is_prefetching

_runs: dict["Using", None] = {}


class Using:
    """Records, for the length of a `with` block, that a running program uses `queues`."""

    def __init__(self, queues: Container[object]) -> None:
        self.queues, self.running = queues, threading.Lock()

    def __enter__(self) -> None:
        self.running.acquire()
        _runs[self] = None

    def __exit__(self, *_: object) -> None:
        del _runs[self]
        self.running.release()


def wait_for_runs(queue: object) -> None:
    """Waits for the programs that are using `queue` now, but not for any that start later."""
    runs = [run for run in _runs.copy() if queue in run.queues]
    if runs and is_prefetching():
        raise RuntimeError(
            "A generator cannot wait for a program to complete, since that may be waiting for the "
            "generator. Call `dequeue()` without `wait_for_completion`."
        )
    for run in runs:
        with run.running:
            pass
