"""Saves programs as StableHLO and weights, which run without the Python code that made them."""

from ipu_ops.export import programs  # noqa: F401  Importing it registers its observer.
from ipu_ops.export.arrays import read_arrays, write_arrays
from ipu_ops.export.batch_sizes import lower_for_any_batch
from ipu_ops.export.files import Interface, positional, write_export
from ipu_ops.export.portable import Portable
from ipu_ops.export.runner import load_exported, named_leaves

__all__ = [
    "Interface",
    "Portable",
    "load_exported",
    "lower_for_any_batch",
    "named_leaves",
    "positional",
    "read_arrays",
    "write_arrays",
    "write_export",
]
