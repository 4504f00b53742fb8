"""The checksum that TensorFlow puts in event files and in the index of a checkpoint."""

import functools

_POLYNOMIAL = 0x82F63B78  # Castagnoli's, with its bits reversed.
_MASK_OFFSET = 0xA282EAD8
_ALL_BITS = 0xFFFFFFFF


def masked_crc32c(data: bytes) -> bytes:
    """Returns the four bytes that are stored: the CRC, rotated and offset."""
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + _MASK_OFFSET) & _ALL_BITS).to_bytes(4, "little")


def crc32c(data: bytes) -> int:
    """Returns the CRC-32C of `data`.

    >>> hex(crc32c(b"123456789"))
    '0xe3069283'
    """
    crc, remainders = _ALL_BITS, _remainders()
    for byte in data:
        crc = remainders[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ _ALL_BITS


@functools.cache
def _remainders() -> list[int]:
    """Returns the remainder of each byte, divided by the polynomial."""
    values = list(range(256))
    for _ in range(8):
        values = [(x >> 1) ^ (_POLYNOMIAL if x & 1 else 0) for x in values]
    return values
