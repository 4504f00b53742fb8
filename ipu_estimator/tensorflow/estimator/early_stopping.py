"""Hooks that stop training, based on the results in an evaluation's event files."""

import math
import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ipu_estimator.hooks.base import Timer
from ipu_estimator.summaries.events import event_files, read_scalars
from ipu_estimator.tensorflow.estimator.estimators import Estimator
from ipu_estimator.tensorflow.estimator.run_config import absolute_directory
from ipu_estimator.tensorflow.private.graphs import add_global_step_read
from ipu_ops.files import as_path

_v1 = tf.compat.v1
Scores = dict[int, float]


def read_eval_metrics(eval_dir: Any) -> dict[int, dict[str, float]]:
    """Returns the scalar results of the evaluations in a folder, by step."""
    return read_scalars(event_files(as_path(absolute_directory("eval_dir", eval_dir))))


def make_early_stopping_hook(
    estimator: Estimator,
    should_stop_fn: Callable[[], bool],
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Returns a hook that stops training once `should_stop_fn` returns true.

    It asks after the first step, and then at the one of the two intervals that is not `None`.
    """
    if not isinstance(estimator, Estimator):
        raise TypeError(f"`estimator` must be a `tf.estimator.Estimator`, got {estimator!r:.80}.")
    if not callable(should_stop_fn):
        raise TypeError(f"`should_stop_fn` must be a function, got {should_stop_fn!r:.80}.")
    timer = Timer(run_every_steps=run_every_steps, run_every_secs=run_every_secs)
    return _StopWhen(should_stop_fn, timer)


def stop_if_higher_hook(
    estimator: Estimator,
    metric_name: str,
    threshold: float,
    eval_dir: Any = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Returns a hook that stops training once a metric has been above `threshold`."""
    read = _reader(estimator, metric_name, eval_dir, min_steps)
    intervals = run_every_secs, run_every_steps
    return make_early_stopping_hook(
        estimator, lambda: any(x > threshold for x in read().values()), *intervals
    )


def stop_if_lower_hook(
    estimator: Estimator,
    metric_name: str,
    threshold: float,
    eval_dir: Any = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Returns a hook that stops training once a metric has been below `threshold`."""
    read = _reader(estimator, metric_name, eval_dir, min_steps)
    intervals = run_every_secs, run_every_steps
    return make_early_stopping_hook(
        estimator, lambda: any(x < threshold for x in read().values()), *intervals
    )


def stop_if_no_increase_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_increase: int,
    eval_dir: Any = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Returns a hook that stops training once a metric has had no new high for so many steps."""
    read, patience = (
        _reader(estimator, metric_name, eval_dir, min_steps),
        max_steps_without_increase,
    )
    intervals = run_every_secs, run_every_steps
    return make_early_stopping_hook(
        estimator, lambda: _longest_wait(read(), operator.gt) >= patience, *intervals
    )


def stop_if_no_decrease_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_decrease: int,
    eval_dir: Any = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Returns a hook that stops training once a metric has had no new low for so many steps."""
    read, patience = (
        _reader(estimator, metric_name, eval_dir, min_steps),
        max_steps_without_decrease,
    )
    intervals = run_every_secs, run_every_steps
    return make_early_stopping_hook(
        estimator, lambda: _longest_wait(read(), operator.lt) >= patience, *intervals
    )


class _StopWhen(tf.compat.v1.train.SessionRunHook):
    def __init__(self, should_stop: Callable[[], bool], timer: Timer) -> None:
        self._should_stop, self._timer = should_stop, timer

    def begin(self) -> None:
        self._timer.reset()
        self._step = add_global_step_read()
        # TensorFlow's hook cannot resume from a checkpoint that lacks this variable.
        with _v1.variable_scope("signal_early_stopping", reuse=_v1.AUTO_REUSE):
            _v1.get_variable("STOP", [], tf.bool, _v1.constant_initializer(False), trainable=False)

    def idle_steps(self, global_step: int) -> float:
        return max(0, self._timer.next_step - global_step)

    def before_run(self, run_context: Any) -> Any:
        return _v1.train.SessionRunArgs(self._step)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._timer.fires(run_values.results) and self._should_stop():
            tf.get_logger().info("Requesting early stopping at global step %d", run_values.results)
            run_context.request_stop()


def _reader(estimator: Any, metric: str, eval_dir: Any, min_steps: int) -> Callable[[], Scores]:
    def read() -> Scores:
        history = read_eval_metrics(eval_dir or estimator.eval_dir())
        if history and metric not in (newest := history[max(history)]):
            raise KeyError(f"The evaluation has no scalar {metric!r}, only {sorted(newest)}.")
        return {step: x[metric] for step, x in history.items() if step >= min_steps and metric in x}

    return read


def _longest_wait(scores: Scores, is_better: Callable[[float, float], bool]) -> float:
    """Returns the most steps by which an evaluation has followed the best one up to then."""
    best, longest = None, -math.inf
    for step, score in scores.items():
        if best is None or is_better(score, scores[best]):
            best = step
        longest = max(longest, step - best)
    return longest
