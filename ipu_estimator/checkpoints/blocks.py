"""Reads the data of format 1: the bytes of all variables, in numbered files of 64 MiB."""

import numpy as np

from ipu_ops.files import AnyPath


def read_blocks(folder: AnyPath, size: int) -> np.ndarray:
    """Returns the `size` bytes in `folder` as a uint8 array."""
    stream, number = bytearray(), 0
    while len(stream) < size:
        stream += (folder / str(number) / "0").read_bytes()
        number += 1
    return np.frombuffer(stream, np.uint8)
