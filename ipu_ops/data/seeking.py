"""Reads a dataset from the middle, without computing the earlier elements.

Each function here is a dataset stage. It works out which input elements it needs and requests only
those. Most need a start position alone, but a `shuffle` buffer also holds some earlier elements.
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
    """Positions in a dataset: the sorted `picks`, all below `start`, then all from `start` on."""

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
    """Yields the selected elements of a stream by reading all of it and dropping the others."""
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
    """Seeks through a stage that turns every `size` elements into one, as `map` and `batch` do."""
    picks = wanted.picks
    if len(picks):
        picks = (picks[:, None] * size + np.arange(size)).ravel()
    with contextlib.closing(seek(key, Selection(wanted.start * size, picks))) as blocks:
        yield from transform(blocks)


def take(seek: Seek, count: int, key: PassKey, wanted: Selection) -> Stream:
    with contextlib.closing(seek(key, wanted)) as blocks:
        yield from streams.take(blocks, len(wanted.picks) + count - wanted.start)


def stride(seek: Seek, first: int, step: int, key: PassKey, wanted: Selection) -> Stream:
    """Seeks through a stage that keeps the elements `[first::step]`, as `skip` and `shard` do."""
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
    """Seeks through `repeat`, opening only the epochs that contain a selected element.

    `replays_first` also reads the whole first epoch, to fill a cache in that epoch's order.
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
    """Seeks through `shuffle`: fetches what its buffer holds at the start position, and resumes."""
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
