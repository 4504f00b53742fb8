"""Turns the path or URL that a user gave into a path object."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from ipu_ops.files.remote import RemotePath
from ipu_ops.files.urls import hide_secrets

AnyPath: TypeAlias = Path | RemotePath
PathLike: TypeAlias = str | os.PathLike[str] | RemotePath

_URL = re.compile(r"(\w+::)*[\w+-]{2,}:(//?)")
_LOCAL_URL = re.compile(r"(file|local)://")


def as_path(path: PathLike, argument: str = "path") -> AnyPath:
    """Returns a `RemotePath` for a URL, and otherwise a `Path`. Nothing is read or written.

    Raises:
        TypeError: `path` is not text or a path.
        ValueError: fsspec does not know the protocol. The message names the option `argument`.
        ImportError: The protocol's driver is not installed.
    """
    if isinstance(path, RemotePath):
        return path
    if not isinstance(path, str | os.PathLike):  # The value is not shown: it may hold a password.
        raise TypeError(f"`{argument}` must be a path or a URL, got {type(path).__name__}.")
    given = os.fspath(path)
    if not (url := _URL.match(given)):
        return Path(given)
    if local := _LOCAL_URL.match(given):
        return Path(given[local.end() :])
    if url[2] == "/":
        raise ValueError(
            f"`{argument}` is the URL {hide_secrets(f'{url[0]}/{given[url.end() :]}')} with one "
            "slash missing, as `pathlib.Path` leaves it. Pass the URL as a string."
        )
    return RemotePath.from_url(given, argument)


def absolute_path(argument: str, path: PathLike) -> str:
    """Returns `as_path(path)` as text that is safe to show, and that names it from any folder."""
    return str(as_path(path, argument).absolute())


def relative_name(path: AnyPath, folder: AnyPath) -> str:
    """Returns the path from `folder` down to `path`, with `/` between the names."""
    steps = [path, *path.parents]
    return "/".join(step.name for step in reversed(steps[: steps.index(folder)]))


def local_path(argument: str, path: PathLike) -> str:
    """Returns `path` made absolute. For a URL, raises `ValueError` naming the option `argument`."""
    given = str(path) if isinstance(path, RemotePath) else os.fspath(path)
    if url := _URL.match(given):
        shown = hide_secrets(f"{url[0].rstrip('/')}//{given[url.end() :]}")
        raise ValueError(f"`{argument}` is the URL {shown}. Use a local or mounted directory.")
    return str(Path(given).absolute())
