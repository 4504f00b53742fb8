"""Hooks that end training."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_estimator.hooks.base import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
    notify_failed_loop,
)
from ipu_estimator.hooks.session import HookSession, TrainingHookSession
from ipu_estimator.summaries.recording import DeviceRecorder, current_recorder
from ipu_ops.arrays import as_arrays
from ipu_ops.extend import Keep


class NanLossDuringTrainingError(RuntimeError):
    """Raised when the loss or a weight becomes NaN or infinite."""


class StopAtStepHook(SessionRunHook):
    """Stops after the device loop that reaches `last_step`, or completes `num_steps` more steps.

    If training has already reached that step, no loop runs. In `evaluate` and `predict`, the count
    starts at the checkpoint's global step.
    """

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        if (num_steps is None) == (last_step is None):
            raise ValueError(
                f"Give exactly one of `num_steps` and `last_step`, got {num_steps} and {last_step}."
            )
        self._num_steps, self._last_step = num_steps, last_step

    def after_create_session(self, session: HookSession, coord: None) -> None:
        last_step = self._last_step
        self._left = (self._num_steps or 0) if last_step is None else last_step - session.step
        session.stop_requested |= isinstance(session, TrainingHookSession) and self._left <= 0

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self._left -= run_context.session.loop.steps
        if self._left <= 0:
            run_context.request_stop()


class NanTensorHook(SessionRunHook):
    """Stops the run after a device loop in which `loss_tensor` was NaN.

    A hook created in `model_fn` checks every step on every replica. A hook created outside it
    checks the value of `loss_tensor`, such as a variable, only at the end of each loop.

    Args:
        fail_on_nan_loss: Raise `NanLossDuringTrainingError`. If false, warn and stop normally.
    """

    def __init__(self, loss_tensor: Any, fail_on_nan_loss: bool = True) -> None:
        self._tensor, self._fail = loss_tensor, fail_on_nan_loss
        if isinstance(recorder := current_recorder(), DeviceRecorder):
            flags = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(as_arrays(loss_tensor))]
            recorder.log(self, jnp.array(flags).any(), Keep.ALL)

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        return SessionRunArgs(self._tensor)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        session = run_context.session
        flags = [*session.logs.pop(self, ()), *map(np.isnan, jax.tree.leaves(run_values.results))]
        if not any(flag.any() for flag in flags):
            return
        message = f"The watched value is NaN in the loop that ends at global step {session.step}."
        if self._fail:
            raise NanLossDuringTrainingError(message)
        notify_failed_loop(session)
        warnings.warn(f"{message} Stopping.", stacklevel=2)
        run_context.request_stop()
