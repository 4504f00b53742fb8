"""Reading a dataset from the middle, without making the elements that come before.

Each stage works out which elements of its input it needs, and asks for those alone. A start would
be enough, were it not for `shuffle`, whose buffer also holds some elements from before it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.data import shuffling, streams
from ipu_ops.data.blocks import Block, Reader
from ipu_ops.data.shuffling import Key
from ipu_ops.data.streams import Stream


class Wanted(NamedTuple):
    """The elements numbered `picks`, which ascend and are below `start`, then all from `start`."""

    start: int
    picks: np.ndarray = np.empty(0, np.int64)

    def within(self, first: int, length: float) -> "Wanted":
        """Those among the `length` elements from `first`, numbered from there.

        >>> Wanted(20, np.array([1, 5, 6, 9])).within(4, 3)
        Wanted(start=3, picks=array([1, 2]))
        """
        start = int(min(max(self.start - first, 0), length))
        low, high = np.searchsorted(self.picks, [first, first + start])
        return Wanted(start, self.picks[low:high] - first)


Seek = Callable[[Key, Wanted], Stream]
"""Makes the stream of the wanted elements of one pass."""


def select(blocks: Stream, wanted: Wanted) -> Stream:
    """Seeks the slow way, by reading everything."""
    first = 0
    with contextlib.closing(blocks):
        for block in blocks:
            start, picks = wanted.within(first, block.size)
            if len(picks):
                yield block[picks]
            if start < block.size:
                yield block[start:]
            first += block.size


def count(numbers: range, dtype: np.dtype, key: Key, wanted: Wanted) -> Stream:
    if len(wanted.picks):
        yield streams.numbers_at(numbers, wanted.picks, dtype)
    yield from streams.count(numbers[wanted.start :], dtype)


def each(
    seek: Seek, transform: Callable[[Stream], Iterable[Block]], size: int, key: Key, wanted: Wanted
) -> Stream:
    """For a stage that makes one element out of every `size`, as `map` and `batch` do."""
    picks = wanted.picks
    if len(picks):
        picks = (picks[:, None] * size + np.arange(size)).ravel()
    with contextlib.closing(seek(key, Wanted(wanted.start * size, picks))) as blocks:
        yield from transform(blocks)


def take(seek: Seek, count: int, key: Key, wanted: Wanted) -> Stream:
    with contextlib.closing(seek(key, wanted)) as blocks:
        yield from streams.take(blocks, len(wanted.picks) + count - wanted.start)


def stride(seek: Seek, first: int, step: int, key: Key, wanted: Wanted) -> Stream:
    """For a stage that keeps the elements `[first::step]`, as `skip` and `shard` do."""
    needed = Wanted(first + step * wanted.start, first + step * wanted.picks)
    with contextlib.closing(seek(key, needed)) as blocks:
        reader = Reader(blocks)
        yield from reader.take(len(wanted.picks))
        yield from streams.shard(reader.rest(), step, 0)


def zipped(tree: PyTreeDef, seeks: Sequence[Seek], key: Key, wanted: Wanted) -> Stream:
    return streams.zip_streams(tree, [seek(key.salted(i), wanted) for i, seek in enumerate(seeks)])


def concatenated(first: Seek, length: float, second: Seek, key: Key, wanted: Wanted) -> Stream:
    yield from first(key.salted(0), wanted)
    yield from second(key.salted(1), wanted.within(int(length), np.inf))


def repeat(
    seek: Seek,
    length: float,
    epochs_from: Callable[[Key, int], Stream],
    times: int | None,
    replays_first: bool,
    key: Key,
    wanted: Wanted,
) -> Stream:
    """Visits only the epochs that hold a wanted element, and the first if `replays_first`."""
    if length == np.inf:
        yield from seek(key.in_epoch(0), wanted)
        return
    size = int(length)
    last = wanted.start // size
    visited = {last, *np.unique(wanted.picks // size).tolist()}
    if replays_first:
        visited.discard(0)
        yield from select(seek(key.in_epoch(0), Wanted(0)), wanted)
    for epoch in sorted(visited - {times}):
        yield from seek(key.in_epoch(epoch), wanted.within(epoch * size, size))
    if last != times:
        yield from epochs_from(key, last + 1)


def shuffle(
    seek: Seek,
    length: float,
    size: int,
    make_rng: Callable[[Key], np.random.Generator],
    key: Key,
    wanted: Wanted,
) -> Stream:
    """Works out what the buffer holds at the start, fetches that, and goes on from there."""
    size = int(min(size, length))
    evictions = length - size  # After these the input has ended, and the buffer is emptied.
    stop = int(min(wanted.start, evictions))
    first = int(wanted.picks.min(initial=stop))
    rng = make_rng(key)
    evicted, held = shuffling.fast_forward(rng, size, first, stop)
    if is_emptying := wanted.start > evictions:
        evicted = np.concatenate([evicted, held[rng.permutation(size)]])
        held = evicted[wanted.start - first :]
    needed = np.concatenate([evicted[wanted.picks - first], held])
    with contextlib.closing(seek(key.salted(0), Wanted(stop + size, np.sort(needed)))) as blocks:
        reader = Reader(blocks)
        fetched = _arranged(list(reader.take(len(needed))), needed)
        if is_emptying:
            yield from fetched
            return
        reader = Reader(itertools.chain(fetched, reader.rest()))
        yield from reader.take(len(wanted.picks))
        yield from shuffling.shuffle(reader.rest(), size, rng)


def _arranged(blocks: list[Block], numbers: np.ndarray) -> Iterator[Block]:
    """Puts elements that were fetched in ascending order into the order of their `numbers`."""
    return shuffling.permute(blocks, np.argsort(np.argsort(numbers)))
