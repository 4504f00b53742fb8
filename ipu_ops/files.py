"""Writes that a crash or a power cut leaves either whole or undone."""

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
    """A user's path, made absolute so that it does not move with the working directory."""
    if re.match(r"\w{2,}:/", given := os.fspath(path)):  # A `Path` drops the second slash.
        raise ValueError(f"`{argument}` is the URL {given}. Use a local or mounted directory.")
    return str(Path(given).absolute())


@contextlib.contextmanager
def replacing(path: Path, suffix: str = ".tmp") -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` if the block ends without an error."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{suffix}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def replace_file(path: Path, contents: str | bytes | memoryview, suffix: str = ".tmp") -> None:
    """Writes a file in one step, and makes its folder if need be. Text is stored as UTF-8.

    A kill may leave a hidden file that ends in `suffix` beside it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, suffix) as temporary:
        temporary.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def sync(path: Path) -> None:
    """Waits until a file, or the entries of a folder, are on the disk."""
    if sys.platform != "win32":
        with opened(path, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """A file descriptor. Unlike `open`, this also takes a folder."""
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
