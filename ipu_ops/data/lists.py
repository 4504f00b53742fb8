"""Columns of lists that differ in length, and the blocks of rows that they give."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.arrays import arrow_as_numpy, column_as_numpy, is_arrow_array
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import as_leaf
from ipu_ops.data.streams import Stream

_SEQUENCES = (list, tuple, np.ndarray)


@dataclasses.dataclass(frozen=True, eq=False)
class Lists:
    """A column whose row `i` is `items[offsets[i] : offsets[i + 1]]`."""

    items: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of_lengths(cls, items: np.ndarray, lengths: Any) -> "Lists":
        return cls(items, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Returns consecutive rows, which must have one length, as one array."""
        low, high, count = self.offsets[rows.start], self.offsets[rows.stop], rows.stop - rows.start
        return self.items[low:high].reshape(count, (high - low) // count, *self.items.shape[1:])


def as_lists(column: Any, name: Any = None) -> Lists | None:
    """Converts a pandas or Arrow column whose lists differ in length. Other data gives `None`.

    A missing list is an empty one.
    """
    if is_arrow_array(column):
        return _from_arrow(column, name)
    is_series = hasattr(type(column), "isna") and hasattr(type(column), "iloc")
    if not is_series or column.dtype.kind != "O":
        return None
    missing = np.asarray(column.isna())
    if missing.all() or not all(isinstance(row, _SEQUENCES) for row in column[~missing]):
        return None
    rows = [() if is_missing else row for row, is_missing in zip(column, missing, strict=True)]
    if len(set(lengths := list(map(len, rows)))) == 1 and not missing.any():
        return None
    filled = [row for row in rows if len(row)]
    if filled and all(isinstance(x, np.ndarray) and not x.dtype.hasobject for x in filled):
        return Lists.of_lengths(as_leaf(np.concatenate(filled)), lengths)
    items = type(column)(list(itertools.chain(*filled)), dtype=object, name=column.name)
    return Lists.of_lengths(as_leaf(column_as_numpy(items)), lengths)


def _from_arrow(column: Any, name: Any) -> Lists | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
        return None
    lengths = pc.list_value_length(column).fill_null(0)
    if len(lengths.unique()) < 2 and not column.null_count:
        return None
    return Lists.of_lengths(arrow_as_numpy(pc.list_flatten(column), name), lengths.to_numpy())


def by_shape(
    tree: PyTreeDef, columns: Sequence[np.ndarray | Lists], start: int, stop: int
) -> Stream:
    """Yields some rows in blocks, each of which ends where the length of a list changes."""
    if start == stop:
        return
    changes = np.zeros(stop - start - 1, bool)
    for column in columns:
        if isinstance(column, Lists):
            changes |= np.diff(column.offsets[start : stop + 1], 2) != 0
    ends = (np.flatnonzero(changes) + start + 1).tolist()
    for low, high in itertools.pairwise([start, *ends, stop]):
        yield Block(tree, [column[low:high] for column in columns], high - low)
