"""Sends the values of a spec to the host, from the step that is being traced."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec
from ipu_estimator.estimator.specs import ModeKeys, StepSpec
from ipu_estimator.outlets import Outlet
from ipu_ops.arrays import as_array, as_arrays
from ipu_ops.callables import check_takes
from ipu_ops.lowering.primitives import Keep
from ipu_ops.training.micro_batch import MicroBatch


@dataclasses.dataclass(frozen=True)
class Sent:
    """What one step sends.

    Attributes:
        outlets: Any of `loss`, `predictions`, `eval_metric_ops` and `host`.
        host_fn: The function that takes the arrays from `host`.
        losses: The arrays from which the host works out the loss.
    """

    outlets: dict[str, Outlet]
    host_fn: Callable[..., Any] | None = None
    losses: list[Any] = dataclasses.field(default_factory=list)


def send_step(spec: StepSpec) -> Sent:
    """Sends the fields of the spec's mode."""
    if spec.mode == ModeKeys.PREDICT:
        return _send_predictions(spec.predictions)
    loss = as_array(spec.loss, np.float32).reshape(())
    outlets, losses = {"loss": Outlet(loss)}, [loss]
    if spec.mode == ModeKeys.EVAL and spec.eval_metric_ops:
        metrics = jax.tree.map(_summable, dict(spec.eval_metric_ops))
        outlets["eval_metric_ops"] = Outlet(metrics, Keep.SUM)
    field = "host_call" if spec.mode == ModeKeys.TRAIN else "eval_metrics"
    if call := getattr(spec, field):
        fn, arrays = call
        return Sent(outlets | _send_arguments(fn, f"The `{field}` function", arrays), fn, losses)
    return Sent(outlets, losses=losses)


def send_pipeline(spec: IPUPipelineEstimatorSpec, batch: MicroBatch, outputs: Any) -> Sent:
    """Sends what the spec's mode makes of the last stage's outputs."""
    loss = None
    if spec.mode == ModeKeys.TRAIN:
        loss = batch.optimize(outputs)
        mean = jnp.mean(as_array(loss, np.float32))
        sent = Sent({"loss": Outlet(mean)}, losses=[mean])
    elif not outputs:
        raise ValueError(f"In mode {spec.mode!r} the last stage must return its results.")
    elif spec.mode == ModeKeys.EVAL:
        fn, what = spec.eval_metrics_fn, "`eval_metrics_fn`, which follows the last stage,"
        sent = Sent(_send_arguments(fn, what, outputs), fn, jax.tree.leaves(outputs))
    else:
        sent = _send_predictions(only_output(outputs))
    if batch.options.outfeed_queue is not None:
        batch.enqueue(outputs, loss)
    return sent


def _send_arguments(fn: Any, what: str, arrays: Any) -> dict[str, Outlet]:
    """A dict is a host function's keywords, and a list its positional arguments.

    A mismatch is raised now, and not after a loop has been compiled and run.
    """
    if isinstance(arrays, dict):
        check_takes(fn, what, (), arrays, f"the keywords {list(arrays)}")
        return {"host": Outlet(arrays)}
    check_takes(fn, what, arrays, {}, f"{len(arrays)} arrays")
    return {"host": Outlet(tuple(map(as_arrays, arrays)))}


def _send_predictions(predictions: Any) -> Sent:
    return Sent({"predictions": Outlet(checked_predictions(predictions))})


def checked_predictions(predictions: Any) -> Any:
    arrays = as_arrays(dict(predictions) if isinstance(predictions, Mapping) else predictions)
    parts = list(arrays.values()) if isinstance(arrays, dict) else [arrays]
    if not parts or not jax.tree_util.all_leaves(parts):
        raise ValueError(
            "`predictions` must be an array or a non-empty dict of arrays, got "
            f"{jax.tree.structure(arrays)}."
        )
    return arrays


def only_output(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        return outputs
    if len(outputs) != 1:
        raise ValueError(
            f"In prediction the last stage must return one array or a dict, got {len(outputs)} "
            "outputs."
        )
    return outputs[0]


def _summable(state: Any) -> Any:
    """Widens a metric's state to 64 bits, so that its sum over a loop neither wraps nor rounds."""
    array = jnp.asarray(as_array(state))
    return array.astype(np.complex128 if jnp.iscomplexobj(array) else np.float64)
