"""The thread that reads input ahead for a `Prefetcher`, and the buffer that the thread fills."""

import collections
import contextlib
import dataclasses
import itertools
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import NoReturn

import jax

from ipu_ops import errors
from ipu_ops.data import streams
from ipu_ops.data.blocks import Block, BlockReader, join
from ipu_ops.data.plans import DatasetPlan
from ipu_ops.data.streams import Stream
from ipu_ops.feeds.staging import Chunk, ElementSpec, Stager


@dataclasses.dataclass
class DeferredError:
    """An error from reading ahead, held until all the elements before it have been consumed."""

    error: BaseException
    traceback: TracebackType | None

    def throw(self) -> NoReturn:
        raise self.error.with_traceback(self.traceback)  # Each raise lengthens a traceback.


class Buffer:
    """Input elements that are read but not yet consumed. Hold the lock `changed` for any access.

    Attributes:
        size: How many elements are buffered.
        end: The position of the next element that the thread will read.
        stride: How many elements the thread reads at a time. It reads up to twice that ahead.
        is_lazy: Whether the thread rests until there is room for a whole stride.
        limit: The position from which elements are read only on demand.
        needed: How many elements the consumer is waiting for.
        reading_since: When the thread last began to read the source, or `None` while it is idle.
        first: The first element's shapes and dtypes, or the error if they could not be found.
        ended: Whether no more elements will arrive. `failure` is the error that ended them, if any.
        is_end_known: Whether the consumer has been told of that end or error.
    """

    def __init__(self, position: int) -> None:
        self.changed = threading.Condition()
        self.chunks: collections.deque[Chunk] = collections.deque()
        self.size = 0
        self.end = position
        self.stride, self.is_lazy = 0, False
        self.limit = sys.maxsize
        self.needed = 0
        self.last_arrival = 0.0
        self.reading_since: float | None = None
        self.first: ElementSpec | DeferredError | None = None
        self.ended = self.is_end_known = False
        self.failure: DeferredError | None = None

    def wait_for_room(self) -> int:
        """Blocks until the buffer needs elements, and returns how many, or 0 if it is closed."""
        with self.changed:
            while not self.ended:
                self.reading_since = time.monotonic()
                if room := self._room():
                    return room
                self.reading_since = None
                if not self.stride:  # `Prefetcher.release` waits for the thread to be idle.
                    self.changed.notify_all()
                # The garbage collector may close the buffer right here, on this very thread.
                self.changed.wait(1.0)
            return 0

    def wake_reader(self) -> None:
        """Wakes the thread if it has something to do."""
        if self._room():
            self.changed.notify_all()

    def _room(self) -> int:
        free = 2 * self.stride - self.size
        if free > 0 and (free >= self.stride or not self.is_lazy) and self.end < self.limit:
            # Chunks that end where the consumer's do can be handed over without a copy.
            return min(self.stride - self.size % self.stride, self.limit - self.end)
        return max(0, self.needed - self.size)

    def put(self, chunk: Chunk) -> None:
        with self.changed:
            if self.ended:
                return
            # Waking the consumer for every element would slow the source down.
            fills = self.size < self.needed <= self.size + chunk.size
            if fills or not self.chunks or self.chunks[-1].spec != chunk.spec:
                self.changed.notify_all()
            self.chunks.append(chunk)
            self.size += chunk.size
            self.end += chunk.size
            self.first = self.first or chunk.spec
            self.last_arrival = time.monotonic()

    def finish(
        self, failure: DeferredError | None, first: ElementSpec | DeferredError | None
    ) -> None:
        with self.changed:
            if not self.ended:
                self.ended, self.failure, self.first = True, failure, self.first or first
                self.changed.notify_all()

    def close(self) -> None:
        error = errors.FailedPreconditionError("The infeed has been closed.")
        with self.changed:
            self.end = self.position
            self.chunks, self.size = collections.deque(), 0
            self.ended, self.failure = True, DeferredError(error, None)
            self.first = self.first or self.failure
            self.changed.notify_all()

    @property
    def position(self) -> int:
        return self.chunks[0].start if self.chunks else self.end

    def quiet_seconds(self, began: float) -> float:
        """Returns the seconds since the last element arrived, or since `began` if that is later."""
        return time.monotonic() - max(began, self.last_arrival)

    def leading(self, count: int) -> Iterator[Chunk]:
        """Yields the first `count` buffered elements (or all, if fewer) without removing them."""
        for chunk in self.chunks:
            if count <= 0:
                return
            yield chunk if chunk.size <= count else chunk.slice(0, count)
            count -= chunk.size

    def between(self, start: int, stop: int) -> Iterator[Chunk]:
        """Yields the buffered elements whose positions are from `start` up to `stop`."""
        for chunk in self.chunks:
            first, last = max(start - chunk.start, 0), min(stop - chunk.start, chunk.size)
            if first < last:
                yield chunk if last - first == chunk.size else chunk.slice(first, last)

    def replace(self, chunks: Sequence[Chunk]) -> None:
        """Puts consecutive `chunks` in place of the buffered elements at the same positions."""
        if chunks:
            start, stop = chunks[0].start, chunks[-1].start + chunks[-1].size
            before, after = self.between(0, start), self.between(stop, self.end)
            self.chunks = collections.deque([*before, *chunks, *after])

    def cut(self, end: int, failure: DeferredError | None) -> None:
        """Ends the data at the position `end`, and drops what has been read beyond it."""
        with self.changed:
            self.chunks = collections.deque(self.between(0, end))
            self.size, self.end = self.size - (self.end - end), end
            self.ended, self.failure = True, failure
            self.changed.notify_all()

    def pop(self, count: int) -> list[Chunk]:
        """Removes and returns the first `count` elements."""
        if not 0 <= count <= self.size:
            raise ValueError(
                f"Cannot consume {count} elements: only {self.size} have been read. "
                "Peek at them first."
            )
        popped = list(self.leading(count))
        for part in popped:
            chunk = self.chunks.popleft()
            if part.size < chunk.size:
                self.chunks.appendleft(chunk.slice(part.size, chunk.size))
        self.size -= count
        self.needed -= count
        self.wake_reader()
        return popped

    def put_back(self, chunks: Sequence[Chunk]) -> None:
        """Undoes `pop`, by inserting `chunks` at the front of the buffer."""
        self.chunks.extendleft(reversed(chunks))
        self.size += sum(chunk.size for chunk in chunks)


def fill(
    buffer: Buffer, plan: DatasetPlan, blocks: Stream, skip: int, stager: Stager, *, x64: bool
) -> None:
    """Moves elements from `blocks` to `buffer` until the blocks end or the buffer is closed."""
    with jax.enable_x64(x64):  # JAX's setting can differ by thread.
        try:
            with contextlib.closing(blocks):
                _read_blocks(buffer, blocks, skip, stager, in_memory=plan.in_memory)
        except BaseException as error:
            failure = DeferredError(error, error.__traceback__)
            buffer.finish(failure, failure)
        else:
            buffer.finish(None, buffer.first or _spec_without_elements(plan, stager))


def _read_blocks(
    buffer: Buffer, blocks: Stream, skip: int, stager: Stager, *, in_memory: bool
) -> None:
    while_open = itertools.takewhile(lambda _: not buffer.ended, blocks)
    reader = BlockReader(streams.skip(while_open, skip))
    while (room := buffer.wait_for_room()) and reader.peek():
        parts = [reader.read(room)]
        try:
            # Other sources might block, which would delay the elements already read.
            if in_memory:
                _append_joinable(parts, reader, room)
        finally:
            for chunk in stager.stage(join(parts), buffer.end):
                buffer.put(chunk)


def _append_joinable(parts: list[Block], reader: BlockReader, size: int) -> None:
    room = size - parts[0].size
    while room and (block := reader.peek()) and block.can_join(parts[0]):
        parts.append(reader.read(room))
        room -= parts[-1].size


def _spec_without_elements(plan: DatasetPlan, stager: Stager) -> ElementSpec | DeferredError:
    try:
        signature = plan.infer()
        return stager.spec(signature.tree, signature.nominal())
    except BaseException as error:
        return DeferredError(error, error.__traceback__)
