"""A path at an fsspec URL, with the part of `pathlib`'s interface that every store can offer."""

import contextlib
import dataclasses
import errno
import os
import posixpath
import re
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any, Literal, Self

from ipu_ops.files.drivers import check_drivers, connected, is_object_store
from ipu_ops.files.urls import hide_secrets, restore_secrets

# The path lies in the first link of a chain that has one, and ends before an HTTP query.
_PARTS = re.compile(r"((?:\w+::)*(?:(https?)|[\w+-]+)://)(.*?)((?(2)\?.*|::\w+://.*))?", re.S)
_JOURNAL = re.compile(r"\..+\.journal")


@dataclasses.dataclass(frozen=True, repr=False)
class RemotePath:
    """A file or folder at a URL. `str` gives the URL without its credentials.

    It is stricter than fsspec, because checkpoints are deleted and resumed by what it reports:

    - Nothing comes from a cached listing.
    - Every failure is an `OSError` that names the file. A store that cannot be reached never
      looks like a missing file.
    - `*`, `?` and `[` in a name are not patterns.

    It has no `rename`, no appending and no `__fspath__`.
    """

    _origin: str
    _path: PurePosixPath
    _ending: str

    @classmethod
    def from_url(cls, url: str, argument: str) -> Self:
        """Parses `url`, and checks that its drivers are installed."""
        check_drivers(url := restore_secrets(url), argument)
        parts = _PARTS.fullmatch(url)
        assert parts is not None
        return cls(parts[1], PurePosixPath(parts[3]), parts[4] or "")

    def __str__(self) -> str:
        return hide_secrets(self._url)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __lt__(self, other: Self) -> bool:
        return str(self) < str(other)

    def __truediv__(self, name: str | PurePosixPath) -> Self:
        return self._at(PurePosixPath(posixpath.normpath(self._path / name)))  # S3 has no "..".

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def suffix(self) -> str:
        return self._path.suffix

    @property
    def parent(self) -> Self:
        return self._at(self._path.parent)

    @property
    def parents(self) -> list[Self]:
        return [self._at(parent) for parent in self._path.parents]

    @property
    def is_object_store(self) -> bool:
        """Whether the store has no folders, and replaces a file only once all of it has arrived."""
        return is_object_store(self._url)

    def with_name(self, name: str) -> Self:
        return self._at(self._path.with_name(name))

    def absolute(self) -> Self:
        return self

    def resolve(self) -> Self:
        return self / "."

    def is_relative_to(self, other: object) -> bool:
        return other == self or other in self.parents

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() not in (None, "directory")

    def stat(self) -> os.stat_result:
        """Returns the size, and the time of the last write or else 0. Other fields are 0."""
        with self.store() as (store, key):
            size, written = store.size(key), 0
            with contextlib.suppress(NotImplementedError):
                written = store.modified(key).timestamp()
        return os.stat_result((0, 0, 0, 0, 0, 0, size, 0, written, 0))

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in self.entries() if not _JOURNAL.fullmatch(name))

    def entries(self) -> dict[str, dict[str, Any]]:
        """Returns what fsspec knows about each file and folder in this folder, by name."""
        with self.store() as (store, key):
            found = {info["name"].rstrip("/"): info for info in store.ls(key, detail=True)}
        # A store may list the folder itself.
        return {posixpath.basename(x): found[x] for x in found if x.strip("/") != key.strip("/")}

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Creates the folder and its parents if the store has folders. Never creates a bucket."""
        if not self.is_object_store:
            with self.store() as (store, key):
                store.makedirs(key, exist_ok=exist_ok)

    def rmdir(self) -> None:
        """Deletes the folder if it is empty, and raises `OSError` if it is not."""
        if self.entries():
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(self))
        if not self.is_object_store:
            with self.store() as (store, key):
                store.rmdir(key)

    def open(self, mode: Literal["rb"] = "rb") -> IO[bytes]:
        """Opens the file for reading a part at a time."""
        with self.store() as (store, key):
            file: IO[bytes] = store.open(key, mode)
        return file

    def read_range(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self.store() as (store, key):
            return bytes(store.cat_file(key, start=start, end=stop))

    def read_bytes(self) -> bytes:
        """Returns the contents. They are whole even if `replace_bytes` was interrupted."""
        stored, journalled = self.read_range(), self._journalled()
        return stored if journalled is None else journalled

    def read_text(self, encoding: str, errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def write_bytes(self, contents: bytes | memoryview) -> None:
        """Writes the file. A failure may leave a part of it."""
        with self.store() as (store, key):
            store.pipe_file(key, bytes(contents))

    def replace_bytes(self, contents: bytes | memoryview) -> None:
        """Writes the file so that after any failure, `read_bytes` gives all the old or all the new.

        A store may write in place. So the contents first go to a journal with a checksum, which
        stands in for the file until the file is whole.
        """
        if self.is_object_store:
            return self.write_bytes(contents)
        if (interrupted := self._journalled()) is not None and self.exists():
            self.write_bytes(interrupted)
        self._journal.write_bytes(_seal(contents) + contents)
        self.write_bytes(contents)
        return _delete(self._journal)

    def touch(self) -> None:
        """Writes an empty file."""
        self.write_bytes(b"")

    def unlink(self, missing_ok: bool = True) -> None:
        """Deletes the file. Not every store says whether there was one, so that is no error."""
        _delete(self)
        if not self.is_object_store and self._journal.exists():
            _delete(self._journal)

    def store(self) -> contextlib.AbstractContextManager[tuple[Any, str]]:
        """Yields the fsspec file system and the path in it. Errors in the block name this path."""
        return connected(self._url)

    @property
    def _url(self) -> str:
        return self._origin + (str(self._path) if self._path.parts else "") + self._ending

    @property
    def _journal(self) -> Self:
        return self.with_name(f".{self.name}.journal")

    def _at(self, path: PurePosixPath) -> Self:
        return dataclasses.replace(self, _path=path)

    def _kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.store() as (fs, key):
            return str(fs.info(key)["type"])
        return None

    def _journalled(self) -> bytes | None:
        """Returns the contents in the journal, if there is a whole one."""
        if self.is_object_store or not self._journal.exists():
            return None
        with contextlib.suppress(FileNotFoundError):
            seal, _, contents = self._journal.read_range().partition(b"\n")
            if seal + b"\n" == _seal(contents):
                return contents
        return None


def _delete(path: RemotePath) -> None:
    try:
        with path.store() as (store, key):
            store.rm_file(key)
    except OSError:  # Drivers differ in what they raise for a missing file.
        if path.exists():
            raise


def _seal(contents: bytes | memoryview) -> bytes:
    return b"%d %d;\n" % (memoryview(contents).nbytes, zlib.crc32(contents))
