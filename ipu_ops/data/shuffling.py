"""The shuffle buffer, and the keys that make its order reproducible."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ipu_ops.data.blocks import Block, Reader, join
from ipu_ops.data.streams import BLOCK_SIZE, Stream


class Key(NamedTuple):
    """All that decides the order of one pass over a dataset. Each stage hands one to its inputs.

    Attributes:
        entropy: A random integer, followed by the salts of the stages that it came through.
        epochs: The number of the pass, followed by the epoch of each `repeat` on the way.
        step: The training step at which the pass began, so that a shuffle with its own seed has a
            new order in each call of `train`.
    """

    entropy: tuple[int, ...]
    epochs: tuple[int, ...]
    step: int = 0

    def salted(self, salt: int) -> "Key":
        return self._replace(entropy=(*self.entropy, salt))

    def in_epoch(self, epoch: int) -> "Key":
        return self._replace(epochs=(*self.epochs, epoch))

    def generator(self, seed: int | None, reshuffle: bool) -> np.random.Generator:
        if not reshuffle:
            # The entropy is left out as well: `take` and `skip` of such a shuffle are the usual
            # way to split data, and must stay disjoint whoever reads them, in whichever process.
            return np.random.default_rng((seed or 0) % 2**64)
        entropy = self.entropy
        if seed is not None:
            entropy = (seed, self.step) if self.step else (seed,)
        return np.random.default_rng([len(entropy), *(n % 2**64 for n in entropy), *self.epochs])


def shuffle(blocks: Iterator[Block], size: int, rng: np.random.Generator) -> Stream:
    """Fills a buffer, lets each further element evict a random one, then empties it at random.

    The order depends on `rng` alone, not on how the stream is cut into blocks.
    """
    reader = Reader(blocks)
    buffer = list(reader.take(size))
    for block in reader.rest():
        slots = _draw(rng, block.size, size)
        # Joining copies the whole buffer's indices, which only a large block pays for.
        if block.size > max(len(buffer) // 4, size // 1000, 1) and _can_join([block, *buffer]):
            pool = join([*buffer, block])
            evicted, kept = _evict(slots, size)
            buffer = [pool[kept]]
            yield pool[evicted]
            continue
        if len(buffer) < size:
            buffer = _singles(buffer)
        for slot, single in zip(slots.tolist(), block.split(), strict=True):
            yield buffer[slot]
            buffer[slot] = single
    yield from permute(buffer, rng.permutation(sum(block.size for block in buffer)))


def permute(blocks: list[Block], order: np.ndarray) -> Stream:
    if blocks and _can_join(blocks):
        yield join(blocks)[order]
    else:
        singles = _singles(blocks)
        yield from (singles[i] for i in order)


def fast_forward(
    rng: np.random.Generator, size: int, first: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """Takes a new `rng` past `stop` evictions, at a cost that does not depend on `first`.

    Returns:
        The input's numbers for the evictions from `first`, and for the buffer after them.
    """
    # A slot holds whatever landed in it last. So look back until each slot has been hit.
    held, end = np.arange(size), first
    while end and held.min() < size:
        begin = max(end - max(size, BLOCK_SIZE), 0)
        slots = _draw(_advance(copy.deepcopy(rng), begin), end - begin, size)
        np.maximum.at(held, slots, size + np.arange(begin, end))
        end = begin
    pool = np.concatenate([held, size + np.arange(first, stop)])
    evicted, kept = _evict(_draw(_advance(rng, first), stop - first, size), size)
    return pool[evicted], pool[kept]


def _draw(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Chooses slots, with exactly one step of the generator for each."""
    return (rng.random(count) * size).astype(np.intp)


def _advance(rng: np.random.Generator, steps: int) -> np.random.Generator:
    assert isinstance(rng.bit_generator, np.random.PCG64)
    rng.bit_generator.advance(steps)
    return rng


def _can_join(blocks: list[Block]) -> bool:
    return blocks[0].is_light and all(map(blocks[0].is_like, blocks))


def _singles(blocks: list[Block]) -> list[Block]:
    return [single for block in blocks for single in block.split()]


def _evict(slots: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Puts newcomer `size + i` in `slots[i]`, for all i at once, of a buffer of `range(size)`.

    Returns:
        What each newcomer evicted, and what the buffer holds in the end.

    >>> _evict(np.array([1, 0, 1]), size=3)
    (array([1, 0, 3]), array([4, 5, 2]))
    """
    # Sorted by slot, then by arrival, everyone comes just after the one that they evict.
    homes = np.concatenate([np.arange(size), slots])
    queue = np.argsort(homes.astype(np.min_scalar_type(size)), kind="stable")
    predecessor = np.empty_like(queue)
    predecessor[queue[1:]] = queue[:-1]
    return predecessor[size:], queue[np.bincount(homes).cumsum() - 1]
