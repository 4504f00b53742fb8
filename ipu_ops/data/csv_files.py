"""Builds the plan of `Dataset.from_csv`: rows are read as text, and pyarrow parses them later."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ipu_ops import errors
from ipu_ops.data import threads
from ipu_ops.data.blocks import Block, gather, join
from ipu_ops.data.csv_heads import (
    GROUPED,
    NUMBER,
    POINT_OR_THOUSANDS,
    Format,
    Head,
    decimal_mark,
    infer_type,
    read_head,
)
from ipu_ops.data.csv_rows import Dialect
from ipu_ops.data.elements import ArraySpec, Signature
from ipu_ops.data.partitions import Partitions
from ipu_ops.data.plans import UNKNOWN, DatasetPlan, Deferred
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream
from ipu_ops.data.tables import FILES_AT_ONCE, TEXT, Choice, Field, folded, position_of
from ipu_ops.files import AnyPath

_Piece = tuple[np.ndarray, np.ndarray]  # Some rows, and their line numbers.

_SAMPLE_LENGTH, _SAMPLE_ROWS = 1 << 20, 10_000
_HEAD_LENGTH = 1 << 16
_PARSE_LENGTH = 1 << 18
_RAW = Signature(
    jax.tree.structure(("text", "file", "line")),
    tuple(ArraySpec((), np.dtype(dtype)) for dtype in (object, int, int)),
)
_WHOLE = re.compile(r"([+-]?[0-9]+)([.,]0*)?")
_LEADING_ZERO = r"^\s*0([0-9]+\s*$|[xX])"
_MAY_HAVE_LEADING_ZERO = re.compile(r"0(?<![0-9A-Za-z.]0)[0-9xX]")


def from_csv(paths: Sequence[AnyPath], choice: Choice, given: Format) -> DatasetPlan:
    files = _Files(paths, choice, given)
    raw = DatasetPlan(files.read, UNKNOWN, _RAW, lambda: _RAW)
    signature = files.signature
    return raw.transformed(
        files.parse,
        declared=signature,
        infer=lambda: signature,
        deferred=Deferred(raw, files.parse, can_skip=True),
        recipe=([path.stat().st_size for path in paths],),
    )


class _Files:
    """Some CSV files, all of whose headers have been checked."""

    def __init__(self, paths: Sequence[AnyPath], choice: Choice, given: Format) -> None:
        self._paths, self._given = paths, given
        self._fields, self._added = _columns(paths, choice, given)
        specs = {x.name: ArraySpec((), x.dtype) for x in self._fields}
        specs |= {name: ArraySpec((), values.dtype) for name, values in self._added.items()}
        leaves, tree = jax.tree.flatten(specs)
        self.signature = Signature(tree, tuple(leaves))
        found = list(threads.mapped(self._inspect, (path for path in paths), FILES_AT_ONCE))
        self._heads = [head for head, _ in found]
        # Rows of files that are written alike are parsed together.
        numbers: dict[_Parser, int] = {}
        self._parser_of = np.array([numbers.setdefault(x, len(numbers)) for _, x in found])
        self._parsers = list(numbers)

    def read(self, key: PassKey) -> Stream:
        """Yields each row's text, with the number of its file and of its line."""
        for number, (path, head) in enumerate(zip(self._paths, self._heads, strict=True)):
            with contextlib.closing(head.dialect.rows(path, self._given.encoding)) as pieces:
                for rows, lines in _below_header(pieces, head, path):
                    yield Block(_RAW.tree, [rows, np.full(len(rows), number), lines], len(rows))

    def parse(self, blocks: Iterator[Block]) -> Stream:
        for block in _combined(blocks):
            parsers = self._parser_of[gather(block.columns[1])]
            if (parsers == parsers[0]).all():
                yield self._parse(block)
                continue
            groups = [np.flatnonzero(parsers == parser) for parser in np.unique(parsers)]
            parsed = join([self._parse(block[group]) for group in groups])
            yield parsed[np.argsort(np.concatenate(groups))]

    def _inspect(self, path: AnyPath) -> "tuple[Head, _Parser]":
        head = read_head(path, self._given, [field.name for field in self._fields], _HEAD_LENGTH)
        places = {x: position_of(x.name, head.header, path) for x in self._fields}
        floats = (places[x] for x in self._fields if x.dtype.kind in "fV")
        decimal = self._given.decimal or decimal_mark(head, floats)
        parser = _Parser(head.dialect, decimal, len(head.header), tuple(places.items()))
        return head._replace(rows=()), parser

    def _parse(self, block: Block) -> Block:
        rows, files, lines = map(gather, block.columns)
        parser = self._parsers[self._parser_of[files[0]]]
        try:
            columns = parser.parse(rows) | {name: x[files] for name, x in self._added.items()}
            return Block(self.signature.tree, [columns[x] for x in sorted(columns)], block.size)
        except ValueError:
            bad = parser.first_bad(rows)
        path, header, line = self._paths[files[bad]], self._heads[files[bad]].line, lines[bad]
        problem = parser.problem(rows[bad], header)
        has_number = any(map(NUMBER.fullmatch, parser.dialect.cells(rows[bad])))
        if header and line <= header + 2 and not has_number:
            problem += f" If line {header} is a title and not the header, pass `columns`."
        raise errors.InvalidArgumentError(f"{path}, line {line}: {problem}")


def _below_header(pieces: Iterator[_Piece], head: Head, path: AnyPath) -> Iterator[_Piece]:
    """Yields the rows after the header, which must still be the one that `head` has."""
    has_passed = not head.line
    for rows, lines in pieces:
        start = np.searchsorted(lines, head.line, side="right")
        if start and lines[start - 1] == head.line:
            has_passed = head.dialect.cells(rows[start - 1]) == head.header
        if start < len(rows):
            if not has_passed:
                break
            yield rows[start:], lines[start:]
    if not has_passed:
        raise errors.InvalidArgumentError(
            f"{path} has changed its header since the dataset was made."
        )


def _combined(blocks: Iterator[Block]) -> Stream:
    """Joins small blocks of rows, since each parse has a fixed cost. The first stays alone."""
    parts, length, goal = [], 0, 0
    for block in blocks:
        parts.append(block)
        length += sum(map(len, gather(block.columns[0])))
        if length >= goal:
            yield join(parts)
            parts, length, goal = [], 0, min(2 * length, _PARSE_LENGTH)
    if parts:
        yield join(parts)


def _columns(
    paths: Sequence[AnyPath], choice: Choice, given: Format
) -> tuple[list[Field], dict[str, np.ndarray]]:
    """Returns the columns to read from the files, and each file's value in those from folders."""
    partitions = Partitions(paths)
    in_folders = set(map(folded, partitions.names()))
    wanted = [name for name in choice.mentioned if folded(name) not in in_folders]
    head: Head
    for path in paths:
        if (head := read_head(path, given, wanted, _SAMPLE_LENGTH)).rows:
            break
    names = choice.names([*head.header, *partitions.names(head.header)], path)
    added = partitions.columns(names, head.header, choice)
    names = sorted(name for name in names if name not in added)
    columns = head.columns(_SAMPLE_ROWS if set(names) - set(choice.types) else 0)
    samples = {name: columns[position_of(name, head.header, path)] for name in names}
    return [choice.field(x, infer_type(samples[x], choice.defaults.get(x))) for x in names], added


@dataclasses.dataclass(frozen=True)
class _Parser:
    """Parses rows of `width` cells. `places` has the position of each column to read.

    If `decimal` is `None` it is taken to be ".", but a number that could mean more is refused.
    """

    dialect: Dialect
    decimal: str | None
    width: int
    places: tuple[tuple[Field, int], ...]

    def parse(self, rows: Sequence[str] | np.ndarray) -> dict[str, np.ndarray]:
        """Returns an array for each column. A bad row raises `ValueError`."""
        text = "\n".join(rows) + "\n"
        data = text.encode()
        # With no `places`, pyarrow reads all columns.
        columns = zip(self.places, self._read(data, self._typed), strict=False)
        arrays = {field.name: _to_numpy(field, values) for (field, _), values in columns}
        if self._ids and _MAY_HAVE_LEADING_ZERO.search(text):
            self._refuse(data, self._ids, _LEADING_ZERO)  # As numbers, 007 and 7 would be one.
        if self.decimal is None and self._floats:
            self._refuse(data, self._floats, POINT_OR_THOUSANDS)
        for field, position in self.places:
            if field.is_inferred and field.dtype.kind == "f":
                self._refuse_rounded(rows, field, position, arrays[field.name])
        return arrays

    def _refuse(self, data: bytes, positions: Sequence[str], pattern: str) -> None:
        """Raises if the text of a cell at one of the `positions` matches `pattern`."""
        types = dict.fromkeys(positions, pa.string())
        options = pyarrow.csv.ConvertOptions(column_types=types, include_columns=positions)
        cells = pa.concat_arrays(self._read(data, options))
        if pc.any(pc.match_substring_regex(cells, pattern)).as_py():
            raise pa.ArrowInvalid(f"A cell matches {pattern}.")

    def _refuse_rounded(
        self, rows: Sequence[str] | np.ndarray, field: Field, position: int, values: np.ndarray
    ) -> None:
        for i in np.flatnonzero(np.abs(values) >= 2.0**53).tolist():
            whole = _WHOLE.fullmatch(self.dialect.cells(rows[i])[position])
            if whole and int(whole[1]) != values[i].item():
                raise ValueError(field.rounded(whole[1]))

    def first_bad(self, rows: np.ndarray) -> int:
        """Returns the index of the first row that cannot be parsed. There must be one."""
        low, high = 0, len(rows)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.error_in(rows[low:middle]) else (middle, high)
        return low

    def problem(self, row: str, header_line: int) -> str:
        """Says why a row cannot be parsed, and what to do."""
        cells = self.dialect.cells(row)
        if len(cells) != self.width:
            header = f"the header on line {header_line}" if header_line else "`names`"
            return (
                f"The row has {len(cells)} cells, but {header} has {self.width}: {row!r:.200}. "
                f"Quote each cell that holds {self.dialect.separator!r}, or pass another "
                "`separator`."
            )
        for field, position in self.places:
            error = dataclasses.replace(self, places=((field, position),)).error_in([row])
            if isinstance(error, pa.ArrowInvalid):
                return self._wrong_value(field, cells[position])
            if error:
                return str(error)
        return f"The row cannot be read: {self.error_in([row])}"

    def _wrong_value(self, field: Field, cell: str) -> str:
        if self.decimal == "." or not re.match(POINT_OR_THOUSANDS, cell):
            return field.wrong_value(cell) + self._hint(cell)
        return (
            f"The column {field.name!r} holds {cell!r}, which may mean {cell.replace('.', '')}. If "
            "'.' is the decimal mark, pass `decimal='.'`. If it is a mark between thousands, save "
            f"the file without those, or pass `types={{{field.name!r}: str}}` and remove them in "
            "`map`."
        )

    def _hint(self, cell: str) -> str:
        if re.match(r"0[0-9]+$", cell):
            return " As a number it would lose its leading zeros."
        hint = " Numbers cannot have a mark between thousands." if GROUPED.fullmatch(cell) else ""
        other = "." if self.decimal == "," else ","
        if re.fullmatch(rf"[+-]?[0-9]*\{other}[0-9]+", cell):
            return f" If {other!r} is the decimal mark, pass `decimal={other!r}`.{hint}"
        return hint

    def error_in(self, rows: Sequence[str] | np.ndarray) -> ValueError | None:
        try:
            self.parse(rows)
        except ValueError as error:
            return error
        return None

    def _read(self, data: bytes, conversion: Any) -> list[Any]:
        table = pyarrow.csv.read_csv(pa.py_buffer(data), *self._options, conversion)
        return [column.chunk(0) for column in table.combine_chunks().columns]

    @functools.cached_property
    def _options(self) -> tuple[Any, Any]:
        names, quote = list(map(str, range(self.width))), self.dialect.quote or False
        return (
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**31 - 1),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.separator, quote_char=quote, newlines_in_values=True
            ),
        )

    @functools.cached_property
    def _typed(self) -> Any:
        types = {str(position): field.arrow_type for field, position in self.places}
        options = pyarrow.csv.ConvertOptions(
            column_types=types, include_columns=list(types), decimal_point=self.decimal or "."
        )
        for name in ("null_values", "true_values", "false_values"):  # For files written as "a, b".
            words = getattr(options, name)
            setattr(options, name, words + [f" {word}" for word in words])
        return options

    @functools.cached_property
    def _ids(self) -> list[str]:
        """The columns that are only inferred to be integers, or floats because of their default."""
        return [
            str(i)
            for x, i in self.places
            if x.is_inferred and (x.dtype.kind == "i" or isinstance(x.default, float | np.floating))
        ]

    @functools.cached_property
    def _floats(self) -> list[str]:
        return [str(i) for x, i in self.places if x.dtype.kind in "fV"]


def _to_numpy(field: Field, values: Any) -> np.ndarray:
    array = field.to_numpy(values)
    if field.dtype == TEXT and field.default:  # Only an empty cell is missing text: "NA" is not.
        array[array == ""] = field.default
    return array
