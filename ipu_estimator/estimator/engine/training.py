"""`train`: steps, signals, and the hooks that are always there."""

import contextlib
import logging
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator import hooks
from ipu_estimator.checkpoints import Checkpoint
from ipu_estimator.checkpoints.state import to_checkpoint
from ipu_estimator.estimator.engine.device_loop import DeviceLoop
from ipu_estimator.estimator.engine.device_step import Outputs
from ipu_estimator.estimator.engine.session import EstimatorSession
from ipu_estimator.estimator.engine.signals import HeldSignals
from ipu_estimator.estimator.engine.uneven import UnevenUpdate
from ipu_estimator.estimator.engine.weights import ReplicaCheck, WeightCheck
from ipu_estimator.global_step import get_global_step
from ipu_estimator.hooks.monitoring import MonitorHook
from ipu_estimator.hooks.progress import ProgressHook
from ipu_estimator.summaries.events import event_writer
from ipu_estimator.summaries.recording import HostRecorder, recording
from ipu_ops.callables import code_of
from ipu_ops.devices import hosts
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.profiling.report import as_text
from ipu_ops.state.names import naming
from ipu_ops.state.renaming import describe_unnamed
from ipu_ops.state.snapshots import copy_state
from ipu_ops.tracing.values import is_op

_logger = logging.getLogger("ipu_estimator")


class TrainingSession(EstimatorSession):
    """A session that advances the global step, and can be saved.

    Attributes:
        scheduled_step: That of the last checkpoint that was due, as opposed to forced by a signal.
        restored: The checkpoint that it started from, if any.
        savers: Each CheckpointSaverHook, with the listeners that this call adds to its own.
        eval_name: The evaluation that hooks follow, unless they name another.
    """

    last_step: int | None = None
    restored: Checkpoint | None = None
    eval_name: str | None = None
    is_finished = False

    def train(self, steps: int | None, listeners: Sequence[Any], *, may_restart: bool) -> None:
        """Runs `steps` steps, or to the end of the data.

        Args:
            may_restart: Start the data over if an earlier call has used it up.
        """
        window = self.model.main.window
        if steps is not None and steps % window and (self.step + steps) % window:
            raise ValueError(
                f"There are {steps} steps to run, but gradients accumulate over {window}. Run a "
                f"multiple of {window}."
            )
        self._check_replicas = ReplicaCheck(self.model)
        self.last_step = None if steps is None else self.step + steps
        extras = self.restored.extras if self.restored else {}
        self.scheduled_step = extras.get("scheduled_step", self.step)
        self._signals = HeldSignals(self._stop_waiting)
        self._check_weights = WeightCheck(self.model.store)
        if may_restart and self.data.reader.position and self.data.reader.spec_at(0) is None:
            self.data.open()
        with self._signals, ProgressHook(self.config) as progress, contextlib.ExitStack() as stack:
            self.hooks += [*self._default_hooks(listeners), progress]
            self.hooks.sort(key=lambda hook: isinstance(hook, MonitorHook))  # After the saver.
            for saver in self.savers:
                stack.callback(saver._finish_write)
            event_writer(self.model_dir).resume_at(self.step)
            if self.config.ipu_run_config.compile_summary:
                self._write_compile_summary()
            self.begin()
            while self._has_work():
                self._run_loop()
            self.is_finished = True
            self.end()
        event_writer(self.model_dir).pause_at(self.step)
        if not self.steps_run and not self.stop_requested:
            warnings.warn("The data is empty, so no step was run.", stacklevel=3)
        elif steps is not None and self.steps_run < steps and not self.stop_requested:
            _logger.warning(
                "The input ended after %d of the %d steps to run, at global step %d. To run them "
                "all, repeat the data in `input_fn`, as in `dataset.repeat()`.",
                self.steps_run,
                steps,
                self.step,
            )

    @property
    def model_dir(self) -> str:
        assert self.config.model_dir is not None
        return self.config.model_dir

    def checkpoint(self) -> Checkpoint:
        place = {**self.data.place(), "interrupted": not self.is_finished}
        state = copy_state(self.model.store)
        self._check_weights(state, self.step)
        loss = self.loop.loss if self.loop.outputs else None
        extras = {"input": place, "scheduled_step": self.scheduled_step, "loss": loss}
        extras["unnamed"] = describe_unnamed(self.model.store)
        return to_checkpoint(state, step=self.step, extras=extras)

    def _write_compile_summary(self) -> None:
        program = self.model.main.program
        with self.active():
            text = as_text(program.report(program.name))
        event_writer(self.model_dir).text("compile_summary", text, self.step)

    def _has_work(self) -> bool:
        """Waits for the next loop's data, and in the meantime acts on any signal."""
        while not self.is_finished:
            try:
                has_data = not self.stop_requested and self._next_work() is not None
            except Exception:  # The data or the model fails on a batch, but all so far is sound.
                if hosts.count() == 1:  # The others may not have met the error.
                    self._save_now()
                raise
            number, stop = hosts.highest(self._signals.held, self.stop_requested)
            self.stop_requested = bool(stop)
            if stop or not number:
                return has_data and not stop
            self._save_now()
            self._signals.deliver(number)
            self.data.resume_waiting()
        return False

    def _save_now(self) -> None:
        with self.active():
            for saver in self.savers:
                saver._write(self, wait=True)

    def _stop_waiting(self) -> None:
        if hosts.count() == 1:  # Several must all see the data end in one place.
            self.data.stop_waiting()

    def _run_loop(self) -> None:
        try:
            self.run_loop(self._run_steps)
        except hooks.NanLossDuringTrainingError:
            with self.active():
                for hook in self.hooks:
                    hook._after_failed_run(self)
            raise

    def _run_steps(self) -> None:
        stop = self.step + self.config.ipu_run_config.iterations_per_loop
        stop = stop if self.last_step is None else min(stop, self.last_step)
        reader, schedule = self.data.reader, (self.first_step, self.summary_period)
        while self.step < stop:
            try:
                work = self._next_work()
            except Exception:
                if not self.loop.outputs:
                    raise
                break  # End this loop in good order. The next one meets the fault again.
            if work is None:
                break
            if isinstance(work, DeviceLoop):
                self._finish_steps(work.run(reader, stop - self.step, schedule))
            else:
                for outputs in work.run(reader, schedule):
                    self._finish_steps(outputs)
        self._check_replicas(self.step)
        self.is_finished = self.step == self.last_step

    def _finish_steps(self, outputs: Outputs) -> None:
        self.record(outputs)
        self._check_loss(outputs)
        if outputs.host_fn:
            self._call_host(outputs.host_fn, outputs)
        self.step += outputs.steps

    def _next_work(self) -> DeviceLoop | UnevenUpdate | None:
        """What runs the batches of the next update, or `None` at the end of the data."""
        main = self.model.main
        steps = main.window if self.last_step is None else self.last_step - self.step
        elements = self._next_elements(min(steps, main.window) * main.replicas)
        if not elements:
            return None
        if elements.count(elements[0]) == main.window * main.replicas:
            return self.model.loop(elements[0])
        with self.model.entered():
            return UnevenUpdate(elements, self.model.replica_step, main.replicas)

    def _next_elements(self, count: int) -> list[ElementSpec]:
        """The form of the next `count` batches, or of all that are left."""
        reader, elements = self.data.reader, list[ElementSpec]()
        while len(elements) < count and (element := reader.spec_at(len(elements))):
            # Nearly always they are all alike, and many have arrived.
            elements += [element] * max(1, reader.arrived(count, element) - len(elements))
        # After a signal the data may only have stalled, and the rest of the update may still come.
        return elements if len(elements) == count or reader.waits_for_source else []

    def _check_loss(self, outputs: Outputs) -> None:
        losses = outputs.values["loss"]
        if not (is_finite := np.isfinite(losses).all(axis=1)).all():
            step = is_finite.argmin()
            value = "NaN" if np.isnan(losses[step]).any() else "infinite"
            raise hooks.NanLossDuringTrainingError(
                f"The loss is {value} at step {self.step + step}. Nothing from this loop was "
                "saved. Try a lower learning rate, and check the data for NaNs."
            )

    def _call_host(self, fn: Any, outputs: Outputs) -> None:
        global_step = get_global_step()
        for index in range(outputs.steps):
            step = self.step + index
            global_step.assign(step)
            args = jax.tree.map(lambda leaf, i=index: leaf[i, 0], outputs.values["host"])
            recorder = HostRecorder(self.model_dir, step)
            with recording(recorder), naming(code_of(fn)):
                result = fn(*args)
            if not all(map(_is_op_or_array, jax.tree.leaves(result))):
                raise TypeError(
                    f"The `host_call` function must return an op, an array or None, got {result!r}."
                )
        global_step.assign(self.step + outputs.steps)

    def _default_hooks(self, listeners: Sequence[Any]) -> list[hooks.SessionRunHook]:
        config = self.config
        added: list[hooks.SessionRunHook] = []
        if config.save_summary_steps:
            added.append(hooks.SummarySaverHook(config.save_summary_steps))
            if config.log_step_count_steps:
                added.append(hooks.StepCounterHook(config.log_step_count_steps))
        savers = [hook for hook in self.hooks if isinstance(hook, hooks.CheckpointSaverHook)]
        intervals = config.save_checkpoints_secs, config.save_checkpoints_steps
        if not savers and any(intervals):
            savers = [hooks.CheckpointSaverHook(self.model_dir, *intervals)]
            added += savers
        if listeners and not savers:
            raise ValueError("`saving_listeners` were given, but RunConfig disables checkpoints.")
        self.savers = {saver: listeners if saver is savers[0] else () for saver in savers}
        return added


def _is_op_or_array(value: Any) -> bool:
    return is_op(value) or hasattr(value, "shape") or isinstance(value, numbers.Number)
