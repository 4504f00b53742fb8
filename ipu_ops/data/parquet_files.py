"""Builds the plan of `Dataset.from_parquet`."""

import contextlib
import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jax.tree_util import PyTreeDef

from ipu_ops import errors
from ipu_ops.data import seeking, threads
from ipu_ops.data.elements import ArraySpec, Dimension, ListSize, Signature
from ipu_ops.data.lists import Lists, by_shape
from ipu_ops.data.partitions import Partitions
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
    partitions = Partitions(paths)
    names = sorted(choice.names([*header, *partitions.names(header)], paths[0]))
    added = partitions.columns(names, header, choice)
    types = {name: _column(files[0], name).type for name in names if name not in added}
    fields = [choice.field(name, _dtype(name, kind, paths[0])) for name, kind in types.items()]
    for file, field in itertools.product(files, fields):
        _check_type(file, field, types[field.name])
    specs = {x.name: ArraySpec(_shape(types[x.name]), x.dtype) for x in fields}
    specs |= {name: ArraySpec((), values.dtype) for name, values in added.items()}
    leaves, tree = jax.tree.flatten(specs)
    signature = Signature(tree, tuple(leaves))

    def seek(key: PassKey, wanted: Selection) -> Stream:
        first = 0
        for i, file in enumerate(files):
            constants = {name: values[i : i + 1] for name, values in added.items()}
            yield from _read(file, fields, constants, tree, wanted.within(first, sum(file.groups)))
            first += sum(file.groups)

    return DatasetPlan(
        lambda key: seek(key, Selection(0)),
        sum(sum(file.groups) for file in files),
        signature,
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


def _shape(kind: Any) -> tuple[Dimension, ...]:
    if pa.types.is_fixed_size_list(kind):
        return (kind.list_size,)
    return (ListSize(),) if pa.types.is_list(kind) or pa.types.is_large_list(kind) else ()


def _dtype(name: str, kind: Any, path: AnyPath) -> np.dtype:
    """Returns the dtype of a column, or of the items of a column of lists."""
    item = kind.value_type if _shape(kind) else kind
    item = item.value_type if pa.types.is_dictionary(item) else item
    if pa.types.is_nested(item) or isinstance(item, pa.BaseExtensionType):
        raise errors.InvalidArgumentError(
            f"{path}: The column {name!r} is {kind}, but only single values and lists of them can "
            "be read. Leave it out with `columns`."
        )
    if pa.types.is_decimal(item):  # Databases export integers, such as ids, in this way.
        return np.dtype(np.float64 if item.scale else np.int64)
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


def _read(
    file: _File,
    fields: Sequence[Field],
    constants: Mapping[str, np.ndarray],
    tree: PyTreeDef,
    wanted: Selection,
) -> Stream:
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
            columns = {x.name: _convert(batch[name], x, file.path, row) for x, name in pairs}
            columns |= {name: value.repeat(len(batch)) for name, value in constants.items()}
            yield from by_shape(tree, [columns[name] for name in sorted(columns)], 0, len(batch))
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


def _convert(column: Any, field: Field, path: AnyPath, first_row: int) -> np.ndarray | Lists:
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


def _values(column: Any, field: Field) -> np.ndarray | Lists:
    if _shape(column.type):  # A missing list is an empty one.
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        return Lists.of_lengths(_items(column.flatten(), field), lengths)
    return _items(column, field)


def _items(column: Any, field: Field) -> np.ndarray:
    is_number = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
    is_cast_by_field = field.dtype.kind in "fV" and is_number
    if field.dtype.kind in "biufV" and not is_cast_by_field:
        column = column.cast(field.arrow_type)
    elif field.dtype == TEXT and not field.is_inferred:
        column = column.cast(pa.large_string())
    return field.to_numpy(column)
