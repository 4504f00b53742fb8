"""A `model_fn`, traced for one shape of batch, in a loop of any length up to the configured one."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator.engine.batches import examples_in
from ipu_estimator.engine.functions import UserCode
from ipu_estimator.engine.outlets import Outlet
from ipu_estimator.engine.recording import DeviceRecorder, Summary, recording
from ipu_estimator.engine.sending import send_pipeline, send_step
from ipu_estimator.engine.watched import watched_values
from ipu_estimator.global_step import get_global_step
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.pipeline_spec import IPUPipelineEstimatorSpec
from ipu_estimator.specs import ModeKeys, StepSpec
from ipu_ops import automatic_sharding, runtime
from ipu_ops.runtime import Elements, ElementSpec, Keep, Prefetcher

_INT32 = jax.ShapeDtypeStruct((), np.int32)
_MOST_STEPS = 2**31 - 1  # The global step is an int32, so a longer loop or period means no more.


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What consecutive steps sent to the host. Arrays are `[steps, replicas, ...]`.

    Attributes:
        batch_size: The examples that one replica had in one step.
        values: By field of the spec: `loss`, `predictions`, `eval_metric_ops`, and the arrays of
            `host_call` and `eval_metrics`.
        host_fn: The function that takes those arrays, from the trace that made them.
        watched: The last step's value, on replica 0, of all that hooks may fetch.
        logs: What was logged, for each logging hook in order.
    """

    steps: int
    replicas: int
    batch_size: int
    values: Mapping[str, Any]
    host_fn: Callable[..., Any] | None
    watched: Sequence[Any]
    logs: Sequence[Any]
    summaries: Sequence[Summary]

    @property
    def examples(self) -> int:
        return self.steps * self.replicas * self.batch_size


class DeviceLoop:
    """Traces the model, in the current store.

    Args:
        lone: Run on one replica, as the batches that cannot feed them all do.
        hooks: Those of the current call, to which `model_fn` may hand device values.

    Attributes:
        hooks: The spec's hooks.
        window: The steps that must run together, because gradients accumulate over them.
        watched: The traced values that `Outputs.watched` stand for.
    """

    def __init__(
        self,
        code: UserCode,
        mode: str,
        element: ElementSpec,
        *,
        lone: bool = False,
        hooks: Sequence[SessionRunHook] = (),
    ) -> None:
        self._code, self._mode, self.element = code, mode, element
        self._run_config = run_config = code.config.ipu_run_config
        self._reader: Prefetcher | None = None
        self._outlets: dict[str, Outlet] = {}
        self._host_fn: Callable[..., Any] | None = None
        self._micro_batch: runtime.MicroBatch | None = None
        self.window = 1
        self._global_step = get_global_step()
        tracing = runtime.Tracing(
            frozen=mode != ModeKeys.TRAIN, lone=lone, replicas=run_config.num_replicas
        )
        self.program = runtime.Program(
            lambda *args: self._trace(hooks, *args),
            [_INT32] * 3,
            owner=UserCode,
            tracing=tracing,
            name=f"{runtime.name_of(runtime.code_of(code.model_fn))}_{mode}",
        )
        self.replicas = self.program.layout.replicas
        self._check_layout(tracing)

    def run(self, reader: Prefetcher, steps: int, summary_schedule: tuple[int, int]) -> Outputs:
        """Runs `steps` steps, or as many whole windows as come before a short batch or the end."""
        self._reader = reader
        try:
            iterations = steps // self.window if self._micro_batch else steps
            self.program(*(np.int32(min(n, _MOST_STEPS)) for n in (iterations, *summary_schedule)))
        finally:  # After an error too, so that nothing is left over for the next call.
            self._reader = None
            values = {field: outlet.take() for field, outlet in self._outlets.items()}
            logs = [outlet.take() for outlet in self.recorder.logs.values()]
            summaries = self.recorder.take_summaries()
        watched = [value[-1, 0] for value in values.pop("watched", None) or ()]
        done = len(jax.tree.leaves([values.get(f) for f in ("loss", "predictions", "host")])[0])
        size = examples_in(self.element)
        return Outputs(done, self.replicas, size, values, self._host_fn, watched, logs, summaries)

    def connect(self, replicas: int) -> Any:
        """The program's infeed is whichever input the current call reads."""
        return self._reader and Elements(self._reader, self.element)

    def _trace(
        self, hooks: Sequence[SessionRunHook], count: Any, *summary_schedule: Any
    ) -> tuple[list[Any], None]:
        is_training = self._mode == ModeKeys.TRAIN
        self.recorder = DeviceRecorder(summary_schedule if is_training else None)

        def body() -> tuple[list[Any], None]:
            self._step(hooks)
            return [], None

        with recording(self.recorder):
            traced = runtime.trace_loop(body, [])
        batch = self._micro_batch
        self.window = batch.options.window if batch and is_training else math.lcm(*traced.windows)
        bound = self._run_config.iterations_per_loop
        if bound % self.window:
            raise ValueError(
                f"`iterations_per_loop` is {bound}, but gradients accumulate over {self.window} "
                f"steps. Make it a multiple of {self.window}."
            )
        if batch is None:
            runtime.run_loop(traced, count, [], bound=bound, drain=self.window)
        elif is_training:
            batch.run_windows(traced, count, bound=bound // self.window, drain=1)
            self._check_global_step_is_kept(batch.updates(self._global_step))
        else:  # With no update to wait for, the whole loop is one window.
            batch.run_window(traced, count, bound=bound, drain=1)
        return [], None

    def _step(self, hooks: Sequence[SessionRunHook]) -> None:
        element = runtime.dequeue(self, self, self.element)
        spec = self._code.make_spec(element, self._mode)
        if isinstance(spec, IPUPipelineEstimatorSpec):
            self._micro_batch, outputs = self._code.run_stages(spec, element)
            sent = send_pipeline(spec, self._micro_batch, outputs)
        else:
            assert isinstance(spec, StepSpec)
            sent = send_step(spec)
            if self._run_config.autosharding:
                self._shard(spec, element)
        self._outlets, self._host_fn = sent.outlets, sent.host_fn
        self.hooks = spec._hooks()
        self.watched = watched_values([*self.hooks, *hooks])
        if self.watched:
            self._outlets["watched"] = Outlet(self.watched, Keep.LAST)
        self._settle_variables()

    def _shard(self, spec: StepSpec, element: Any) -> None:
        result = spec.predictions if self._mode == ModeKeys.PREDICT else spec.loss
        data = jax.tree.leaves(element)
        computed = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.core.Tracer)]
        automatic_sharding(
            self._run_config.num_shards,
            data,
            computed or data,  # Constant results leave nothing to cut.
            frozen_inference=self._mode != ModeKeys.TRAIN,
        )

    def _settle_variables(self) -> None:
        frame = runtime.require_frame("A step")
        if self._mode != ModeKeys.TRAIN:
            for variable in runtime.current_store().variables.values():
                if variable._cell in frame.written:
                    frame.revert(variable._cell)  # An assignment lasts to the step's end.
        else:
            self._check_global_step_is_kept(self._global_step._cell in frame.written)
            self._global_step.assign_add(1)

    @staticmethod
    def _check_global_step_is_kept(is_assigned: bool) -> None:
        if is_assigned:
            raise ValueError(
                "`model_fn` increments the global step, but the estimator does that itself. Drop "
                "the `global_step` argument of `minimize` or `apply_gradients`."
            )

    def _check_layout(self, tracing: runtime.Tracing) -> None:
        run_config = self._run_config
        if tracing.shards > run_config.num_shards:
            raise ValueError(
                f"The model uses {tracing.shards} shards, but `num_shards` is "
                f"{run_config.num_shards}. Raise it in IPURunConfig."
            )
        if self._mode == ModeKeys.TRAIN and self.replicas > 1 and not tracing.reduces:
            raise ValueError(
                f"The model trains on {self.replicas} replicas with no cross-replica sum or mean, "
                "so each would learn its own weights. Wrap the optimizer in CrossReplicaOptimizer."
            )
