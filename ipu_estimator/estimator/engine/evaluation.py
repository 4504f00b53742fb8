"""`evaluate`: the loss and the metrics of all the data, as if it were one batch."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator.estimator.engine.device_step import Outputs
from ipu_estimator.estimator.engine.inference import InferenceSession
from ipu_estimator.estimator.engine.mean_loss import MeanLoss
from ipu_estimator.estimator.pipeline_spec import split_loss
from ipu_estimator.estimator.specs import LOSS_METRIC_KEY, check_metrics
from ipu_estimator.metrics import Metric
from ipu_estimator.outlets import as_wide, squeeze_replica_axis
from ipu_ops import Dataset
from ipu_ops.program.divisors import dividing_on_host

_logger = logging.getLogger("ipu_estimator")


def evaluate(session: InferenceSession, steps: int | None) -> dict[str, Any]:
    """Sums each metric's state over steps and replicas, in float64, and then finalises it."""
    source = session.data.reader.source
    if steps is None and isinstance(source, Dataset) and source.cardinality() == -1:
        # No error, since a hook may stop it, and a repeat ends at an epoch that is empty.
        _logger.warning(
            "`evaluate` runs to the end of the data, but this data repeats for ever. Pass `steps`, "
            "or leave `repeat()` out of `input_fn`."
        )
    totals: dict[str, Metric] = {}
    loss = MeanLoss()
    for outputs in itertools.chain.from_iterable(session.loops(steps)):
        results_of = _step_results if "loss" in outputs.values else _pipeline_results
        with session.active():
            metrics = results_of(outputs, loss, session.model.main.replicas)
        for name, metric in metrics.items():
            totals[name] = _add(totals[name], metric) if name in totals else metric
    session.end()
    if not session.steps_run:
        raise ValueError("There is nothing to evaluate: the data that `input_fn` gave is empty.")
    results = {name: np.asarray(total.finalize(total.state))[()] for name, total in totals.items()}
    return results | {
        LOSS_METRIC_KEY: np.float32(loss.result()),
        "global_step": np.int64(session.step),
    }


def _step_results(outputs: Outputs, mean: MeanLoss, replicas: int) -> Mapping[str, Metric]:
    """Adds the loss of some steps to `mean`, and returns their metrics."""
    losses = as_wide(outputs.values["loss"])
    mean.add(outputs, float(losses.mean()), lambda arrays: float(np.mean(arrays)), [losses])
    if outputs.host_fn is None:
        sums = outputs.values.get("eval_metric_ops", {})
        return jax.tree.map(lambda state: state.sum((0, 1)), sums)
    metrics = _call(outputs.host_fn, outputs.values["host"], replicas)
    check_metrics("the result of the `eval_metrics` function", metrics)
    return jax.tree.map(as_wide, dict(metrics))


def _pipeline_results(outputs: Outputs, mean: MeanLoss, replicas: int) -> Mapping[str, Metric]:
    """The same for a pipeline, which leaves the loss to its host function too."""
    tree: Any
    leaves, tree = jax.tree.flatten(outputs.values["host"])
    counts: list[float] = []

    def results(arrays: Sequence[np.ndarray]) -> tuple[float, dict[str, Any]]:
        return split_loss(_call(outputs.host_fn, tree.unflatten(arrays), replicas))

    def record(count: float) -> float:
        counts.append(count)
        return count

    with dividing_on_host(record):
        loss, metrics = results(leaves)
    mean.add(outputs, loss, lambda arrays: results(arrays)[0], leaves, counts)
    return jax.tree.map(as_wide, metrics)


def _call(fn: Any, arrays: Any, replicas: int) -> Any:
    arrays = squeeze_replica_axis(arrays, replicas)
    return fn(**arrays) if isinstance(arrays, dict) else fn(*arrays)


def _add(total: Metric, metric: Metric) -> Metric:
    return Metric(jax.tree.map(np.add, total.state, metric.state), total.finalize)
