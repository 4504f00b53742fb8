"""Builds the plan of each transformation of a `Dataset` from the plans of its inputs."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.data import batching, seeking, shuffling, streams, threads
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import (
    ArraySpec,
    Dimension,
    ListSize,
    Nest,
    NominalSize,
    Signature,
    nominal_size,
)
from ipu_ops.data.plans import UNKNOWN, DatasetPlan, Deferred, Length, divide, pipe, shortest
from ipu_ops.data.seeking import Seek, Selection
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream, Transform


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
    if ListSize() in (a, b):
        return ListSize()
    return a if a == b else NominalSize(nominal_size(a))
