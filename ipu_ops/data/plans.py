"""Plans: how to open a dataset's stream, and what is known about it beforehand."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.tree_util import PyTreeDef

from ipu_ops import errors
from ipu_ops.data import seeking, streams
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import ArraySpec, Dimension, Nest, Signature, Usually, nominal_size
from ipu_ops.data.seeking import Seek, Wanted
from ipu_ops.data.shuffling import Key
from ipu_ops.data.streams import Stream
from ipu_ops.devices import hosts

Length = float
"""A number of elements: an `int`, `math.inf`, or `UNKNOWN`, which arithmetic then carries along."""

UNKNOWN = math.nan

_PROBE = Key((0,), (0,))


@dataclasses.dataclass(frozen=True)
class DatasetPlan:
    """All that a `Dataset` is: a way to make a stream of blocks, and facts about that stream.

    Attributes:
        open: Makes the stream of one pass. Nothing runs until its first block is asked for.
        declared: The signature, if it is known without running the user's code.
        infer: Finds the signature, by running the user's code if need be.
        in_memory: Whether reading runs none of the user's code, and so never blocks.
        is_live: Whether it may run a generator, whose elements can depend on when they are read.
        pass_counters: One for each stage that reshuffles, shared by all that is built on it.
        seek: Makes part of a pass without the rest. Only a plan of known length can have one.
        holds_order: Whether a cache in it keeps the order that its first pass happened to have.
        recipe: A nest of the arrays and the arguments that it was made from, for its fingerprint.
    """

    open: Callable[[Key], Stream]
    length: Length
    declared: Signature | None
    infer: Callable[[], Signature]
    in_memory: bool = False
    is_live: bool = False
    pass_counters: frozenset[Iterator[int]] = frozenset()
    seek: Seek | None = None
    holds_order: bool = False
    recipe: tuple[Any, ...] = ()

    def new_pass(self) -> Key:
        return Key((hosts.entropy(),), (max(map(next, self.pass_counters), default=0),))

    def read(self, key: Key, wanted: Wanted) -> Stream:
        """Makes the stream of some elements of a pass. The plan must have a `seek`."""
        assert self.seek is not None
        wanted = wanted.within(0, self.length)
        return self.seek(key, wanted) if wanted.start else self.open(key)

    def seek_by(self, stage: Callable[..., Stream], *args: Any) -> Seek | None:
        """The `seek` of a next stage, given its function from `seeking`."""
        return self.seek and functools.partial(stage, self.read, *args)

    def noting(self, *arguments: Any) -> "DatasetPlan":
        return self.but(recipe=(*self.recipe, *arguments))

    def but(self, **changes: Any) -> "DatasetPlan":
        return dataclasses.replace(self, **changes)

    def then(self, transform: Callable[[Stream], Iterable[Block]], **changes: Any) -> "DatasetPlan":
        """Adds a stage."""
        return self.but(open=lambda key: pipe(self.open(key), transform), seek=None).but(**changes)

    def each(
        self, size: int, transform: Callable[[Stream], Iterable[Block]], **changes: Any
    ) -> "DatasetPlan":
        """Adds a stage that makes one element out of every `size`."""
        return self.then(transform, seek=self.seek_by(seeking.each, transform, size), **changes)

    def described(self, change: Callable[[Signature], Signature]) -> "DatasetPlan":
        declared = self.declared and change(self.declared)
        return self.but(declared=declared, infer=lambda: declared or change(self.infer()))

    def first(self) -> Block | None:
        with contextlib.closing(self.open(_PROBE)) as blocks:
            return next(blocks, None)

    def sample(self) -> Nest:
        """The first element, or zeros in its place."""
        block = self.first()
        return next(block.elements()) if block else self.infer().zeros()


def pipe(blocks: Stream, transform: Callable[[Stream], Iterable[Block]]) -> Stream:
    # Closed here, since the traceback of a later stage's error would keep the source open.
    with contextlib.closing(blocks):
        yield from transform(blocks)


def is_finite(length: Length) -> bool:
    return isinstance(length, int)


def shortest(lengths: Sequence[Length]) -> Length:
    if 0 in lengths:
        return 0
    return UNKNOWN if any(map(math.isnan, lengths)) else min(lengths)


def divide(length: Length, divisor: int, *, round_up: bool) -> Length:
    return (length + round_up * (divisor - 1)) // divisor if is_finite(length) else length


def mapped(plan: DatasetPlan, fn: Callable[..., Nest]) -> DatasetPlan:
    return plan.each(
        1,
        lambda blocks: (streams.apply(fn, element) for element in streams.elements(blocks)),
        declared=None,
        infer=functools.cache(lambda: streams.apply(fn, plan.sample()).signature),
        in_memory=False,
    )


def repeated(plan: DatasetPlan, times: int | None) -> DatasetPlan:
    is_fixed = plan.in_memory and not plan.pass_counters

    def epochs_from(key: Key, first: int = 0) -> Stream:
        count = times and times - first
        return streams.repeat(
            lambda n: plan.open(key.in_epoch(first + n)), count, is_fixed=is_fixed
        )

    if 0 in (times, plan.length):
        return plan.but(open=epochs_from, length=0)
    seek = plan.seek_by(seeking.repeat, plan.length, epochs_from, times, plan.holds_order)
    return plan.but(open=epochs_from, seek=seek, length=plan.length * times if times else math.inf)


def splittable(plan: DatasetPlan, count: int) -> DatasetPlan:
    """The plan for a cut after `count` elements, which must fall in one place in every call.

    `take` and `skip` of a seeded shuffle may split the data between `train` and `evaluate`.
    """
    if plan.length == math.inf or not plan.pass_counters or count >= plan.length:
        return plan
    return plan.but(
        open=lambda key: plan.open(key._replace(step=0)),
        seek=plan.seek and (lambda key, wanted: plan.read(key._replace(step=0), wanted)),
    )


def cached(plan: DatasetPlan) -> DatasetPlan:
    cache = streams.Cache()
    whole = plan.then(cache.read, holds_order=bool(plan.pass_counters))

    def seek(key: Key, wanted: Wanted) -> Stream:
        # If the order of the input changes, this pass is the one that the cache must keep.
        if cache.is_full or whole.holds_order:
            return seeking.select(whole.open(key), wanted)
        return plan.read(key, wanted)

    return whole.but(seek=plan.seek and seek)


def interleaved(
    plan: DatasetPlan, expand: Callable[[Nest], DatasetPlan], cycle: int, block: int
) -> DatasetPlan:
    """Reads in turns from the plans that `expand` makes of each element."""

    def open(key: Key) -> Stream:
        with contextlib.closing(plan.open(key.salted(0))) as blocks:
            elements = enumerate(streams.elements(blocks), start=1)
            inner = (expand(element).open(key.salted(i)) for i, element in elements)
            yield from streams.interleave(inner, cycle, block)

    infer = functools.cache(lambda: expand(plan.sample()).infer())
    counters, recipe = plan.pass_counters, plan.recipe
    return DatasetPlan(
        open, UNKNOWN, None, infer, is_live=True, pass_counters=counters, recipe=recipe
    )


def zipped(tree: PyTreeDef, plans: Sequence[DatasetPlan]) -> DatasetPlan:
    def open(key: Key) -> Stream:
        return streams.zip_streams(tree, [p.open(key.salted(i)) for i, p in enumerate(plans)])

    def describe(parts: Sequence[Signature]) -> Signature:
        leaves = tuple(leaf for part in parts for leaf in part.leaves)
        return Signature(streams.graft(tree, [part.tree for part in parts]), leaves)

    seek = functools.partial(seeking.zipped, tree, [plan.read for plan in plans])
    return _combined(plans, open, seek, shortest([plan.length for plan in plans]), describe)


def concatenated(first: DatasetPlan, second: DatasetPlan) -> DatasetPlan:
    def open(key: Key) -> Stream:
        yield from first.open(key.salted(0))
        yield from second.open(key.salted(1))

    lengths = first.length, second.length
    length = math.inf if math.inf in lengths else sum(lengths)
    seek = functools.partial(seeking.concatenated, first.read, first.length, second.read)
    return _combined([first, second], open, seek, length, lambda parts: _either(*parts))


def _combined(
    plans: Sequence[DatasetPlan],
    open: Callable[[Key], Stream],
    seek: Seek,
    length: Length,
    describe: Callable[[Sequence[Signature]], Signature],
) -> DatasetPlan:
    known = [plan.declared for plan in plans if plan.declared]
    # Two inputs may share a cache, whose order is then that of whichever fills it first.
    holders = sum(plan.holds_order for plan in plans)
    return DatasetPlan(
        open,
        length,
        declared=describe(known) if len(known) == len(plans) else None,
        infer=lambda: describe([plan.infer() for plan in plans]),
        in_memory=all(plan.in_memory for plan in plans),
        is_live=any(plan.is_live for plan in plans),
        pass_counters=frozenset().union(*(plan.pass_counters for plan in plans)),
        seek=seek if holders < 2 and all(plan.seek for plan in plans) else None,
        holds_order=holders > 0,
        recipe=tuple(plan.recipe for plan in plans),
    )


def _either(a: Signature, b: Signature) -> Signature:
    """Describes elements that may come from either of two datasets."""
    pairs = list(zip(a.leaves, b.leaves, strict=False))
    if a.tree != b.tree or any(
        x.dtype != y.dtype or len(x.shape) != len(y.shape) for x, y in pairs
    ):
        raise TypeError(
            f"Cannot concatenate datasets of {a} and {b}. "
            "Use `map` to give them the same structure, dtypes and ranks."
        )
    leaves = (ArraySpec(tuple(map(_either_size, x.shape, y.shape)), x.dtype) for x, y in pairs)
    return Signature(a.tree, tuple(leaves))


def _either_size(a: Dimension, b: Dimension) -> Dimension:
    if a is None or b is None:
        return None
    return a if a == b else Usually(nominal_size(a))


def no_signature() -> errors.OutOfRangeError:
    return errors.OutOfRangeError(
        "The data has no elements, so their shapes are unknown. "
        "If it is an iterator that has been used up, pass a new one. To declare the shapes of "
        "empty data, use `Dataset.from_generator` with an `output_signature`."
    )
