"""Saves a model for serving in a timestamped folder, with a variable batch size if possible."""

import dataclasses
import errno
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from ipu_ops import errors
from ipu_ops.devices import hosts
from ipu_ops.export.files import Interface, positional, write_export
from ipu_ops.export.portable import Portable, make_portable
from ipu_ops.export.runner import flat_dict
from ipu_ops.export.trials import BatchTrials
from ipu_ops.files import PathLike, local_path
from ipu_ops.precision import array_type
from ipu_ops.program.program import Program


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

    base, copies = Path(local_path("export_dir_base", base)), _checked_assets(assets)
    portable, interface = _lower(program, _interface(features, program.extra), for_size)
    folder = _write(base, portable, interface, copies, as_text) if hosts.is_chief() else None
    return str(hosts.from_chief(folder))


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
    count = len(jax.tree.leaves(features))
    names = list(flat_dict(features)) if isinstance(features, dict) else []
    inputs = names if len(names) == count else positional(count)
    predictions = outputs.unflatten(range(outputs.num_leaves))
    if isinstance(predictions, dict):
        return Interface(inputs, list(predictions), "dict")
    return Interface(inputs, ["predictions"], "array")


def _checked_assets(assets: Mapping[str, PathLike]) -> dict[Path, Path]:
    if not isinstance(assets, Mapping):
        raise TypeError(f"`assets_extra` must map names to files, got {type(assets).__name__}.")
    copies = {Path(name): Path(local_path("assets_extra", x)) for name, x in assets.items()}
    if len(copies) < len(assets):
        raise ValueError(f"Two of the assets {list(assets)} would be one file. Rename one.")
    for name, source in copies.items():
        if name.anchor or not name.parts or ".." in name.parts:
            raise ValueError(f"An asset's name must be a path inside the export, got '{name}'.")
        if not source.is_file():
            raise errors.NotFoundError(f"The asset '{name}' has no file at {source}.")
    return copies


def _write(
    base: Path, portable: Portable, interface: Interface, assets: dict[Path, Path], as_text: bool
) -> str:
    partial = base / f".{uuid.uuid4().hex}.partial"
    try:
        write_export(partial / "model", portable, interface)
        if as_text:
            (partial / "model.mlir").write_text(portable.module.mlir_module(), encoding="utf-8")
        for name, source in assets.items():
            target = partial / "assets.extra" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        return str(_publish(partial))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _publish(partial: Path) -> Path:
    """Renames an export's folder to the Unix time, or to a higher number if needed to sort last."""
    taken = [int(path.name) for path in partial.parent.iterdir() if path.name.isdecimal()]
    stamp = max(int(time.time()), max(taken, default=0) + 1)
    while True:
        try:
            return partial.rename(partial.with_name(str(stamp)))
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            stamp += 1  # Another process has just taken it.
