"""The layout of format 2's data: an Orbax PyTree with one uncompressed Zarr array per variable.

```
_METADATA                Orbax's list of the arrays
dense/kernel/zarr.json   the array's shape, dtype and chunk shape
dense/kernel/c.0.0       a chunk's bytes, in C order. A chunk at an edge is padded with zeros
```

Orbax's own code does not write it. That code cannot reach most of fsspec's stores, raises the same
errors for a failing system as for corrupt data, and stops working when the main thread exits.
"""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_ops.extend import regions

# Orbax uses a key as a path. It may name only a folder in the tree, and none of the tree's files.
_PLAIN_PART = re.compile(r'(?!\.\.?$|zarr\.json$)((?!::)[^\0-\x1f\ud800-\udfff\\*?"<>|])+', re.I)
_CHUNK = re.compile(r"c(\.\d+)*")
_ORBAX_FILE = re.compile(r"_(checkpoint_)?metadata|_sharding|checkpoint|manifest\.ocdbt", re.I)
_LONGEST_KEY = 250


def keys_for(names: Sequence[str]) -> dict[str, str]:
    """Returns each variable's key in the tree, which is its name if that can be a folder's.

    >>> keys_for(["dense/kernel", "../w", "b", "B"])
    {'dense/kernel': 'dense/kernel', '../w': '___w~1', 'b': 'b', 'B': 'B~3'}
    """
    keys, taken, folders = dict[str, str](), set[str](), set(map(_folded, names))
    for number, name in enumerate(names):
        key = name
        if not is_plain(name) or _folded(name) in taken or _hides_a_chunk(name, folders):
            key = f"{re.sub(r'[^A-Za-z0-9]', '_', name)[:100]}~{number}"
            while _folded(key) in folders:
                key += "~"
        keys[name] = key
        taken.add(_folded(key))
    return keys


def is_plain(key: str) -> bool:
    """Returns whether a key is a relative path that is valid on this system and at a URL."""
    parts = key.split("/")
    return (
        all(map(_PLAIN_PART.fullmatch, parts))
        and not _ORBAX_FILE.fullmatch(parts[0])
        and not (sys.platform == "win32" and ":" in key)
        and len(key.encode()) <= _LONGEST_KEY
    )


def chunks_of(entry: Mapping[str, Any]) -> Iterator[tuple[str, tuple[range, ...]]]:
    """Yields the file and the region of each chunk of a variable in an index, in C order."""
    sizes = entry["chunk_shape"]
    for region in regions.tiles(regions.whole(entry["shape"]), sizes):
        place = "".join(f".{axis.start // n}" for axis, n in zip(region, sizes, strict=True))
        yield f"{entry['key']}/c{place}", region


def chunk_size(entry: Mapping[str, Any]) -> int:
    """Returns the number of bytes in each chunk of a variable in an index."""
    return int(math.prod(entry["chunk_shape"])) * np.dtype(entry["dtype"]).itemsize


def metadata_files(entries: Iterable[Mapping[str, Any]]) -> dict[str, bytes]:
    """Returns the files that describe an index's variables to Orbax, by their relative paths."""
    by_key = {entry["key"]: entry for entry in entries}
    files = {"_METADATA": _tree(by_key)} | {f"{k}/zarr.json": _array(x) for k, x in by_key.items()}
    return {path: json.dumps(contents).encode() for path, contents in files.items()}


def _tree(keys: Iterable[str]) -> dict[str, Any]:
    leaves = {
        str((key,)): {
            "key_metadata": [{"key": key, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for key in keys
    }
    return {
        "tree_metadata": leaves,
        "use_ocdbt": False,
        "use_zarr3": True,
        "store_array_data_equal_to_fill_value": True,  # So that a missing chunk is an error.
    }


def _array(entry: Mapping[str, Any]) -> dict[str, Any]:
    dtype = entry["dtype"]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": entry["shape"],
        "data_type": dtype,
        "fill_value": False if dtype == "bool" else [0, 0] if dtype.startswith("complex") else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": entry["chunk_shape"]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": sys.byteorder}}],
    }


def _folded(key: str) -> str:
    """Some file systems ignore letter case, and how an accent is encoded."""
    return unicodedata.normalize("NFD", key).casefold()


def _hides_a_chunk(name: str, folders: set[str]) -> bool:
    parts = _folded(name).split("/")
    return any(_CHUNK.fullmatch(x) and "/".join(parts[:i]) in folders for i, x in enumerate(parts))
