"""Reads and verifies every byte of a TensorFlow index, which is a table in LevelDB's format.

TensorFlow's reader skips a damaged block of a large index, and so loses tensors without an error.

A table is a sequence of blocks, each followed by a type byte and a checksum, and then a footer. The
footer locates the last two blocks, and the entries of the last block locate all the others.
"""

import io
from collections.abc import Iterator

from ipu_estimator.checksums import masked_crc32c

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48


def read_table(table: bytes) -> dict[bytes, bytes]:
    """Returns the entries of an index file. Raises `ValueError` if it is truncated or modified."""
    if not table.endswith(_MAGIC):
        raise ValueError("the index is cut short")
    footer = io.BytesIO(table[-_FOOTER_BYTES : -len(_MAGIC)])
    _verified_block(table, footer)
    last = _verified_block(table, footer)
    if any(footer.read()):
        raise ValueError("the index has a malformed footer")
    blocks = (_verified_block(table, io.BytesIO(location)) for _, location in _entries(last))
    return dict(entry for block in blocks for entry in _entries(block))


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's keys and values. A key omits the start that it shares with the previous."""
    stream, key = io.BytesIO(block), b""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)  # Search offsets follow.
    while stream.tell() < end:
        shared, key_bytes, value_bytes = (_varint(stream) for _ in range(3))
        key = key[:shared] + stream.read(key_bytes)
        yield key, stream.read(value_bytes)


def _verified_block(table: bytes, location: io.BytesIO) -> bytes:
    start = _varint(location)
    end = start + _varint(location)
    if table[end + 1 : end + 5] != masked_crc32c(table[start : end + 1]):
        raise ValueError("the index does not match its checksums")
    return table[start:end]


def _varint(stream: io.BytesIO) -> int:
    """Reads an integer that is stored in groups of seven bits, the lowest first."""
    value = shift = 0
    while byte := stream.read(1):
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
        shift += 7
    raise ValueError("the index has a malformed number")
