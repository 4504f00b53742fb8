"""Hooks that write event files and checkpoints."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable

from ipu_estimator.checkpoints.claims import claim_folder
from ipu_estimator.checkpoints.directory import check_not_tensorflows, latest_checkpoint
from ipu_estimator.checkpoints.names import checkpoint_name
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.checkpoints.writes import Write
from ipu_estimator.hooks.base import (
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
    Timer,
    checked_hooks,
)
from ipu_estimator.hooks.monitoring import BestCheckpointHook
from ipu_estimator.hooks.session import (
    HookSession,
    TrainingHookSession,
    require_training,
    running_session,
)
from ipu_estimator.summaries.events import event_writer, flush_events
from ipu_ops.extend import hosts, regions
from ipu_ops.files import AnyPath, PathLike, absolute_path, as_path
from ipu_ops.profiling.measuring import Part, timed

_logger = logging.getLogger("ipu_estimator")
_SMALL_BYTES = 64 << 20


class _TrainingHook(SessionRunHook):
    _timer: Timer

    def after_create_session(self, session: HookSession, coord: None) -> None:
        require_training(self, session)
        self._timer.reset()


class SummarySaverHook(_TrainingHook):
    """Writes the loss and the model's summaries to `output_dir`, by default `model_dir`.

    The loss is the mean over a device loop, recorded under the global step at the loop's start.
    """

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: PathLike | None = None,
    ) -> None:
        self._timer = Timer(save_steps=save_steps, save_secs=save_secs)
        self._directory = absolute_path("output_dir", output_dir) if output_dir else None

    def after_create_session(self, session: HookSession, coord: None) -> None:
        super().after_create_session(session, coord)
        if self._directory:
            event_writer(self._directory).resume_at(session.step)
        period = int(self._timer.steps or session.config.ipu_run_config.iterations_per_loop)
        session.summary_period = math.gcd(session.summary_period, period)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        session, period = run_context.session, self._timer.steps
        loop, directory = session.loop, self._directory or session.model_dir
        if fires := self._timer.fires(loop.start):
            event_writer(directory).scalar("loss", loop.loss, loop.start)
        for summary in (summary for part in loop.outputs for summary in part.summaries):
            if period is None:
                is_due = fires and summary.step == loop.start
            else:
                is_due = (summary.step - session.first_step) % period == 0
            if is_due:
                summary.write(directory)


class StepCounterHook(_TrainingHook):
    """Writes and logs `global_step/sec` at each interval, once a whole interval has passed."""

    def __init__(
        self,
        every_n_steps: int | None = 100,
        every_n_secs: float | None = None,
        output_dir: PathLike | None = None,
    ) -> None:
        self._timer = Timer(every_n_steps=every_n_steps, every_n_secs=every_n_secs)
        self._directory = absolute_path("output_dir", output_dir) if output_dir else None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        session = run_context.session
        if self._timer.fires(session.step) and self._timer.elapsed:
            steps, seconds = self._timer.elapsed
            directory = self._directory or session.model_dir
            event_writer(directory).scalar("global_step/sec", steps / seconds, session.step)
            _logger.info("global_step/sec: %g", steps / seconds)


class CheckpointSaverListener:
    """Callbacks that run around each checkpoint save. Override any of the methods."""

    def begin(self) -> None:
        """Called before training starts."""

    def before_save(self, session: TrainingHookSession, global_step_value: int) -> None:
        """Called before a checkpoint is written."""

    def after_save(self, session: TrainingHookSession, global_step_value: int) -> bool | None:
        """Called once the checkpoint can be read. Return `True` to stop training."""
        return None

    def end(self, session: TrainingHookSession, global_step_value: int) -> None:
        """Called after the last checkpoint."""


class CheckpointSaverHook(SessionRunHook):
    """Saves a checkpoint when training starts, at each interval, and when training ends.

    This hook replaces the estimator's default saver. Training continues while a checkpoint is
    written, unless there are listeners. Training raises `FailedPreconditionError` if
    `checkpoint_dir` holds another run's checkpoints.
    """

    def __init__(
        self,
        checkpoint_dir: PathLike,
        save_secs: float | None = None,
        save_steps: int | None = None,
        listeners: Iterable[CheckpointSaverListener] | None = None,
    ) -> None:
        self._timer = Timer(save_steps=save_steps, save_secs=save_secs)
        self._directory = absolute_path("checkpoint_dir", checkpoint_dir)
        self._own_listeners = checked_hooks("listeners", listeners, CheckpointSaverListener)
        self._pending: Write | None = None

    def begin(self) -> None:
        session = require_training(self, running_session())
        with hosts.failing_together():
            claim_folder(self._directory, session.model_dir)

    def after_create_session(self, session: HookSession, coord: None) -> None:
        session = require_training(self, session)
        self._timer.reset()
        self._listeners = [*self._own_listeners, *session.savers.get(self, ())]
        for listener in self._listeners:
            listener.begin()
        self._timer.fires(session.scheduled_step)
        with hosts.failing_together():
            is_written = latest_checkpoint(self._directory) == str(self._prefix(session))
        self._save(session, is_first=True, is_written=hosts.from_chief(is_written))

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        session = require_training(self, run_context.session)
        if self._pending and self._pending.poll():
            self._finish_write()
        (is_due,) = hosts.highest(self._timer.fires(session.step) and hosts.is_chief())
        if is_due:
            session.scheduled_step = session.step
            self._save(session)

    def end(self, session: HookSession) -> None:
        session = require_training(self, session)
        session.scheduled_step = session.step
        if self._announced_step != session.step:
            self._save(session)
        elif not self._saved_as_finished:
            self._write(session)  # Or the next `train` would treat this call as interrupted.
        self._finish_write()
        for listener in self._listeners:
            listener.end(session, session.step)

    def _save(
        self, session: TrainingHookSession, *, is_first: bool = False, is_written: bool = False
    ) -> None:
        for listener in self._listeners:
            listener.before_save(session, session.step)
        self._write(session, wait=bool(self._listeners), is_first=is_first, is_written=is_written)
        self._announced_step = session.step
        answers = [listener.after_save(session, session.step) for listener in self._listeners]
        session.stop_requested |= any(answers)

    def _write(
        self,
        session: TrainingHookSession,
        *,
        wait: bool = False,
        is_first: bool = False,
        is_written: bool = False,
    ) -> None:
        self._finish_write()  # First, so that only one copy of the variables waits at a time.
        with timed(Part.CHECKPOINTS):
            checkpoint, prefix = session.checkpoint(copy=False), self._prefix(session)
            self._saved_as_finished = session.is_finished
            with hosts.failing_together():
                flush_events()
                if is_written and not checkpoint.bundle:  # Raises now what the first write would.
                    check_not_tensorflows(prefix)
            if is_written:
                return
            wait = wait or session.is_finished or not _suits_background(checkpoint, is_first)
            rankers = [hook for hook in session.hooks if isinstance(hook, BestCheckpointHook)]
            self._pending = Write(
                prefix,
                checkpoint,
                in_background=not wait,
                keep_max=session.config.keep_checkpoint_max,
                keep_every_n_hours=session.config.keep_checkpoint_every_n_hours,
                spared={name for hook in rankers for name in hook._awaited()},
            )
        if wait:
            self._finish_write()

    def _prefix(self, session: HookSession) -> AnyPath:
        return as_path(self._directory) / checkpoint_name(session.step)

    def _finish_write(self, finish: Callable[[Write], None] = Write.finish) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with timed(Part.CHECKPOINTS):
                finish(pending)
            if pending.is_complete and hosts.is_chief():
                _logger.info("Saved %s", pending.prefix)


def _suits_background(checkpoint: Checkpoint, is_first: bool) -> bool:
    """Returns whether a save is worth a copy of the variables, and a later index.

    A run whose only saves are its first and its last then needs no room for a large copy. Several
    processes can agree to write the index only after a later loop, so they finish a small save now.
    """
    if checkpoint.bundle:  # Its values are copies already, and process 0 writes them all.
        return True
    is_small = sum(map(regions.nbytes, checkpoint.variables.values())) < _SMALL_BYTES
    return hosts.from_chief(hosts.count() == 1 if is_small else not is_first)


def save_now(session: TrainingHookSession) -> None:
    """Makes every `CheckpointSaverHook` finish writing a checkpoint now, calling no listener."""
    for saver in session.savers:
        saver._write(session, wait=True)


def finish_writes(session: TrainingHookSession) -> None:
    """Waits for the background write of every `CheckpointSaverHook`, even if one of them raises.

    It does not wait for other processes, so it is safe to call after an error in only this one.
    """
    with contextlib.ExitStack() as stack:
        for saver in session.savers:
            stack.callback(saver._finish_write, Write.leave)


def directory_of(saver: CheckpointSaverHook) -> str:
    return saver._directory


def next_save_step(saver: CheckpointSaverHook) -> float:
    return saver._timer.next_step
