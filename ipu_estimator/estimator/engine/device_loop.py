"""The compiled loop that runs a model's step on consecutive batches of one shape."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator.estimator.engine.batches import examples_in
from ipu_estimator.estimator.engine.device_step import MOST_STEPS, DeviceStep
from ipu_estimator.estimator.engine.past_batches import PastBatches
from ipu_estimator.estimator.engine.protocol import StepModel
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.outlets import Outlet
from ipu_estimator.outputs import Outputs
from ipu_ops.extend import (
    Element,
    ElementSpec,
    Inspection,
    Prefetcher,
    Program,
    Rerun,
    StepContext,
    StepLoop,
    dequeue,
)

_INT32 = jax.ShapeDtypeStruct((), np.int32)


class DeviceLoop(DeviceStep):
    """A loop of steps on the device, of any length up to `iterations_per_loop`.

    Args:
        single_replica: Run on one replica, as inference does for the last few batches.

    Attributes:
        bound: The largest number of steps in one call of `run`.
        window: The number of steps that must run together, because gradients accumulate over them.
    """

    def __init__(
        self,
        model: StepModel,
        mode: str,
        element: ElementSpec,
        hooks: Sequence[SessionRunHook],
        *,
        single_replica: bool = False,
    ) -> None:
        super().__init__(model, mode, element, hooks)
        run_config = model.config.ipu_run_config
        self._reader: Prefetcher | None = None
        self.bound = 1 if single_replica else run_config.iterations_per_loop
        self.program = Program(
            self._trace,
            [_INT32] * 3,
            owner=StepModel,
            name=self._name,
            replicas=run_config.num_replicas,
            single_replica=single_replica,
            frozen=mode != ModeKeys.TRAIN,
        )
        self.replicas = self.program.layout.replicas
        self._examples_per_step = self.replicas * examples_in(element)
        if self.program.shards > run_config.num_shards:
            raise ValueError(
                f"The model uses {self.program.shards} shards, but `num_shards` is "
                f"{run_config.num_shards}. Raise it in IPURunConfig."
            )

    def run(self, reader: Prefetcher, steps: int, summary_schedule: tuple[int, int]) -> Outputs:
        """Runs at most `steps` steps, in whole groups of `window`, and returns their outputs.

        The loop ends early at a batch of another shape, and at the end of the data.

        Args:
            summary_schedule: `(first, period)`: record summaries every `period` steps from `first`.
        """
        self._reader = reader
        try:
            self.program(*(np.int32(min(n, MOST_STEPS)) for n in (steps, *summary_schedule)))
        finally:  # After an error too, so that nothing is left over for the next run.
            self._reader = None
            outputs = self.take_outputs(self._examples_per_step)
        return outputs

    def rerun(self, batches: PastBatches, steps: int) -> np.ndarray:
        """Runs `steps` steps again, unseen by any hook, and returns their losses."""
        arrays = batches.take(steps * self.replicas, self.element)
        return self._rerun(_without_summaries(steps), arrays, self.loss_outlet)

    def inspect(
        self, inspection: Inspection, batches: PastBatches
    ) -> dict[tuple[int, int], Element]:
        """Runs one weight update again, and returns the loss of each step and replica."""
        arrays = batches.take(self.window * self.replicas, self.element)
        inspection.run(self.program, _without_summaries(self.window), arrays)
        return inspection.sent([self.loss_outlet])

    def step_at(self, step: int, replica: int) -> DeviceStep:
        """Returns the trace that a replica runs in one step of a weight update."""
        return self

    @functools.cached_property
    def _rerun(self) -> Rerun:
        return Rerun(self.program)

    def connect(self, replicas: int) -> Any:
        """Returns the batches for the infeed. Called each time the compiled loop starts."""
        return self._reader and self._reader.elements(self.element)

    def _trace(self, count: Any, *summary_schedule: Any) -> tuple[list[Any], None]:
        def step(context: StepContext) -> list[Any]:
            return self._trace_step(context, dequeue(self, self, self.element), summary_schedule)

        loop = StepLoop(step, send_terms=self._send_terms if self._mode == ModeKeys.EVAL else None)
        self.window, bound = loop.window, self.bound
        if bound % self.window:
            raise ValueError(
                f"`iterations_per_loop` is {bound}, but gradients accumulate over {self.window} "
                f"steps. Make it a multiple of {self.window}."
            )
        loop.add_steps(count, bound=bound, drain=True)
        return [], None

    def _send_terms(self, counts: Any, terms: Any) -> None:
        self._outlets["terms"] = Outlet((counts, terms))


def _without_summaries(steps: int) -> list[np.int32]:
    return [np.int32(steps), np.int32(0), np.int32(0)]
