"""`ProfilerHook`, which turns on the profiling report and traces chosen steps."""

import contextlib
import numbers
from datetime import datetime
from typing import Any

import jax

from ipu_estimator.hooks.base import SessionRunContext, SessionRunHook, SessionRunValues, Timer
from ipu_estimator.hooks.session import HookSession
from ipu_ops.extend import hosts
from ipu_ops.files import PathLike, absolute_path, as_path, staged


class ProfilerHook(SessionRunHook):
    """Turns on the profiling report, and captures `jax.profiler` traces of chosen steps.

    A trace covers whole device loops. It goes in a new folder in `<output_dir>/plugins/profile/`,
    for TensorBoard's profile plugin, with a `perfetto_trace.json.gz` for Perfetto.

    Args:
        save_steps: Trace the first loop, and then one loop every this many steps.
        save_secs: Trace the first loop, and then one loop every this many seconds.
        output_dir: Where the traces go. The default is `model_dir`, which always gets the report.
        show_dataflow: Has no effect.
        show_memory: Has no effect.
        profile_batch: The step to trace, or a pair `(first, last)`. Steps count from 1 in each call
            of the estimator, and 0 traces nothing.
    """

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: PathLike | None = None,
        show_dataflow: bool = True,
        show_memory: bool = False,
        *,
        profile_batch: int | tuple[int, int] = 0,
    ) -> None:
        self._first, self._last = _step_range(profile_batch)
        is_periodic = save_steps is not None or save_secs is not None
        if is_periodic and self._last:
            raise ValueError("Give `profile_batch`, or `save_steps` or `save_secs`, not both.")
        self._timer = Timer(save_steps=save_steps, save_secs=save_secs) if is_periodic else None
        self._directory = absolute_path("output_dir", output_dir) if output_dir else None
        self._trace: contextlib.ExitStack | None = None

    def after_create_session(self, session: HookSession, coord: None) -> None:
        session.cleanup.callback(self._stop)  # Unlike `end`, this runs after an exception too.
        if self._timer:
            self._timer.reset()

    def before_run(self, run_context: SessionRunContext) -> None:
        session = run_context.session
        if not self._trace and hosts.is_chief() and self._is_due(session):
            self._start(session)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if run_context.session.steps_run >= self._last:
            self._stop()

    def _is_due(self, session: HookSession) -> bool:
        done, per_loop = session.steps_run, session.config.ipu_run_config.iterations_per_loop
        if self._timer:
            return self._timer.fires(done)
        return self._first - per_loop <= done < self._last

    def _start(self, session: HookSession) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow the host, and so distort the report.
        options.session_id = f"{datetime.now():%Y_%m_%d_%H_%M_%S_%f}"  # Unique within a second.
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(staged(as_path(self._directory or session.model_dir)))
            jax.profiler.start_trace(folder, create_perfetto_trace=True, profiler_options=options)
            stack.callback(jax.profiler.stop_trace)
            self._trace = stack.pop_all()

    def _stop(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.close()


def _step_range(profile_batch: Any) -> tuple[int, int]:
    span = profile_batch if isinstance(profile_batch, list | tuple) else [profile_batch] * 2
    if len(span) != 2 or not all(isinstance(step, numbers.Integral) for step in span):
        raise TypeError(
            f"`profile_batch` must be a step or a pair `(start, stop)`, got {profile_batch!r}."
        )
    if not 0 <= span[0] <= span[1]:
        raise ValueError(f"`profile_batch` needs 0 <= start <= stop, got {profile_batch!r}.")
    return int(span[0]), int(span[1])
