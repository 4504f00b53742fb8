"""Finds out what kind of source of weights a user gave, and opens it."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from ipu_estimator.checkpoints import bookkeeping
from ipu_estimator.checkpoints.directory import (
    is_directory,
    latest_checkpoint,
    read_at,
    read_newest,
)
from ipu_estimator.checkpoints.layout import find_index
from ipu_estimator.checkpoints.sources import nests, orbax_trees, safetensors_files
from ipu_estimator.checkpoints.state import to_weights
from ipu_estimator.checkpoints.storage import Checkpoint, open_checkpoint
from ipu_ops.extend import Snapshot, Stored, hosts
from ipu_ops.files import AnyPath, absolute_path, as_path, names_in

Source: TypeAlias = str | dict[str, Any]

_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".bin.index.json")
# Flax's trees have these levels, which the names of a `Flax` layer's variables leave out.
_COLLECTIONS = ("params", "batch_stats")


@dataclasses.dataclass(frozen=True)
class Tensors:
    """The contents of a source.

    Attributes:
        label: What messages call the source.
        snapshot: All its values, by name. Large ones are lazy.
        weights: The names of those that belong to the model, and not to its training.
        is_checkpoint: Whether it is one of our checkpoints, or TensorFlow's.
    """

    label: str
    snapshot: Snapshot
    weights: list[str]
    is_checkpoint: bool = False

    def find(self, name: str) -> str | None:
        """Returns the full name of the tensor `name`, or `None` if there is none."""
        return name if name in self.snapshot.variables else self._short_names.get(name)

    @functools.cached_property
    def _short_names(self) -> dict[str, str]:
        if self.is_checkpoint:
            return {}
        pairs = [(short, name) for name in self.snapshot.variables for short in _shortened(name)]
        uses = Counter(short for short, _ in pairs)
        return {short: name for short, name in pairs if uses[short] == 1}


def as_source(argument: str, given: Any) -> Source:
    """Returns an absolute path or a flat dict of arrays. No file is read."""
    if nests.is_nest(given):
        return nests.flatten(argument, given)
    if isinstance(given, str) and not given:
        raise ValueError(f"`{argument}` is empty.")
    return absolute_path(argument, getattr(given, "model_dir", given))


def open_source(source: Source, *, together: bool) -> Tensors:
    """Opens the result of `as_source`.

    Args:
        together: Whether all processes of a job call this. They then agree on the checkpoint.
    """
    if isinstance(source, dict):
        return _tensors("the given weights", nests.views_of(source))
    with hosts.failing_together() if together else contextlib.nullcontext():
        arrays = _open_other_format(as_path(source))
    if arrays is not None:
        return _tensors(source, arrays)
    checkpoint = read_at(source) if together else _read_alone(source)
    weights = bookkeeping.weights_in(checkpoint)
    return Tensors(source, to_weights(checkpoint), weights, is_checkpoint=True)


def _read_alone(path: str) -> Checkpoint:
    newest = read_newest(path, open_checkpoint) if is_directory(path) else None
    return newest[1] if newest else open_checkpoint(path)


def _open_other_format(path: AnyPath) -> Mapping[str, Any] | None:
    """Returns the arrays at `path`, or `None` if it is to be read as a checkpoint."""
    is_safetensors = path.name.endswith(safetensors_files.ENDINGS)
    # A signed URL allows no request for another file, so look for an index only if need be.
    if not (is_safetensors and path.is_file()) and find_index(path).exists():
        return None
    if path.name.lower().endswith(_PICKLES) and not path.is_dir():
        raise safetensors_files.pickle_error(path)
    if path.is_file() or (is_safetensors and not path.is_dir()):
        return safetensors_files.open_file(path)
    if not path.is_dir() or latest_checkpoint(path):
        return None
    if file := safetensors_files.file_in(path):
        return safetensors_files.open_file(file)
    if (arrays := orbax_trees.open_folder(path)) is not None:
        return arrays
    if pickles := sorted(name for name in names_in(path) if name.lower().endswith(_PICKLES)):
        raise safetensors_files.pickle_error(path / pickles[0])
    raise ValueError(
        f"There is no checkpoint in {path} to warm-start from or to load, and no safetensors file "
        f"or Orbax tree. It holds {sorted(names_in(path))!s:.200}."
    )


def _tensors(label: str, arrays: Mapping[str, Any]) -> Tensors:
    return Tensors(label, Snapshot({name: Stored(x) for name, x in arrays.items()}), list(arrays))


def _shortened(name: str) -> set[str]:
    """Orbax also adds the level `value` to each NNX variable."""
    *folders, leaf = name.split("/")
    short = "/".join([*(x for x in folders if x not in _COLLECTIONS), leaf])
    return {short, short.removesuffix("/value"), name.removesuffix("/value")}
