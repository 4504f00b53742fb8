"""The progress bar of `train`, and its log lines."""

import contextlib
import logging
import sys
import time
from typing import Any, Self

from ipu_estimator.hooks.base import SessionRunContext, SessionRunHook, SessionRunValues, Timer
from ipu_estimator.hooks.session import HookSession, require_training
from ipu_estimator.run_config import RunConfig
from ipu_ops.extend import hosts

_logger = logging.getLogger("ipu_estimator")
# Every process would log the same messages, so only the chief logs at INFO and below.
_logger.addFilter(lambda record: record.levelno > logging.INFO or hosts.is_chief())

_LEAST_SECONDS, _MOST_SECONDS = 5.0, 60.0  # Between two lines that stand in for the bar.


class ProgressHook(SessionRunHook):
    """Shows a progress bar and logs the loss. As a context manager, it closes the bar on exit.

    If there is no terminal for the bar, and nothing shows the log, it writes plain lines instead.
    """

    def __init__(self, config: RunConfig) -> None:
        wanted = config.progress_bar
        self._is_shown = hosts.is_chief() and (sys.stderr.isatty() if wanted is None else wanted)
        every = config.log_step_count_steps
        self._timer = Timer(steps=every, seconds=None) if every else None
        self._bar: Any = None
        self._has_lines = bool(wanted is None and every and hosts.is_chief() and not self._is_shown)
        self._lines: _Lines | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def after_create_session(self, session: HookSession, coord: None) -> None:
        last_step = require_training(self, session).last_step
        if self._has_lines:
            self._lines = _Lines(session, last_step)
        if self._is_shown:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc="train", initial=session.step, total=last_step, unit="step")
        self._since = time.perf_counter()

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        loop = run_context.session.loop
        if self._timer and self._timer.fires(loop.start):
            _logger.info("loss = %g, step = %d", loop.loss, loop.start)
        if self._lines:
            self._lines.add_loop()
        if self._bar is not None:
            since, self._since = self._since, time.perf_counter()
            rate = loop.examples / (self._since - since)
            status = f"loss={loop.loss:.4g}, {rate:,.0f} examples/s"
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(loop.steps)

    def end(self, session: HookSession) -> None:
        if self._lines:
            self._lines.write()
        if self._timer and session.loop.outputs:
            _logger.info("final loss = %g, step = %d", session.loop.loss, session.loop.start)


class _Lines:
    """Writes the step, the last loop's loss and the speed to standard error, now and then."""

    def __init__(self, session: HookSession, last_step: int | None) -> None:
        self._session, self._goal = session, "" if last_step is None else f"/{last_step}"
        self._since, self._step, self._examples = time.perf_counter(), session.step, 0

    def add_loop(self) -> None:
        session, seconds = self._session, time.perf_counter() - self._since
        self._examples += session.loop.examples
        is_due = session.step - self._step >= (session.config.log_step_count_steps or 0)
        is_first = session.loop.start == session.first_step
        if is_first or seconds >= (_LEAST_SECONDS if is_due else _MOST_SECONDS):
            self.write()

    def write(self) -> None:
        """Writes a line, unless no step has run since the last one."""
        session, now = self._session, time.perf_counter()
        if self._examples and session.loop.outputs and not _is_up_to_the_logger():
            rate = self._examples / (now - self._since)
            status = f"loss={session.loop.loss:.4g}, {rate:,.{0 if rate >= 100 else 1}f} examples/s"
            with contextlib.suppress(OSError):  # A closed pipe is no reason to stop training.
                print(
                    f"train: step {session.step}{self._goal}, {status}", file=sys.stderr, flush=True
                )
        self._since, self._step, self._examples = now, session.step, 0


def _is_up_to_the_logger() -> bool:
    """Returns whether a handler shows the logger's own lines, or its level has silenced them."""
    if not _logger.isEnabledFor(logging.INFO):
        return _logger.level > logging.INFO
    logger: logging.Logger | None = _logger
    while logger:
        shown = (x for x in logger.handlers if not isinstance(x, logging.NullHandler))
        if any(handler.level <= logging.INFO for handler in shown):
            return True
        logger = logger.parent if logger.propagate else None
    return False
