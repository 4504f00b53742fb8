"""The buffer between a prefetcher and its thread, and the work that the thread does."""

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
class HeldError:
    """An error that waits until the reader gets to it."""

    error: BaseException
    traceback: TracebackType | None

    def throw(self) -> NoReturn:
        raise self.error.with_traceback(self.traceback)  # Or each raise would lengthen it.


class Buffer:
    """The chunks that have been read but not consumed. Hold `changed` to use any of it.

    Attributes:
        size: How many elements the chunks hold.
        end: The position of the next element that the thread will read.
        stride: How many elements the consumer takes at a time.
        horizon: The position from which an element is read only once it is needed.
        needed: How many elements the consumer is waiting to see.
        reading_since: When the thread last turned to the source, or `None` while it rests.
        first: The spec of the first element, or else of the one that is missing, or why not.
        ended: Whether nothing more will arrive. If so, `failure` may say why.
        is_end_known: Whether the consumer has met that end or failure.
    """

    def __init__(self, position: int) -> None:
        self.changed = threading.Condition()
        self.chunks: collections.deque[Chunk] = collections.deque()
        self.size = 0
        self.end = position
        self.stride = 0
        self.horizon = sys.maxsize
        self.needed = 0
        self.last_arrival = 0.0
        self.reading_since: float | None = None
        self.first: ElementSpec | HeldError | None = None
        self.ended = self.is_end_known = False
        self.failure: HeldError | None = None

    def wait_for_room(self) -> int:
        """Returns how many elements to read next, or 0 once the buffer is closed."""
        with self.changed:
            while not self.ended:
                self.reading_since = time.monotonic()
                if self.size < 2 * self.stride and self.end < self.horizon:
                    # Chunks that end where the consumer's do can be handed over without a copy.
                    return min(self.stride - self.size % self.stride, self.horizon - self.end)
                if self.size < self.needed:
                    return self.needed - self.size
                self.reading_since = None
                if not self.stride:  # `Prefetcher.release` waits for the thread to rest.
                    self.changed.notify_all()
                # The garbage collector may close the buffer right here, on this very thread.
                self.changed.wait(1.0)
            return 0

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

    def finish(self, failure: HeldError | None, first: ElementSpec | HeldError | None) -> None:
        with self.changed:
            if not self.ended:
                self.ended, self.failure, self.first = True, failure, self.first or first
                self.changed.notify_all()

    def close(self) -> None:
        error = errors.FailedPreconditionError("The infeed has been closed.")
        with self.changed:
            self.end = self.position
            self.chunks, self.size = collections.deque(), 0
            self.ended, self.failure = True, HeldError(error, None)
            self.first = self.first or self.failure
            self.changed.notify_all()

    @property
    def position(self) -> int:
        return self.chunks[0].start if self.chunks else self.end

    def quiet_seconds(self, began: float) -> float:
        """How long a wait that started at `began` has gone without a new element."""
        return time.monotonic() - max(began, self.last_arrival)

    def leading(self, count: int) -> Iterator[Chunk]:
        """Yields the first `count` elements, or as many as there are."""
        for chunk in self.chunks:
            if count <= 0:
                return
            yield chunk if chunk.size <= count else chunk.slice(0, count)
            count -= chunk.size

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
        self.changed.notify_all()
        return popped

    def put_back(self, chunks: Sequence[Chunk]) -> None:
        """Undoes the `pop` of these chunks."""
        self.chunks.extendleft(reversed(chunks))
        self.size += sum(chunk.size for chunk in chunks)


def fill(
    buffer: Buffer, plan: DatasetPlan, blocks: Stream, skip: int, stager: Stager, *, x64: bool
) -> None:
    """The whole life of the thread. `x64` is passed since JAX's settings can be per thread."""
    with jax.enable_x64(x64):
        try:
            with contextlib.closing(blocks):
                _pump(buffer, blocks, skip, stager, in_memory=plan.in_memory)
        except BaseException as error:
            failure = HeldError(error, error.__traceback__)
            buffer.finish(failure, failure)
        else:
            buffer.finish(None, buffer.first or _spec_without_elements(plan, stager))


def _pump(buffer: Buffer, blocks: Stream, skip: int, stager: Stager, *, in_memory: bool) -> None:
    while_open = itertools.takewhile(lambda _: not buffer.ended, blocks)
    reader = BlockReader(streams.skip(while_open, skip))
    while (room := buffer.wait_for_room()) and reader.peek():
        run = [reader.read(room)]
        try:
            # Any other source might block, and must not hold back what it has already given.
            if in_memory:
                _extend(run, reader, room)
        finally:
            for chunk in stager.stage(join(run), buffer.end):
                buffer.put(chunk)


def _extend(run: list[Block], reader: BlockReader, size: int) -> None:
    """Adds the next blocks, such as those of the next epoch, that one gather can also cover."""
    room = size - run[0].size
    while room and (block := reader.peek()) and block.can_join(run[0]):
        run.append(reader.read(room))
        room -= run[-1].size


def _spec_without_elements(plan: DatasetPlan, stager: Stager) -> ElementSpec | HeldError:
    try:
        signature = plan.infer()
        return stager.spec(signature.tree, signature.nominal())
    except BaseException as error:
        return HeldError(error, error.__traceback__)
