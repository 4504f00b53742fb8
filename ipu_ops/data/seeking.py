"""Reads a dataset from the middle ("seeks"), without computing the earlier elements.

Most functions here implement one dataset transformation. Each yields its output elements at the
positions `wanted`, and asks `seek`, which reads its input, for only the elements that those need.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.data import shuffling, streams
from ipu_ops.data.blocks import BlockReader
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream, Transform


class Selection(NamedTuple):
    """A set of dataset positions: every one from `start` on, plus the sorted, earlier `picks`."""

    start: int
    picks: np.ndarray = np.empty(0, np.int64)

    def within(self, first: int, length: float) -> "Selection":
        """Returns the positions in `[first, first + length)`, renumbered so that `first` is 0.

        >>> Selection(20, np.array([1, 5, 6, 9])).within(4, 3)
        Selection(start=3, picks=array([1, 2]))
        """
        start = int(min(max(self.start - first, 0), length))
        low, high = np.searchsorted(self.picks, [first, first + start])
        return Selection(start, self.picks[low:high] - first)


Seek = Callable[[PassKey, Selection], Stream]
"""A function that returns a stream of the selected elements of one pass over a dataset."""


def select(blocks: Stream, wanted: Selection) -> Stream:
    """Yields the elements at the positions `wanted`, by reading all and dropping the others."""
    first = 0
    with contextlib.closing(blocks):
        for block in blocks:
            start, picks = wanted.within(first, block.size)
            if len(picks):
                yield block[picks]
            if start < block.size:
                yield block[start:]
            first += block.size


def count(numbers: range, dtype: np.dtype, key: PassKey, wanted: Selection) -> Stream:
    if len(wanted.picks):
        yield streams.numbers_at(numbers, wanted.picks, dtype)
    yield from streams.count(numbers[wanted.start :], dtype)


def grouped(seek: Seek, transform: Transform, size: int, key: PassKey, wanted: Selection) -> Stream:
    """Yields the `wanted` outputs of `transform`, which turns every `size` elements into one."""
    picks = wanted.picks
    if len(picks):
        picks = (picks[:, None] * size + np.arange(size)).ravel()
    with contextlib.closing(seek(key, Selection(wanted.start * size, picks))) as blocks:
        yield from transform(blocks)


def take(seek: Seek, count: int, key: PassKey, wanted: Selection) -> Stream:
    with contextlib.closing(seek(key, wanted)) as blocks:
        yield from streams.take(blocks, len(wanted.picks) + count - wanted.start)


def stride(seek: Seek, first: int, step: int, key: PassKey, wanted: Selection) -> Stream:
    """Yields the `wanted` positions of the input sliced `[first::step]`, for `skip` and `shard`."""
    needed = Selection(first + step * wanted.start, first + step * wanted.picks)
    with contextlib.closing(seek(key, needed)) as blocks:
        reader = BlockReader(blocks)
        yield from reader.take(len(wanted.picks))
        yield from streams.shard(reader.rest(), step, 0)


def zipped(tree: PyTreeDef, seeks: Sequence[Seek], key: PassKey, wanted: Selection) -> Stream:
    return streams.zip_streams(tree, [seek(key.salted(i), wanted) for i, seek in enumerate(seeks)])


def concatenated(
    first: Seek, length: float, second: Seek, key: PassKey, wanted: Selection
) -> Stream:
    yield from first(key.salted(0), wanted)
    yield from second(key.salted(1), wanted.within(int(length), np.inf))


def repeat(
    seek: Seek,
    length: float,
    epochs_from: Callable[[PassKey, int], Stream],
    times: int | None,
    replays_first: bool,
    key: PassKey,
    wanted: Selection,
) -> Stream:
    """Yields the `wanted` positions of a repeated dataset, opening only the epochs that hold any.

    If `replays_first`, the whole first epoch is read too, to fill a cache in that epoch's order.
    """
    if length == np.inf:
        yield from seek(key.in_epoch(0), wanted)
        return
    size = int(length)
    last = wanted.start // size
    visited = {last, *np.unique(wanted.picks // size).tolist()}
    if replays_first:
        visited.discard(0)
        yield from select(seek(key.in_epoch(0), Selection(0)), wanted)
    for epoch in sorted(visited - {times}):
        yield from seek(key.in_epoch(epoch), wanted.within(epoch * size, size))
    if last != times:
        yield from epochs_from(key, last + 1)


def shuffle(
    seek: Seek,
    length: float,
    size: int,
    make_rng: Callable[[PassKey], np.random.Generator],
    key: PassKey,
    wanted: Selection,
) -> Stream:
    """Yields the `wanted` positions of a shuffled dataset, by rebuilding the shuffle's buffer."""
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
    with contextlib.closing(seek(key.salted(0), Selection(stop + size, np.sort(needed)))) as blocks:
        reader = BlockReader(blocks)
        ranks = np.argsort(np.argsort(needed))  # The elements arrive by ascending position.
        fetched = shuffling.permute(list(reader.take(len(needed))), ranks)
        if is_emptying:
            yield from fetched
            return
        reader = BlockReader(itertools.chain(fetched, reader.rest()))
        yield from reader.take(len(wanted.picks))
        yield from shuffling.shuffle(reader.rest(), size, rng)
