"""Strings for a device, which gets a 64-bit fingerprint in place of each one."""

from ipu_ops.strings.column import Strings, device_type, is_strings
from ipu_ops.strings.text import as_values, encode, fingerprints, holds_strings

__all__ = [
    "Strings",
    "as_values",
    "device_type",
    "encode",
    "fingerprints",
    "holds_strings",
    "is_strings",
]
