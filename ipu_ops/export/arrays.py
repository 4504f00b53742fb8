"""The files of inputs and outputs that `ipu-estimator run` reads and writes."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_ops.data.dataset import Dataset
from ipu_ops.files import AnyPath, replace_file

_BATCH_SIZE = 2**16
_TABLE_SUFFIX = re.compile(r"\.(parquet|[ct]sv(\.(gz|bz2|lz4|zst))?)$", re.IGNORECASE)


def read_arrays(path: AnyPath) -> dict[str, np.ndarray]:
    """Returns the arrays of an `.npz` file by name, or an `.npy` file's array as "arr_0"."""
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is not a whole .npz file of numeric arrays or strings. Write it with "
                "`np.savez` or `export_inputs_to_file`, and convert objects with `astype(str)`."
            ) from error


def is_table_file(path: AnyPath) -> bool:
    """Returns whether a file's name says that it is CSV, compressed or not, or Parquet."""
    return bool(_TABLE_SUFFIX.search(path.name))


def read_columns(path: AnyPath, dtypes: Mapping[str, np.dtype]) -> dict[str, np.ndarray]:
    """Reads the columns of a CSV or Parquet file that are to become arrays of these `dtypes`."""
    read = Dataset.from_parquet if path.suffix.lower() == ".parquet" else Dataset.from_csv
    # The export checks whether its floats can hold the values.
    types = {k: float if jnp.issubdtype(x, jnp.floating) else x for k, x in dtypes.items()}
    batches = list(read(path, list(types), types=types).batch(_BATCH_SIZE))
    if not batches:
        raise ValueError(f"{path} has no rows.")
    return {name: np.concatenate([batch[name] for batch in batches]) for name in types}


def write_arrays(path: AnyPath, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes arrays as `.npz` if `path` has that suffix, and otherwise as JSON nested lists."""
    if path.suffix == ".npz":
        write_npz(path, arrays)
        return
    lists = {name: _widened(array).tolist() for name, array in arrays.items()}
    text = json.dumps(lists, default=lambda number: [number.real, number.imag])
    replace_file(path, f"{text}\n")


def write_npz(path: AnyPath, arrays: Mapping[str, Any]) -> None:
    """Writes arrays atomically in the `.npz` format, whatever the suffix of `path`."""
    # `np.savez` cannot save an array named "file", which is one of its parameters.
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, _widened(array), allow_pickle=False)
    replace_file(path, buffer.getbuffer())


def _widened(value: Any) -> np.ndarray:
    """Converts a dtype that NumPy lacks, such as bfloat16, to float32 or int32 without loss."""
    array = np.asarray(value)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if jnp.issubdtype(array.dtype, jnp.floating) else np.int32)
