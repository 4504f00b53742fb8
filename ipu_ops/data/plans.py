"""`DatasetPlan`, the internal form of a `Dataset`, and functions that combine plans."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops import errors
from ipu_ops.data import batching, seeking, shuffling, streams, threads
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import ArraySpec, Dimension, Nest, NominalSize, Signature, nominal_size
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


def mapped(plan: DatasetPlan, fn: Callable[..., Nest], workers: int) -> DatasetPlan:
    def transform(blocks: Stream) -> Stream:
        return threads.mapped(lambda x: streams.apply(fn, x), streams.elements(blocks), workers)

    return plan.with_grouping(
        1,
        transform,
        deferred=plan.split().then(transform),
        declared=None,
        infer=functools.cache(lambda: streams.apply(fn, plan.sample()).signature),
        in_memory=False,
    )


def prefetched(plan: DatasetPlan, count: int) -> DatasetPlan:
    def transform(blocks: Stream) -> Stream:
        return threads.prefetched(blocks, count, lambda block: block.size)

    return plan.with_grouping(
        1, transform, deferred=plan.deferred and plan.deferred.then(transform)
    )


def batched(plan: DatasetPlan, size: int, drop_remainder: bool, stack: Transform) -> DatasetPlan:
    """Returns a plan that applies `stack`, which turns every `size` elements into a batch."""
    length = divide(plan.length, size, round_up=not drop_remainder)
    whole = plan.with_grouping(size, stack, length=length)
    if not (inner := plan.deferred):
        return whole
    raw = inner.raw.with_grouping(size, lambda b: batching.bundle(b, size, drop_remainder))
    decode = functools.partial(batching.unbundle, lambda b: pipe(b, inner.decode), stack)
    return whole.replace(deferred=inner._replace(raw=raw.replace(length=length), decode=decode))


def shuffled(
    plan: DatasetPlan, size: int, make_rng: Callable[[PassKey], np.random.Generator]
) -> DatasetPlan:
    def open(key: PassKey) -> Stream:
        rng = make_rng(key)
        return pipe(plan.open(key.salted(0)), lambda b: shuffling.shuffle(b, size, rng))

    seek = plan.seek_through(seeking.shuffle, plan.length, size, make_rng)
    return plan.replace(open=open, seek=seek)


def taken(plan: DatasetPlan, count: int) -> DatasetPlan:
    whole, length = splittable(plan, count), shortest([plan.length, count])
    seek = whole.seek_through(seeking.take, count)
    return whole.transformed(lambda b: streams.take(b, count), length=length, seek=seek)


def skipped(plan: DatasetPlan, count: int) -> DatasetPlan:
    whole, length = splittable(plan, count), 0 if plan.length <= count else plan.length - count
    seek = whole.seek_through(seeking.stride, count, 1)
    return whole.transformed(lambda b: streams.skip(b, count), length=length, seek=seek)


def sharded(plan: DatasetPlan, step: int, start: int) -> DatasetPlan:
    length = divide(plan.length - start, step, round_up=True)
    seek = plan.seek_through(seeking.stride, start, step)
    return plan.transformed(lambda b: streams.shard(b, step, start), length=length, seek=seek)


def repeated(plan: DatasetPlan, times: int | None) -> DatasetPlan:
    is_fixed = plan.in_memory and not plan.pass_counters

    def epochs_from(key: PassKey, first: int = 0) -> Stream:
        count = times and times - first
        return streams.repeat(
            lambda n: plan.open(key.in_epoch(first + n)), count, is_fixed=is_fixed
        )

    if 0 in (times, plan.length):
        return plan.replace(open=epochs_from, length=0)
    seek = plan.seek_through(seeking.repeat, plan.length, epochs_from, times, plan.caches_shuffle)
    return plan.replace(
        open=epochs_from, seek=seek, length=plan.length * times if times else math.inf
    )


def splittable(plan: DatasetPlan, count: int) -> DatasetPlan:
    """Returns `plan` with a shuffle order that does not depend on the training step.

    A seeded shuffle normally has a new order in each call of `train`. But `take(count)` and
    `skip(count)` may split the shuffled data into training and evaluation sets, which a new order
    would mix.
    """
    if plan.length == math.inf or not plan.pass_counters or count >= plan.length:
        return plan
    return plan.replace(
        open=lambda key: plan.open(key._replace(step=0)),
        seek=plan.seek and (lambda key, wanted: plan.read(key._replace(step=0), wanted)),
    )


def cached(plan: DatasetPlan) -> DatasetPlan:
    cache = streams.Cache()
    whole = plan.transformed(cache.read, caches_shuffle=bool(plan.pass_counters))

    def seek(key: PassKey, wanted: Selection) -> Stream:
        # After a shuffle, the cache must be filled from this pass to keep its order.
        if cache.blocks is not None or whole.caches_shuffle:
            return seeking.select(whole.open(key), wanted)
        return plan.read(key, wanted)

    return whole.replace(seek=plan.seek and seek)


def interleaved(
    plan: DatasetPlan, expand: Callable[[Nest], DatasetPlan], cycle: int, block: int, workers: int
) -> DatasetPlan:
    """Returns the plan of `Dataset.interleave`. `expand` makes an inner plan from each element."""

    def open(key: PassKey) -> Stream:
        def open_inner(numbered: tuple[int, Nest]) -> Stream:
            blocks = expand(numbered[1]).open(key.salted(numbered[0]))
            return blocks if workers == 1 else _started(blocks, min(2 * block, streams.BLOCK_SIZE))

        def transform(blocks: Stream) -> Stream:
            numbered = (pair for pair in enumerate(streams.elements(blocks), start=1))
            with contextlib.closing(threads.mapped(open_inner, numbered, workers)) as inner:
                yield from streams.interleave(inner, cycle, block)

        return pipe(plan.open(key.salted(0)), transform)

    infer = functools.cache(lambda: expand(plan.sample()).infer())
    counters, recipe = plan.pass_counters, plan.recipe
    return DatasetPlan(
        open, UNKNOWN, None, infer, is_live=True, pass_counters=counters, recipe=recipe
    )


def _started(blocks: Stream, count: int) -> Stream:
    """Reads a stream's first block now, and once that is taken, `count` elements ahead."""
    first: list[Block] = []
    try:
        first += itertools.islice(blocks, 1)
    except Exception as error:  # It is raised where it would be without threads.
        blocks = streams.failing(error)
    whole = pipe(blocks, lambda rest: itertools.chain(first, rest))
    return threads.prefetched(whole, count, lambda block: block.size)


def zipped(tree: PyTreeDef, plans: Sequence[DatasetPlan]) -> DatasetPlan:
    def open(key: PassKey) -> Stream:
        return streams.zip_streams(tree, [p.open(key.salted(i)) for i, p in enumerate(plans)])

    def describe(parts: Sequence[Signature]) -> Signature:
        leaves = tuple(leaf for part in parts for leaf in part.leaves)
        return Signature(streams.nest_trees(tree, [part.tree for part in parts]), leaves)

    seek = functools.partial(seeking.zipped, tree, [plan.read for plan in plans])
    whole = _combined(plans, open, seek, shortest([plan.length for plan in plans]), describe)
    if not any(plan.deferred for plan in plans):
        return whole
    raws, decoders, can_skip = zip(*(plan.split() for plan in plans), strict=True)

    def decode(blocks: Stream) -> Stream:
        parts = zip(streams.unzip(blocks, len(plans)), decoders, strict=True)
        return streams.zip_streams(tree, list(itertools.starmap(pipe, parts)))

    raw = zipped(jax.tree.structure((0,) * len(plans)), raws)
    return whole.replace(deferred=Deferred(raw, decode, all(can_skip)))


def concatenated(first: DatasetPlan, second: DatasetPlan) -> DatasetPlan:
    def open(key: PassKey) -> Stream:
        yield from first.open(key.salted(0))
        yield from second.open(key.salted(1))

    lengths = first.length, second.length
    length = math.inf if math.inf in lengths else sum(lengths)
    seek = functools.partial(seeking.concatenated, first.read, first.length, second.read)
    return _combined([first, second], open, seek, length, lambda parts: _common_signature(*parts))


def _combined(
    plans: Sequence[DatasetPlan],
    open: Callable[[PassKey], Stream],
    seek: Seek,
    length: Length,
    describe: Callable[[Sequence[Signature]], Signature],
) -> DatasetPlan:
    known = [plan.declared for plan in plans if plan.declared]
    # If two inputs share a cache, its order depends on which is read first, so seeking is unsafe.
    num_caches = sum(plan.caches_shuffle for plan in plans)
    return DatasetPlan(
        open,
        length,
        declared=describe(known) if len(known) == len(plans) else None,
        infer=lambda: describe([plan.infer() for plan in plans]),
        in_memory=all(plan.in_memory for plan in plans),
        is_live=any(plan.is_live for plan in plans),
        pass_counters=frozenset().union(*(plan.pass_counters for plan in plans)),
        seek=seek if num_caches < 2 and all(plan.seek for plan in plans) else None,
        caches_shuffle=num_caches > 0,
        recipe=tuple(plan.recipe for plan in plans),
    )


def _common_signature(a: Signature, b: Signature) -> Signature:
    pairs = list(zip(a.leaves, b.leaves, strict=False))
    if a.tree != b.tree or any(
        x.dtype != y.dtype or len(x.shape) != len(y.shape) for x, y in pairs
    ):
        raise TypeError(
            f"Cannot concatenate datasets of {a} and {b}. "
            "Use `map` to give them the same structure, dtypes and ranks."
        )
    leaves = (ArraySpec(tuple(map(_common_size, x.shape, y.shape)), x.dtype) for x, y in pairs)
    return Signature(a.tree, tuple(leaves))


def _common_size(a: Dimension, b: Dimension) -> Dimension:
    if a is None or b is None:
        return None
    return a if a == b else NominalSize(nominal_size(a))


def no_signature() -> errors.OutOfRangeError:
    return errors.OutOfRangeError(
        "The data has no elements, so their shapes are unknown. "
        "If it is an iterator that has been used up, pass a new one. To declare the shapes of "
        "empty data, use `Dataset.from_generator` with an `output_signature`."
    )
