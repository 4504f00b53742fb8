"""Builds the plan of `Dataset.from_parquet`."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jax.tree_util import PyTreeDef

from ipu_ops import errors
from ipu_ops.data import seeking, threads
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import ArraySpec, Signature
from ipu_ops.data.plans import DatasetPlan
from ipu_ops.data.seeking import Selection
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream
from ipu_ops.data.tables import FILES_AT_ONCE, TEXT, Choice, Field, position_of, reading
from ipu_ops.files import AnyPath

_BLOCK_BYTES, _BLOCK_ROWS = 1 << 20, 1 << 14
_UNNAMED_INDEX = "__index_level_"  # Where pandas stores the row labels of a data frame.


class _File(NamedTuple):
    """What a file's footer says. `groups` has the number of rows in each row group."""

    path: AnyPath
    schema: Any
    groups: list[int]
    nbytes: int


def from_parquet(paths: Sequence[AnyPath], choice: Choice) -> DatasetPlan:
    files = list(threads.mapped(_inspect, (path for path in paths), FILES_AT_ONCE))
    header = ["" if x.startswith(_UNNAMED_INDEX) else x for x in files[0].schema.names]
    names = sorted(choice.names(header, paths[0]))
    types = [_column(files[0], name).type for name in names]
    fields = [choice.field(x, _dtype(x, t, paths[0])) for x, t in zip(names, types, strict=True)]
    for file, (field, first) in itertools.product(files, zip(fields, types, strict=True)):
        _check_type(file, field, first)
    tree = jax.tree.structure(dict.fromkeys(names, 0))
    leaves = (ArraySpec(_shape(t), field.dtype) for field, t in zip(fields, types, strict=True))
    signature = Signature(tree, tuple(leaves))

    def seek(key: PassKey, wanted: Selection) -> Stream:
        first = 0
        for file in files:
            yield from _read(file, fields, tree, wanted.within(first, sum(file.groups)))
            first += sum(file.groups)

    return DatasetPlan(
        lambda key: seek(key, Selection(0)),
        sum(sum(file.groups) for file in files),
        # Lists of no fixed size may still all have one, which an infeed can take.
        None if signature.has_unknown_dimension else signature,
        lambda: signature,
        seek=seek,
        recipe=([file.nbytes for file in files],),
    )


def _inspect(path: AnyPath) -> _File:
    with reading(path) as stream:
        return _describe(path, pq.ParquetFile(stream))


def _describe(path: AnyPath, parquet: Any) -> _File:
    groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
    nbytes = sum(group.total_byte_size for group in groups)
    return _File(path, parquet.schema_arrow, [group.num_rows for group in groups], nbytes)


def _column(file: _File, name: str) -> Any:
    return file.schema.field(position_of(name, file.schema.names, file.path))


def _shape(kind: Any) -> tuple[int | None, ...]:
    if pa.types.is_fixed_size_list(kind):
        return (kind.list_size,)
    return (None,) if pa.types.is_list(kind) or pa.types.is_large_list(kind) else ()


def _dtype(name: str, kind: Any, path: AnyPath) -> np.dtype:
    """Returns the dtype of a column, or of the items of a column of lists."""
    item = kind.value_type if _shape(kind) else kind
    item = item.value_type if pa.types.is_dictionary(item) else item
    if pa.types.is_nested(item) or isinstance(item, pa.BaseExtensionType):
        raise errors.InvalidArgumentError(
            f"{path}: The column {name!r} is {kind}, but only single values and lists of them can "
            "be read. Leave it out with `columns`."
        )
    if pa.types.is_decimal(item):
        return np.dtype(np.float64)
    return TEXT if pa.types.is_null(item) else pa.array([], item).to_numpy(False).dtype


def _check_type(file: _File, field: Field, first: Any) -> None:
    """Refuses a column that is text in one file and numbers in another, or lists in only one."""
    kind = _column(file, field.name).type
    is_text = _dtype(field.name, kind, file.path) == TEXT
    differs = field.is_inferred and is_text != (field.dtype == TEXT)
    if (differs and not pa.types.is_null(kind)) or len(_shape(kind)) != len(_shape(first)):
        raise errors.InvalidArgumentError(
            f"{file.path}: The column {field.name!r} is {kind}, but it is {first} in the first "
            "file. Choose one type with `types`, or leave it out with `columns`."
        )


def _read(file: _File, fields: Sequence[Field], tree: PyTreeDef, wanted: Selection) -> Stream:
    """Yields the `wanted` rows of a file, and reads only the row groups that hold any."""
    starts = [0, *itertools.accumulate(file.groups)]
    parts = [wanted.within(start, size) for start, size in zip(starts, file.groups, strict=False)]
    groups = [i for i, part in enumerate(parts) if len(part.picks) or part.start < file.groups[i]]
    names = [_column(file, field.name).name for field in fields]

    def blocks(batches: Generator[Any, None, None], group: int) -> Stream:
        row = starts[group]
        while row < starts[group + 1]:
            batch = next(batches)
            pairs = zip(fields, names, strict=True)
            columns = [_convert(batch[name], field, file.path, row) for field, name in pairs]
            yield from _by_shape(tree, columns, len(batch))
            row += len(batch)

    with contextlib.closing(_batches(file, names, groups)) as batches:
        for group in groups:
            yield from seeking.select(blocks(batches, group), parts[group])


def _batches(file: _File, names: list[str], groups: list[int]) -> Generator[Any, None, None]:
    size = np.clip(_BLOCK_BYTES * sum(file.groups) // max(file.nbytes, 1), 1, _BLOCK_ROWS)
    with reading(file.path) as stream:
        parquet = pq.ParquetFile(
            stream, buffer_size=_BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        if _describe(file.path, parquet) != file:
            raise ValueError("it has changed since the dataset was made.")
        for group in groups:
            yield from parquet.iter_batches(int(size), [group], names, use_threads=False)
        raise ValueError("it has fewer rows than its footer says.")


class _Values(NamedTuple):
    """A column's values. For lists, row `i` is `flat[offsets[i] : offsets[i + 1]]`."""

    flat: np.ndarray
    offsets: np.ndarray | None

    def rows(self, start: int, stop: int) -> np.ndarray:
        if self.offsets is None:
            return self.flat[start:stop]
        low, high = self.offsets[start], self.offsets[stop]
        return self.flat[low:high].reshape(stop - start, (high - low) // (stop - start))


def _convert(column: Any, field: Field, path: AnyPath, first_row: int) -> _Values:
    try:
        return _values(column, field)
    except (ValueError, pa.ArrowException) as error:
        if len(column) > 1:  # One of the halves raises, with the number of its bad row.
            half = len(column) // 2
            _convert(column[:half], field, path, first_row)
            _convert(column[half:], field, path, first_row + half)
        is_arrow = isinstance(error, pa.ArrowException)
        problem = field.wrong_value(column[0].as_py()) if is_arrow else error
    raise errors.InvalidArgumentError(f"{path}, row {first_row + 1}: {problem}")


def _values(column: Any, field: Field) -> _Values:
    offsets = None
    if _shape(column.type):  # A missing list is an empty one.
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        column, offsets = column.flatten(), np.concatenate([[0], lengths.cumsum()])
    if field.dtype.kind in "biu":
        column = column.cast(pa.from_numpy_dtype(field.dtype))
    elif field.dtype.kind in "fV" and not pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
    elif field.dtype == TEXT and not field.is_inferred:
        column = column.cast(pa.large_string())
    return _Values(field.to_numpy(column), offsets)


def _by_shape(tree: PyTreeDef, columns: Sequence[_Values], size: int) -> Stream:
    """Yields `size` rows in blocks, each of which ends where the length of a list changes."""
    changes = np.zeros(size - 1, bool)
    for column in columns:
        if column.offsets is not None:
            changes |= np.diff(column.offsets, 2) != 0
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), size]):
        yield Block(tree, [column.rows(start, stop) for column in columns], stop - start)
