"""Gives out the weights of a checkpoint, as a dict or as a safetensors file."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ipu_estimator.checkpoints.name_maps import Layout, NameMap, Names, to_tensor
from ipu_estimator.checkpoints.sources import safetensors_files
from ipu_estimator.checkpoints.sources.finding import as_source, open_source
from ipu_ops.extend import regions
from ipu_ops.files import PathLike, as_path

__all__ = ["load", "save"]


def load(
    source: Any, *, names: Names | None = None, averaged: bool = True, everything: bool = False
) -> dict[str, np.ndarray]:
    """Returns a model's weights and statistics as new NumPy arrays, by name.

    >>> load({"net": {"kernel": np.ones(2)}})
    {'net/kernel': array([1., 1.])}

    Args:
        source: An estimator or a directory to use its newest checkpoint, a checkpoint's prefix, or
            any other source of a warm start. A path may be a URL.
        names: A name map, as for a warm start. The result has the names and layouts that it maps
            to, and lacks the variables that it maps to `None`.
        averaged: Whether a weight that has a moving average is replaced by it, as in `predict`.
        everything: Also return optimizer state, moving averages and counters. The weights are
            then those that were trained, whatever `averaged` is.
    """
    arrays = _arrays(source, names, averaged, everything)
    return {name: regions.copy(arrays.pop(name)) for name in list(arrays)}


def save(
    source: Any,
    path: PathLike,
    *,
    names: Names | None = None,
    averaged: bool = True,
    everything: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes what `load` returns as a safetensors file. A failure leaves `path` as it was.

    Args:
        source: As for `load`, so it may be a dict of arrays.
        path: A file or URL that ends in `.safetensors`. Its folder is created.
        metadata: Text for the file's header, such as `{"format": "pt"}`.
    """
    target, metadata = as_path(path), {} if metadata is None else metadata
    if target.suffix != safetensors_files.SUFFIX or target.is_dir():
        raise ValueError(f"`path` must name a file that ends in .safetensors, got {target}.")
    is_dict = isinstance(metadata, Mapping)
    if not (is_dict and all(isinstance(x, str) for item in metadata.items() for x in item)):
        raise TypeError(f"`metadata` must map strings to strings, got {metadata!r:.80}.")
    safetensors_files.write_file(target, _arrays(source, names, averaged, everything), metadata)


def _arrays(source: Any, names: Names | None, averaged: bool, everything: bool) -> dict[str, Any]:
    name_map = NameMap("names", names)
    tensors = open_source(as_source("source", source), together=False)
    snapshot = tensors.snapshot.averaged() if averaged and not everything else tensors.snapshot
    name_map.check_all_is_used(snapshot.variables)
    groups = defaultdict[str, dict[str, tuple[Layout, Any]]](dict)
    for name in snapshot.variables if everything else tensors.weights:
        if wanted := name_map(name):
            groups[wanted.name][name] = wanted.layout, snapshot.variables[name].array
    arrays = {}
    for name, group in groups.items():
        try:
            arrays[name] = to_tensor(list(group.values()))
        except ValueError as error:
            shapes = {variable: array.shape for variable, (_, array) in group.items()}
            raise ValueError(f"Cannot make {name!r} from {shapes}: {error}.") from None
    return arrays
