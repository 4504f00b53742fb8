"""Runs a stage of a dataset on threads. Results and errors keep the order that they had without."""

import collections
import contextlib
import contextvars
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import jax

from ipu_ops import arguments

T = TypeVar("T")
R = TypeVar("R")

_AUTOTUNE = -1
_JOIN_SECONDS = 1.0  # A thread that stays in the user's code for longer is left to end by itself.
_QUIET_SECONDS = 0.1  # The longest single wait, so that Ctrl-C works on every platform.


def count(num_parallel_calls: int | None) -> int:
    """Checks `num_parallel_calls`, and returns the number of threads that it asks for."""
    if num_parallel_calls is None:
        return 1
    if arguments.integer("num_parallel_calls", num_parallel_calls) == _AUTOTUNE:
        return os.cpu_count() or 1
    return arguments.integer("num_parallel_calls", num_parallel_calls, minimum=1)


def prefetched(
    items: Generator[T, None, None], capacity: int, size_of: Callable[[T], int] = lambda _: 1
) -> Generator[T, None, None]:
    """Yields `items`, which a thread reads ahead until their sizes add up to `capacity`."""
    queue = _Queue(capacity, size_of)
    thread = threading.Thread(
        target=_with_settings(queue.fill), args=[items], name="ipu-dataset", daemon=True
    )
    thread.start()
    try:
        yield from queue.drain()
    finally:
        queue.close()
        _join([thread])


def mapped(
    fn: Callable[[T], R], items: Generator[T, None, None], threads: int
) -> Generator[R, None, None]:
    """Yields `fn(item)` for each item in order, with up to `threads` calls running at once.

    >>> list(mapped(abs, (x for x in (-1, 2, -3)), threads=2))
    [1, 2, 3]
    """
    if threads == 1:
        yield from (fn(item) for item in items)  # In `map`, a `StopIteration` would end the data.
        return
    workers: list[threading.Thread] = []
    pool = ThreadPoolExecutor(
        threads, "ipu-dataset", lambda: workers.append(threading.current_thread())
    )
    call = _with_settings(fn)

    def submit() -> Generator[Any, None, None]:
        with contextlib.closing(items):
            yield from (pool.submit(call, item) for item in items)

    try:
        # A thread submits the calls, so that a source that blocks does not hold back the results.
        with contextlib.closing(prefetched(submit(), threads)) as futures:
            yield from (future.result() for future in futures)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        _join(workers)


def fork(items: Iterator[T], count: int) -> list[Iterator[T]]:
    """Like `itertools.tee`, but safe for threads, and every branch meets the error of `items`."""
    shared = _Fork(items, count)
    return list(map(shared.branch, shared.queues))


class _Fork(Generic[T]):
    def __init__(self, items: Iterator[T], count: int) -> None:
        self.queues = [collections.deque[T]() for _ in range(count)]
        self._items, self._changed = items, threading.Condition()
        self._is_reading = False
        self._error: Exception | None = None

    def branch(self, queue: collections.deque[T]) -> Iterator[T]:
        while queue or self._read_for(queue):
            yield queue.popleft()
        if self._error:
            raise self._error

    def _read_for(self, queue: collections.deque[T]) -> bool:
        """Gets an item into `queue`, and returns whether there was one."""
        with self._changed:
            self._changed.wait_for(lambda: queue or not self._is_reading)
            if queue:
                return True
            self._is_reading = True
        found: list[T] = []
        try:
            found += itertools.islice(self._items, 1)  # It may block, so the lock is not held.
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                for each in self.queues:
                    each.extend(found)
                self._is_reading = False
                self._changed.notify_all()
        return bool(found)


class _Queue(Generic[T]):
    """Passes items, and then the end or an error, from one thread to another."""

    def __init__(self, capacity: int, size_of: Callable[[T], int]) -> None:
        self._room, self._size_of = capacity, size_of
        self._changed = threading.Condition()
        self._items: collections.deque[T] = collections.deque()
        self._is_closed = False
        self._error: BaseException | None = None

    def fill(self, items: Generator[T, None, None]) -> None:
        try:
            with contextlib.closing(items):
                for item in items:
                    if not self._put(item):
                        break
        except BaseException as error:
            self._error = error
        self.close()

    def drain(self) -> Generator[T, None, None]:
        while True:
            with self._changed:
                while not self._items and not self._is_closed:
                    self._changed.wait(_QUIET_SECONDS)
                if not self._items:
                    break
                item = self._items.popleft()
                self._room += self._size_of(item)
                self._changed.notify_all()
            yield item
        if self._error:
            raise self._error

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _put(self, item: T) -> bool:
        """Appends `item`, waits until there is room for another, and returns whether to go on."""
        with self._changed:
            self._items.append(item)
            self._room -= self._size_of(item)
            self._changed.notify_all()
            while self._room <= 0 and not self._is_closed:
                # The garbage collector may close the queue right here, on this very thread.
                self._changed.wait(1.0)
            return not self._is_closed


def _with_settings(fn: Callable[[T], R]) -> Callable[[T], R]:
    """Returns `fn` for other threads to call, with this one's variable store and 64-bit mode."""
    context, x64 = contextvars.copy_context(), jax.enable_x64.value

    def call(item: T) -> R:
        with jax.enable_x64(x64):
            return context.copy().run(fn, item)

    return call


def _join(threads: Iterable[threading.Thread]) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(max(deadline - time.monotonic(), 0))
