"""Atomic file writes: after a crash or power cut, a file has either its old or its new contents."""

import contextlib
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def local_path(argument: str, path: PathLike) -> str:
    """Returns `path` made absolute. For a URL, raises `ValueError` naming the option `argument`."""
    if re.match(r"\w{2,}:/", given := os.fspath(path)):  # A `Path` drops the second slash.
        raise ValueError(f"`{argument}` is the URL {given}. Use a local or mounted directory.")
    return str(Path(given).absolute())


@contextlib.contextmanager
def replacing(path: Path, suffix: str = ".tmp") -> Iterator[Path]:
    """Yields a temporary path to write, and renames it to `path` if the block does not raise."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{suffix}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def replace_file(path: Path, contents: str | bytes | memoryview, suffix: str = ".tmp") -> None:
    """Writes a file atomically, and creates its folder if needed. Text is stored as UTF-8.

    If the process is killed, a hidden temporary file that ends in `suffix` may remain.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, suffix) as temporary:
        temporary.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of entries, to the disk."""
    if sys.platform != "win32":
        with opened(path, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """Yields a file descriptor for a file or a folder, and closes it afterwards."""
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
