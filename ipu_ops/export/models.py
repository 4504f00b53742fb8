"""Saves a model for serving in a timestamped folder, with free sizes where it allows them."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from ipu_ops.export.axes import Features, Sizes
from ipu_ops.export.files import Interface, positional, write_export
from ipu_ops.export.folders import ExportFolder
from ipu_ops.export.portable import Portable, make_portable, results_of
from ipu_ops.export.runner import flat_dict
from ipu_ops.export.symbols import comparisons, keeps_the_batch, settled
from ipu_ops.export.trials import Trials
from ipu_ops.files import PathLike
from ipu_ops.program.program import Program
from ipu_ops.strings import is_strings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Signature:
    """A model's outputs, with a name by which a client may ask for them."""

    outputs: Any
    name: str = dataclasses.field(metadata={"static": True})


def save_model(
    base: PathLike,
    program: Program[Any],
    features: Features,
    retrace: Callable[[Any], Program[Any]],
    *,
    assets: Mapping[str, PathLike],
    as_text: bool,
) -> str:
    """Writes a model and its current weights to a new folder under `base`, and returns its path.

    Args:
        program: Maps flattened features of the sizes `features.sample` to flattened predictions,
            whose treedef is its `extra`.
        retrace: Traces the program for features of other sizes, which may be symbolic.
        assets: The files to copy into the export's `assets.extra` folder, by their names there.
        as_text: Whether to write the StableHLO as text too.
    """

    def fill(path: Path) -> None:
        write_export(path / "model", portable, interface)
        if as_text:
            (path / "model.mlir").write_text(portable.module.mlir_module(), encoding="utf-8")

    folder = ExportFolder(base, assets)
    portable, interface = _lower(program, features, retrace)
    return folder.write(fill)


def _lower(
    program: Program[Any], features: Features, retrace: Callable[[Any], Program[Any]]
) -> tuple[Portable, Interface]:
    """Lowers a model for all sizes. If only the batch size cannot be free, warns and fixes it."""

    def lower(sizes: Sizes) -> Portable:
        return make_portable(retrace(features.at(sizes)))

    def lower_free(batch: int | None) -> tuple[Program[Any], Portable]:
        with comparisons() as compared:
            traced = retrace(features.at(features.symbols(batch=batch)))
        trials.check_free(free := make_portable(traced), compared)
        return traced, free

    try:
        fixed = make_portable(program)
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"The model cannot be exported. {error}") from error
    if features.axes:
        with _needing_free_axes(features):
            features = settled(features, retrace)
    interface = _interface(features, program.extra)
    trials = Trials(fixed, interface, features, lower)
    try:
        traced, free = lower_free(batch=None)
    except Exception as error:  # Model code that needs a concrete size can raise anything.
        reason = _summary(error)
    else:
        is_apart = not free.is_random and keeps_the_batch(results_of(traced))
        independent = is_apart and trials.is_independent(free)
        return free, dataclasses.replace(interface, independent=independent)
    with _needing_free_axes(features):
        portable = lower_free(features.batch)[1] if features.axes else fixed
    outcome = "It takes no other size, since splitting a batch could change its predictions."
    if tiles := trials.may_tile():
        outcome = "Other sizes are cut and padded to that."
    warnings.warn(
        f"The model cannot be traced with a free batch size ({reason}), so it is exported for "
        f"batches of {features.batch}. {outcome} If that axis is not the batch, "
        "make `serving_input_receiver_fn` return a batch, not one example.",
        stacklevel=5,
    )
    return portable, dataclasses.replace(interface, tiles=tiles)


@contextlib.contextmanager
def _needing_free_axes(features: Features) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"The model cannot be exported with the free axes {list(features.axes)} "
            f"({_summary(error)}). The size of a free axis is a symbol, which `jax.numpy` takes, "
            "but `len`, `range`, NumPy and `if` do not. Rewrite that code, bound the size with "
            "`Axis(name, min=..., max=..., multiple_of=...)`, or declare it as a number."
        ) from error


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error!s:.200}".splitlines()[0]


def _interface(features: Features, outputs: Any) -> Interface:
    types = features.at(features.sample)
    leaves = jax.tree.leaves(types, is_leaf=is_strings)
    names = list(flat_dict(types)) if isinstance(types, dict) else []
    inputs = names if len(names) == len(leaves) else positional(len(leaves))
    strings = list(itertools.compress(inputs, map(is_strings, leaves)))
    interface = functools.partial(
        Interface, inputs, strings=strings, axes=[*features.axes.values()]
    )
    predictions = outputs.unflatten(range(outputs.num_leaves))
    if isinstance(predictions, Signature):
        interface = functools.partial(interface, signature=predictions.name)
        predictions = predictions.outputs
    if isinstance(predictions, dict):
        return interface(list(predictions), "dict")
    return interface(["predictions"], "array")
