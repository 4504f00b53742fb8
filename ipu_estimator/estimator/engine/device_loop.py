"""A step in a loop over batches of one shape, which is how nearly all data runs."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator.estimator.engine.batches import examples_in
from ipu_estimator.estimator.engine.device_step import MOST_STEPS, DeviceStep, Outputs
from ipu_estimator.estimator.engine.functions import UserCode
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.outlets import Outlet
from ipu_ops.feeds.infeed import Elements, dequeue
from ipu_ops.feeds.prefetch import Prefetcher
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.program.divisors import run_steps, with_terms
from ipu_ops.program.program import Program
from ipu_ops.tracing.control import trace_loop
from ipu_ops.tracing.frames import Tracing

_INT32 = jax.ShapeDtypeStruct((), np.int32)


class DeviceLoop(DeviceStep):
    """A loop of any length up to the configured one.

    Args:
        single_replica: Run on one replica, as inference does for the last few batches.

    Attributes:
        bound: The most steps in one run.
        window: The steps that must run together, because gradients accumulate over them.
    """

    def __init__(
        self,
        code: UserCode,
        mode: str,
        element: ElementSpec,
        hooks: Sequence[SessionRunHook],
        *,
        single_replica: bool = False,
    ) -> None:
        super().__init__(code, mode, element, hooks)
        self._reader: Prefetcher | None = None
        self.bound = 1 if single_replica else self._run_config.iterations_per_loop
        tracing = Tracing(
            frozen=mode != ModeKeys.TRAIN,
            single_replica=single_replica,
            replicas=self._run_config.num_replicas,
        )
        self.program = Program(
            self._trace, [_INT32] * 3, owner=UserCode, tracing=tracing, name=self._name
        )
        self.replicas = self.program.layout.replicas
        self._examples_per_step = self.replicas * examples_in(element)
        if tracing.shards > self._run_config.num_shards:
            raise ValueError(
                f"The model uses {tracing.shards} shards, but `num_shards` is "
                f"{self._run_config.num_shards}. Raise it in IPURunConfig."
            )

    def run(self, reader: Prefetcher, steps: int, summary_schedule: tuple[int, int]) -> Outputs:
        """Runs the whole windows in `steps` steps, up to another shape of batch or the end."""
        self._reader = reader
        try:
            windows = steps // self.window
            count = windows if self._micro_batch else windows * self.window
            self.program(*(np.int32(min(n, MOST_STEPS)) for n in (count, *summary_schedule)))
        finally:  # After an error too, so that nothing is left over for the next run.
            self._reader = None
            outputs = self.take_outputs(self._examples_per_step)
        return outputs

    def connect(self, replicas: int) -> Any:
        """The program's infeed is the input that `run` was given."""
        return self._reader and Elements(self._reader, self.element)

    def _trace(self, count: Any, *summary_schedule: Any) -> tuple[list[Any], None]:
        def body() -> tuple[list[Any], None]:
            return self._step(dequeue(self, self, self.element), summary_schedule), None

        traced, batch, bound = trace_loop(body, []), self._micro_batch, self.bound
        if self._mode == ModeKeys.EVAL:
            traced = with_terms(traced, self._send_terms)
        is_training = self._mode == ModeKeys.TRAIN
        self.window = batch.options.window if batch and is_training else math.lcm(*traced.windows)
        if bound % self.window:
            raise ValueError(
                f"`iterations_per_loop` is {bound}, but gradients accumulate over {self.window} "
                f"steps. Make it a multiple of {self.window}."
            )
        if not is_training and batch:  # With no update to wait for, the whole loop is one window.
            batch.run_window(traced, count, bound=bound, drain=1)
        elif batch:
            batch.run_windows(traced, count, bound=bound // self.window, drain=1)
        else:
            run_steps(traced, count, [], bound=bound, drain=True)
        return [], None

    def _send_terms(self, counts: Any, terms: Any) -> None:
        self._outlets["terms"] = Outlet((counts, terms))
