"""Blocks: consecutive dataset elements, stacked into one array per pytree leaf (a "column")."""

import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Self

import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.arrays import aligned_array
from ipu_ops.data.elements import ArraySpec, Nest, Signature, as_leaf, flatten

_FEW = 256


@dataclasses.dataclass(slots=True, eq=False)
class Rows:
    """Stands for `table[index]` without copying rows. Slicing or shuffling changes only `index`."""

    table: np.ndarray
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape + self.table.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def __getitem__(self, which: slice | np.ndarray) -> "Rows":
        return Rows(self.table, self.index[which])

    def reshape(self, shape: tuple[int, ...]) -> "Rows":
        """Splits the first axis in two, or merges the first two axes, without copying any rows."""
        if len(shape) >= self.table.ndim:
            return Rows(self.table, self.index.reshape(shape[: len(shape) - self.table.ndim + 1]))
        rows, width, *rest = self.table.shape
        index = self.index[:, None] * width + np.arange(width)
        return Rows(self.table.reshape(rows * width, *rest), index.ravel())


Column = np.ndarray | Rows


def gather(column: Column) -> np.ndarray:
    """Returns a NumPy array unchanged, and converts a `Rows` by computing its `table[index]`."""
    if isinstance(column, np.ndarray):
        return column
    # The indices are in range. With the default mode, `take` would fill a temporary and copy it.
    out = aligned_array(column.shape, column.dtype)
    return np.take(column.table, column.index, axis=0, out=out, mode="clip")


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    """`size` consecutive dataset elements of one shape, stacked leaf by leaf.

    A block that has been yielded is never changed.
    """

    tree: PyTreeDef
    columns: Sequence[Column]
    size: int

    @classmethod
    def of_element(cls, element: Nest) -> Self:
        """Returns a block with a copy of one element, so that the caller may reuse its arrays."""
        leaves, tree = flatten(element)
        return cls(tree, [as_leaf(leaf)[None].copy() for leaf in leaves], 1)

    def indexed(self) -> "Block":
        """Returns this block with each array wrapped in `Rows`, so reordering copies no data."""
        index = np.arange(self.size)
        columns = [
            # `take` would copy the whole of a strided table on every call.
            column if isinstance(column, Rows) else Rows(np.ascontiguousarray(column), index)
            for column in self.columns
        ]
        return Block(self.tree, columns, self.size)

    def __getitem__(self, which: slice | np.ndarray) -> "Block":
        size = len(range(self.size)[which] if isinstance(which, slice) else which)
        return Block(self.tree, [column[which] for column in self.columns], size)

    def __setitem__(self, which: np.ndarray, other: "Block") -> None:
        """Overwrites elements with those of a block that this one `can_join`."""
        for ours, theirs in zip(self.columns, other.columns, strict=True):
            _stored(ours)[which] = _stored(theirs)

    def split(self) -> Iterator["Block"]:
        return iter([self]) if self.size == 1 else (self[i : i + 1] for i in range(self.size))

    def elements(self) -> Iterator[Nest]:
        """Yields each element of the block as a copy, which the caller may change."""
        for i in range(self.size):
            yield self.tree.unflatten([_copy_row(column, i) for column in self.columns])

    @property
    def signature(self) -> Signature:
        return Signature(self.tree, tuple(ArraySpec(c.shape[1:], c.dtype) for c in self.columns))

    @property
    def is_cheap_to_copy(self) -> bool:
        """Whether each leaf stores only row indices (as `Rows`), or few values per element."""
        return all(isinstance(c, Rows) or math.prod(c.shape[1:]) <= _FEW for c in self.columns)

    def can_join(self, other: "Block") -> bool:
        """Whether `join` can concatenate the two blocks without expanding `Rows` or casting."""
        return self.tree == other.tree and all(map(_are_alike, self.columns, other.columns))


def _stored(column: Column) -> np.ndarray:
    return column.index if isinstance(column, Rows) else column


def _copy_row(column: Column, i: int) -> np.ndarray:
    row = column.table[column.index[i]] if isinstance(column, Rows) else column[i]
    return row.copy() if isinstance(row, np.ndarray) else row


def _are_alike(a: Column, b: Column) -> bool:
    if isinstance(a, Rows) and isinstance(b, Rows):
        return a.table is b.table and a.index.shape[1:] == b.index.shape[1:]
    return type(a) is type(b) and a.dtype == b.dtype and a.shape[1:] == b.shape[1:]


def join(blocks: Sequence[Block]) -> Block:
    """Concatenates blocks whose elements have the same structure and shapes into one block."""
    if len(blocks) == 1:
        return blocks[0]
    columns = [_join_columns(parts) for parts in zip(*(b.columns for b in blocks), strict=True)]
    return Block(blocks[0].tree, columns, sum(block.size for block in blocks))


def _join_columns(parts: Sequence[Column]) -> Column:
    rows = [part for part in parts if isinstance(part, Rows) and _are_alike(part, parts[0])]
    if len(rows) == len(parts):
        return Rows(rows[0].table, np.concatenate([part.index for part in rows]))
    arrays = [gather(part) for part in parts]
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    dtype = np.result_type(*{array.dtype for array in arrays})
    return np.concatenate(arrays, out=aligned_array(shape, dtype))


class BlockReader:
    """Takes any number of elements from a stream of blocks, without reading ahead."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._rest: Block | None = None

    def peek(self) -> Block | None:
        """Returns the unread part of the current block, or `None` at the end of the stream."""
        if self._rest is None:
            self._rest = next(self._blocks, None)
        return self._rest

    def read(self, limit: int) -> Block:
        """Consumes and returns up to `limit` elements of the block that `peek` just returned."""
        block, self._rest = self._rest, None
        assert block is not None
        if block.size <= limit:
            return block
        self._rest = block[limit:]
        return block[:limit]

    def take(self, count: int) -> Generator[Block, None, None]:
        """Yields blocks that hold the next `count` elements, or fewer if the stream ends first."""
        while count and self.peek():
            block = self.read(count)
            count -= block.size
            yield block

    def rest(self) -> Iterator[Block]:
        while block := self.peek():
            yield self.read(block.size)
