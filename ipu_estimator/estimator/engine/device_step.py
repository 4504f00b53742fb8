"""One step of a `model_fn`, traced for one shape of batch, and what it sends to the host."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ipu_estimator.estimator.engine.functions import UserCode
from ipu_estimator.estimator.engine.sending import send_pipeline, send_step
from ipu_estimator.estimator.engine.watched import watched_values
from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec
from ipu_estimator.estimator.specs import ModeKeys, StepSpec
from ipu_estimator.global_step import get_global_step
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.outlets import Outlet
from ipu_estimator.summaries.recording import DeviceRecorder, Summary, recording
from ipu_ops import automatic_sharding
from ipu_ops.callables import code_of, name_of
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.lowering.primitives import Keep
from ipu_ops.program.program import Program
from ipu_ops.state.store import current_store
from ipu_ops.tracing.frames import require_frame
from ipu_ops.training.dependence import Sources
from ipu_ops.training.micro_batch import MicroBatch

MOST_STEPS = 2**31 - 1  # The global step is an int32, so a longer loop or period means no more.


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What consecutive steps sent to the host. Arrays are `[steps, replicas, ...]`.

    Attributes:
        element: The form of each batch.
        examples: How many the steps had, on all replicas.
        values: By field of the spec: `loss`, `predictions`, `eval_metric_ops`, and the arrays of
            `host_call` and `eval_metrics`. In evaluation, `terms` has those of weighted losses.
        host_fn: The function that takes those arrays, from the trace that made them.
        watched: The last step's value, on replica 0, of all that hooks may fetch.
        logs: For each logging hook in order, the blocks of entries that it logged.
    """

    steps: int
    replicas: int
    element: ElementSpec
    examples: int
    values: Mapping[str, Any]
    host_fn: Callable[..., Any] | None
    watched: Sequence[Any]
    logs: Sequence[Sequence[Any]]
    summaries: Sequence[Summary]


class DeviceStep:
    """The base of the programs that hold a step. They trace the model in the current store.

    Args:
        hooks: Those of the current call, to which `model_fn` may hand device values.

    Attributes:
        hooks: The spec's hooks.
        watched: The traced values that `Outputs.watched` stand for.
        behind_loss: In training, the variables on which the loss depends.
        counts_all_replicas: Whether the loss is itself divided by a count over all replicas.
    """

    program: Program[Any]
    _watched_entry = -1

    def __init__(
        self, code: UserCode, mode: str, element: ElementSpec, hooks: Sequence[SessionRunHook]
    ) -> None:
        self._code, self._mode, self.element, self._passed_hooks = code, mode, element, hooks
        self._run_config = code.config.ipu_run_config
        self._name = f"{name_of(code_of(code.model_fn))}_{mode}"
        self._outlets: dict[str, Outlet] = {}
        self._micro_batch: MicroBatch | None = None
        self._global_step = get_global_step()

    def take_outputs(self, examples_per_step: int) -> Outputs:
        """Removes and returns all that has arrived."""
        values = {field: outlet.take() for field, outlet in self._outlets.items()}
        logs = [outlet.take() for outlet in self.recorder.logs.values()]
        last = [value[self._watched_entry, 0] for value in values.pop("watched", None) or ()]
        sent = jax.tree.leaves([values.get(field) for field in ("loss", "predictions", "host")])
        steps, replicas = sent[0].shape[:2] if sent else (0, 0)
        return Outputs(
            steps,
            replicas,
            self.element,
            steps * examples_per_step,
            values,
            self._host_fn,
            last,
            [[] if block is None else [block] for block in logs],
            self.recorder.take_summaries(),
        )

    def _step(self, element: Any, summary_schedule: Sequence[Any]) -> list[Any]:
        """Traces the step. In evaluation it returns the arrays that the loss is worked out from."""
        self.recorder = DeviceRecorder(summary_schedule if self._mode == ModeKeys.TRAIN else None)
        with recording(self.recorder):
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
        self.watched = watched_values([*self.hooks, *self._passed_hooks])
        if self.watched:
            self._outlets["watched"] = Outlet(self.watched, Keep.LAST)
        self._settle_variables()
        if self._mode != ModeKeys.TRAIN:
            return sent.losses
        sources = Sources(sent.losses)
        self.behind_loss = sources.variables()
        self.counts_all_replicas = sources.has_count_of_all_replicas()
        return []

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
        frame, batch = require_frame("A step"), self._micro_batch
        if self._mode != ModeKeys.TRAIN:
            for variable in current_store().variables.values():
                if variable._cell in frame.written:
                    frame.revert(variable._cell)  # An assignment lasts to the step's end.
            return
        if self._global_step._cell in frame.written or (batch and batch.updates(self._global_step)):
            raise ValueError(
                "`model_fn` increments the global step, but the estimator does that itself. Drop "
                "the `global_step` argument of `minimize` or `apply_gradients`."
            )
        self._global_step.assign_add(1)
