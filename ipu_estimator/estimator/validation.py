"""`train_and_evaluate`, which evaluates checkpoints during training, and its argument classes."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ipu_estimator.checkpoints.names import checkpoint_name
from ipu_estimator.estimator.base import checked_steps
from ipu_estimator.estimator.estimators import IPUEstimator
from ipu_estimator.estimator.specs import LOSS_METRIC_KEY, ModeKeys
from ipu_estimator.hooks import (
    CheckpointSaverHook,
    CheckpointSaverListener,
    SessionRunContext,
    SessionRunHook,
)
from ipu_estimator.hooks.base import Timer, checked_hooks
from ipu_estimator.hooks.monitoring import MonitorHook, following
from ipu_estimator.hooks.saving import directory_of
from ipu_estimator.hooks.session import (
    HookSession,
    TrainingHookSession,
    require_training,
    running_session,
)
from ipu_estimator.summaries.history import History, eval_directory
from ipu_ops.extend import Prefetcher, hosts
from ipu_ops.files import as_path

_STEPS_IF_ENDLESS = 100
_MOST_STEPS_IF_UNKNOWN = 10_000


@dataclasses.dataclass(frozen=True)
class TrainSpec:
    """The arguments of the one call of `train` that `train_and_evaluate` makes."""

    input_fn: Callable[..., Any]
    max_steps: int | None = None
    hooks: Iterable[SessionRunHook] | None = None
    saving_listeners: Iterable[CheckpointSaverListener] | None = None

    def __post_init__(self) -> None:
        check_input_fn(self.input_fn)
        checked_steps("max_steps", self.max_steps)
        listeners = checked_hooks(
            "saving_listeners", self.saving_listeners, CheckpointSaverListener
        )
        _set(self, hooks=checked_hooks("hooks", self.hooks), saving_listeners=listeners)


@dataclasses.dataclass(frozen=True)
class EvalSpec:
    """How, and how often, `train_and_evaluate` evaluates.

    Attributes:
        input_fn, name, hooks: The arguments of `evaluate` with these names.
        steps: The largest number of steps, or `None` for all the data. `"auto"` evaluates all of a
            finite dataset, and 100 steps of one that is known to repeat for ever. It raises if data
            of unknown length has not ended after 10,000 steps.
        exporters: One `Exporter`, such as a `BestExporter`, or several. They are called after each
            evaluation.
        start_delay_secs: How long training runs before the first evaluation.
        throttle_secs: The shortest time between the starts of two evaluations. The final checkpoint
            is always evaluated, whatever these two times are.
    """

    input_fn: Callable[..., Any]
    steps: int | Literal["auto"] | None = "auto"
    name: str | None = None
    hooks: Iterable[SessionRunHook] | None = None
    exporters: Any = None
    start_delay_secs: float = 0
    throttle_secs: float = 600

    def __post_init__(self) -> None:
        check_eval_spec(self)
        if self.steps != "auto":
            checked_steps("steps", self.steps)
        exporters = checked_exporters(self.exporters)
        _set(self, hooks=checked_hooks("hooks", self.hooks), exporters=exporters)


def train_and_evaluate(
    estimator: IPUEstimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[dict[str, Any], list[Any]]:
    """Trains, and evaluates the checkpoints as they are written.

    A second call, such as after a crash, resumes training and evaluates no checkpoint twice.

    Returns:
        The last checkpoint's metrics, and what each exporter returned for it.
    """
    for value, kind in ((estimator, IPUEstimator), (train_spec, TrainSpec), (eval_spec, EvalSpec)):
        if not isinstance(value, kind):
            raise TypeError(
                "`train_and_evaluate` takes an IPUEstimator, a TrainSpec and an EvalSpec, got "
                f"{type(value).__name__} in the place of the {kind.__name__}."
            )
    config, hooks = estimator.config, list(train_spec.hooks or ())
    has_saver = any(isinstance(hook, CheckpointSaverHook) for hook in hooks)
    if not (has_saver or config.save_checkpoints_steps or config.save_checkpoints_secs):
        raise ValueError(
            "`train_and_evaluate` evaluates checkpoints, but RunConfig disables them. Set "
            "`save_checkpoints_steps`."
        )
    evaluator = _Evaluator(estimator, eval_spec)
    estimator.train(
        train_spec.input_fn,
        hooks=[evaluator, *hooks],
        max_steps=train_spec.max_steps,
        saving_listeners=[evaluator, *(train_spec.saving_listeners or ())],
    )
    if evaluator.step is None:
        evaluator.finish_earlier_run([hook for hook in hooks if isinstance(hook, MonitorHook)])
    return evaluator.results, evaluator.export(is_final=True)


class _Evaluator(SessionRunHook, CheckpointSaverListener):
    """Evaluates each checkpoint after it is saved, and then runs the `EvalSpec`'s exporters.

    Exporters must be told whether a checkpoint is the final one, so they wait until the next
    `before_run` or the end of training.

    Attributes:
        step, results: The global step and the metrics of the last evaluation.
    """

    def __init__(self, estimator: IPUEstimator, spec: EvalSpec) -> None:
        self._estimator, self._spec = estimator, spec
        self._history = History(estimator.eval_dir(spec.name))
        self._timer = Timer(steps=None, throttle_secs=spec.throttle_secs)
        self._is_exported = True
        self.step: int | None = None
        self.results: dict[str, Any] = {}

    def begin(self) -> None:
        session = require_training(self, running_session())
        session.eval_name = self._spec.name
        self._not_before = time.monotonic() + self._spec.start_delay_secs
        directory = directory_of(next(iter(session.savers)))  # The first has the listeners.
        if as_path(directory).resolve() != as_path(session.model_dir).resolve():
            raise ValueError(
                f"`train_and_evaluate` evaluates the checkpoints in {session.model_dir}, but the "
                f"first CheckpointSaverHook writes to {directory}. Give it the `model_dir`."
            )

    def after_save(self, session: TrainingHookSession, global_step_value: int) -> None:
        step, restored = global_step_value, session.restored
        is_first = step == session.first_step
        if is_first and not (restored and step and step == session.scheduled_step):
            return  # An unbroken run skips the initial checkpoint, and has none from a signal.
        position = restored.extras.get("input", {}) if restored else {}
        was_completed = is_first and not position.get("interrupted")
        if was_completed and self._recorded(step):
            return  # An earlier call ended here, and left nothing to do.
        if hosts.from_chief(time.monotonic() >= self._not_before and self._timer.fires(step)):
            self._evaluate(step)

    def before_run(self, run_context: SessionRunContext) -> None:
        if not self._is_exported:
            self.export(is_final=False)

    def end(self, session: HookSession, global_step_value: int | None = None) -> None:
        """Evaluates the final checkpoint. Does nothing when called as a hook, without the step."""
        if global_step_value is not None and global_step_value != self.step:
            self._evaluate(global_step_value)

    def finish_earlier_run(self, monitors: list[MonitorHook]) -> None:
        """Evaluates the newest checkpoint, for when an earlier run had reached `max_steps`."""
        if (newest := self._estimator._checkpoint(None)) is None:
            raise ValueError("The warm start's `global_step` has already reached `max_steps`.")
        with following(monitors, self._estimator.model_dir, self._spec.name, newest.step):
            self._evaluate(newest.step)

    def export(self, *, is_final: bool) -> list[Any]:
        self._is_exported = True
        exporters, results = self._spec.exporters, self.results
        return run_exporters(exporters, self._estimator, self._prefix, results, is_final=is_final)

    def _evaluate(self, step: int) -> None:
        self._prefix = str(as_path(self._estimator.model_dir) / checkpoint_name(step))
        self.results = self._recorded(step) or self._score()
        self.step, self._is_exported = step, False

    def _score(self) -> dict[str, Any]:
        spec, hooks = self._spec, list(self._spec.hooks or ())
        evaluate = self._estimator.evaluate
        if spec.steps != "auto":
            return evaluate(spec.input_fn, spec.steps, hooks, self._prefix, spec.name)
        source = self._estimator._model.make_input(spec.input_fn, ModeKeys.EVAL)
        steps = None
        if (length := Prefetcher.length_of(source)) == -1:
            steps = _STEPS_IF_ENDLESS
        elif length is None:
            steps, hooks = _MOST_STEPS_IF_UNKNOWN + 1, [_MustEnd(), *hooks]
        return evaluate(lambda params: source, steps, hooks, self._prefix, spec.name)

    def _recorded(self, step: int) -> dict[str, Any] | None:
        scalars = hosts.from_chief(self._history.read().get(step) if hosts.is_chief() else None)
        if scalars is None:
            return None
        return {name: np.float64(value) for name, value in scalars.items()} | {
            LOSS_METRIC_KEY: np.float32(scalars[LOSS_METRIC_KEY]),
            "global_step": np.int64(step),
        }


class _MustEnd(SessionRunHook):
    """Raises if an evaluation of data of unknown length has not ended after 10,000 steps."""

    def end(self, session: HookSession) -> None:
        if session.steps_run > _MOST_STEPS_IF_UNKNOWN:
            raise ValueError(
                f"The evaluation's data has not ended after {_MOST_STEPS_IF_UNKNOWN:,} steps, and "
                "its length is unknown. If it is endless, give the EvalSpec a number of `steps`. "
                "If it is finite, pass `steps=None`."
            )


def run_exporters(
    exporters: Iterable[Any], estimator: Any, prefix: str, results: Any, *, is_final: bool
) -> list[Any]:
    """Offers the checkpoint at `prefix` to each exporter, and returns what each one returns."""
    base = as_path(estimator.model_dir) / "export"
    return [
        x.export(estimator, str(base / x.name), prefix, dict(results), is_final) for x in exporters
    ]


def check_eval_spec(spec: Any) -> None:
    """Checks the `input_fn`, the `name` and the times of an `EvalSpec`."""
    check_input_fn(spec.input_fn)
    if not isinstance(spec.name, str | None):
        raise TypeError(f"`name` must be a string, got {spec.name!r}.")
    eval_directory("", spec.name)
    for field in ("start_delay_secs", "throttle_secs"):
        if not getattr(spec, field) >= 0:
            raise ValueError(f"`{field}` must be at least 0, got {getattr(spec, field)}.")


def _set(spec: TrainSpec | EvalSpec, **fields: Iterable[Any]) -> None:
    for name, items in fields.items():
        object.__setattr__(spec, name, tuple(items))


def check_input_fn(input_fn: Any) -> None:
    if not callable(input_fn):
        raise TypeError(f"`input_fn` must be a function, got a {type(input_fn).__name__}.")


def checked_exporters(given: Any) -> list[Any]:
    exporters = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    names = [getattr(exporter, "name", None) for exporter in exporters]
    for exporter, name in zip(exporters, names, strict=True):
        if not (isinstance(name, str) and callable(getattr(exporter, "export", None))):
            raise TypeError(f"An exporter needs a `name` and a method `export`, got {exporter!r}.")
        if name in ("", "..") or Path(name).name != name or names.count(name) > 1:
            raise ValueError(f"Each exporter needs a folder's name of its own, got {names}.")
    return exporters
