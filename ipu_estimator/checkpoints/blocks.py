"""A stream of bytes as a folder of plain files, laid out so that Orbax can open it too.

Orbax itself is not called. It reports the system's errors as it does damage, takes a backslash
for a separator, and stops working when the main thread ends.
"""

import json
from pathlib import Path

import numpy as np

_BLOCK_BYTES = 64 << 20


def write_blocks(folder: Path, stream: np.ndarray) -> None:
    """Makes `folder`, with an uncompressed Zarr array of one chunk for each block."""
    folder.mkdir()
    starts = range(0, len(stream), _BLOCK_BYTES)
    for number, start in enumerate(starts):
        block, array = stream[start : start + _BLOCK_BYTES], folder / str(number)
        array.mkdir()
        (array / "0").write_bytes(block.data)
        (array / ".zarray").write_text(json.dumps(_array_metadata(len(block))))
    (folder / "_METADATA").write_text(json.dumps(_tree_metadata(len(starts))))


def read_blocks(folder: Path, size: int) -> np.ndarray:
    """Reads blocks until it has `size` bytes."""
    stream, number = bytearray(), 0
    while len(stream) < size:
        stream += (folder / str(number) / "0").read_bytes()
        number += 1
    return np.frombuffer(stream, np.uint8)


def _array_metadata(size: int) -> dict[str, object]:
    unused = dict.fromkeys(("compressor", "fill_value", "filters"))
    layout = {"shape": [size], "chunks": [size], "dtype": "|u1", "order": "C"}
    return {"zarr_format": 2, **layout, **unused}


def _tree_metadata(count: int) -> dict[str, object]:
    leaves = {
        str((key,)): {
            "key_metadata": [{"key": key, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for key in map(str, range(count))
    }
    return {"tree_metadata": leaves, "use_ocdbt": False, "use_zarr3": False}
