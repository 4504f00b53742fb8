"""What reading CSV and Parquet has in common: finding files, and choosing and filling columns."""

import contextlib
import dataclasses
import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ipu_ops import errors
from ipu_ops.arrays import arrow_as_numpy
from ipu_ops.data.elements import as_dtype
from ipu_ops.files import AnyPath, PathLike, RemotePath, as_path, folders_in, names_in

TEXT = np.dtype(object)
FILES_AT_ONCE = 8
"""How many files are inspected at a time, since a remote store takes long to answer."""

_REQUEST_BYTES = 4 << 20


def find_files(paths: PathLike | Iterable[PathLike]) -> list[AnyPath]:
    """Lists the files that some paths, patterns, folders or URLs name. Matches are sorted."""
    is_many = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    found = [file for path in (paths if is_many else [paths]) for file in _expand(path)]  # type: ignore[union-attr]
    if not found:
        raise ValueError("`paths` is empty. Name at least one file.")
    return found


def _expand(given: Any) -> Sequence[AnyPath]:
    path = as_path(given, "paths").absolute()
    if path.is_file():
        return [path]
    if path.is_dir():
        matches = _files_in(path)
    elif isinstance(path, RemotePath):
        matches = _glob_remote(path)
    else:
        names = glob.glob(str(as_path(given)), recursive=True)  # noqa: PTH207 (it may be absolute)
        matches = [file.absolute() for file in map(Path, names) if not file.is_dir()]
    if not matches:
        raise errors.NotFoundError(f"No file matches {path}.")
    return sorted(matches, key=str)


def is_partition(folder: str) -> bool:
    """Returns whether a folder's name gives a column's value, as `day=1` does."""
    return "=" in folder[1:]


def _files_in(folder: AnyPath) -> list[AnyPath]:
    """Lists the files of a folder and its partitions, without those such as Spark's `_SUCCESS`."""
    files, folders = [], {child.name for child in folders_in(folder)}
    for name in names_in(folder):
        if name in folders and is_partition(name) and not name.startswith("."):
            files += _files_in(folder / name)
        elif name.startswith((".", "_")):
            continue
        elif name in folders:
            raise errors.InvalidArgumentError(
                f"{folder} holds the folder {name!r}, which is not a partition such as `day=1`. "
                f"Choose the files with a pattern, as in '{folder}/*.*' or '{folder}/**/*.*'."
            )
        else:
            files.append(folder / name)
    return files


def _glob_remote(pattern: RemotePath) -> list[AnyPath]:
    folder = pattern
    while glob.has_magic(str(folder)) and folder.parent != folder:
        folder = folder.parent
    with folder.store() as (_, root), pattern.store() as (store, key):
        found = store.glob(key, detail=True)
    names = (name for name, info in found.items() if info["type"] != "directory")
    return [folder / name.lstrip("/").removeprefix(root.strip("/")).lstrip("/") for name in names]


@contextlib.contextmanager
def reading(path: AnyPath) -> Iterator[IO[bytes]]:
    """Opens a file. Any error in the block is raised as a failure to read that file."""
    try:
        if isinstance(path, RemotePath):
            with path.store() as (store, key), store.open(key, block_size=_REQUEST_BYTES) as file:
                yield file
        else:
            with path.open("rb") as file:
                yield file
    except Exception as error:
        is_absent = isinstance(error, FileNotFoundError)
        kind = errors.NotFoundError if is_absent else errors.InvalidArgumentError
        raise kind(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


@dataclasses.dataclass(frozen=True)
class Field:
    """A column to read.

    Attributes:
        default: Replaces missing values. `None` refuses them, except in text, where it means "".
        is_inferred: Whether `dtype` comes from the first file, and not from the user.
    """

    name: str
    dtype: np.dtype
    default: Any
    is_inferred: bool

    @property
    def arrow_type(self) -> Any:
        """The type to parse text as. Floats are narrowed afterwards, to notice an overflow."""
        import pyarrow as pa

        if self.dtype == TEXT:
            return pa.string()
        return pa.from_numpy_dtype(self.dtype) if self.dtype.kind in "biu" else pa.float64()

    def to_numpy(self, values: Any) -> np.ndarray:
        """Converts an Arrow array. A missing or overflowing value raises `ValueError`."""
        if not values.null_count:
            return self._cast(arrow_as_numpy(values))
        if self.default is None and self.dtype != TEXT:
            example = "np.nan" if self.dtype.kind == "f" else 0
            raise ValueError(
                f"The column {self.name!r} has no value. Say what to put in its place, as with "
                f"`defaults={{{self.name!r}: {example}}}`."
            )
        filled = np.full(len(values), "" if self.default is None else self.default, self.dtype)
        filled[arrow_as_numpy(values.is_valid())] = self._cast(arrow_as_numpy(values.drop_null()))
        return filled

    def wrong_value(self, value: Any) -> str:
        """Says that the column cannot hold `value`, and what to do."""
        origin = ", the type of its first rows" if self.is_inferred else ""
        wider = "float" if self.dtype.kind != "f" and "." in str(value) else "str"
        return (
            f"The column {self.name!r} holds {value!r:.80}, which is not {self.dtype}{origin}. "
            f"Correct the file, or choose a type, as with `types={{{self.name!r}: {wider}}}`."
        )

    def rounded(self, integer: Any) -> str:
        """Says that a column of floats would change `integer`, and what to do."""
        return (
            f"The column {self.name!r} holds {integer}, which {self.dtype} would round. Read ids "
            f"with `types={{{self.name!r}: int}}` and a default such as -1, or as `str`. To allow "
            f"the rounding, pass `types={{{self.name!r}: float}}`."
        )

    def _cast(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == self.dtype:
            return values
        with np.errstate(over="ignore"):
            cast = values.astype(self.dtype)
        if values.dtype.kind == "f" and (lost := values[np.isinf(cast) != np.isinf(values)]).size:
            raise ValueError(self.wrong_value(lost[0].item()))
        may_round = self.is_inferred and values.dtype.kind in "iu" and cast.dtype.kind == "f"
        # Python compares an integer with a float exactly.
        if may_round and (lost := values[cast.astype(object) != values.astype(object)]).size:
            raise ValueError(self.rounded(lost[0]))
        return cast


class Choice:
    """The arguments `columns`, `types` and `defaults`, checked."""

    def __init__(
        self,
        columns: Iterable[str] | None,
        types: Mapping[str, Any] | None,
        defaults: Mapping[str, Any] | None,
    ) -> None:
        self.columns = None if columns is None else as_names("columns", columns)
        self.types = {name: _as_type(name, x) for name, x in _by_name("types", types).items()}
        self.defaults = _by_name("defaults", defaults)
        self.mentioned = list(dict.fromkeys([*(self.columns or ()), *self.types, *self.defaults]))
        if self.columns and (unread := self.mentioned[len(self.columns) :]):
            raise ValueError(
                f"`types` or `defaults` names {unread}, but `columns` has only {self.columns}."
            )

    def names(self, header: Sequence[str], path: AnyPath) -> list[str]:
        """Returns the columns to read, spelled as the user did, or else as the first file does."""
        spelled = {position_of(name, header, path): name for name in self.mentioned}
        if len(spelled) < len(self.mentioned):
            raise ValueError(f"{self.mentioned} names a column twice. Spell it in one way.")
        return self.columns or [spelled.get(i, name) for i, name in enumerate(header) if name]

    def field(self, name: str, inferred: np.dtype) -> Field:
        dtype, default = self.types.get(name, inferred), self.defaults.get(name)
        if default is not None and not _holds(dtype, default):
            kind = "text" if dtype == TEXT else dtype
            raise ValueError(
                f"`defaults` has {default!r} for the column {name!r}, which is {kind}. Give a "
                "default of that type, or change the column's type with `types`."
            )
        return Field(name, dtype, default, is_inferred=name not in self.types)


def as_names(argument: str, names: Iterable[str]) -> list[str]:
    listed = [] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"`{argument}` must be a list of names, but got {names!r}.")
    if len(set(listed)) < len(listed):
        raise ValueError(f"`{argument}` has a name twice: {listed}.")
    return listed


def folded(name: str) -> str:
    """Returns a column's name without what may differ between files: case and outer spaces."""
    return name.strip().casefold()


def position_of(name: str, header: Sequence[str], path: AnyPath) -> int:
    """Finds a column in a file's header. An exact match wins over one in another letter case."""
    found = [i for i, other in enumerate(header) if other == name]
    found = found or [i for i, other in enumerate(header) if folded(other) == folded(name)]
    if len(found) != 1:
        problem = f"has {len(found)} columns named" if found else "has no column"
        raise errors.InvalidArgumentError(
            f"{path} {problem} {name!r}. Its columns are {list(header)!s:.500}."
        )
    return found[0]


def _by_name(argument: str, values: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(values, Mapping | None) or not all(isinstance(x, str) for x in values or ()):
        raise TypeError(f"`{argument}` must be a dict with columns' names as keys, got {values!r}.")
    return dict(values or {})


def _as_type(name: str, given: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        dtype = as_dtype(given)
        if given is not None and (dtype.kind in "biufO" or dtype.name == "bfloat16"):
            return dtype
    raise TypeError(
        f"`types` has {given!r} for the column {name!r}. Use `str`, `bool`, or a type of number "
        "such as `np.float32`."
    )


def _holds(dtype: np.dtype, value: Any) -> bool:
    if dtype == TEXT or isinstance(value, str | bytes):
        return dtype == TEXT and isinstance(value, str | bytes)
    try:
        with np.errstate(all="ignore"):
            cast = np.asarray(value).astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return False
    return not cast.shape and (dtype.kind not in "biu" or bool(cast == value))
