"""Dataset transformations on streams: generators of `Block`s, which are stacked elements.

No stream holds an empty block, and none reads further ahead than its next result needs.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.data import threads
from ipu_ops.data.blocks import Block, BlockReader, join
from ipu_ops.data.elements import Nest, call

Stream = Generator[Block, None, None]
Transform = Callable[[Stream], Iterable[Block]]

BLOCK_SIZE = 4096
"""The number of elements in a block that `range` or `repeat` generates."""


def count(numbers: range, dtype: np.dtype) -> Stream:
    while part := numbers[:BLOCK_SIZE]:
        yield numbers_at(part, np.arange(len(part)), dtype)
        numbers = numbers[BLOCK_SIZE:]


def numbers_at(numbers: range, index: np.ndarray, dtype: np.dtype) -> Block:
    column = numbers.start + numbers.step * index
    return Block(jax.tree.structure(0), [column.astype(dtype, copy=False)], len(index))


def take(blocks: Iterator[Block], count: int) -> Iterator[Block]:
    return BlockReader(blocks).take(count)


def skip(blocks: Iterator[Block], count: int) -> Stream:
    for block in blocks:
        if count < block.size:
            yield block[count:] if count else block
        count = max(count - block.size, 0)


def shard(blocks: Iterator[Block], num_shards: int, index: int) -> Stream:
    for block in blocks:
        if index < block.size:
            yield block[index::num_shards]
        index = (index - block.size) % num_shards


def repeat(open_epoch: Callable[[int], Stream], count: int | None, *, is_fixed: bool) -> Stream:
    """Yields the blocks of `open_epoch(0)`, `open_epoch(1)` and so on, for `count` epochs.

    Stops at an empty epoch. `is_fixed` promises that all epochs are equal, so one can be reused.
    """
    for epoch in itertools.count() if count is None else range(count):
        num_blocks = 0
        with contextlib.closing(open_epoch(epoch)) as blocks:
            for block in blocks:
                num_blocks += 1
                yield block
        if num_blocks == 0:
            return
        if is_fixed and num_blocks == 1 and block.is_cheap_to_copy:
            yield from _tile(block, None if count is None else count - epoch - 1)
            return


def _tile(block: Block, count: int | None) -> Iterator[Block]:
    copies = max(BLOCK_SIZE // block.size, 1)
    tiles = itertools.repeat(block[np.tile(np.arange(block.size), copies)])
    return tiles if count is None else take(tiles, count * block.size)


def apply(fn: Callable[..., Nest], element: Nest) -> Block:
    result = call(fn, element)
    return Block.of_element(tuple(result) if isinstance(result, list) else result)


def elements(blocks: Iterable[Block]) -> Generator[Nest, None, None]:
    return (element for block in blocks for element in block.elements())


def select(blocks: Iterator[Block], predicate: Callable[..., Any]) -> Stream:
    for block in blocks:
        for single, element in zip(block.split(), block.elements(), strict=True):
            verdict = np.asarray(call(predicate, element))
            if verdict.shape or verdict.dtype != bool:
                raise ValueError(
                    "The predicate of `filter` must return one boolean, "
                    f"but returned {verdict.dtype}{list(verdict.shape)}."
                )
            if verdict:
                yield single


def zip_streams(tree: PyTreeDef, streams: Sequence[Stream]) -> Stream:
    """Zips `streams` into elements with the structure `tree`, until any stream ends."""
    with contextlib.ExitStack() as stack:
        readers = [BlockReader(stack.enter_context(contextlib.closing(s))) for s in streams]
        while all(reader.peek() for reader in readers):
            size = min(block.size for reader in readers if (block := reader.peek()))
            parts = [reader.read(size) for reader in readers]
            columns = [column for part in parts for column in part.columns]
            yield Block(nest_trees(tree, [part.tree for part in parts]), columns, size)


def unzip(blocks: Iterator[Block], count: int) -> list[Stream]:
    """Splits a stream of tuples into a stream for each of their `count` items."""

    def item(blocks: Iterator[Block], index: int) -> Stream:
        for block in blocks:
            trees = block.tree.children()
            start = sum(tree.num_leaves for tree in trees[:index])
            columns = block.columns[start : start + trees[index].num_leaves]
            yield Block(trees[index], columns, block.size)

    return list(map(item, threads.fork(blocks, count), range(count)))


def failing(error: Exception) -> Stream:
    """Returns a stream that raises `error` when it is read."""
    yield from ()
    raise error


def nest_trees(tree: PyTreeDef, subtrees: Sequence[PyTreeDef]) -> PyTreeDef:
    """Returns the structure of `tree` with each leaf replaced by one of `subtrees`."""
    return jax.tree.structure(tree.unflatten(t.unflatten([0] * t.num_leaves) for t in subtrees))


def interleave(streams: Iterator[Stream], cycle_length: int, block_length: int) -> Stream:
    """Reads `block_length` elements from each of `cycle_length` open streams in turn."""
    slots: dict[int, tuple[Stream, BlockReader]] = {}
    has_more = True
    try:
        for turn in itertools.cycle(range(cycle_length)):
            if turn not in slots and has_more:  # Replaces a stream that ended on its last turn.
                if stream := next(streams, None):
                    slots[turn] = stream, BlockReader(stream)
                else:
                    has_more = False
            if turn in slots:
                taken = 0
                for block in slots[turn][1].take(block_length):
                    taken += block.size
                    yield block
                if taken < block_length:
                    del slots[turn]
            elif not slots:
                return
    finally:
        for stream, _ in slots.values():
            stream.close()


class Cache:
    """Stores the first complete pass over a stream in memory, and replays it in later passes."""

    blocks: list[Block] | None = None

    def read(self, blocks: Iterator[Block]) -> Stream:
        if self.blocks is not None:
            yield from self.blocks
            return
        groups: list[list[Block]] = []
        for block in blocks:
            if not groups or not block.can_join(groups[-1][0]):
                groups.append([])
            groups[-1].append(block)
            yield block
        if self.blocks is None:
            self.blocks = [join(group).indexed() for group in groups]
