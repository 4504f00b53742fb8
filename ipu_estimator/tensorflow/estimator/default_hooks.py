"""The hooks that an estimator adds to a call: for summaries, log lines and checkpoints."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ipu_estimator import hooks
from ipu_estimator.checkpoints.names import ESTIMATOR_FAMILY
from ipu_estimator.hooks.saving import next_save_step
from ipu_estimator.summaries.events import event_writer
from ipu_estimator.tensorflow.estimator.hooks import graph_hooks
from ipu_estimator.tensorflow.estimator.run_config import whole_steps
from ipu_estimator.tensorflow.private.hooks import is_known, saver_hook_arguments, with_listeners
from ipu_ops.files import as_path

_v1 = tf.compat.v1


class _EventFile:
    """Lets TensorFlow's hooks write to the event file that the engine keeps in `directory`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def add_summary(self, summary: Any, global_step: int) -> None:
        parsed = _v1.Summary.FromString(summary) if isinstance(summary, bytes) else summary
        event_writer(self._directory).encoded(parsed.SerializeToString(), global_step)

    def add_session_log(self, session_log: Any, global_step: int) -> None:
        """Does nothing, since the engine marks restarts itself."""

    def flush(self) -> None:
        """Does nothing, since the engine stores the events before each save and at the end."""


def summary_hooks(spec: Any, config: Any) -> list[Any]:
    """Returns a hook that writes the graph's summaries, if they are on and there are any."""
    has_any = spec.scaffold.summary_op is not None or _v1.get_collection(_v1.GraphKeys.SUMMARIES)
    if not (config.save_summary_steps and has_any):
        return []
    writer = _EventFile(config.model_dir)
    steps, scaffold = config.save_summary_steps, spec.scaffold
    return [_v1.train.SummarySaverHook(steps, summary_writer=writer, scaffold=scaffold)]


def progress_hooks(spec: Any, config: Any) -> list[Any]:
    """Adds a summary of the loss, and returns hooks that log the loss and the speed."""
    if not any(x.op.name == "loss" for x in _v1.get_collection(_v1.GraphKeys.SUMMARIES)):
        _v1.summary.scalar("loss", spec.loss)
    if not (steps := config.log_step_count_steps):
        return []
    values = {"loss": spec.loss, "step": _v1.train.get_global_step()}
    return [
        _v1.train.StepCounterHook(steps, summary_writer=_EventFile(config.model_dir)),
        _v1.train.LoggingTensorHook(values, every_n_iter=steps),
    ]


class FinalLoss(hooks.SessionRunHook):
    """Logs the loss of the last training step."""

    def end(self, session: hooks.HookSession) -> None:
        if session.loop.steps:
            losses = np.concatenate([x.values["loss"].mean(axis=1) for x in session.loop.outputs])
            tf.get_logger().info("Loss for final step: %s.", losses[-1])


class EvaluationProgress(hooks.SessionRunHook):
    """Logs each tenth of an evaluation of `steps` steps, or each step of a short one."""

    def __init__(self, steps: int) -> None:
        self._steps, self._period = steps, max(1, steps // 10)

    def after_run(self, run_context: hooks.SessionRunContext, run_values: Any) -> None:
        done = run_context.session.steps_run
        for count in range(done - run_context.session.loop.steps + 1, done + 1):
            if count % self._period == 0 or count == self._steps:
                tf.get_logger().info("Evaluation [%d/%d]", count, self._steps)


class SavingListeners(tf.compat.v1.train.SessionRunHook):
    """Carries `CheckpointSaverListener`s to the call, and lets them add ops to its graph."""

    def __init__(self, listeners: Sequence[Any]) -> None:
        self.listeners = listeners

    def begin(self) -> None:
        for listener in self.listeners:
            listener.begin()

    def idle_steps(self, global_step: int) -> float:
        return math.inf


class _Listener(hooks.CheckpointSaverListener):
    """Gives a TensorFlow `CheckpointSaverListener` the TensorFlow session."""

    def __init__(self, listener: Any) -> None:
        self._listener = listener

    def _call(self, method: str, engine: hooks.HookSession, global_step_value: int) -> Any:
        session = graph_hooks(engine).session
        with session.graph.as_default():
            return getattr(self._listener, method)(session, np.int64(global_step_value))

    before_save = functools.partialmethod(_call, "before_save")
    after_save = functools.partialmethod(_call, "after_save")
    end = functools.partialmethod(_call, "end")


class _SaveOnTime(tf.compat.v1.train.SessionRunHook):
    """Ends a loop at each step at which a checkpoint is due."""

    def __init__(self, saver: hooks.CheckpointSaverHook) -> None:
        self._saver = saver

    def idle_steps(self, global_step: int) -> float:
        return max(0, next_save_step(self._saver) - global_step - 1)


def saving_hooks(tf_hooks: Sequence[Any], config: Any) -> tuple[list[Any], list[Any], Any]:
    """Gives the saving of checkpoints in `model_dir` to the engine, which survives a kill.

    Returns:
        The engine's saver hook in a list, or no hook if saving is off. Then the TensorFlow hooks
        to run, and the `Saver` that the user gave to a `CheckpointSaverHook`, if any.
    """
    listeners = [
        x for hook in tf_hooks if isinstance(hook, SavingListeners) for x in hook.listeners
    ]
    others = [hook for hook in tf_hooks if not isinstance(hook, SavingListeners)]
    given = [hook for hook in others if isinstance(hook, _v1.train.CheckpointSaverHook)]
    secs, steps, saver = config.save_checkpoints_secs, config.save_checkpoints_steps, None
    if own := next((hook for hook in given if _saves_in(hook, config.model_dir)), None):
        others.remove(own)
        arguments = saver_hook_arguments(own)
        secs, steps = arguments["save_secs"], whole_steps(arguments["save_steps"])
        listeners, saver = [*arguments["listeners"], *listeners], arguments["saver"]
    elif given:
        return [], [with_listeners(x, listeners) if x is given[0] else x for x in others], None
    elif not (secs or steps):
        if listeners:
            raise ValueError(
                "`saving_listeners` and `train_and_evaluate` need checkpoints, but RunConfig "
                "disables them. Set `save_checkpoints_steps`."
            )
        return [], others, None
    wrapped: list[hooks.CheckpointSaverListener] = list(map(_Listener, listeners))
    if not all(map(is_known, others)):  # It may read the files, so each write must be awaited.
        wrapped.append(hooks.CheckpointSaverListener())
    engine_hook = hooks.CheckpointSaverHook(config.model_dir, secs, steps, wrapped)
    return [engine_hook], [SavingListeners(listeners), *others, _SaveOnTime(engine_hook)], saver


def _saves_in(hook: Any, model_dir: str) -> bool:
    try:
        path = as_path(saver_hook_arguments(hook)["save_path"]).resolve()
    except (ValueError, ImportError):  # TensorFlow has file systems of its own, such as ram://.
        return False
    is_plain = type(hook) is _v1.train.CheckpointSaverHook
    return is_plain and path == (as_path(model_dir) / ESTIMATOR_FAMILY).resolve()
