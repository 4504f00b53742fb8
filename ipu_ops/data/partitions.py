"""The columns that folders named like `day=1` add to their files, as Hive and Spark write them."""

import itertools
import urllib.parse
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ipu_ops import errors
from ipu_ops.data.csv_heads import infer_type
from ipu_ops.data.tables import Choice, Field, folded, is_partition
from ipu_ops.files import AnyPath

_MISSING = "__HIVE_DEFAULT_PARTITION__"


class Partitions:
    """The names and values in the folders directly above some files."""

    def __init__(self, paths: Sequence[AnyPath]) -> None:
        self._paths, self._folders = paths, list(map(_folders_of, paths))

    def names(self, header: Sequence[str] = ()) -> list[str]:
        """Returns the columns that the folders add to `header`, which has a file's own."""
        found = {folded(name): name for x in reversed(self._folders) for name in x}
        return [name for key, name in found.items() if key not in map(folded, header)]

    def columns(
        self, names: Sequence[str], header: Sequence[str], choice: Choice
    ) -> dict[str, np.ndarray]:
        """Returns each file's value in those of the columns `names` that the folders add."""
        added = set(map(folded, self.names(header)))
        return {name: self._column(name, choice) for name in names if folded(name) in added}

    def _column(self, name: str, choice: Choice) -> np.ndarray:
        cells = []
        for path, folders in zip(self._paths, self._folders, strict=True):
            if not (found := [x for key, x in folders.items() if folded(key) == folded(name)]):
                raise errors.InvalidArgumentError(
                    f"{path} is not in a folder `{name}=...`, as other files are. Move it, or "
                    "leave that column out with `columns`."
                )
            cells.append(found[0])
        default = choice.defaults.get(name)
        # A float default must not make floats of integers, which may be ids.
        is_float = isinstance(default, float | np.floating)
        present = [cell for cell in cells if cell]
        field = choice.field(name, infer_type(present, None if is_float and present else default))
        return np.concatenate([_parse(*x, field) for x in zip(cells, self._paths, strict=True)])


def _folders_of(path: AnyPath) -> dict[str, str]:
    names = itertools.takewhile(is_partition, (folder.name for folder in path.parents))
    pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in names)
    return {key: "" if value == _MISSING else value for key, value in pairs}


def _parse(cell: str, path: AnyPath, field: Field) -> np.ndarray:
    try:
        return field.to_numpy(pa.array([cell or None], pa.string()).cast(field.arrow_type))
    except ValueError as error:
        problem = field.wrong_value(cell) if isinstance(error, pa.ArrowInvalid) else error
    raise errors.InvalidArgumentError(f"{path.parent}: {problem}")
