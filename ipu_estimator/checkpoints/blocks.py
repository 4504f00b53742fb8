"""Stores a byte stream as a folder of plain files, in a layout that Orbax can also open.

Orbax itself is not used: it raises the same errors for OS failures as for corrupt data, treats a
backslash as a path separator, and stops working when the main thread exits.
"""

import json
from pathlib import Path

import numpy as np

_BLOCK_BYTES = 64 << 20
_UNUSED = dict.fromkeys(("compressor", "fill_value", "filters"))


def write_blocks(folder: Path, stream: np.ndarray) -> None:
    """Creates `folder` and writes each 64 MiB of `stream` as an uncompressed Zarr array."""
    folder.mkdir()
    starts = range(0, len(stream), _BLOCK_BYTES)
    for number, start in enumerate(starts):
        block, array = stream[start : start + _BLOCK_BYTES], folder / str(number)
        array.mkdir()
        (array / "0").write_bytes(block.data)
        layout = {"shape": [len(block)], "chunks": [len(block)], "dtype": "|u1", "order": "C"}
        (array / ".zarray").write_text(json.dumps({"zarr_format": 2, **layout, **_UNUSED}))
    (folder / "_METADATA").write_text(json.dumps(_tree_metadata(len(starts))))


def read_blocks(folder: Path, size: int) -> np.ndarray:
    """Returns, as a uint8 array, the `size` bytes that `write_blocks` wrote to `folder`."""
    stream, number = bytearray(), 0
    while len(stream) < size:
        stream += (folder / str(number) / "0").read_bytes()
        number += 1
    return np.frombuffer(stream, np.uint8)


def _tree_metadata(count: int) -> dict[str, object]:
    leaves = {
        str((key,)): {
            "key_metadata": [{"key": key, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for key in map(str, range(count))
    }
    return {"tree_metadata": leaves, "use_ocdbt": False, "use_zarr3": False}
