"""Reads a dataset, or any iterable, ahead of the device on a background thread."""

import dataclasses
import functools
import itertools
import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol, runtime_checkable

import jax
import numpy as np

from ipu_ops import errors
from ipu_ops.data import plans, sources
from ipu_ops.data.dataset import Dataset, plan_of
from ipu_ops.data.fingerprints import fingerprint, known_length
from ipu_ops.data.seeking import Selection
from ipu_ops.data.shuffling import PassKey
from ipu_ops.execution.stopwatch import Part, timed, wait_for_input
from ipu_ops.feeds import iterators, readahead
from ipu_ops.feeds.staging import Chunk, ElementSpec, Stager, stack
from ipu_ops.feeds.states import State, StateLog
from ipu_ops.feeds.trails import Preview, Trail
from ipu_ops.state.store import current_store
from ipu_ops.tracing.source_threads import source_context

_logger = logging.getLogger("ipu_ops")

_QUIET_SECONDS = 0.1  # No wait is longer, which also lets Ctrl-C through on every platform.
_JOIN_SECONDS = 1.0
_GIVE_UP_SECONDS = 1.0
_WARN_SECONDS = 30.0
_SKIP_AT_ONCE = 16
_TOO_FEW_FOR_A_THREAD = 2  # A thread would read this many ahead in any case.


@runtime_checkable
class _Queue(Protocol):
    """The part of `IPUInfeedQueue` that this module uses."""

    _dataset: Iterable[Any]

    def _reader(self, replicas: int, *, entropy: int | None) -> "Prefetcher": ...


class Prefetcher:
    """Keeps the next elements of a source ready, stacked and in the device's dtypes.

    Looking is separate from consuming, so elements that the device leaves unread are not lost.
    Errors wait at their place in the data, and are raised only by `spec` and `spec_at`.

    >>> prefetcher = Prefetcher(Dataset.range(5))
    >>> prefetcher.peek(3, prefetcher.spec)
    (3, [array([0, 1, 2], dtype=int32)])
    >>> prefetcher.advance(2)
    >>> prefetcher.peek(4, prefetcher.spec)
    (3, [array([2, 3, 4], dtype=int32)])

    Args:
        source: Only the background thread reads it, from the first call that needs an element
            and in that call's store. One or two elements in memory are read by that call itself.
        entropy: Decides the order of unseeded shuffles. `None` is like a new `iter(source)`.
        position: How many elements to skip.

    Attributes:
        key: Decides the order of a dataset's shuffles in this pass.
        waits_for_source: While false, a source that has been quiet for a second counts as ended.
        trail: The record of what has been consumed, if `track` has started one.
    """

    class StateError(ValueError):
        """Raised by `seek` if the source's iterator refuses a saved state."""

    waits_for_source = True
    trail: Trail | None = None
    _has_warned = False
    _fill: Callable[[], None] | None  # Reads the source, and is given up once it has been started.

    def __init__(
        self, source: Dataset | Iterable[Any], *, entropy: int | None = None, position: int = 0
    ) -> None:
        self.source = source
        self._log = None if isinstance(source, Dataset) else StateLog(source)
        self._declared = plan_of(source).declared if isinstance(source, Dataset) else None
        self._x64, self.stager = jax.enable_x64.value, Stager()
        self.key = _first_key(source, entropy)
        self._open(position)

    @staticmethod
    def of(source: Iterable[Any], *, entropy: int | None = None) -> "Prefetcher":
        """A new prefetcher, except that an iterator which is read only once has only one.

        Hold on to `source` while it is read, and call `release` afterwards.
        """
        make = functools.partial(Prefetcher, entropy=entropy)
        return iterators.reader_of(source, make) if iterators.is_one_shot(source) else make(source)

    @staticmethod
    def of_queue(queue: _Queue, replicas: int, *, entropy: int | None = None) -> "Prefetcher":
        """Returns an `IPUInfeedQueue`'s own prefetcher, to feed a program with `replicas`.

        `entropy` applies only if this call starts the queue. Do not `release` the result.
        """
        return queue._reader(replicas, entropy=entropy)

    @staticmethod
    def length_of(source: Any) -> int | None:
        """Returns a source's or queue's number of elements: -1 if infinite, `None` if unknown."""
        if isinstance(source, _Queue):
            source = source._dataset
        if hasattr(source, "cardinality"):  # Our datasets and TensorFlow's.
            length = int(source.cardinality())
            return None if length == -2 else length
        return -1 if isinstance(source, itertools.cycle) else known_length(source)

    def elements(self, spec: ElementSpec, label: str = "The infeed") -> "Elements":
        """Returns what a feed's `connect` must return to supply this prefetcher's elements.

        The program raises an error that starts with `label` if an element does not match `spec`.
        """
        return Elements(self, spec, label)

    def fingerprint(self) -> dict[str, Any]:
        """Returns the source's `length` and a checksum of its `content`, each `None` if unknown."""
        return fingerprint(self.source)

    @property
    def order(self) -> dict[str, int]:
        """The `entropy`, `pass` and `step` that seed a dataset's shuffles. See `reorder`."""
        (entropy,), (number,), step = self.key
        return {"entropy": entropy, "pass": number, "step": step}

    def _open(self, position: int, first: Any = None, *, is_there: bool = False) -> None:
        """Makes a buffer and its thread. `is_there` says that the source stands at `position`."""
        buffer = self._buffer = readahead.Buffer(position)
        buffer.first = first
        if isinstance(self.source, Dataset):
            plan = plan_of(self.source)
            is_there = plan.seek is not None
        else:
            assert self._log is not None
            plan = _plan_iterable(self._log, position if is_there else 0, buffer)
        # The thread does any replaying itself, so that closing can interrupt it.
        blocks = plan.read(self.key, Selection(position)) if plan.seek else plan.open(self.key)
        skip = 0 if is_there else position
        self._fill = functools.partial(
            readahead.fill, buffer, plan, blocks, skip, self.stager, x64=self._x64
        )
        self._context = source_context()
        self._thread = threading.Thread(
            target=self._context.run, args=[self._fill], name="ipu-prefetch", daemon=True
        )
        self._is_tiny = plan.in_memory and plan.length <= _TOO_FEW_FOR_A_THREAD
        if type(self.source) is list:
            self._is_tiny = len(self.source) <= _TOO_FEW_FOR_A_THREAD
        # Weak, since a held error's traceback, once raised, leads from the buffer back to `self`.
        self._stop = weakref.finalize(self, _stop, weakref.ref(buffer), weakref.ref(self._thread))

    @property
    def spec(self) -> ElementSpec:
        """The spec of a full element: as the dataset declares it, or else the first element's."""
        declared = self._declared
        if not declared or declared.has_unknown_dimension:
            first = self._first()
            if isinstance(first, readahead.HeldError):
                self._buffer.is_end_known = True
                first.throw()
            return first
        if self.stager.may_narrow(declared):
            self._first()  # Its values decide whether 64 bits are needed.
        return self.stager.spec(declared.tree, declared.nominal())

    def _first(self) -> ElementSpec | readahead.HeldError:
        buffer, began = self._buffer, time.monotonic()
        with buffer.changed:
            if buffer.first is None:
                self._request(1)
            while buffer.first is None:
                self._wait(began)
            return buffer.first

    @property
    def position(self) -> int:
        """Where a new prefetcher must start to continue with the next unconsumed element."""
        with self._buffer.changed:
            return self._buffer.position

    @property
    def state(self) -> State | None:
        """The iterator's own record of `position`, if it keeps one."""
        return self._log.at(self.position) if self._log else None

    @property
    def has_started(self) -> bool:
        return self._fill is None

    @property
    def is_one_shot(self) -> bool:
        """Whether the source is an iterator that only goes on, unless it is given a state."""
        return iterators.is_one_shot(self.source)

    @property
    def is_in_memory(self) -> bool:
        """Whether reading runs none of the user's code."""
        return isinstance(self.source, Dataset) and plan_of(self.source).in_memory

    @property
    def can_jump(self) -> bool:
        """Whether it can reach a position without reading the elements before it."""
        return isinstance(self.source, Dataset) and plan_of(self.source).seek is not None

    @property
    def is_live(self) -> bool:
        """Whether the source may run a generator or an iterator, and is no fixed collection."""
        if isinstance(self.source, Dataset):
            return plan_of(self.source).is_live
        return known_length(self.source) is None

    def limit_read_ahead(self, count: int | None) -> None:
        """After the next `count` elements, reads only those that are asked for. `None` lifts it."""
        with self._buffer.changed:
            self._buffer.stride = 0  # Until the next `peek`.
            self._buffer.horizon = sys.maxsize if count is None else self.position + count

    def track(self, origin: dict[str, Any], *, may_go_back: bool) -> None:
        """Starts a trail. Data in memory needs no checksums, since it has a fingerprint."""
        is_whole = not self.position and not self.is_in_memory
        keeps_chunks = may_go_back and self.is_one_shot
        self.trail = Trail(origin, is_whole=is_whole, keeps_chunks=keeps_chunks)

    def preview(self, count: int) -> Preview:
        """The next `count` elements, or all that are left, without consuming them."""
        self._wait_for(count - 1)
        with self._buffer.changed:
            return Preview(self._buffer.leading(count))

    def restart(self) -> bool:
        """Reads the source again from its start, and says whether it could."""
        log = self._log
        if log and log.initial and "problem" not in log.initial:
            self._restore(log, log.initial, 0)
        elif self.is_one_shot:
            return False
        else:
            self._reopen(0)
        return True

    def reorder(self, order: dict[str, int]) -> None:
        """Sets `order`. If that changes it, a dataset starts again from its first element."""
        key = PassKey((order["entropy"],), (order.get("pass", 0),), order.get("step", 0))
        is_new, self.key = key != self.key, key
        if is_new and isinstance(self.source, Dataset):
            self._halt()
            self._open(0)

    def seek(self, position: int, state: State | None = None) -> None:
        """Goes to a position in this pass, given the `state` that it had there, if any.

        An iterator without a state can go back only as far as its trail has kept elements.

        Raises:
            StateError: If the iterator refuses the state. It is then back at its start.
            FailedPreconditionError: If it cannot go back so far.
        """
        _ = self.spec  # The element at `position` may be short, or missing.
        if position == self.position:
            return
        log = self._log
        state = log.initial if log and not position else state
        if log and log.initial and state and "problem" not in state:
            self._restore(log, state, position)
        elif log and position > self.position:
            self.read_on(position)
        elif self.is_one_shot:
            self._go_back(position)
        else:
            self._reopen(position)

    def read_on(self, position: int) -> None:
        """Consumes the elements before `position`, or all that are left."""
        while self.position < position and (spec := self.spec_at(0)):
            count, _ = self.peek(min(position - self.position, _SKIP_AT_ONCE), spec)
            self.advance(count)

    def peek(
        self, count: int, spec: ElementSpec, at_least: int | None = None
    ) -> tuple[int, list[np.ndarray]]:
        """Stacks up to `count` leading elements that have `spec`, without consuming them.

        Waits until it has them all, or meets the end, an error or an element of another spec.

        Args:
            count: Also sets how far the thread reads ahead: to twice this many.
            spec: The spec that each element must have.
            at_least: Settle for this many once the source goes quiet, as it does if it is waiting
                for the device's results.

        Returns:
            The number of elements, and an array for each leaf. Do not write to them.
        """
        buffer, began = self._buffer, time.monotonic()
        with buffer.changed:
            buffer.stride, buffer.needed = count, 0
            self._request(count)
            while True:
                run = self._run(count, spec)
                size = sum(chunk.size for chunk in run)
                if size == count or size < buffer.size or self._has_ended():
                    break
                patience = _QUIET_SECONDS
                if at_least is not None and size >= at_least:
                    patience -= buffer.quiet_seconds(began)
                if patience <= 0:
                    break
                self._wait(began, patience)
        with timed(Part.INPUT):
            return stack(run, spec)

    def spec_at(self, offset: int) -> ElementSpec | None:
        """Waits for the element `offset` places ahead, and gives its spec, or `None` at the end.

        Raises the source's error instead, every time, if that comes first.
        """
        buffer = self._buffer
        with buffer.changed:
            self._wait_for(offset)
            if offset < buffer.size:
                return list(buffer.leading(offset + 1))[-1].spec
            buffer.is_end_known = buffer.ended
            if buffer.failure:
                buffer.failure.throw()
            return None

    def arrived(self, count: int, spec: ElementSpec) -> int:
        """Asks for `count` elements, and says how many leading ones with `spec` are here now."""
        with self._buffer.changed:
            self._request(count)
            return sum(chunk.size for chunk in self._run(count, spec))

    def stalled(self, offset: int) -> bool:
        """Whether no element, end or error has yet arrived `offset` places ahead. Never waits."""
        with self._buffer.changed:
            self._request(offset + 1)
            return offset >= self._buffer.size and not self._has_ended()

    def advance(self, count: int) -> None:
        """Consumes `count` elements that have been peeked."""
        with self._buffer.changed:
            chunks = self._buffer.pop(count)
        if self.trail:
            for chunk in chunks:
                self.trail.add(chunk)

    def release(self) -> None:
        """Closes it, unless its iterator may be read again. Then it rests, and loses nothing."""
        if isinstance(self.source, iterators.Borrowed):
            is_resting = self._rest()
            iterators.forget_dropped()
            if not self.source.is_dropped:
                if is_resting:
                    self._prepare_to_go_on()
                return
        self.close()

    def close(self) -> None:
        """Stops the thread and frees the elements. A source that is blocked is left behind."""
        self._halt()
        self.source, self._log = iter(()), None  # So that it can free its files and workers.

    def _halt(self) -> None:
        self._buffer.close()
        self._stop()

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
            self._open(position, first, is_there=True)

    def _reopen(self, position: int) -> None:
        first = self._buffer.first
        self._halt()
        self._log = self._log and StateLog(self.source)
        self._open(position, first)

    def _go_back(self, position: int) -> None:
        chunks = self.trail.take_back(position) if self.trail else None
        if chunks is None:
            raise errors.FailedPreconditionError(
                f"The input must go back to batch {position}, but it is an iterator that has "
                f"reached batch {self.position}. Return a new iterator from `input_fn`, or set "
                "`resume_input=False` to go on without the batches in between."
            )
        with self._buffer.changed:
            self._buffer.put_back(chunks)

    def _rest(self) -> bool:
        """Stops reading ahead, and says whether the thread has left the source."""
        buffer = self._buffer
        with buffer.changed:
            buffer.stride = buffer.needed = 0
            return buffer.changed.wait_for(
                lambda: buffer.ended or buffer.reading_since is None, _JOIN_SECONDS
            )

    def _prepare_to_go_on(self) -> None:
        """Winds the iterator back if it has a state, and gets past an end that is used up."""
        old, log, state = self._buffer, self._log, self.state
        if log and state and "problem" not in state and old.size:
            self._restore(log, state, self.position)
        elif old.is_end_known or (old.ended and not old.size and not old.failure):
            chunks, end = list(old.chunks), old.end
            self._halt()
            self._open(end, old.first if end else None, is_there=True)
            self._buffer.put_back(chunks)
        elif old.failure:  # Its frames would keep the iterator alive.
            traceback.clear_frames(old.failure.traceback)

    def _wait_for(self, offset: int) -> None:
        began = time.monotonic()
        with self._buffer.changed:
            while self.stalled(offset):
                self._wait(began)

    def _wait(self, began: float, seconds: float = _QUIET_SECONDS) -> None:
        """A source that is stuck cannot be told from a slow one, so a long wait is only logged."""
        wait_for_input(self._buffer.changed, seconds)
        if not self._has_warned and self._buffer.quiet_seconds(began) >= _WARN_SECONDS:
            self._has_warned = True
            _logger.warning(
                "Still waiting for input: the source has given nothing for %g seconds. If it is "
                "waiting for the program's results, they will never come. It must first supply a "
                "whole iteration of the outermost loop, for all replicas.",
                _WARN_SECONDS,
            )

    def _has_ended(self) -> bool:
        since = self._buffer.reading_since
        if self._buffer.ended or self.waits_for_source or since is None:
            return self._buffer.ended
        return time.monotonic() - since >= _GIVE_UP_SECONDS

    def _request(self, count: int) -> None:
        buffer = self._buffer
        buffer.needed = max(buffer.needed, count)
        buffer.changed.notify_all()
        if self._fill is None or buffer.ended:
            return
        fill, self._fill = self._fill, None
        if self._is_tiny:  # Starting a thread would take longer than reading it all.
            buffer.needed = sys.maxsize
            fill()
        else:
            self._context.run(current_store().__enter__)
            self._thread.start()

    def _run(self, count: int, spec: ElementSpec) -> list[Chunk]:
        return list(itertools.takewhile(lambda c: c.spec == spec, self._buffer.leading(count)))


@dataclasses.dataclass(frozen=True)
class Elements:
    """The `Source` of a prefetcher's elements, for as long as they have one spec."""

    prefetcher: Prefetcher
    spec: ElementSpec
    label: str = "The infeed"

    def peek(self, count: int, at_least: int) -> tuple[int, list[np.ndarray]]:
        return self.prefetcher.peek(count, self.spec, at_least)

    def advance(self, count: int) -> None:
        self.prefetcher.advance(count)

    def stalled(self, offset: int) -> bool:
        return self.prefetcher.stalled(offset)

    def require(self, offset: int, *, needed: int, consumed: int) -> None:
        found = self.prefetcher.spec_at(offset)
        if found is None:
            raise errors.OutOfRangeError(
                f"{self.label} ran out: the program needs {needed} elements, and "
                f"{consumed + offset} were available. Repeat the dataset, run fewer iterations, or "
                "read the queue's `initializer` to start it again."
            )
        if found != self.spec:
            raise ValueError(
                f"{self.label} needs elements of one static shape and dtype, {self.spec}, but met "
                f"{found}. {_remedy(self.spec, found, self.prefetcher.stager.advice)}"
            )


def _remedy(expected: ElementSpec, found: ElementSpec, widening: str) -> str:
    if found.tree != expected.tree:
        return "Give every element the same structure."
    if [x.dtype for x in found.leaves] != [x.dtype for x in expected.leaves]:
        return widening or "Cast each element, or give `from_generator` its `output_types`."
    return "If that is a short last batch, use `batch(..., drop_remainder=True)`."


def _first_key(source: object, entropy: int | None) -> PassKey:
    if entropy is None and isinstance(source, Dataset):
        return plan_of(source).new_pass()
    return PassKey((entropy or 0,), (0,))


def _plan_iterable(log: StateLog, position: int, buffer: readahead.Buffer) -> plans.DatasetPlan:
    def refuse() -> NoReturn:  # Looking again would iterate the source twice.
        raise plans.no_signature()

    def consumed() -> int:
        with buffer.changed:
            return buffer.position

    return sources.from_iterable(lambda: log.read(position, consumed)).replace(infer=refuse)


def _stop(
    buffer_ref: weakref.ref[readahead.Buffer], thread_ref: weakref.ref[threading.Thread]
) -> None:
    if buffer := buffer_ref():
        buffer.close()
    thread = thread_ref()
    if thread and thread.is_alive() and thread is not threading.current_thread():
        thread.join(_JOIN_SECONDS)
