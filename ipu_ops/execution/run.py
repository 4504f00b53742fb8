"""The host state that a running program uses: stored values, infeeds and outfeeds."""

import contextlib
import dataclasses
import enum
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.devices import hosts
from ipu_ops.execution.lazy import LazyArray
from ipu_ops.precision import wide_dtype

STATE_LOCK = threading.RLock()
"""Held to read a cell, and from the donation of a cell's buffer until its new value is stored."""

RUNS_IN_FLIGHT: list[None] = []
"""Has an item for each `Run` that is entered. Threads can change it without a lock."""


class Distribution(enum.Enum):
    """How a value is laid out across the replicas.

    Attributes:
        REPLICATED: All replicas see the same value. The array is that value, and may be sharded
            over their devices.
        PER_REPLICA: Each replica holds its own value, and `array[i]` is that of replica `i`.
    """

    REPLICATED = enum.auto()
    PER_REPLICA = enum.auto()

    @classmethod
    def of(cls, *, varies: bool) -> "Distribution":
        """Returns `PER_REPLICA` if the value varies between replicas, or else `REPLICATED`."""
        return cls.PER_REPLICA if varies else cls.REPLICATED


class Stored(NamedTuple):
    """The value of a variable or of a program's result, for all replicas.

    >>> rows = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> print(Stored(rows, Distribution.PER_REPLICA).merged)
    [2. 3.]

    Attributes:
        array: A NumPy array, a JAX array or a `LazyArray`. Unless it is replicated, its first axis
            is the replica.
        origin: A weak reference to the checkpoint's array, if the value was restored and has not
            been assigned since.
        form: Identifies the devices and replicas of a JAX array that a program has stored. A
            program that needs the same form uses the array without looking at it.
    """

    array: Any
    distribution: Distribution = Distribution.REPLICATED
    origin: Any = None
    form: Hashable = None

    @property
    def per_replica(self) -> bool:
        """Whether each replica has its own whole value."""
        return self.distribution is Distribution.PER_REPLICA

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole value, without the replica axis."""
        shape = np.shape(self.array)
        return shape[1:] if self.per_replica else shape

    @property
    def copies(self) -> int | None:
        """The number of replicas if each has its own value, or `None` if all share one value."""
        return np.shape(self.array)[0] if self.per_replica else None

    @property
    def first(self) -> Any:
        """Replica 0's value. If the array spans several processes, all must read this together."""
        array = hosts.gather(self.array)
        if isinstance(array, LazyArray):
            array = np.asarray(array)
        return array if self.copies is None else array[0]

    @property
    def merged(self) -> Any:
        """A single value for all replicas.

        Per-replica floats, such as batch statistics, are averaged, and other per-replica values are
        taken from replica 0. If the array spans several processes, all must read this together.
        """
        if not (self.per_replica and jnp.issubdtype(self.array.dtype, jnp.inexact)):
            return self.first
        copies = np.asarray(hosts.gather(self.array))
        if (copies == copies[0]).all():
            return copies[0, ...]
        return np.asarray(copies.mean(0, dtype=wide_dtype(copies)), copies.dtype)


class Holder(Protocol):
    """Keeps a variable's value between runs. Hold `STATE_LOCK` to replace it."""

    stored: Stored

    def initialize(self) -> Stored:
        """Returns the current value, first computing the initial value if there is none."""


class Source(Protocol):
    """The host's end of an infeed. Nothing is consumed until `advance`."""

    def peek(self, count: int, at_least: int) -> tuple[int, list[np.ndarray]]:
        """Returns `(n, leaves)`: up to `count` next elements, stacked, without consuming them.

        It waits for `at_least` elements unless the data ends, and may return early after those.
        """

    def advance(self, count: int) -> None: ...

    def stalled(self, offset: int) -> bool:
        """Returns whether the element at `offset` from the read position is not yet produced."""

    def require(self, offset: int, *, needed: int, consumed: int) -> None:
        """Raises an input error, such as `OutOfRangeError`, if element `offset` cannot be read."""


@runtime_checkable
class _Divisible(Protocol):
    def dealt_to(self, replicas: int) -> Source:
        """Returns a source that may give zeros for the elements of other processes' replicas."""


def check_end(source: Source, offset: int) -> None:
    """Raises the input's error if that, and not the end of the data, stops it at `offset`."""
    with contextlib.suppress(errors.OutOfRangeError):
        source.require(offset, needed=offset + 1, consumed=0)


class Sink(Protocol):
    """The host's end of an outfeed."""

    def receive(self, leaves: list[np.ndarray]) -> None:
        """Receives outfeed entries, as leaves of shape `[entries, replicas, ...]`."""


@dataclasses.dataclass(frozen=True)
class _SynchronizedFeed:
    """Wraps a feed so that all processes see the same number of prefetched elements."""

    feed: Any

    def peek(self, count: int, at_least: int) -> tuple[int, list[np.ndarray]]:
        found, leaves = self.feed.peek(count, at_least)
        found = count - hosts.highest(count - found)[0]
        return found, [leaf[:found] for leaf in leaves]

    def stalled(self, offset: int) -> bool:
        return any(hosts.highest(self.feed.stalled(offset)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.feed, name)


@dataclasses.dataclass
class _LookaheadSource:
    """Wraps a source with its own read position, so that reading consumes nothing."""

    source: Source
    offset: int = 0

    def peek(self, count: int, at_least: int) -> tuple[int, list[np.ndarray]]:
        found, leaves = self.source.peek(self.offset + count, self.offset + at_least)
        return found - self.offset, [leaf[self.offset :] for leaf in leaves]

    def advance(self, count: int) -> None:
        self.offset += count

    def stalled(self, offset: int) -> bool:
        return self.source.stalled(self.offset + offset)

    def require(self, offset: int, *, needed: int, consumed: int) -> None:
        self.source.require(self.offset + offset, needed=needed, consumed=0)


@dataclasses.dataclass
class _PeekedSource:
    """Wraps a source with the `held` elements that it has shown, which it need not show again."""

    source: Source
    held: int
    leaves: list[np.ndarray]

    def peek(self, count: int, at_least: int) -> tuple[int, list[np.ndarray]]:
        if count > self.held:
            return self.source.peek(count, at_least)
        return count, [leaf[:count] for leaf in self.leaves]

    def advance(self, count: int) -> None:
        self.source.advance(count)
        self.held, self.leaves = self.held - count, [leaf[count:] for leaf in self.leaves]

    def stalled(self, offset: int) -> bool:
        return offset >= self.held and self.source.stalled(offset)

    def require(self, offset: int, *, needed: int, consumed: int) -> None:
        self.source.require(offset, needed=needed, consumed=consumed)


@dataclasses.dataclass(slots=True)
class Run:
    """One call of a program. Enter it with `with`, then read the program's variables and run.

    Attributes:
        feeds: A `Source` or a `Sink` for each feed's index.
        cells: The program's cells (variables). They get their new values after each kernel
            (compiled function), so an error leaves them as the last successful kernel left them.
        postponed: The calls that `later` has queued for `finish`, or `None` to queue nothing.
        records: Each kernel's latest record of failed checks, which is passed to its next call.
        failures: The error of a failed check, once it is raised. Later results are then dropped.
    """

    feeds: Mapping[int, Any]
    cells: Sequence[Holder] = ()
    postponed: list[Callable[[], Any]] | None = None
    records: dict[object, Any] = dataclasses.field(default_factory=dict)
    failures: list[Exception] = dataclasses.field(default_factory=list)

    def in_step(self, replicas: int) -> Self:
        """Returns a copy for a program whose `replicas` are spread over several processes.

        Its infeeds give every process the same number of elements at a time.
        """
        feeds = {
            index: _SynchronizedFeed(
                feed.dealt_to(replicas) if isinstance(feed, _Divisible) else feed
            )
            for index, feed in self.feeds.items()
        }
        return dataclasses.replace(self, feeds=feeds)

    def looking_ahead(self, infeeds: Iterable[int]) -> Self:
        """Returns a copy that reads the given infeeds without consuming their elements."""
        ahead = {index: _LookaheadSource(self.feeds[index]) for index in infeeds}
        return dataclasses.replace(self, feeds={**self.feeds, **ahead})

    def having_peeked(self, feed: int, found: int, leaves: list[np.ndarray]) -> Self:
        """Returns a copy that takes an infeed's next elements from the result of a `peek`."""
        source = _PeekedSource(self.feeds[feed], found, leaves)
        return dataclasses.replace(self, feeds={**self.feeds, feed: source})

    def later(self, fn: Callable[..., Any], *args: Any) -> None:
        """Queues `fn(*args)` for `finish`, or calls it at once if `postponed` is `None`."""
        if self.postponed is None:
            fn(*args)
        else:
            self.postponed.append(functools.partial(fn, *args))

    def finish(self) -> None:
        while self.postponed:
            self.postponed.pop(0)()

    def __enter__(self) -> Self:
        RUNS_IN_FLIGHT.append(None)
        return self

    def __exit__(self, *_: object) -> None:
        RUNS_IN_FLIGHT.pop()

    def is_alone(self) -> bool:
        """Returns whether no other thread runs a program, which could use the same buffers."""
        return len(RUNS_IN_FLIGHT) <= 1
