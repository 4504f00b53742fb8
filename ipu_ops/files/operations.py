"""File operations that `pathlib` lacks, for local paths and for URLs."""

import contextlib
import glob
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from ipu_ops.files.paths import AnyPath
from ipu_ops.files.remote import RemotePath

ABSENT = (FileNotFoundError, NotADirectoryError)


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


def replace_file(path: AnyPath, contents: str | bytes | memoryview, suffix: str = ".tmp") -> None:
    """Writes a file atomically, and creates its folder if needed. Text is stored as UTF-8.

    After a crash or an error, `path.read_bytes()` gives the old contents or the new ones. A hidden
    temporary file may remain, which in a local folder ends in `suffix`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    data = contents.encode() if isinstance(contents, str) else contents
    if isinstance(path, RemotePath):
        path.replace_bytes(data)
    else:
        with replacing(path, suffix) as temporary:
            temporary.write_bytes(data)


def sync(path: AnyPath) -> None:
    """Flushes a file, or a folder's list of entries, to the disk. A URL needs none."""
    if isinstance(path, Path) and sys.platform != "win32":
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


def names_in(folder: AnyPath) -> list[str]:
    """Returns the names in a folder, or `[]` if it is missing. Other OS errors propagate."""
    try:
        if isinstance(folder, RemotePath):
            return [child.name for child in folder.iterdir()]
        return os.listdir(folder)  # noqa: PTH208 (every `predict` lists its `model_dir`)
    except ABSENT:
        return []


def folders_in(folder: AnyPath) -> list[AnyPath]:
    """Returns the folders in a folder, in order of name, or `[]` if it is missing."""
    if isinstance(folder, Path):
        return [folder / name for name in sorted(names_in(folder)) if (folder / name).is_dir()]
    with contextlib.suppress(*ABSENT):
        entries = folder.entries()
        return [folder / name for name in sorted(entries) if entries[name]["type"] == "directory"]
    return []


def files_under(folder: AnyPath) -> dict[str, int]:
    """Returns the size of each file below `folder`, by its relative path with `/`."""
    sizes = {}
    if isinstance(folder, Path):
        for path in filter(Path.is_file, folder.rglob("*")):
            with contextlib.suppress(FileNotFoundError):  # A trainer has just deleted it.
                sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
        return sizes
    with contextlib.suppress(*ABSENT):
        for name, info in folder.entries().items():
            if info["type"] == "directory":
                sizes |= {f"{name}/{x}": size for x, size in files_under(folder / name).items()}
            else:
                sizes[name] = info["size"]
    return sizes


def remove_tree(folder: AnyPath) -> None:
    """Deletes a folder with all that is in it. At a URL, a failure to delete raises."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with contextlib.suppress(*ABSENT):
        if folder.is_object_store:  # One request deletes many files, but reads names as patterns.
            with folder.store() as (store, key):
                if plain := [name for name in store.find(key) if not glob.has_magic(name)]:
                    store.rm(plain)
        for name, info in folder.entries().items():
            if info["type"] == "directory":
                remove_tree(folder / name)
            else:
                (folder / name).unlink()
        folder.rmdir()


def read_range(path: AnyPath, start: int, stop: int) -> bytes:
    """Returns the bytes of a file from `start` up to `stop`, or fewer if the file ends first."""
    if isinstance(path, RemotePath):
        return path.read_range(start, stop) if start < stop else b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def copy_file(source: AnyPath, target: AnyPath) -> None:
    """Copies a file of any size, and creates the target's folder. A failure may leave a part."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(target, RemotePath):
        with local_copy(source) as local, target.store() as (store, key):
            store.put_file(str(local), key)
    elif isinstance(source, RemotePath):
        with source.store() as (store, key):
            store.get_file(key, str(target))
    else:
        shutil.copyfile(source, target)


@contextlib.contextmanager
def local_copy(path: AnyPath) -> Iterator[Path]:
    """Yields a local file or folder as it is, and a temporary download of one at a URL."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        if path.is_dir():
            for name in files_under(path):
                if ".." not in name.split("/"):  # A store allows any name.
                    copy_file(path / name, copy / name)
        else:
            copy_file(path, copy)
        yield copy


@contextlib.contextmanager
def staged(folder: AnyPath) -> Iterator[Path]:
    """Yields a local folder as it is. For a URL, yields a temporary one and uploads its files."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        yield (local := Path(name))
        for file in files_under(local):
            copy_file(local / file, folder / file)
