"""`Prefetcher`: reads input ahead of the device, and can return to a saved position in it."""

import functools
import itertools
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from ipu_ops import errors
from ipu_ops.data.dataset import Dataset, plan_of
from ipu_ops.data.fingerprints import fingerprint, known_length
from ipu_ops.data.shuffling import PassKey
from ipu_ops.feeds import iterators
from ipu_ops.feeds.block_source import BlockSource
from ipu_ops.feeds.history import InputHistory, Preview
from ipu_ops.feeds.reader import JOIN_SECONDS, BackgroundReader
from ipu_ops.feeds.states import State, StateLog

_SKIP_AT_ONCE = 16


class PrefetchingQueue:
    """The base class of `IPUInfeedQueue`. It declares the members that `Prefetcher` uses."""

    _dataset: Iterable[Any]
    _reader: Callable[..., "Prefetcher"]


class Prefetcher(BackgroundReader):
    """Reads a dataset or iterable on a background thread, and stacks its elements for a device.

    `peek` returns elements and `advance` consumes them, so none is lost if a program stops early.
    To feed a program, return `elements(spec)` from the `connect` of the feed given to `dequeue`. To
    resume from a checkpoint, save `order`, `position` and `state`, then `reorder` and `seek`. The
    source's errors are raised in data order, and only by `spec` and `spec_at`.

    >>> prefetcher = Prefetcher(Dataset.range(5))
    >>> prefetcher.peek(3, prefetcher.spec)
    (3, [array([0, 1, 2], dtype=int32)])
    >>> prefetcher.advance(2)
    >>> prefetcher.peek(4, prefetcher.spec)
    (3, [array([2, 3, 4], dtype=int32)])

    Args:
        source: A `Dataset` or iterable. Reading starts at the first call that needs an element,
            and sees the same variables as that call.
        entropy: Seeds the shuffles that have no seed. `None` gives a new order, as `iter` does.
        position: How many elements to skip.

    Attributes:
        waits_for_source: While false, a source that yields nothing for a second counts as ended.
        history: The record of consumed elements, once `start_history` has been called.
        on_consumed: If set, `advance` calls it with the chunks of elements that it has removed.
        is_in_memory: Whether reading runs none of the user's code.
        can_seek: Whether `seek` can reach a position without reading the elements before it.
    """

    class StateError(ValueError):
        """Raised by `seek` if the `set_state` method of the source's iterator fails."""

    @staticmethod
    def of(source: Iterable[Any], *, entropy: int | None = None) -> "Prefetcher":
        """Returns a prefetcher of `source`. All calls with the same iterator share one.

        Keep a reference to `source` while reading, and call `release` afterwards.
        """
        make = functools.partial(Prefetcher, entropy=entropy)
        return iterators.reader_of(source, make) if iterators.is_one_shot(source) else make(source)

    @staticmethod
    def of_queue(
        queue: PrefetchingQueue, replicas: int, *, entropy: int | None = None
    ) -> "Prefetcher":
        """Returns an `IPUInfeedQueue`'s own prefetcher, for a program with `replicas` replicas.

        `entropy` seeds shuffles, unless the queue has already started. Do not `release` the result.
        """
        return queue._reader(replicas, entropy=entropy)

    @staticmethod
    def length_of(source: Any) -> int | None:
        """Counts the elements of an iterable or infeed queue: -1 if infinite, `None` if unknown."""
        if isinstance(source, PrefetchingQueue):
            source = source._dataset
        if hasattr(source, "cardinality"):  # Our datasets and TensorFlow's.
            length = int(source.cardinality())
            return None if length == -2 else length
        return -1 if isinstance(source, itertools.cycle) else known_length(source)

    def fingerprint(self) -> dict[str, Any]:
        """Returns `{"length": ..., "content": checksum}` of the data, with `None` if unknown."""
        return fingerprint(self.source)

    @property
    def order(self) -> dict[str, int]:
        """The seeds that decide the dataset's shuffle order, as a dict that `reorder` accepts."""
        (entropy,), (number,), step = self._key
        return {"entropy": entropy, "pass": number, "step": step}

    @property
    def state(self) -> State | None:
        """The source iterator's `get_state()` at `position` as JSON; `None` without that method."""
        return self._log.at(self.position) if self._log else None

    @property
    def is_one_shot(self) -> bool:
        """Whether the source is an iterator, which cannot restart unless it has `set_state`."""
        return iterators.is_one_shot(self.source)

    @property
    def is_live(self) -> bool:
        """Whether the elements may come from a generator or iterator, not a fixed collection."""
        if isinstance(self.source, Dataset):
            return plan_of(self.source).is_live
        if isinstance(self.source, BlockSource):
            return self.source.is_live
        return known_length(self.source) is None

    def start_history(self, origin: dict[str, Any], *, may_rewind: bool) -> None:
        """Starts a `history` of the source's initial seeds `origin` and of element checksums.

        If `may_rewind`, an iterator's recent elements are stored too, so that `seek` can go back.
        """
        # Data in memory needs no checksums, since its fingerprint covers its content.
        has_checksums = not self.position and not self.is_in_memory
        keeps_chunks = may_rewind and self.is_one_shot
        self.history = InputHistory(origin, has_checksums=has_checksums, keeps_chunks=keeps_chunks)

    def preview(self, count: int) -> Preview:
        """Returns checksums of the next `count` elements (or all that remain), consuming none."""
        self._agree(count, replicas=1)
        self._wait_for(count - 1)
        with self._buffer.changed:
            return Preview(self._buffer.leading(count))

    def restart(self) -> bool:
        """Goes back to the start of the source, and returns whether that was possible."""
        log = self._log
        if log and log.initial and "problem" not in log.initial:
            self._restore(log, log.initial, 0)
        elif self.is_one_shot:
            return False
        else:
            self._reopen(0)
        return True

    def reorder(self, order: dict[str, int]) -> None:
        """Sets the shuffle seeds to a saved `order`. If they change, a `Dataset` restarts."""
        key = PassKey((order["entropy"],), (order.get("pass", 0),), order.get("step", 0))
        is_new, self._key = key != self._key, key
        if is_new and isinstance(self.source, Dataset):
            self._halt()
            self._open(0)

    def seek(self, position: int, state: State | None = None) -> None:
        """Makes `position` the index of the next element.

        `state` is the value that `self.state` had at that position. An iterator without a state can
        go back only over recent elements stored in `history`.

        Raises:
            StateError: If the iterator's `set_state` fails. The iterator is then back at its start.
            FailedPreconditionError: If the iterator cannot go back as far as `position`.
        """
        _ = self.spec  # The element at `position` may be short, or missing.
        if position == self.position:
            return
        log = self._log
        state = log.initial if log and not position else state
        if log and log.initial and state and "problem" not in state:
            self._restore(log, state, position)
        elif log and position > self.position:
            self.skip_to(position)
        elif self.is_one_shot:
            self._rewind(position)
        else:
            self._reopen(position)

    def skip_to(self, position: int) -> None:
        """Discards elements until the next has the index `position`, or until the data ends."""
        while self.position < position and (spec := self.spec_at(0)):
            count, _ = self.peek(min(position - self.position, _SKIP_AT_ONCE), spec)
            self.advance(count)

    def release(self) -> None:
        """Closes the prefetcher, or only pauses it if the user still holds its source iterator."""
        if isinstance(self.source, iterators.WeakIterator):
            is_paused = self._pause()
            iterators.forget_dropped()
            if not self.source.is_dropped:
                if is_paused:
                    self._prepare_for_reuse()
                return
        self.close()

    def _restore(self, log: StateLog, state: State, position: int) -> None:
        first = self._buffer.first
        self._halt()
        try:
            log.restore(state, position)
        except Exception as error:
            assert log.initial is not None
            position = 0
            log.restore(log.initial, position)
            raise self.StateError(repr(error)) from error
        finally:
            self._open(position, first, is_positioned=True)

    def _reopen(self, position: int) -> None:
        first = self._buffer.first
        self._halt()
        self._log = self._log and StateLog(self.source)
        self._open(position, first)

    def _rewind(self, position: int) -> None:
        chunks = self.history.take_back(position) if self.history else None
        if chunks is None:
            raise errors.FailedPreconditionError(
                f"The input must go back to batch {position}, but it is an iterator that has "
                f"reached batch {self.position}. Return a new iterator from `input_fn`, or set "
                "`resume_input=False` to go on without the batches in between."
            )
        with self._buffer.changed:
            self._buffer.put_back(chunks)

    def _pause(self) -> bool:
        """Stops reading ahead, and returns whether the background thread became idle in time."""
        buffer = self._buffer
        with buffer.changed:
            buffer.stride = buffer.needed = 0
            return buffer.changed.wait_for(
                lambda: buffer.ended or buffer.reading_since is None, JOIN_SECONDS
            )

    def _prepare_for_reuse(self) -> None:
        """Readies a paused prefetcher for its next user.

        An iterator with `set_state` is moved back to the first unconsumed element. Any other
        iterator that has ended will be tried again, in case it has new elements.
        """
        old, log, state = self._buffer, self._log, self.state
        if log and state and "problem" not in state and old.size:
            self._restore(log, state, self.position)
        elif old.is_end_known or (old.ended and not old.size and not old.failure):
            chunks, end = list(old.chunks), old.end
            self._halt()
            self._open(end, old.first if end else None, is_positioned=True)
            self._buffer.put_back(chunks)
        elif old.failure:  # The traceback's frames would keep the iterator alive.
            traceback.clear_frames(old.failure.traceback)
