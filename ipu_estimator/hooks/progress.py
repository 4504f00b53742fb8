"""The progress bar of `train`, and its log lines."""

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


class ProgressHook(SessionRunHook):
    """Shows a progress bar and logs the loss. As a context manager, it closes the bar on exit."""

    def __init__(self, config: RunConfig) -> None:
        wanted = config.progress_bar
        self._is_shown = hosts.is_chief() and (sys.stderr.isatty() if wanted is None else wanted)
        every = config.log_step_count_steps
        self._timer = Timer(steps=every, seconds=None) if every else None
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def after_create_session(self, session: HookSession, coord: None) -> None:
        if self._is_shown:
            from tqdm.auto import tqdm

            last_step = require_training(self, session).last_step
            self._bar = tqdm(desc="train", initial=session.step, total=last_step, unit="step")
        self._since = time.perf_counter()

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        loop = run_context.session.loop
        if self._timer and self._timer.fires(loop.start):
            _logger.info("loss = %g, step = %d", loop.loss, loop.start)
        if self._bar is not None:
            since, self._since = self._since, time.perf_counter()
            rate = loop.examples / (self._since - since)
            status = f"loss={loop.loss:.4g}, {rate:,.0f} examples/s"
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(loop.steps)

    def end(self, session: HookSession) -> None:
        if self._timer and session.loop.outputs:
            _logger.info("final loss = %g, step = %d", session.loop.loss, session.loop.start)
