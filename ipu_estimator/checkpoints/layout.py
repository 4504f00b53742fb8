"""Finds the files of a checkpoint in either format, and tells the formats apart."""

import contextlib
import hashlib
import os
import re

from ipu_ops.files import ABSENT, AnyPath, PathLike, RemotePath, as_path, names_in

DATA_ID = re.compile(r"[0-9a-f]{32}")
# The name of a checkpoint in TensorFlow's format, and the suffix of one of its files.
BUNDLE_FILE = re.compile(r"(.+)\.(data-\d{5}-of-\d{5}|meta|[0-9a-f]{16}\.extras)")
# TensorFlow's index starts with an entry that has an empty key. The first field of its value is
# the number of data files, in groups of seven bits.
_BUNDLE_HEADER = re.compile(rb"\0\0.\x08([\x80-\xff]{0,2}[\0-\x7f])", re.S)
_HEAD_BYTES = 128


def with_ending(prefix: AnyPath, ending: str) -> AnyPath:
    """Returns the path of a checkpoint's file, whose name is the prefix's followed by `ending`."""
    return prefix.parent / f"{prefix.name}{ending}"


def index_path(prefix: PathLike) -> AnyPath:
    return with_ending(as_path(prefix), ".index")


def find_index(prefix: PathLike) -> AnyPath:
    """Returns the path of a checkpoint's index, following `prefix` if it is a symbolic link."""
    index = index_path(prefix)
    if index.exists() or not as_path(prefix).is_symlink():
        return index
    return index_path(os.path.realpath(str(prefix)))


def head(path: AnyPath) -> bytes:
    """Returns the first bytes of a file. Those of a JSON index include its data id."""
    if isinstance(path, RemotePath):
        return path.read_bytes()[:_HEAD_BYTES]
    with path.open("rb", buffering=0) as file:
        return file.read(_HEAD_BYTES)


def indexed_id(prefix: AnyPath) -> str | None:
    """Returns the data folder's name from an index, or `None` if it is no intact JSON index."""
    with contextlib.suppress(*ABSENT):
        text = head(index_path(prefix))
        if not _BUNDLE_HEADER.match(text) and (match := DATA_ID.search(text.decode("latin-1"))):
            return match[0]
    return None


def data_ids(prefix: AnyPath) -> list[str]:
    """Returns the names of the data folders (32 hex digits each) in the folder `prefix`."""
    return list(filter(DATA_ID.fullmatch, names_in(prefix)))


def holds_other_files(prefix: AnyPath) -> bool:
    """Returns whether `prefix` is a folder that holds files other than checkpoint data."""
    pending = names_in(prefix.parent)
    is_data = (
        DATA_ID.fullmatch(x)
        and (f".{prefix.name}.{x}.pending" in pending or (prefix / x / "_METADATA").exists())
        for x in names_in(prefix)
    )
    return not index_path(prefix).exists() and not all(is_data)


def is_bundle(prefix: AnyPath) -> bool:
    """Returns whether a checkpoint has an index in TensorFlow's format."""
    return _shard_count(prefix) > 0


def shard_paths(prefix: AnyPath) -> list[AnyPath]:
    """Returns the data files that a TensorFlow index refers to, or `[]` for any other index."""
    count = _shard_count(prefix)
    return [with_ending(prefix, f".data-{shard:05}-of-{count:05}") for shard in range(count)]


def meta_path(prefix: AnyPath) -> AnyPath:
    return with_ending(prefix, ".meta")


def extras_path(prefix: AnyPath) -> AnyPath:
    """Returns the path of the file that has a TensorFlow checkpoint's other state.

    Its name has a hash of the index, which in turn has a checksum of each tensor. So the file no
    longer applies once anything has rewritten the checkpoint with other values.
    """
    return with_ending(prefix, f".{index_digest(prefix)}.extras")


def index_digest(prefix: AnyPath) -> str:
    return hashlib.sha256(index_path(prefix).read_bytes()).hexdigest()[:16]


def bundle_files(prefix: AnyPath) -> list[AnyPath]:
    """Returns the data, `.meta` and `.extras` files that exist for `prefix`, even stale ones."""
    matches = map(BUNDLE_FILE.fullmatch, names_in(prefix.parent))
    return [prefix.with_name(match[0]) for match in matches if match and match[1] == prefix.name]


def has_shards(prefix: AnyPath) -> bool:
    """Returns whether `prefix` has data files in TensorFlow's format, with or without an index."""
    return any(path.suffix.startswith(".data-") for path in bundle_files(prefix))


def _shard_count(prefix: AnyPath) -> int:
    with contextlib.suppress(*ABSENT, IsADirectoryError):
        if match := _BUNDLE_HEADER.match(head(index_path(prefix))):
            return sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(match[1]))
    return 0
