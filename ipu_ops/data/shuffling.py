"""The buffer of `Dataset.shuffle`, and the seeds that make its order reproducible."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ipu_ops.data.blocks import Block, BlockReader, join
from ipu_ops.data.streams import BLOCK_SIZE, Stream

_LARGE = 16


class PassKey(NamedTuple):
    """The seeds of all the shuffles in one pass (one iteration over a dataset).

    Attributes:
        entropy: A random integer, followed by numbers that tell the dataset's shuffles apart.
        epochs: The number of the pass, followed by the current epoch of each enclosing `repeat`.
        step: The training step at which the pass began, so that a shuffle with its own seed has a
            new order in each call of `train`.
    """

    entropy: tuple[int, ...]
    epochs: tuple[int, ...]
    step: int = 0

    def salted(self, salt: int) -> "PassKey":
        return self._replace(entropy=(*self.entropy, salt))

    def in_epoch(self, epoch: int) -> "PassKey":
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
    """Shuffles through a buffer of `size` elements: each new element evicts a random older one.

    The order depends on `rng` alone, not on how the stream is cut into blocks.
    """
    reader = BlockReader(blocks)
    buffer, is_joined = list(reader.take(size)), False
    for block in reader.rest():
        slots = _draw(rng, block.size, size)
        # Replacing many elements at once has a fixed cost, which only large blocks make up for.
        is_large = size >= _LARGE * len(buffer) or block.size > max(len(buffer) // 4, 1)
        if not is_joined and is_large and _are_cheap_to_join([block, *buffer]):
            buffer, is_joined = [join(buffer)[np.arange(size)]], True  # A copy, to overwrite.
        if is_joined := is_joined and block.can_join(buffer[0]):
            yield _replace(buffer[0], slots, block)
            continue
        if len(buffer) < size:
            buffer = _singles(buffer)
        for slot, single in zip(slots.tolist(), block.split(), strict=True):
            yield buffer[slot]
            buffer[slot] = single
    yield from permute(buffer, rng.permutation(sum(block.size for block in buffer)))


def _replace(buffer: Block, slots: np.ndarray, block: Block) -> Block:
    """Writes each element of `block` in turn to its slot of `buffer`, and returns the evicted."""
    if buffer.size <= block.size:
        touched = np.arange(buffer.size)
    else:  # The cost must not grow with the buffer.
        touched, slots = np.unique(slots, return_inverse=True)
    pool = join([buffer[touched], block])
    evicted, kept = _evict(slots, len(touched))
    buffer[touched] = pool[kept]
    return pool[evicted]


def permute(blocks: list[Block], order: np.ndarray) -> Stream:
    if blocks and _are_cheap_to_join(blocks):
        yield join(blocks)[order]
    else:
        singles = _singles(blocks)
        yield from (singles[i] for i in order)


def fast_forward(
    rng: np.random.Generator, size: int, first: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """Computes what a shuffle buffer holds after yielding `stop` elements, without running it.

    Returns the input positions of the outputs `first` to `stop`, and of the elements still in the
    buffer. `rng` must be unused, and is advanced. The cost grows with `stop - first`, not `first`.
    """
    # A slot holds the last element written to it, so search backwards until every slot has one.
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
    """Returns `count` random integers below `size`, using exactly one step of `rng` for each."""
    return (rng.random(count) * size).astype(np.intp)


def _advance(rng: np.random.Generator, steps: int) -> np.random.Generator:
    assert isinstance(rng.bit_generator, np.random.PCG64)
    rng.bit_generator.advance(steps)
    return rng


def _are_cheap_to_join(blocks: list[Block]) -> bool:
    return blocks[0].is_cheap_to_copy and all(map(blocks[0].can_join, blocks))


def _singles(blocks: list[Block]) -> list[Block]:
    return [single for block in blocks for single in block.split()]


def _evict(slots: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Simulates many replacements at once in a shuffle buffer that starts as `range(size)`.

    New element `size + i` replaces the element in `slots[i]`.

    Returns:
        The element that each new element evicted, and the final contents of the buffer.

    >>> _evict(np.array([1, 0, 1]), size=3)
    (array([1, 0, 3]), array([4, 5, 2]))
    """
    # Sorted by slot and then by arrival, each element directly follows the one that it evicts.
    all_slots = np.concatenate([np.arange(size), slots])
    order = np.argsort(all_slots.astype(np.min_scalar_type(size)), kind="stable")
    predecessor = np.empty_like(order)
    predecessor[order[1:]] = order[:-1]
    return predecessor[size:], order[np.bincount(all_slots).cumsum() - 1]
