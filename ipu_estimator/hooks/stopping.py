"""Hooks that end training."""

import warnings
from typing import Any

import numpy as np

from ipu_estimator.hooks.base import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)


class NanLossDuringTrainingError(RuntimeError):
    """The loss, or a weight, became NaN or infinite."""


class StopAtStepHook(SessionRunHook):
    """Stops after the loop that reaches `last_step`, or that completes `num_steps` more steps.

    In `evaluate` and `predict`, steps are counted on from the checkpoint's.
    """

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        if (num_steps is None) == (last_step is None):
            raise ValueError(
                f"Give exactly one of `num_steps` and `last_step`, got {num_steps} and {last_step}."
            )
        self._num_steps, self._last_step = num_steps, last_step

    def after_create_session(self, session: Any, coord: None) -> None:
        self._left = self._last_step - session.step if self._num_steps is None else self._num_steps

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self._left -= run_context.session.loop.steps
        if self._left <= 0:
            run_context.request_stop()


class NanTensorHook(SessionRunHook):
    """Raises, or only warns and stops, if a value is NaN at the end of a loop."""

    def __init__(self, loss_tensor: Any, fail_on_nan_loss: bool = True) -> None:
        self._tensor, self._fail = loss_tensor, fail_on_nan_loss

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        return SessionRunArgs(self._tensor)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if np.isnan(run_values.results).any():
            message = f"The watched value is NaN at global step {run_context.session.step}."
            if self._fail:
                raise NanLossDuringTrainingError(message)
            warnings.warn(f"{message} Stopping.", stacklevel=2)
            run_context.request_stop()
