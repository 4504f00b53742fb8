"""Converts the spec that a `model_fn` returns into a `StepResult`, the values sent to the host."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_estimator.estimator.engine.protocol import StepResult
from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec
from ipu_estimator.estimator.specs import ModeKeys, StepSpec
from ipu_ops.arrays import as_array, as_arrays
from ipu_ops.callables import check_takes
from ipu_ops.export import flat_dict
from ipu_ops.extend import StepContext


def result_of_step(spec: StepSpec) -> StepResult:
    """Returns the loss, metrics, predictions and host function that the spec's mode uses."""
    if spec.mode == ModeKeys.PREDICT:
        return StepResult(predictions=checked_predictions(spec.predictions))
    is_training = spec.mode == ModeKeys.TRAIN
    field = "host_call" if is_training else "eval_metrics"
    fn, arrays = getattr(spec, field) or (None, ())
    return StepResult(
        loss=as_array(spec.loss, np.float32).reshape(()),
        metrics={} if is_training else dict(spec.eval_metric_ops or {}),
        host_fn=fn,
        host_args=() if fn is None else _host_args(fn, f"The `{field}` function", arrays),
    )


def result_of_pipeline(
    spec: IPUPipelineEstimatorSpec, context: StepContext, outputs: Any
) -> StepResult:
    """Returns a pipeline step's result from its last stage's `outputs`, and trains if in TRAIN."""
    batch, loss = context.micro_batch, None
    assert batch is not None
    if spec.mode == ModeKeys.TRAIN:
        loss = batch.optimize(outputs)
        result = StepResult(loss=jnp.mean(as_array(loss, np.float32)))
    elif not outputs:
        raise ValueError(f"In mode {spec.mode!r} the last stage must return its results.")
    elif spec.mode == ModeKeys.EVAL:
        fn, what = spec.eval_metrics_fn, "`eval_metrics_fn`, which follows the last stage,"
        result = StepResult(host_fn=fn, host_args=_host_args(fn, what, outputs))
    else:
        result = StepResult(predictions=checked_predictions(only_output(outputs)))
    if batch.options.outfeed_queue is not None:
        batch.enqueue(outputs, loss)
    return result


def checked_predictions(predictions: Any) -> Any:
    """Returns the predictions as an array or a flat dict of arrays, and raises for other nests."""
    arrays = as_arrays(dict(predictions) if isinstance(predictions, Mapping) else predictions)
    parts = list(arrays.values()) if isinstance(arrays, dict) else [arrays]
    if not parts or not jax.tree_util.all_leaves(parts):
        raise ValueError(
            "`predictions` must be an array or a non-empty dict of arrays, got "
            f"{jax.tree.structure(arrays)}."
        )
    return arrays


def only_output(outputs: Any) -> Any:
    """Returns the prediction in a last pipeline stage's `outputs`: a dict, or a single array."""
    if isinstance(outputs, dict):
        return outputs
    if len(outputs) != 1:
        raise ValueError(
            f"In prediction the last stage must return one array or a dict, got {len(outputs)} "
            "outputs."
        )
    return outputs[0]


def exported_outputs(outputs: Any) -> Any:
    """Returns `export_outputs` as an array or a flat dict. A lone signature is unwrapped."""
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


def _host_args(fn: Any, what: str, arrays: Any) -> tuple[Any, ...] | dict[str, Any]:
    """Returns `arrays` as arguments for `fn`. Raises during tracing if `fn` cannot take them."""
    if isinstance(arrays, dict):
        check_takes(fn, what, (), arrays, f"the keywords {list(arrays)}")
        return arrays
    check_takes(fn, what, arrays, {}, f"{len(arrays)} arrays")
    return tuple(map(as_arrays, arrays))
