"""Finds a CSV file's separator, header, decimal mark and column types from its first rows."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.csv

from ipu_ops import errors
from ipu_ops.data.csv_rows import Dialect, pieces
from ipu_ops.data.tables import TEXT, folded
from ipu_ops.files import AnyPath

_SEPARATORS = ",;\t|"
_HEAD_ROWS = 50
_MISSING = frozenset(pyarrow.csv.ConvertOptions().null_values)
_BOOLEANS = frozenset({"true", "True", "TRUE", "false", "False", "FALSE"})
_INTEGER = re.compile(r"-?[0-9]+")
NUMBER = re.compile(r"[+-]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)", re.I)
GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}((,[0-9]{3})+(\.[0-9]+)?|(\.[0-9]{3})+,[0-9]+)")
"""A number that may have a mark between its thousands."""
POINT_OR_THOUSANDS = r"^\s*[+-]?[1-9][0-9]{0,2}\.[0-9]{3}\s*$"
"""A number such as 1.234, which is over a thousand where the decimal mark is a comma."""


@dataclasses.dataclass(frozen=True)
class Format:
    """How the user says that the files are written. `None` leaves a choice to each file."""

    names: Sequence[str] | None
    separator: str | None
    decimal: str | None
    quote: str | None
    encoding: str

    def __post_init__(self) -> None:
        marks = {"separator": self.separator, "decimal": self.decimal, "quote": self.quote}
        for name, mark in marks.items():
            is_character = isinstance(mark, str) and len(mark) == 1 and mark.isascii()
            if mark is not None and (not is_character or mark in "\r\n"):
                raise ValueError(f"`{name}` must be one ASCII character, but got {mark!r}.")


class Head(NamedTuple):
    """The start of a CSV file.

    Attributes:
        line: The line of the header, or 0 if the file has none.
        rows: The first rows below the header.
    """

    dialect: Dialect
    header: Sequence[str]
    line: int
    rows: Sequence[str]

    def columns(self, count: int | None = None) -> list[Sequence[str]]:
        """Returns the cells of each column in the first `count` rows, skipping ragged rows."""
        width, rows = len(self.header), map(self.dialect.cells, self.rows[:count])
        return list(zip(*(row for row in rows if len(row) == width), strict=True)) or [()] * width


def read_head(path: AnyPath, given: Format, wanted: Sequence[str], length: int) -> Head:
    """Reads about `length` characters. The header is the first row with the columns `wanted`."""
    with contextlib.closing(pieces(path, given.encoding, length)) as texts:
        text = next(texts, "")
    dialects = (Dialect(mark, given.quote or "") for mark in given.separator or _SEPARATORS)
    _, head = max((_as_table(text, x, given.names, wanted) for x in dialects), key=lambda x: x[0])
    if not head.header:
        raise errors.InvalidArgumentError(f"{path} has no header: it is empty, or a quote is open.")
    if head.line and not wanted and any(map(NUMBER.fullmatch, head.header)):
        raise errors.InvalidArgumentError(
            f"{path}, line {head.line}: The header seems to be data: {list(head.header)!s:.200}. "
            "If the file has no header, pass `names`. If this is one, choose from it by `columns`."
        )
    if head.line and not wanted and (unnamed := _unnamed_data(head)):
        raise errors.InvalidArgumentError(
            f"{path}, line {head.line}: The header {list(head.header)!s:.200} seems to be a title, "
            f"since it has no name above {unnamed!r:.80}. Name the columns to read with `columns`: "
            "the first row that has them all is then the header."
        )
    return head


def _unnamed_data(head: Head) -> str | None:
    """Returns a cell from a column that has no name, unless the column is like pandas' index."""
    for i, cells in enumerate(head.columns(_HEAD_ROWS)):
        if not head.header[i] and (filled := list(filter(None, cells))):
            is_number = [bool(NUMBER.fullmatch(cell)) for cell in filled]
            starts_with_name = not is_number[0] and len(filled) > 1 and all(is_number[1:])
            if any(head.header[:i]) or starts_with_name:
                return filled[0]
    return None


def _as_table(
    text: str, dialect: Dialect, names: Sequence[str] | None, wanted: Sequence[str]
) -> tuple[tuple[bool, float, int], Head]:
    """Reads `text` in one dialect. Returns how much it then looks like a table, and its head."""
    rows, lines, _ = dialect.split(text, 1)
    cells = [dialect.cells(row) for row in rows[:_HEAD_ROWS]]
    widths = collections.Counter(map(len, cells))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    regularity = widths[width] / len(cells) if width > 1 else 0
    if names:
        start = int(bool(cells) and list(map(folded, cells[0])) == list(map(folded, names)))
        head = Head(dialect, names, int(lines[0]) if start else 0, list(rows[start:]))
        return (width == len(names), regularity, width), head
    titles_last = sorted(range(len(cells)), key=lambda i: _is_title(cells[i], width))
    needed = set(map(folded, wanted))
    matching = [i for i in titles_last if needed <= set(map(folded, cells[i]))]
    if (at := next(iter(matching + titles_last), None)) is None:
        return (False, 0, 0), Head(dialect, (), 0, ())
    head = Head(dialect, cells[at], int(lines[at]), list(rows[at + 1 :]))
    return (bool(matching), regularity, width if regularity else len(cells[at])), head


def _is_title(row: Sequence[str], width: int) -> bool:
    # The header of one column beside pandas' unnamed index is ",name".
    return sum(map(bool, row)) == 1 and width > (1 if row[0] else 2)


def infer_type(cells: Iterable[str], default: Any) -> np.dtype:
    """Returns the type of a column that starts with `cells`, and whose default is `default`.

    If most cells are numbers so is the column, and the other cells will be reported as mistakes.

    >>> columns = ["1", ""], ["1", "2.5"], ["1", "007"], ["1", "2", "x"], ["1", "x"]
    >>> [infer_type(column, None).name for column in columns]
    ['int64', 'float64', 'object', 'int64', 'object']
    """
    present = [cell for cell in cells if cell not in _MISSING]
    if isinstance(default, str) or (not present and default is None):
        return TEXT
    if not present:
        return np.asarray(default).dtype
    if _BOOLEANS.issuperset(present):
        return np.dtype(bool)
    numbers = [cell for cell in present if NUMBER.fullmatch(cell) or GROUPED.fullmatch(cell)]
    integers = list(filter(_INTEGER.fullmatch, numbers))
    is_whole = len(integers) == len(numbers)
    has_zeros = any(digits.startswith("0") and digits != "0" for digits in integers)
    is_too_large = is_whole and not all(map(_fits_int64, integers))
    if 2 * len(numbers) <= len(present) or has_zeros or is_too_large:
        return TEXT
    is_integer = is_whole and not isinstance(default, float | np.floating)
    return np.dtype(np.int64 if is_integer else np.float64)


def _fits_int64(digits: str) -> bool:
    return len(digits) <= 20 and -(2**63) <= int(digits) < 2**63


def decimal_mark(head: Head, positions: Iterable[int]) -> str | None:
    """Returns the decimal mark that the columns at `positions` show, or `None` if they do not."""
    if head.dialect.separator == ",":
        return "."
    columns = head.columns()
    numbers = [cell for i in positions for cell in columns[i] if NUMBER.fullmatch(cell)]
    if head.dialect.separator == ";" and any(
        "," in x and not GROUPED.fullmatch(x) for x in numbers
    ):
        return ","
    return "." if any("." in x and not re.match(POINT_OR_THOUSANDS, x) for x in numbers) else None
