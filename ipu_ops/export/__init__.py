"""Saves programs as StableHLO and weights, which run without the Python code that made them."""

from ipu_ops.export import programs  # noqa: F401  Importing it registers its observer.
from ipu_ops.export.arrays import is_table_file, read_arrays, read_columns, write_arrays
from ipu_ops.export.axes import ArrayType, Axis, Features
from ipu_ops.export.files import DEFAULT_SIGNATURE, positional
from ipu_ops.export.folders import ExportFolder, exports_in, remove_export
from ipu_ops.export.models import Signature, save_model
from ipu_ops.export.runner import Runner, flat_dict, load_exported

__all__ = [
    "DEFAULT_SIGNATURE",
    "ArrayType",
    "Axis",
    "ExportFolder",
    "Features",
    "Runner",
    "Signature",
    "exports_in",
    "flat_dict",
    "is_table_file",
    "load_exported",
    "positional",
    "read_arrays",
    "read_columns",
    "remove_export",
    "save_model",
    "write_arrays",
]
