"""`evaluate` and `predict`, which see every example once."""

import contextlib
import functools
import logging
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator.engine.device_loop import DeviceLoop, Outputs
from ipu_estimator.engine.outlets import without_lone_axis
from ipu_estimator.engine.session import Session
from ipu_estimator.metrics import Metric
from ipu_estimator.pipeline_spec import split_loss
from ipu_estimator.specs import LOSS_METRIC_KEY, check_metrics
from ipu_ops import Dataset

_logger = logging.getLogger("ipu_estimator")


class InferenceSession(Session):
    """A session that never pads or drops a batch.

    A scalar loss cannot be masked, so a batch that is short, or has too few others to feed every
    replica, runs by itself on one replica.
    """

    def loops(self, steps: int | None = None) -> Iterator[list[Outputs]]:
        """Runs one loop each time it is advanced, for `steps` steps or to the end of the data."""
        run_config = self.config.ipu_run_config
        per_loop = run_config.iterations_per_loop * run_config.num_replicas
        self._remaining = math.inf if steps is None else steps * run_config.num_replicas
        self.begin()
        while self._remaining and not self.stop_requested and self.data.reader.spec_at(0):
            batches = int(min(per_loop, self._remaining))
            if self.model.sessions > 1:
                # The other call may be this one's input, and need the model's lock to give more.
                with contextlib.suppress(Exception):  # The loop meets it again, in its place.
                    self.data.reader.spec_at(batches - 1)
            yield self.run_loop(functools.partial(self._run_batches, batches)).outputs

    def _run_batches(self, batches: int) -> None:
        while batches and (loop := self._next_loop(batches)):
            outputs = self.run_steps(
                loop, batches // loop.replicas if loop is self.model.main else 1
            )
            batches -= outputs.steps * outputs.replicas
            self._remaining -= outputs.steps * outputs.replicas

    def _next_loop(self, batches: int) -> DeviceLoop | None:
        main, reader = self.model.main, self.data.reader
        try:
            group = (reader.spec_at(offset) for offset in range(main.replicas))
            if batches >= main.replicas and all(element == main.element for element in group):
                return main
        except Exception:
            if not self.loop.outputs:
                raise
            return None  # Hand over what came before the fault. The next loop meets it again.
        element = reader.spec_at(0)
        return None if element is None else self.loop_for_one(element)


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
    loss = examples = 0.0
    for loop in session.loops(steps):
        for outputs in loop:
            mean_loss, metrics = _results(session, outputs)
            loss += mean_loss * outputs.examples
            examples += outputs.examples
            for name, metric in metrics.items():
                totals[name] = _add(totals[name], metric) if name in totals else metric
    session.end()
    if not examples:
        raise ValueError("There is nothing to evaluate: the data that `input_fn` gave is empty.")
    results = {name: np.asarray(total.finalize(total.state))[()] for name, total in totals.items()}
    return results | {
        LOSS_METRIC_KEY: np.float32(loss / examples),
        "global_step": np.int64(session.step),
    }


def _results(session: Session, outputs: Outputs) -> tuple[float, Mapping[str, Metric]]:
    """The mean loss of some steps, and their metrics."""
    losses: Any = outputs.values.get("loss")
    if (fn := outputs.host_fn) is None:
        summed = outputs.values.get("eval_metric_ops", {})
        metrics = jax.tree.map(lambda state: state.sum((0, 1), dtype=np.float64), summed)
        return np.mean(losses, dtype=np.float64), metrics
    arrays = without_lone_axis(outputs.values["host"], session.model.main.replicas)
    with session.active():
        metrics = fn(**arrays) if isinstance(arrays, dict) else fn(*arrays)
    if losses is None:  # A pipeline leaves the loss to its host function too.
        loss, metrics = split_loss(metrics)
    else:
        loss = losses.mean(dtype=float)
        check_metrics("the result of the `eval_metrics` function", metrics)
    return loss, jax.tree.map(lambda state: np.asarray(state, np.float64), dict(metrics))


def _add(total: Metric, metric: Metric) -> Metric:
    return Metric(jax.tree.map(operator.add, total.state, metric.state), total.finalize)


def predictions(
    session: InferenceSession, keys: Sequence[str] | None, *, single_examples: bool
) -> Iterator[Any]:
    """Yields the predictions in the order of the data."""
    replicas = session.model.main.replicas
    for loop in session.loops():
        for outputs in loop:
            arrays = _selected(outputs.values["predictions"], keys)
            arrays = _by_example(arrays) if single_examples else without_lone_axis(arrays, replicas)
            tree: Any
            leaves, tree = jax.tree.flatten(arrays)
            yield from map(tree.unflatten, zip(*leaves, strict=True))


def _selected(arrays: Any, keys: Sequence[str] | None) -> Any:
    if keys is None:
        return arrays
    if not isinstance(arrays, dict):
        raise ValueError("`predict_keys` needs `predictions` to be a dict, but it is one array.")
    if selected := {key: value for key, value in arrays.items() if key in keys}:
        return selected
    raise ValueError(
        f"None of `predict_keys` {list(keys)} is among the predictions {list(arrays)}."
    )


def _by_example(arrays: Any) -> Any:
    """Merges the axes of steps, replicas and, if there is one, the batch."""
    if len({leaf.shape[2:3] for leaf in jax.tree.leaves(arrays)}) > 1:
        shapes = {key: value.shape[2:] for key, value in arrays.items()}
        raise ValueError(
            f"To be split into examples, all predictions need the same batch size, got {shapes}. "
            "Choose some with `predict_keys`, or pass `yield_single_examples=False`."
        )
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:3]), *x.shape[3:]), arrays)
