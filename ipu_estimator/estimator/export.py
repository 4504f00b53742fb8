"""Implements `export_saved_model`, which saves a prediction step and its weights as files."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ipu_estimator.estimator.engine.protocol import ExportableModel, StepModel
from ipu_estimator.global_step import get_global_step
from ipu_estimator.summaries.recording import DeviceRecorder, recording
from ipu_ops import VariableStore, ipu_scope
from ipu_ops.arrays import as_array, as_dtype, as_numpy, columns_of, is_table
from ipu_ops.export import ArrayType, Features, save_model
from ipu_ops.extend import Program, Snapshot, StepContext
from ipu_ops.files import PathLike
from ipu_ops.strings import Strings, holds_strings


def export_model(
    model: ExportableModel,
    weights: Callable[[Program[Any], VariableStore], Snapshot],
    base: PathLike,
    receiver_fn: Callable[[], Any],
    assets: Mapping[str, PathLike] | None,
    as_text: bool,
) -> str:
    """Writes an export to a new, timestamped folder under `base`, and returns the folder's path."""
    features, trace = _declared_features(receiver_fn), functools.partial(_program, model)
    store = VariableStore(seed=model.config.tf_random_seed or 0)
    with store, ipu_scope(f"/device:IPU:{model.config.ipu_run_config.ordinal}"):
        try:  # Tracing concrete sizes first raises a model's errors just as `predict` does.
            program = trace(features.at(features.sample))
            weights(program, store).restore(store)
        except Exception as error:
            if features.axes:
                error.add_note(
                    f"The export's free axes had the sizes {features.sample}. If the model cannot "
                    "take those, bound them with `Axis`, or declare them as numbers."
                )
            raise
        return save_model(base, program, features, trace, assets=assets or {}, as_text=as_text)


def _declared_features(receiver_fn: Callable[[], Any]) -> Features:
    def type_of(value: Any) -> Any:
        if is_table(value):
            return jax.tree.map(type_of, columns_of(value))
        try:
            is_type = isinstance(value, ArrayType | jax.ShapeDtypeStruct)
            array = value if is_type else _as_feature(value)
            return ArrayType(tuple(array.shape), as_dtype(array.dtype))
        except TypeError as error:
            raise TypeError(f"`serving_input_receiver_fn` must return features. {error}") from error

    def is_leaf(value: Any) -> bool:
        return isinstance(value, list | Strings | ArrayType)

    if not callable(receiver_fn):
        raise TypeError(
            f"`serving_input_receiver_fn` must be a function, got {type(receiver_fn).__name__}. "
            "Write `lambda: features`."
        )
    return Features.of(jax.tree.map(type_of, receiver_fn(), is_leaf=is_leaf))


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
