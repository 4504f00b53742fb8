"""Implements `export_saved_model`, which saves a prediction step and its weights as files."""

import errno
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ipu_estimator.estimator.engine.functions import UserCode
from ipu_estimator.estimator.engine.saving import state_for
from ipu_estimator.estimator.engine.sending import checked_predictions, only_output
from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec
from ipu_estimator.estimator.specs import ModeKeys, StepSpec
from ipu_estimator.global_step import get_global_step
from ipu_estimator.summaries.recording import DeviceRecorder, recording
from ipu_ops import VariableStore, errors, ipu_scope
from ipu_ops.arrays import as_array
from ipu_ops.devices import hosts
from ipu_ops.export import (
    Interface,
    Portable,
    lower_for_any_batch,
    named_leaves,
    positional,
    write_export,
)
from ipu_ops.files import PathLike, local_path
from ipu_ops.precision import array_type
from ipu_ops.program.program import Program
from ipu_ops.state.snapshots import Snapshot


def export_model(
    code: UserCode,
    weights: Snapshot,
    base: PathLike,
    receiver_fn: Callable[[], Any],
    assets: Mapping[str, PathLike] | None,
    as_text: bool,
) -> str:
    """Writes an export to a new, timestamped folder under `base`, and returns the folder's path."""
    base = local_path("export_dir_base", base)
    copies = _checked_assets(assets or {})
    features = _feature_types(receiver_fn)
    portable, interface = _lower(code, weights, features)
    folder = None
    if hosts.is_chief():
        folder = str(_write(Path(base), portable, interface, copies, as_text))
    return str(hosts.from_chief(folder))


def _feature_types(receiver_fn: Callable[[], Any]) -> Any:
    def type_of(value: Any) -> jax.ShapeDtypeStruct:
        try:
            array = value if isinstance(value, jax.ShapeDtypeStruct) else as_array(value)
        except TypeError as error:
            raise TypeError(f"`serving_input_receiver_fn` must return features. {error}") from error
        shape = [1 if size is None and not axis else size for axis, size in enumerate(array.shape)]
        if None in shape:
            raise ValueError(f"Only the batch axis of an export is free, but got {array.shape}.")
        return array_type(shape, array.dtype)

    if not callable(receiver_fn):
        raise TypeError(
            f"`serving_input_receiver_fn` must be a function, got {type(receiver_fn).__name__}. "
            "Write `lambda: features`."
        )
    types = jax.tree.map(type_of, receiver_fn(), is_leaf=lambda x: isinstance(x, list))
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(types)}
    if len(sizes) != 1 or sizes <= {(), (0,)}:
        raise ValueError(
            "`serving_input_receiver_fn` must return one batch of features: arrays or "
            f"`jax.ShapeDtypeStruct`s whose first axes have one positive size. It gave {types}."
        )
    return types


def _lower(code: UserCode, weights: Snapshot, features: Any) -> tuple[Portable, Interface]:
    """Lowers the model for any batch size. If it needs a fixed size, warns and uses the user's."""

    def retrace(size: Any) -> Program[Any]:
        types = jax.tree.map(lambda x: array_type((size, *x.shape[1:]), x.dtype), features)
        return _program(code, types)

    store = VariableStore(seed=code.config.tf_random_seed or 0)
    with store, ipu_scope(f"/device:IPU:{code.config.ipu_run_config.ordinal}"):
        # Tracing a concrete batch size first raises a model's errors just as `predict` does.
        fixed = _program(code, features)
        state_for(weights, fixed, store).restore(store)
        interface = _interface(features, fixed.extra)
        portable, interface, reason = lower_for_any_batch(fixed, interface, retrace)
    if not reason:
        return portable, interface
    outcome = (
        "Other sizes are cut and padded to that."
        if interface.tiles
        else "It takes no other size, since its predictions are not each of one example."
    )
    warnings.warn(
        f"The model cannot be traced with a free batch size ({reason}), so it is exported for "
        f"batches of {portable.arguments[0].shape[0]}. {outcome} If that axis is not the batch, "
        "make `serving_input_receiver_fn` return a batch, not one example.",
        stacklevel=4,
    )
    return portable, interface


def _program(code: UserCode, features: Any) -> Program[Any]:
    tree: Any
    types, tree = jax.tree.flatten(features)

    def step(*arrays: Any) -> tuple[list[Any], Any]:
        get_global_step()
        with recording(DeviceRecorder(None)):
            return jax.tree.flatten(_predict(code, tree.unflatten(arrays)))

    replicas = code.config.ipu_run_config.num_replicas
    return Program(step, types, owner=UserCode, replicas=replicas, single_replica=True, frozen=True)


def _predict(code: UserCode, element: Any) -> Any:
    spec = code.make_spec(element, ModeKeys.PREDICT)
    if isinstance(spec, IPUPipelineEstimatorSpec):
        _, outputs = code.run_stages(spec, element)
        return checked_predictions(only_output(outputs))
    assert isinstance(spec, StepSpec)
    if isinstance(element, tuple) and len(element) == 2 and element[1] is not None:
        raise ValueError(
            "`serving_input_receiver_fn` returned (features, labels). Return the features "
            "alone, or (features, None) if they are a tuple themselves."
        )
    if (outputs := getattr(spec, "export_outputs", None)) is not None:
        return _exported(outputs)
    return checked_predictions(spec.predictions)


def _exported(outputs: Any) -> Any:
    """Returns `export_outputs` as an array or a flat dict, dropping a single signature's name."""
    if isinstance(outputs, dict) and len(outputs) == 1:
        ((name, only),) = outputs.items()
        outputs = only if name == "serving_default" or isinstance(only, dict) else outputs
    try:
        flat = named_leaves(outputs) if isinstance(outputs, dict) else outputs
        return checked_predictions(flat)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`export_outputs` must be an array, a dict of arrays, or a dict of such dicts, got "
            f"{outputs!r:.200}."
        ) from error


def _interface(features: Any, outputs: Any) -> Interface:
    count = len(jax.tree.leaves(features))
    names = list(named_leaves(features)) if isinstance(features, dict) else []
    inputs = names if len(names) == count else positional(count)
    predictions = outputs.unflatten(range(outputs.num_leaves))
    if isinstance(predictions, dict):
        return Interface(inputs, list(predictions), "dict")
    return Interface(inputs, ["predictions"], "array")


def _checked_assets(assets: Mapping[str, PathLike]) -> list[tuple[Path, Path]]:
    if not isinstance(assets, Mapping):
        raise TypeError(f"`assets_extra` must map names to files, got {type(assets).__name__}.")
    copies = [(Path(name), Path(local_path("assets_extra", x))) for name, x in assets.items()]
    if len(dict(copies)) < len(copies):
        raise ValueError(f"Two of the assets {list(assets)} would be one file. Rename one.")
    for name, source in copies:
        if name.anchor or not name.parts or ".." in name.parts:
            raise ValueError(f"An asset's name must be a path inside the export, got '{name}'.")
        if not source.is_file():
            raise errors.NotFoundError(f"The asset '{name}' has no file at {source}.")
    return copies


def _write(
    base: Path,
    portable: Portable,
    interface: Interface,
    assets: Sequence[tuple[Path, Path]],
    as_text: bool,
) -> Path:
    partial = base / f".{uuid.uuid4().hex}.partial"
    try:
        write_export(partial / "model", portable, interface)
        if as_text:
            (partial / "model.mlir").write_text(portable.module.mlir_module(), encoding="utf-8")
        for name, source in assets:
            target = partial / "assets.extra" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        return _publish(partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _publish(partial: Path) -> Path:
    """Renames a finished export to the Unix time, or higher if needed to make it sort last."""
    taken = [int(path.name) for path in partial.parent.iterdir() if path.name.isdecimal()]
    stamp = max(int(time.time()), max(taken, default=0) + 1)
    while True:
        try:
            return partial.rename(partial.with_name(str(stamp)))
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            stamp += 1  # Another process has just taken it.
