"""One call of `train`: runs the loops, adds the default hooks and handles signals."""

import contextlib
import logging
import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator import hooks
from ipu_estimator.checkpoints.state import to_checkpoint
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.estimator.engine.call import EstimatorCall
from ipu_estimator.estimator.engine.device_loop import DeviceLoop
from ipu_estimator.estimator.engine.device_step import MOST_STEPS
from ipu_estimator.estimator.engine.diagnosis import diagnose
from ipu_estimator.estimator.engine.eager import EagerModel, EagerUpdate
from ipu_estimator.estimator.engine.journal import Journal
from ipu_estimator.estimator.engine.replay import Replay, Trail
from ipu_estimator.estimator.engine.signals import HeldSignals
from ipu_estimator.estimator.engine.uneven import UnevenUpdate
from ipu_estimator.estimator.engine.weights import ReplicaCheck, WeightCheck
from ipu_estimator.global_step import get_global_step
from ipu_estimator.hooks.base import notify_failed_loop
from ipu_estimator.hooks.monitoring import MonitorHook
from ipu_estimator.hooks.progress import ProgressHook
from ipu_estimator.hooks.saving import directory_of, finish_writes, save_now
from ipu_estimator.hooks.session import TrainingHookSession
from ipu_estimator.outputs import Outputs
from ipu_estimator.summaries.events import event_writer
from ipu_estimator.summaries.recording import HostRecorder, recording
from ipu_ops.callables import code_of
from ipu_ops.extend import ElementSpec, Op, Snapshot, hosts, naming
from ipu_ops.profiling.report import as_text, make_report

_logger = logging.getLogger("ipu_estimator")


class TrainingCall(EstimatorCall[TrainingHookSession]):
    """One call of `train`, which runs training steps and provides checkpoints for hooks to save."""

    allows_infinite_loss = False  # A loss of NaN always ends training.
    _bad_loss: tuple[Any, ...] = ()  # The index of the step whose loss is not finite, and the loss.
    _stride = 1  # The most by which one step has advanced the global step.

    def train(self, steps: int | None, listeners: Sequence[Any], *, may_restart: bool) -> None:
        """Runs `steps` training steps, or all the remaining data if `steps` is `None`.

        Args:
            may_restart: Start the data over if an earlier call has used it up.
        """
        session = self.session
        window = self.model.main.window
        if steps is not None and steps % window and (session.step + steps) % window:
            raise ValueError(
                f"There are {steps} steps to run, but gradients accumulate over {window}. Run a "
                f"multiple of {window}."
            )
        self._check_replicas = ReplicaCheck(self.model)
        session.last_step = None if steps is None else session.step + steps
        extras = session.restored.extras if session.restored else {}
        session.scheduled_step = extras.get("scheduled_step", session.step)
        self._signals = HeldSignals(self._stop_waiting)
        self._check_weights = WeightCheck(self.model.store)
        if may_restart and self.data.reader.position and self.data.reader.spec_at(0) is None:
            self.data.open()
        self._journal = Journal(self.model, self.data.reader) if hosts.count() == 1 else None
        if self._journal and session.restored:
            self._journal.saved(session.model_dir, session.step)
        with (
            self._explaining(),
            self._signals,
            ProgressHook(session.config) as progress,
            contextlib.ExitStack() as stack,
        ):
            session.hooks += [*self._default_hooks(listeners), progress]
            session.hooks.sort(key=lambda hook: isinstance(hook, MonitorHook))  # After the saver.
            stack.callback(finish_writes, session)
            event_writer(session.model_dir).resume_at(session.step)
            if session.config.ipu_run_config.compile_summary:
                with self.active():
                    text = as_text(make_report(self.model.main.program))
                event_writer(session.model_dir).text("compile_summary", text, session.step)
            with self.active():  # Or the first save would need a copy of what is still lazy.
                self.model.main.program.load()
            stack.enter_context(self._journal or contextlib.nullcontext())
            self.begin()
            while self._has_work():
                self._run_loop()
            session.is_finished = True
            self.end()
        event_writer(session.model_dir).pause_at(session.step)
        if not session.steps_run and not session.stop_requested:
            warnings.warn("The data is empty, so no step was run.", stacklevel=3)
        elif session.step < (session.last_step or 0) and not session.stop_requested:
            _logger.warning(
                "The input ended after %d of the %d steps to run, at global step %d. To run them "
                "all, repeat the data in `input_fn`, as in `dataset.repeat()`.",
                session.steps_run,
                steps,
                session.step,
            )

    def _make_session(self, **fields: Any) -> TrainingHookSession:
        return TrainingHookSession(checkpoint=self._checkpoint, **fields)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Adds the cause to the error of a loss or a weight that is not finite."""
        try:
            yield
        except hooks.NanLossDuringTrainingError as error:
            if self._bad_loss or self._check_weights.spoilt:  # Or a hook has raised it.
                with self.model.entered():
                    error.args = (f"{error}\n{diagnose(self._journal, self.data, self._trail)}",)
            raise
        finally:
            if self._journal:
                self._journal.clear()

    def _trail(self, replay: Replay) -> Trail:
        if name := self._check_weights.spoilt:
            return replay.of_weight(self.model.store.variables[name])
        return replay.of_loss(*self._bad_loss)

    def _checkpoint(self, *, copy: bool = True) -> Checkpoint:
        session = self.session
        place = {**self.data.place(), "interrupted": not session.is_finished}
        with Snapshot.borrowed(self.model.store) as live:
            self._check_weights(live, session.step)
            state = live.on_host() if copy else live
        if self._journal and session.savers:
            self._journal.saved(directory_of(next(iter(session.savers))), session.step)
        loss = session.loop.loss if session.loop.outputs else None
        extras = {"input": place, "scheduled_step": session.scheduled_step, "loss": loss}
        return to_checkpoint(state, step=session.step, extras=extras)

    def _has_work(self) -> bool:
        """Returns whether to run another loop. On SIGTERM or Ctrl-C, saves a checkpoint first."""
        session = self.session
        while not session.is_finished:
            try:
                has_data = not session.stop_requested and self._next_work() is not None
            except Exception:  # The next batch is at fault, so the weights are worth saving.
                if hosts.count() == 1:  # The others may not have met the error.
                    self._save_now()
                raise
            number, stop = hosts.highest(self._signals.held, session.stop_requested)
            session.stop_requested = bool(stop)
            if stop or not number:
                return has_data and not stop
            self._save_now()
            self._signals.deliver(number)
            self.data.resume_waiting()
        return False

    def _save_now(self) -> None:
        with self.active():
            save_now(self.session)

    def _stop_waiting(self) -> None:
        if hosts.count() == 1:  # Several processes must agree on where the data ends.
            self.data.stop_waiting()

    def _run_loop(self) -> None:
        try:
            self.run_loop(self._run_steps)
        except hooks.NanLossDuringTrainingError:
            with self.active():
                notify_failed_loop(self.session)
            raise

    def _run_steps(self) -> None:
        session = self.session
        reader, schedule = self.data.reader, (session.first_step, session.summary_period)
        while (steps := min(session.loop_limit - session.loop.steps, self._steps_left())) > 0:
            try:
                work = self._next_work()
            except Exception:
                if not session.loop.outputs:
                    raise
                break  # Finish this loop normally. The next loop raises the error again.
            if work is None:
                break
            if isinstance(work, ElementSpec):
                assert isinstance(self.model, EagerModel)
                work, steps = self.model.next_step(reader, work, self.model.main.replicas), 1
            if self._journal:
                self._journal.before(work, session.step)
            if isinstance(work, DeviceLoop):
                self._finish_steps(work.run(reader, steps, schedule))
            else:
                for outputs in work.run(reader, schedule):
                    self._finish_steps(outputs)
        self._check_replicas(session.step)
        session.is_finished = self._steps_left() <= 0

    def _steps_left(self) -> int:
        if (last_step := self.session.last_step) is None:
            return MOST_STEPS
        return -((self.session.step - last_step) // self._stride)

    def _finish_steps(self, outputs: Outputs) -> None:
        self.record(outputs)
        if self._journal:
            self._journal.after(outputs)
        self._check_loss(outputs)
        advance = outputs.steps
        if self.model.main.result.counts_steps and outputs.steps:
            advance = int(get_global_step().numpy()) - self.session.step
            self._stride = max(self._stride, math.ceil(advance / outputs.steps))
        if outputs.host_fn:
            self._call_host(outputs.host_fn, outputs)
            get_global_step().assign(self.session.step + advance)
        self.session.step += advance

    def _next_work(self) -> DeviceLoop | UnevenUpdate | ElementSpec | None:
        """Returns the program for the next update's batches, or `None` at the end of the data.

        For an eager step, which is traced only when it is about to run, it returns their shape.
        """
        main = self.model.main
        elements = self._next_elements(min(self._steps_left(), main.window) * main.replicas)
        if not elements:
            return None
        is_even = elements.count(elements[0]) == main.window * main.replicas
        if isinstance(self.model, EagerModel):
            is_one_step = is_even and main.window == 1
            return elements[0] if is_one_step else EagerUpdate(elements, self.model)
        if is_even:
            return self.model.loop(elements[0])
        with self.model.entered():
            return UnevenUpdate(elements, self.model.replica_step, self.model.uneven, main.replicas)

    def _next_elements(self, count: int) -> list[ElementSpec]:
        reader, elements = self.data.reader, list[ElementSpec]()
        while len(elements) < count and (element := reader.spec_at(len(elements))):
            # Nearly always they are all alike, and many have arrived.
            elements += [element] * max(1, reader.arrived(count, element) - len(elements))
        # After a signal the data may only have stalled, and the rest of the update may still come.
        return elements if len(elements) == count or reader.waits_for_source else []

    def _check_loss(self, outputs: Outputs) -> None:
        losses = outputs.values["loss"]
        is_bad = np.isnan(losses) if self.allows_infinite_loss else ~np.isfinite(losses)
        if is_bad.any():
            step = is_bad.any(axis=1).argmax()
            is_nan = np.isnan(losses[step]).any()
            index = self.session.steps_run - outputs.steps + int(step)
            self._bad_loss = index, np.nan if is_nan else np.inf
            value = "NaN" if is_nan else "infinite"
            raise hooks.NanLossDuringTrainingError(
                f"The loss is {value} at step {self.session.step + step}. Nothing from this loop "
                "was saved."
            )

    def _call_host(self, fn: Any, outputs: Outputs) -> None:
        session = self.session
        global_step = get_global_step()
        for index in range(outputs.steps):
            step = session.step + index
            global_step.assign(step)
            args = jax.tree.map(lambda leaf, i=index: leaf[i, 0], outputs.values["host_args"])
            recorder = HostRecorder(session.model_dir, step)
            with recording(recorder), naming(code_of(fn)):
                result = fn(*args)
            if not all(map(_is_op_or_array, jax.tree.leaves(result))):
                raise TypeError(
                    f"The `host_call` function must return an op, an array or None, got {result!r}."
                )

    def _default_hooks(self, listeners: Sequence[Any]) -> list[hooks.SessionRunHook]:
        session = self.session
        config = session.config
        added: list[hooks.SessionRunHook] = []
        if config.save_summary_steps:
            added.append(hooks.SummarySaverHook(config.save_summary_steps))
            if config.log_step_count_steps:
                added.append(hooks.StepCounterHook(config.log_step_count_steps))
        savers = [hook for hook in session.hooks if isinstance(hook, hooks.CheckpointSaverHook)]
        intervals = config.save_checkpoints_secs, config.save_checkpoints_steps
        if not savers and any(intervals):
            savers = [hooks.CheckpointSaverHook(session.model_dir, *intervals)]
            added += savers
        if listeners and not savers:
            raise ValueError("`saving_listeners` were given, but RunConfig disables checkpoints.")
        session.savers = {saver: listeners if saver is savers[0] else () for saver in savers}
        return added


def _is_op_or_array(value: Any) -> bool:
    return isinstance(value, Op) or hasattr(value, "shape") or isinstance(value, numbers.Number)
