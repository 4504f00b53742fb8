"""Implements `export_saved_model`, which saves a prediction step and its weights as files."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ipu_estimator.estimator.engine.protocol import ExportableModel, StepModel
from ipu_estimator.global_step import get_global_step
from ipu_estimator.summaries.recording import DeviceRecorder, recording
from ipu_ops import VariableStore, ipu_scope
from ipu_ops.arrays import as_array, as_numpy, columns_of, is_table
from ipu_ops.export import save_model
from ipu_ops.extend import Program, Snapshot, StepContext
from ipu_ops.files import PathLike
from ipu_ops.strings import Strings, device_type, holds_strings


def export_model(
    model: ExportableModel,
    weights: Callable[[Program[Any], VariableStore], Snapshot],
    base: PathLike,
    receiver_fn: Callable[[], Any],
    assets: Mapping[str, PathLike] | None,
    as_text: bool,
) -> str:
    """Writes an export to a new, timestamped folder under `base`, and returns the folder's path."""
    features, trace = _feature_types(receiver_fn), functools.partial(_program, model)
    store = VariableStore(seed=model.config.tf_random_seed or 0)
    with store, ipu_scope(f"/device:IPU:{model.config.ipu_run_config.ordinal}"):
        # Tracing a concrete batch size first raises a model's errors just as `predict` does.
        program = trace(features)
        weights(program, store).restore(store)
        return save_model(base, program, features, trace, assets=assets or {}, as_text=as_text)


def _feature_types(receiver_fn: Callable[[], Any]) -> Any:
    def type_of(value: Any) -> Any:
        if is_table(value):
            return jax.tree.map(type_of, columns_of(value))
        try:
            array = value if isinstance(value, jax.ShapeDtypeStruct) else _as_feature(value)
        except TypeError as error:
            raise TypeError(f"`serving_input_receiver_fn` must return features. {error}") from error
        shape = [1 if size is None and not axis else size for axis, size in enumerate(array.shape)]
        if None in shape:
            raise ValueError(f"Only the batch axis of an export is free, but got {array.shape}.")
        return device_type(shape, array.dtype)

    if not callable(receiver_fn):
        raise TypeError(
            f"`serving_input_receiver_fn` must be a function, got {type(receiver_fn).__name__}. "
            "Write `lambda: features`."
        )
    types = jax.tree.map(type_of, receiver_fn(), is_leaf=lambda x: isinstance(x, list | Strings))
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(types)}
    if len(sizes) != 1 or sizes <= {(), (0,)}:
        raise ValueError(
            "`serving_input_receiver_fn` must return one batch of features: arrays or "
            f"`jax.ShapeDtypeStruct`s whose first axes have one positive size. It gave {types}."
        )
    return types


def _as_feature(value: Any) -> Any:
    if isinstance(value, Strings):
        return value
    return Strings(value) if holds_strings(as_numpy(value).dtype) else as_array(value)


def _program(model: ExportableModel, features: Any) -> Program[Any]:
    tree: Any
    types, tree = jax.tree.flatten(features)

    def step(*arrays: Any) -> tuple[list[Any], Any]:
        get_global_step()
        with recording(DeviceRecorder(None)):
            return jax.tree.flatten(model.serve(tree.unflatten(arrays), StepContext()))

    replicas = model.config.ipu_run_config.num_replicas
    return Program(
        step, types, owner=StepModel, replicas=replicas, single_replica=True, frozen=True
    )
