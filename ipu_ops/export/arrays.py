"""The files of inputs and outputs that `ipu-estimator run` reads and writes."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_ops.files import replace_file


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of an `.npz` file by name, or an `.npy` file's array as "arr_0"."""
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is not a whole .npz file of numeric arrays. Write it with `np.savez` or "
                "`export_inputs_to_file`."
            ) from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes arrays as `.npz` if `path` has that suffix, and otherwise as JSON nested lists."""
    if path.suffix == ".npz":
        write_npz(path, arrays)
        return
    lists = {name: _widened(array).tolist() for name, array in arrays.items()}
    text = json.dumps(lists, default=lambda number: [number.real, number.imag])
    replace_file(path, f"{text}\n")


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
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
