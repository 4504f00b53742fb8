"""`DatasetPlan`, the internal form of a `Dataset`."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ipu_ops import errors
from ipu_ops.data import seeking, streams
from ipu_ops.data.elements import Nest, Signature
from ipu_ops.data.seeking import Seek, Selection
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream, Transform
from ipu_ops.devices import hosts

Length = float
"""A number of elements: an `int`, `math.inf`, or `UNKNOWN` (NaN, so that it propagates)."""

UNKNOWN = math.nan


@dataclasses.dataclass(frozen=True)
class DatasetPlan:
    """How to read a dataset, and what is known about it before reading.

    A pass is one iteration over the dataset. It yields a stream (generator) of `Block`s.

    Attributes:
        open: Returns the stream of one pass.
        declared: The elements' structure, shapes and dtypes, if known without running user code.
        infer: Returns that structure, shapes and dtypes, running the user's code if necessary.
        in_memory: Whether reading runs none of the user's code, and so never blocks.
        is_live: Whether reading may run a user's generator, whose output can vary with time.
        pass_counters: Counts passes for each `shuffle` that reshuffles. Derived plans share them.
        seek: Yields the elements at given positions without computing the others, if possible.
        caches_shuffle: Whether a `cache` follows a shuffle, and so repeats the first pass's order.
        recipe: The source arrays and the transformations' arguments, to checksum the dataset.
        deferred: The same dataset with its parsing and mapping put last, if it has any to put off.
    """

    open: Callable[[PassKey], Stream]
    length: Length
    declared: Signature | None
    infer: Callable[[], Signature]
    in_memory: bool = False
    is_live: bool = False
    pass_counters: frozenset[Iterator[int]] = frozenset()
    seek: Seek | None = None
    caches_shuffle: bool = False
    recipe: tuple[Any, ...] = ()
    deferred: "Deferred | None" = None

    def new_pass(self) -> PassKey:
        """Returns the shuffle seeds for the next iteration over the dataset, and counts it."""
        return PassKey((hosts.entropy(),), (max(map(next, self.pass_counters), default=0),))

    def read(self, key: PassKey, wanted: Selection) -> Stream:
        """Yields blocks of only the elements at the positions `wanted`. `self.seek` must be set."""
        assert self.seek is not None
        wanted = wanted.within(0, self.length)
        return self.seek(key, wanted) if wanted.start else self.open(key)

    @property
    def can_skip(self) -> bool:
        """Whether `read_from` reaches a position without running the user's code on the way."""
        return self.split().can_skip

    def read_from(self, key: PassKey, start: int) -> Stream:
        """Yields the elements from the position `start` on, in the cheapest way that is exact."""
        if self.seek:
            return self.read(key, Selection(start))
        if start and self.deferred and self.deferred.can_skip:
            return pipe(self.deferred.raw.read_from(key, start), self.deferred.decode)
        return pipe(self.open(key), lambda blocks: streams.skip(blocks, start))

    def seek_through(self, transformation: Callable[..., Stream], *args: Any) -> Seek | None:
        """Returns a `seek` for the output of `transformation`, or `None` if this plan has none."""
        return self.seek and functools.partial(transformation, self.read, *args)

    def with_recipe(self, *arguments: Any) -> "DatasetPlan":
        return self.replace(recipe=(*self.recipe, *arguments))

    def replace(self, **changes: Any) -> "DatasetPlan":
        return dataclasses.replace(self, **changes)

    def transformed(self, transform: Transform, **changes: Any) -> "DatasetPlan":
        """Returns a copy of this plan with `transform` applied to its blocks and `changes` set."""
        plan = self.replace(open=lambda key: pipe(self.open(key), transform))
        return plan.replace(**{"seek": None, "deferred": None, **changes})

    def rearranged(self, change: Callable[["DatasetPlan"], "DatasetPlan"]) -> "DatasetPlan":
        """Returns `change(self)`, for a `change` that picks elements by their positions alone."""
        deferred = self.deferred and self.deferred._replace(raw=change(self.deferred.raw))
        return change(self).replace(deferred=deferred)

    def split(self) -> "Deferred":
        """Returns `deferred`, or else an equivalent that puts nothing off."""
        return self.deferred or Deferred(self, lambda blocks: blocks, self.seek is not None)

    def with_grouping(self, size: int, transform: Transform, **changes: Any) -> "DatasetPlan":
        """Returns a plan that applies `transform`, which turns every `size` elements into one."""
        seek = self.seek_through(seeking.grouped, transform, size)
        return self.transformed(transform, seek=seek, **changes)

    def with_signature(self, change: Callable[[Signature], Signature]) -> "DatasetPlan":
        declared = self.declared and change(self.declared)
        return self.replace(declared=declared, infer=lambda: declared or change(self.infer()))

    def sample(self) -> Nest:
        """Returns the first element, or an element of zeros if the dataset is empty."""
        with contextlib.closing(self.open(PassKey((0,), (0,)))) as blocks:
            block = next(blocks, None)
        return next(block.elements()) if block else self.infer().zeros()


class Deferred(NamedTuple):
    """A dataset in two parts: cheap raw elements in their final order, and the work on each.

    Shuffling and batching do not look at elements, so they can come before parsing and `map`. A
    reader can then leave out the work for elements that are consumed, or are another process's.

    Attributes:
        raw: Has one element, such as the unparsed rows of a batch, for each of the dataset's.
        decode: Turns any of those into the dataset's elements, one for one.
        can_skip: Whether `raw` can pass over elements without running the user's code on them.
    """

    raw: DatasetPlan
    decode: Transform
    can_skip: bool

    def then(self, transform: Transform) -> "Deferred":
        """Appends a `transform` that turns each element into one."""
        return self._replace(decode=lambda raw: pipe(pipe(raw, self.decode), transform))


def pipe(blocks: Stream, transform: Transform) -> Stream:
    # Closed here, since the traceback of a later transformation's error would keep the source open.
    try:
        yield from transform(blocks)
    finally:
        if inspect.getgeneratorstate(blocks) != inspect.GEN_RUNNING:  # A thread may be stuck in it.
            blocks.close()


def shortest(lengths: Sequence[Length]) -> Length:
    if 0 in lengths:
        return 0
    return UNKNOWN if any(map(math.isnan, lengths)) else min(lengths)


def divide(length: Length, divisor: int, *, round_up: bool) -> Length:
    return (length + round_up * (divisor - 1)) // divisor if isinstance(length, int) else length


def no_signature() -> errors.OutOfRangeError:
    return errors.OutOfRangeError(
        "The data has no elements, so their shapes are unknown. "
        "If it is an iterator that has been used up, pass a new one. To declare the shapes of "
        "empty data, use `Dataset.from_generator` with an `output_signature`."
    )
