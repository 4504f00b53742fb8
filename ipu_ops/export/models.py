"""Saves a model for serving in a timestamped folder, with a variable batch size if possible."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from ipu_ops.export.files import Interface, positional, write_export
from ipu_ops.export.folders import ExportFolder
from ipu_ops.export.portable import Portable, make_portable
from ipu_ops.export.runner import flat_dict
from ipu_ops.export.trials import BatchTrials
from ipu_ops.files import PathLike
from ipu_ops.precision import array_type
from ipu_ops.program.program import Program
from ipu_ops.strings import is_strings


def save_model(
    base: PathLike,
    program: Program[Any],
    features: Any,
    retrace: Callable[[Any], Program[Any]],
    *,
    assets: Mapping[str, PathLike],
    as_text: bool,
) -> str:
    """Writes a model and its current weights to a new folder under `base`, and returns its path.

    Args:
        program: Maps flattened `features` to flattened predictions, whose treedef is its `extra`.
        features: A pytree of shapes and dtypes, each with the batch as its first axis.
        retrace: Traces the program for features of another batch size, which may be symbolic.
        assets: The files to copy into the export's `assets.extra` folder, by their names there.
        as_text: Whether to write the StableHLO as text too.
    """

    def for_size(size: Any) -> Portable:
        types = jax.tree.map(lambda x: array_type((size, *x.shape[1:]), x.dtype), features)
        return make_portable(retrace(types))

    def fill(path: Path) -> None:
        write_export(path / "model", portable, interface)
        if as_text:
            (path / "model.mlir").write_text(portable.module.mlir_module(), encoding="utf-8")

    folder = ExportFolder(base, assets)
    portable, interface = _lower(program, _interface(features, program.extra), for_size)
    return folder.write(fill)


def _lower(
    program: Program[Any], interface: Interface, for_size: Callable[[Any], Portable]
) -> tuple[Portable, Interface]:
    """Lowers a model for any batch size. If that fails, warns and uses the traced batch size."""
    try:
        fixed = make_portable(program)
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"The model cannot be exported. {error}") from error
    trials = BatchTrials(fixed, interface, for_size)
    try:
        free = for_size(*jax.export.symbolic_shape("batch"))
        trials.check_free(free)
        return free, interface
    except Exception as error:  # Model code that needs a concrete size can raise anything.
        reason = f"{type(error).__name__}: {error!s:.200}".splitlines()[0]
    outcome = "It takes no other size, since splitting a batch could change its predictions."
    if tiles := trials.may_tile():
        outcome = "Other sizes are cut and padded to that."
    warnings.warn(
        f"The model cannot be traced with a free batch size ({reason}), so it is exported for "
        f"batches of {fixed.arguments[0].shape[0]}. {outcome} If that axis is not the batch, "
        "make `serving_input_receiver_fn` return a batch, not one example.",
        stacklevel=5,
    )
    return fixed, dataclasses.replace(interface, tiles=tiles)


def _interface(features: Any, outputs: Any) -> Interface:
    leaves = jax.tree.leaves(features, is_leaf=is_strings)
    names = list(flat_dict(features)) if isinstance(features, dict) else []
    inputs = names if len(names) == len(leaves) else positional(len(leaves))
    strings = list(itertools.compress(inputs, map(is_strings, leaves)))
    predictions = outputs.unflatten(range(outputs.num_leaves))
    if isinstance(predictions, dict):
        return Interface(inputs, list(predictions), "dict", strings=strings)
    return Interface(inputs, ["predictions"], "array", strings=strings)
