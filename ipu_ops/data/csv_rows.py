"""Splits a CSV file into rows without parsing their cells, which is most of the work."""

import contextlib
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Generator

import numpy as np

from ipu_ops import errors
from ipu_ops.data.tables import reading
from ipu_ops.files import AnyPath

PIECE_LENGTH = 1 << 20
_LONGEST_ROW = 1 << 24


def pieces(path: AnyPath, encoding: str, length: int) -> Generator[str, None, None]:
    """Yields a file's text in whole lines, about `length` characters at a time."""
    import fsspec

    if path.suffix.lower() in (".zip", ".xlsx"):  # fsspec would read only the first member.
        raise errors.InvalidArgumentError(
            f"{path} is an archive, not a CSV file. Unpack or export it."
        )
    decompress = fsspec.compression.compr[fsspec.utils.infer_compression(path.name)]
    with (
        reading(path) as file,
        io.TextIOWrapper(decompress(file, mode="rb"), encoding) as text,
    ):
        try:
            while piece := text.read(length) + text.readline():
                yield piece.removeprefix("\ufeff").removesuffix("\n") + "\n"
        except UnicodeError as error:
            raise ValueError(
                f"it is not text in {encoding} ({error}). Name its encoding, as with "
                "`encoding='cp1252'` or `encoding='utf-16'`."
            ) from error


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The characters that separate cells and that quote them. `quote` may be empty."""

    separator: str
    quote: str

    def split(self, text: str, first_line: int) -> tuple[np.ndarray, np.ndarray, str]:
        r"""Returns the rows of some whole lines, their line numbers, and any unfinished last row.

        Rows with only empty cells are left out.

        >>> Dialect(",", '"').split('a,"b\nc"\n,\nd,5"\ne,"f\n', 1)
        (array(['a,"b\nc"', 'd,5"'], dtype=object), array([1, 4]), 'e,"f\n')
        """
        if self.quote and self.quote in text and self._may_quote_line_break(text):
            found = self._row.findall(text)
            rest = found.pop() if found[-1].endswith("\n") else ""
        else:
            *found, rest = text.split("\n")
        rows, lines = np.array(found, object), first_line + np.arange(len(found))
        if text.count("\n") - rest.count("\n") > len(found):
            breaks = np.fromiter(map(str.count, found, itertools.repeat("\n")), int)
            lines += breaks.cumsum() - breaks
        filler = itertools.repeat(f" \t{self.separator}{self.quote}")
        is_kept = np.fromiter(map(str.lstrip, found, filler), bool, len(found))
        for i in np.flatnonzero(~is_kept):
            # A lone `""` is how a table of one column has a missing value.
            is_kept[i] = any(self.cells(found[i])) or found[i] == (2 * self.quote or None)
        return rows[is_kept], lines[is_kept], rest

    def cells(self, row: str) -> list[str]:
        """Returns a row's cells without their quotes and outer spaces. It is slow."""
        found, quote = self._cell.findall(row + self.separator), self.quote
        return [(quoted.replace(2 * quote, quote) + bare).strip() for quoted, bare in found]

    def rows(
        self, path: AnyPath, encoding: str
    ) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
        """Yields all the rows of a file with their line numbers, many at a time."""
        line, rest = 1, ""
        with contextlib.closing(pieces(path, encoding, PIECE_LENGTH)) as texts:
            for piece in texts:
                rows, lines, rest = self.split(text := rest + piece, line)
                line += text.count("\n") - rest.count("\n")
                yield rows, lines
                if len(rest) > _LONGEST_ROW:
                    break
        if rest:
            raise errors.InvalidArgumentError(
                f"{path}, line {line}: A cell starts with {self.quote} but does not end with it. "
                "Correct the file, or pass `quote=None` if its quotes are ordinary characters."
            )

    def _may_quote_line_break(self, text: str) -> bool:
        """False if all quotes come in pairs within one line, which is much faster than `_row`."""
        codes = np.frombuffer(text.encode(), np.uint8)
        quotes, breaks = (np.flatnonzero(codes == ord(mark)) for mark in (self.quote, "\n"))
        # The index -1 is the last line break, which stands in for the one before the text.
        opens_cell = np.isin(
            codes[quotes[::2] - 1], list(f"\n{self.separator}{self.quote}".encode())
        )
        return not opens_cell.all() or bool((np.searchsorted(quotes, breaks) % 2).any())

    @functools.cached_property
    def _row(self) -> re.Pattern[str]:
        """Matches a row without its line break, or else all the remaining text."""
        q, s = re.escape(self.quote), re.escape(self.separator)
        # A quote is special only at the start of a cell. If the cell has several lines it must also
        # end with one, or a stray quote would silently swallow the rows up to the next.
        quoted = rf"{q}(?>[^{q}\n]++|{q}{q})*+{q}|{q}(?>[^{q}]++|{q}{q})*+{q}(?=[{s}\n])"
        # Before 3.11.5, Python repeats a group possessively in the wrong way unless it is atomic.
        row = rf"(?>[^{q}\n]++|(?<=[^{s}\n]){q}|{quoted})*+"
        return re.compile(rf"({row}(?=\n)|.+)\n?", re.DOTALL)

    @functools.cached_property
    def _cell(self) -> re.Pattern[str]:
        q, s = re.escape(self.quote), re.escape(self.separator)
        quoted = rf"(?:{q}((?>[^{q}]++|{q}{q})*+){q})?" if q else "()"
        return re.compile(rf"{quoted}([^{s}]*+){s}")
