"""Implements `export_saved_model`, which saves a prediction step and its weights as files."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ipu_estimator.estimator.engine.functions import UserCode
from ipu_estimator.estimator.engine.saving import state_for
from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec
from ipu_estimator.estimator.specs import ModeKeys, StepSpec
from ipu_estimator.estimator.step_results import checked_predictions, only_output
from ipu_estimator.global_step import get_global_step
from ipu_estimator.summaries.recording import DeviceRecorder, recording
from ipu_ops import VariableStore, ipu_scope
from ipu_ops.arrays import as_array
from ipu_ops.export import flat_dict, save_model
from ipu_ops.files import PathLike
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
    features, trace = _feature_types(receiver_fn), functools.partial(_program, code)
    store = VariableStore(seed=code.config.tf_random_seed or 0)
    with store, ipu_scope(f"/device:IPU:{code.config.ipu_run_config.ordinal}"):
        # Tracing a concrete batch size first raises a model's errors just as `predict` does.
        program = trace(features)
        state_for(weights, program, store).restore(store)
        return save_model(base, program, features, trace, assets=assets or {}, as_text=as_text)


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
        flat = flat_dict(outputs) if isinstance(outputs, dict) else outputs
        return checked_predictions(flat)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`export_outputs` must be an array, a dict of arrays, or a dict of such dicts, got "
            f"{outputs!r:.200}."
        ) from error
