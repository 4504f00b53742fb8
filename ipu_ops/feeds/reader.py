"""Reads a dataset, or any iterable, ahead of the device on a background thread."""

import dataclasses
import itertools
import logging
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np

from ipu_ops import errors
from ipu_ops.data import plans, sources
from ipu_ops.data.dataset import Dataset, plan_of
from ipu_ops.data.shuffling import PassKey
from ipu_ops.devices import hosts
from ipu_ops.execution.stopwatch import Part, timed, wait_for_input
from ipu_ops.feeds import readahead
from ipu_ops.feeds.block_source import BlockSource, plan_blocks
from ipu_ops.feeds.history import InputHistory
from ipu_ops.feeds.sharing import Share
from ipu_ops.feeds.staging import Chunk, ElementSpec, Stager, stack
from ipu_ops.feeds.states import StateLog
from ipu_ops.state.store import current_store
from ipu_ops.tracing.host import source_context

_logger = logging.getLogger("ipu_ops")

_QUIET_SECONDS = 0.1  # The longest single wait, so that Ctrl-C works on every platform.
JOIN_SECONDS = 1.0
_GIVE_UP_SECONDS = 1.0
_WARN_SECONDS = 30.0
_MAX_LENGTH_WITHOUT_THREAD = 2  # A thread would read this many ahead anyway.
# Elements in memory that are taken a few at a time are read in bulk, up to this count and size.
_FEW, _BULK, _BULK_BYTES = 8, 32, 2**19


class BackgroundReader:
    """The base class of `Prefetcher`: reads input on a thread, and hands out the elements."""

    waits_for_source = True
    history: InputHistory | None = None
    on_consumed: Callable[[list[Chunk]], None] | None = None
    _has_warned = False
    _fill: Callable[[], None] | None  # The thread's function, until it has been started.
    _share: Share | None  # In a job of several processes, if they can divide the work.

    def __init__(
        self, source: Dataset | Iterable[Any], *, entropy: int | None = None, position: int = 0
    ) -> None:
        plan = plan_of(source) if isinstance(source, Dataset) else None
        self.source, self._log = source, None if plan else StateLog(source)
        self.is_in_memory = bool(plan and plan.in_memory)
        self.can_seek = bool(plan and plan.can_skip)
        self._key = plan.new_pass() if plan and entropy is None else PassKey((entropy or 0,), (0,))
        self._declared = plan.declared if plan else None
        self._x64, self.stager = jax.enable_x64.value, Stager()
        self._open(position)

    @property
    def spec(self) -> ElementSpec:
        """An element's shapes and dtypes: as declared if fully known, else the first element's."""
        declared = self._declared
        if not declared or declared.has_unknown_dimension:
            first = self._first()
            if isinstance(first, readahead.DeferredError):
                self._buffer.is_end_known = True
                first.throw()
            return first
        if self.stager.may_narrow(declared):
            self._first()  # The first element's values decide whether 64 bits are needed.
        return self.stager.spec(declared.tree, declared.nominal())

    @property
    def position(self) -> int:
        """The index in the source of the next element to be consumed."""
        with self._buffer.changed:
            return self._buffer.position

    @property
    def has_started(self) -> bool:
        return self._fill is None

    def elements(self, spec: ElementSpec, label: str = "The infeed") -> "Elements":
        """Returns an `Elements`, through which a running program reads from this reader.

        The program raises an error that starts with `label` if an element does not match `spec`.
        """
        return Elements(self, spec, label)

    def share(self, replicas: int) -> None:
        """Has each process of a job decode only its own replicas' elements, if the source allows.

        The next element is replica 0's. From now on, all processes must make the same calls.
        """
        if self._share and not self._share.turns and not replicas % hosts.count():
            self._wait_for(0)
            if not self._share.begin(replicas):
                self._share = None

    def limit_read_ahead(self, count: int | None) -> None:
        """Stops reading ahead after the next `count` elements. `None` removes the limit."""
        with self._buffer.changed:
            self._buffer.stride = 0  # Until the next `peek`.
            self._buffer.limit = sys.maxsize if count is None else self.position + count

    def peek(
        self, count: int, spec: ElementSpec, at_least: int | None = None, *, replicas: int = 1
    ) -> tuple[int, list[np.ndarray]]:
        """Stacks up to `count` next elements that match `spec`, without consuming them.

        It waits until it has them all, or reaches the end, an error or an element of another spec.

        Args:
            count: The most to return. The thread then reads up to twice this many ahead, or more
                if they are small and in memory.
            spec: The spec that each element must have.
            at_least: If the source pauses, stop waiting once this many elements are ready. A source
                may pause because it is waiting for the device's results.
            replicas: How many replicas the elements are dealt out to. After `share`, those of other
                processes' replicas may be zeros.

        Returns:
            The number of elements, and an array for each leaf. Do not write to the arrays.
        """
        with self._buffer.changed:
            stride = _stride(count, spec) if self.is_in_memory and not self._share else count
            self._buffer.stride, self._buffer.is_lazy, self._buffer.needed = (
                stride,
                stride > count,
                0,
            )
        count = self._agree(count, at_least, replicas=replicas)
        chunks = self._wait_for_some(count, at_least, spec)
        with timed(Part.INPUT):
            return stack(chunks, spec)

    def spec_at(self, offset: int) -> ElementSpec | None:
        """Waits for the element `offset` places ahead, and returns its spec, or `None` at the end.

        If the source raised an error before that element, every call raises that error.
        """
        self._agree(offset + 1)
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
        """Starts reading `count` elements, and returns how many matching `spec` are ready now."""
        self._agree(count)
        with self._buffer.changed:
            self._request(count)
            return sum(chunk.size for chunk in self._leading(count, spec))

    def stalled(self, offset: int) -> bool:
        """Whether getting the element `offset` places ahead would mean waiting for the source."""
        with self._buffer.changed:
            self._request(offset + 1)
            return offset >= self._buffer.size and not self._has_ended()

    def advance(self, count: int) -> None:
        """Consumes `count` elements that `peek` has returned."""
        if self.history and self._share and self._share.turns:
            self.history.totals = None  # No process sees all the elements.
            self._agree(min(count, self.history.missing_from_head), replicas=1)
        with self._buffer.changed:
            chunks = self._buffer.pop(count)
        if self.history:
            for chunk in chunks:
                self.history.add(chunk)
        if self.on_consumed:
            self.on_consumed(chunks)

    def close(self) -> None:
        """Stops the thread and frees the buffer. A thread stuck in user code is left behind."""
        self._halt()
        self.source, self._log = iter(()), None  # So the source can free its files and workers.

    def _open(self, position: int, first: Any = None, *, is_positioned: bool = False) -> None:
        """Prepares to read from `position`. `is_positioned` says the source is already there."""
        buffer = self._buffer = readahead.Buffer(position)
        buffer.first, self._share = first, None
        if isinstance(self.source, Dataset):
            plan = plan_of(self.source)
            is_positioned = plan.can_skip
            if hosts.count() > 1 and (plan.deferred or plan.in_memory):
                self._share, is_positioned = Share(buffer, self.stager), True
        else:
            assert self._log is not None
            plan = _plan_iterable(self._log, position if is_positioned else 0, buffer)
        if self._share:
            blocks = self._share.read(plan.split(), self._key, position)
        else:  # The thread skips the earlier elements, so that `close` can interrupt the skipping.
            blocks = plan.read_from(self._key, position if plan.can_skip else 0)
        skip = 0 if is_positioned else position
        self._fill = partial(readahead.fill, buffer, plan, blocks, skip, self.stager, x64=self._x64)
        self._context = source_context()
        self._thread = threading.Thread(
            target=self._context.run, args=[self._fill], name="ipu-prefetch", daemon=True
        )
        self._is_tiny = plan.in_memory and plan.length <= _MAX_LENGTH_WITHOUT_THREAD
        if type(self.source) is list:
            self._is_tiny = len(self.source) <= _MAX_LENGTH_WITHOUT_THREAD
        # Weak references, since a deferred error's traceback leads from the buffer back to `self`.
        self._stop = weakref.finalize(self, _stop, weakref.ref(buffer), weakref.ref(self._thread))

    def _halt(self) -> None:
        self._buffer.close()
        self._stop()

    def _first(self) -> ElementSpec | readahead.DeferredError:
        buffer, began = self._buffer, time.monotonic()
        with buffer.changed:
            if buffer.first is None:
                self._request(1)
            while buffer.first is None:
                self._wait(began)
            return buffer.first

    def _agree(
        self, count: int, at_least: int | None = None, *, replicas: int | None = None
    ) -> int:
        """After `share`, learns about the next `count` elements from the other processes.

        It gets their shapes, and if `replicas` is given the values that `peek` needs. Returns
        `count`, or fewer if the source pauses after `at_least`.
        """
        if not (share := self._share) or not share.turns:
            return count
        needed = count
        while share.known(needed) < needed:
            self._wait_for_some(count, at_least)
            with timed(Part.INPUT):
                share.agree()
            needed = count if at_least is None else at_least
        if replicas:
            with timed(Part.INPUT):
                share.fetch(count, replicas)
        return share.known(count)

    def _wait_for_some(
        self, count: int, at_least: int | None, spec: ElementSpec | None = None
    ) -> list[Chunk]:
        """Waits as `peek` does, and returns the chunks. A `spec` of `None` matches any element."""
        buffer, began = self._buffer, time.monotonic()
        with buffer.changed:
            self._request(count)
            while True:
                chunks = self._leading(count, spec) if spec else list(buffer.leading(count))
                size = sum(chunk.size for chunk in chunks)
                if size == count or size < buffer.size or self._has_ended():
                    return chunks
                timeout = _QUIET_SECONDS
                if at_least is not None and size >= at_least:
                    timeout -= buffer.quiet_seconds(began)
                if timeout <= 0:
                    return chunks
                self._wait(began, timeout)

    def _wait_for(self, offset: int) -> None:
        began = time.monotonic()
        with self._buffer.changed:
            while self.stalled(offset):
                self._wait(began)

    def _wait(self, began: float, seconds: float = _QUIET_SECONDS) -> None:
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
        buffer.wake_reader()
        if self._fill is None or buffer.ended:
            return
        fill, self._fill = self._fill, None
        if self._is_tiny:  # Starting a thread would take longer than reading it all.
            buffer.needed = sys.maxsize
            fill()
        else:
            self._context.run(current_store().__enter__)
            self._thread.start()

    def _leading(self, count: int, spec: ElementSpec) -> list[Chunk]:
        return list(itertools.takewhile(lambda c: c.spec == spec, self._buffer.leading(count)))


@dataclasses.dataclass(frozen=True)
class Elements:
    """Supplies a running program with a reader's elements, which must all match `spec`."""

    reader: BackgroundReader
    spec: ElementSpec
    label: str
    replicas: int = 1

    def dealt_to(self, replicas: int) -> "Elements":
        self.reader.share(replicas)
        return dataclasses.replace(self, replicas=replicas)

    def peek(self, count: int, at_least: int) -> tuple[int, list[np.ndarray]]:
        return self.reader.peek(count, self.spec, at_least, replicas=self.replicas)

    def advance(self, count: int) -> None:
        self.reader.advance(count)

    def stalled(self, offset: int) -> bool:
        return self.reader.stalled(offset)

    def require(self, offset: int, *, needed: int, consumed: int) -> None:
        found = self.reader.spec_at(offset)
        if found is None:
            raise errors.OutOfRangeError(
                f"{self.label} ran out: the program needs {needed} elements, and "
                f"{consumed + offset} were available. Repeat the dataset, run fewer iterations, or "
                "use the queue's `initializer` to start it again."
            )
        if found != self.spec:
            raise ValueError(
                f"{self.label} needs elements of one static shape and dtype, {self.spec}, but met "
                f"{found}. {_advice(self.spec, found, self.reader.stager.advice)}"
            )


def _advice(expected: ElementSpec, found: ElementSpec, widening: str) -> str:
    if found.tree != expected.tree:
        return "Give every element the same structure."
    if [x.dtype for x in found.leaves] != [x.dtype for x in expected.leaves]:
        return widening or "Cast each element, or give `from_generator` its `output_types`."
    return "If that is a short last batch, use `batch(..., drop_remainder=True)`."


def _stride(count: int, spec: ElementSpec) -> int:
    """Returns a multiple of `count` elements that is worth waking the thread for."""
    if not 0 < count <= _FEW:
        return count
    nbytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spec.leaves)
    return count * max(1, min(_BULK, _BULK_BYTES // max(nbytes, 1)) // count)


def _plan_iterable(log: StateLog, position: int, buffer: readahead.Buffer) -> plans.DatasetPlan:
    def refuse() -> NoReturn:  # Inferring the signature would iterate the source twice.
        raise plans.no_signature()

    def consumed() -> int:
        with buffer.changed:
            return buffer.position

    if isinstance(log.source, BlockSource):
        return plan_blocks(log.source, consumed)
    return sources.from_iterable(lambda: log.read(position, consumed)).replace(infer=refuse)


def _stop(
    buffer_ref: weakref.ref[readahead.Buffer], thread_ref: weakref.ref[threading.Thread]
) -> None:
    if buffer := buffer_ref():
        buffer.close()
    thread = thread_ref()
    if thread and thread.is_alive() and thread is not threading.current_thread():
        thread.join(JOIN_SECONDS)
