"""Traces one step of a model for one shape of batch, and collects what it sends to the host."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipu_estimator.estimator.engine.protocol import StepModel, StepResult
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.global_step import get_global_step
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.outlets import Outlet
from ipu_estimator.outputs import Outputs
from ipu_estimator.summaries.recording import DeviceRecorder, recording
from ipu_ops.arrays import as_array
from ipu_ops.callables import code_of, name_of
from ipu_ops.extend import ElementSpec, Keep, Program, StepContext
from ipu_ops.precision import wide_dtype

MOST_STEPS = 2**31 - 1  # The global step is an int32, so a longer loop or period means no more.


class DeviceStep:
    """The base class of programs that trace a model's step, in the current `VariableStore`.

    Args:
        hooks: The caller's hooks, which may ask for values of the step.

    Attributes:
        result: The traced values and the hooks that the model returned.
        loss_variables: In training, the variables on which the loss depends.
        counts_all_replicas: In training, whether the loss is divided by a count over all replicas.
    """

    program: Program[Any]
    _fetched_entry = -1  # Hooks fetch the values of the last step.

    def __init__(
        self, model: StepModel, mode: str, element: ElementSpec, hooks: Sequence[SessionRunHook]
    ) -> None:
        self._model, self._mode, self.element, self._hooks = model, mode, element, hooks
        self._name = f"{name_of(code_of(model.model_fn))}_{mode}"
        self._outlets: dict[str, Outlet] = {}
        self._global_step = get_global_step()

    @property
    def loss_outlet(self) -> Outlet:
        return self._outlets["loss"]

    def take_outputs(self, examples_per_step: int) -> Outputs:
        """Removes and returns the values that steps have sent since the last call."""
        values = {field: outlet.take() for field, outlet in self._outlets.items()}
        logs = [outlet.take() for outlet in self.recorder.logs.values()]
        fetches = values.pop("fetches", None) or {}
        sent = jax.tree.leaves([values.get(key) for key in ("loss", "predictions", "host_args")])
        steps, replicas = sent[0].shape[:2] if sent else (0, 0)
        return Outputs(
            steps,
            replicas,
            self.element,
            steps * examples_per_step,
            values,
            self.result.host_fn,
            jax.tree.map(lambda value: value[self._fetched_entry, 0], fetches),
            [[] if block is None else [block] for block in logs],
            self.recorder.take_summaries(),
        )

    def _trace_step(
        self, context: StepContext, element: Any, summary_schedule: Sequence[Any]
    ) -> list[Any]:
        """Traces the step. In evaluation, returns the loss, or the arrays to compute it from."""
        is_training = self._mode == ModeKeys.TRAIN
        self.recorder = DeviceRecorder(summary_schedule if is_training else None)
        with recording(self.recorder):
            self.result = result = self._model.step(element, self._mode, context, self._hooks)
        self._outlets = _outlets_for(result)
        if not is_training:
            context.discard_assignments()
            return jax.tree.leaves(result.host_args) if result.loss is None else [result.loss]
        if not result.counts_steps:
            self._count_step(context)
        dependencies = context.dependencies([result.loss])
        self.loss_variables = dependencies.variables()
        self.counts_all_replicas = dependencies.has_count_of_all_replicas()
        return []

    def _count_step(self, context: StepContext) -> None:
        if context.assigns(self._global_step):
            raise ValueError(
                "`model_fn` increments the global step, but the estimator does that itself. Drop "
                "the `global_step` argument of `minimize` or `apply_gradients`."
            )
        self._global_step.assign_add(1)


def _outlets_for(result: StepResult) -> dict[str, Outlet]:
    outlets = {}
    if result.loss is not None:
        outlets["loss"] = Outlet(result.loss)
    if result.predictions is not None:
        outlets["predictions"] = Outlet(result.predictions)
    if result.metrics:
        outlets["metrics"] = Outlet(jax.tree.map(_as_64_bit, result.metrics), Keep.SUM)
    if result.host_fn and result.predictions is None:
        outlets["host_args"] = Outlet(result.host_args)
    if result.fetches:
        outlets["fetches"] = Outlet(dict(result.fetches), Keep.LAST)
    return outlets


def _as_64_bit(state: Any) -> Any:
    """Widens a metric's state, so that its sum over a loop neither overflows nor rounds."""
    array = jnp.asarray(as_array(state))
    return array.astype(wide_dtype(array))
