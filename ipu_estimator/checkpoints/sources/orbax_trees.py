"""Reads the arrays of a folder that Orbax wrote.

It reads them with TensorStore, as Orbax does. Orbax's own reader loads a whole tree at once, and
makes the processes of a job wait for one another.
"""

import contextlib
import functools
import json
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ipu_estimator.checkpoints.computed import Computed
from ipu_ops import errors
from ipu_ops.files import AnyPath, folders_in, local_copy

_TREE, _STEP = "_METADATA", "_CHECKPOINT_METADATA"
_STEP_FOLDER = re.compile(r"(?:.*_)?(\d+)")


def open_folder(folder: AnyPath) -> dict[str, Any] | None:
    """Returns the lazy arrays of a tree, a step or a manager's newest step, or else `None`.

    If a step holds several trees, each name starts with that of its tree.
    """
    if (folder / _TREE).is_file():
        return _Tree(folder).arrays()
    inner = folders_in(folder)
    if not (folder / _STEP).is_file():
        steps = {int(match[1]): x for x in inner if (match := _STEP_FOLDER.fullmatch(x.name))}
        finished = (steps[n] for n in sorted(steps, reverse=True) if _is_finished(steps[n]))
        return open_folder(newest) if (newest := next(finished, None)) else None
    trees = {x.name: _Tree(x).arrays() for x in inner if (x / _TREE).is_file()}
    if len(trees) > 1:
        return {f"{item}/{name}": x for item, tree in trees.items() for name, x in tree.items()}
    return next(iter(trees.values()), None)


class _Tree:
    def __init__(self, folder: AnyPath) -> None:
        self._folder, stack = folder, contextlib.ExitStack()
        self._local: Path = stack.enter_context(local_copy(folder)).absolute()
        weakref.finalize(self, stack.close)

    def arrays(self) -> dict[str, Any]:
        try:
            import tensorstore
        except ImportError as error:
            message = "Reading an Orbax tree needs the `orbax` extra: `pip install '.[orbax]'`."
            raise ImportError(message) from error
        with self._reporting_damage():
            description = json.loads((self._local / _TREE).read_bytes())
            context, opening = tensorstore.Context(), {}
            for leaf in description["tree_metadata"].values():
                value = leaf["value_metadata"]
                if not value["skip_deserialize"] and value["value_type"] != "string":
                    keys = [str(key["key"]) for key in leaf["key_metadata"]]
                    spec = self._spec(".".join(keys), description)
                    opening["/".join(keys)] = tensorstore.open(spec, read=True, context=context)
            stores = {name: future.result() for name, future in opening.items()}
        return {
            name: Computed(functools.partial(self._read, x), x.shape, x.dtype.numpy_dtype)
            for name, x in stores.items()
        }

    def _spec(self, key: str, description: dict[str, Any]) -> dict[str, Any]:
        files: dict[str, Any] = {"driver": "file", "path": f"{self._local}/"}
        is_packed = (self._local / "manifest.ocdbt").exists()
        return {
            "driver": "zarr3" if description.get("use_zarr3") else "zarr",
            "kvstore": {"driver": "ocdbt", "base": files} if is_packed else files,
            "path": key,
            # If Orbax stored every chunk, a missing one is damage. Otherwise it stands for zeros.
            "fill_missing_data_reads": not description.get("store_array_data_equal_to_fill_value"),
        }

    def _read(self, store: Any) -> np.ndarray:
        with self._reporting_damage():
            return np.asarray(store.read().result())

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise errors.InvalidArgumentError(
                f"The Orbax tree {self._folder} is damaged, unfinished or deleted "
                f"({type(error).__name__}: {error!s:.300})."
            ) from error


def _is_finished(step: AnyPath) -> bool:
    with contextlib.suppress(FileNotFoundError, ValueError, AttributeError):
        return json.loads((step / _STEP).read_bytes()).get("commit_timestamp_nsecs") is not None
    return False
