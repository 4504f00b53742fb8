"""The options of a pipeline, and their validation."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_ops.devices.system import active_config
from ipu_ops.feeds.outfeed import IPUOutfeedMode, IPUOutfeedQueue, mode_of
from ipu_ops.lowering.schedule import PipelineForm, PipelineSchedule, Recompute
from ipu_ops.program.loops import iterations
from ipu_ops.tracing.cells import Category
from ipu_ops.tracing.frames import TRAINING_STATE
from ipu_ops.training.accumulation import (
    GradientAccumulationOptimizerV2,
    GradientAccumulationReductionMethod,
    check_state_sharding,
)
from ipu_ops.training.from_optax import as_optimizer
from ipu_ops.training.wrappers import has_optimizer


class RecomputationMode(enum.IntEnum):
    """How stages recompute their activations, if the configuration has `allow_recompute`.

    Attributes:
        Auto: `RecomputeAndBackpropagateInterleaved` with the `Sequential` schedule, and
            `RecomputeThenBackpropagate` with any other.
        RecomputeThenBackpropagate: A stage keeps only its inputs for the backward pass.
        RecomputeAndBackpropagateInterleaved: A stage also keeps the arrays that
            `recomputation_checkpoint` marks.
    """

    Auto = 0
    RecomputeThenBackpropagate = 1
    RecomputeAndBackpropagateInterleaved = 2


@dataclasses.dataclass(frozen=True)
class PipelineStageOptions:
    """Poplar options for one stage. They have no effect."""

    convolution_options: Mapping[str, str] | None = None
    matmul_options: Mapping[str, str] | None = None
    slice_options: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _check_type(name, value, Mapping)


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerFunctionOutput:
    """What a pipeline's `optimizer_function` returns.

    Attributes:
        opt: An optimizer or an optax transformation. The pipeline accumulates gradients for it.
        loss: One micro-batch's loss.
        compute_gradients_args, compute_gradients_kwargs: More arguments for `compute_gradients`.
        apply_gradients_args, apply_gradients_kwargs: More arguments for `apply_gradients`.
        variables: The variables to train. The default is all trainable variables.
        tape: Has no effect, since gradients need no tape.
    """

    opt: Any
    loss: Any
    compute_gradients_args: Sequence[Any] | None = None
    compute_gradients_kwargs: Mapping[str, Any] | None = None
    apply_gradients_args: Sequence[Any] | None = None
    apply_gradients_kwargs: Mapping[str, Any] | None = None
    variables: Sequence[Any] | None = None
    tape: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "opt", as_optimizer(self.opt))
        if not (hasattr(self.loss, "shape") or isinstance(self.loss, int | float)):
            raise TypeError(f"`loss` must be a computed array, got {self.loss!r:.80}.")
        self._check(accumulates=has_optimizer(self.opt, GradientAccumulationOptimizerV2))

    def _check(self, *, accumulates: bool) -> None:
        for method in ("compute_gradients", "apply_gradients"):
            _check_type(f"{method}_args", getattr(self, f"{method}_args"), list, tuple)
            _check_type(f"{method}_kwargs", getattr(self, f"{method}_kwargs"), Mapping)
        if accumulates:
            raise accumulates_twice()


def accumulates_twice() -> ValueError:
    return ValueError(
        "A pipeline accumulates gradients by itself, so its optimizer must not. Remove the "
        "accumulation wrapper and set `gradient_accumulation_count`. For replicas, use "
        "CrossReplicaOptimizer."
    )


@dataclasses.dataclass(kw_only=True)
class PipelineOptions:
    """The validated arguments of `ipu_ops.pipeline`, apart from its infeed and `repeat_count`.

    Attributes:
        stages: The functions of each stage.
        shards: The shard of each of those functions.
        window: The number of micro-batches in one weight update.
    """

    computational_stages: Any
    gradient_accumulation_count: Any = None
    gradient_accumulation_dtype: Any = None
    gradient_accumulation_for_captured_grads: bool = True
    batch_serialization_iterations: int = 1
    inputs: Any = None
    outfeed_queue: IPUOutfeedQueue | None = None
    optimizer_function: Callable[..., OptimizerFunctionOutput] | None = None
    device_mapping: Any = None
    pipeline_schedule: PipelineSchedule | None = None
    recomputation_mode: RecomputationMode | None = None
    forward_propagation_stages_poplar_options: Any = None
    backward_propagation_stages_poplar_options: Any = None
    weight_update_poplar_options: PipelineStageOptions | None = None
    offload_weight_update_variables: bool | None = None
    replicated_optimizer_state_sharding: bool = False
    offload_activations: bool | None = None
    offload_gradient_accumulation_buffers: bool | None = None
    replicated_weight_sharding: bool | None = None
    offload_weights: bool | None = None
    continuous_weight_updates: bool = False
    outfeed_loss: bool = False
    accumulate_outfeed: bool = False
    accumulate_outfeed_dtype: Any = None
    outfeed_mask: Sequence[bool] | None = None
    reduction_method: Any = GradientAccumulationReductionMethod.SUM
    name: str | None = None
    pipeline_depth: Any = None

    def __post_init__(self) -> None:
        self.stages = self._stages()
        self.shards = self._shards()
        self.window = self._window()
        self.method = GradientAccumulationReductionMethod.parse(self.reduction_method)
        _check_type("pipeline_schedule", self.pipeline_schedule, PipelineSchedule)
        _check_type("recomputation_mode", self.recomputation_mode, RecomputationMode)
        if self.optimizer_function is not None and not callable(self.optimizer_function):
            raise TypeError(
                "`optimizer_function` must be a function that returns an OptimizerFunctionOutput, "
                f"got {self.optimizer_function!r:.80}."
            )
        for name in ("gradient_accumulation_dtype", "accumulate_outfeed_dtype"):
            if not callable(dtype := getattr(self, name)):
                _check_type(name, dtype, np.dtype, str)
        self._check_serialization()
        self._check_outfeed()
        self._check_hints()

    @property
    def sharded(self) -> set[Category]:
        """What the options ask to divide among the replicas' devices."""
        state = TRAINING_STATE if self.replicated_optimizer_state_sharding else ()
        return {*state, *([Category.WEIGHTS] if self.replicated_weight_sharding else [])}

    def form(self, *, training: bool) -> PipelineForm:
        parts = tuple((stage, shard) for stage, row in enumerate(self.shards) for shard in row)
        schedule = self.pipeline_schedule
        if schedule is None:
            is_serial = self.batch_serialization_iterations > 1
            schedule = PipelineSchedule.Sequential if is_serial else PipelineSchedule.Grouped
        if not (training and active_config().allow_recompute):
            return PipelineForm(parts, schedule, training)
        mode = self.recomputation_mode
        keeps_marked = mode is RecomputationMode.RecomputeAndBackpropagateInterleaved
        if mode in (None, RecomputationMode.Auto):
            keeps_marked = schedule is PipelineSchedule.Sequential
        recompute = Recompute.FROM_CHECKPOINTS if keeps_marked else Recompute.FROM_INPUTS
        return PipelineForm(parts, schedule, training, recompute)

    def _stages(self) -> list[list[Callable[..., Any]]]:
        if not isinstance(self.computational_stages, list | tuple):
            raise TypeError(
                "`computational_stages` must be a list or tuple of functions, got "
                f"{type(self.computational_stages).__name__}."
            )
        stages = list(map(_listed, self.computational_stages))
        if len(stages) < 2:
            raise ValueError(f"A pipeline needs at least 2 stages, got {len(stages)}.")
        for number, stage in enumerate(stages):
            if not stage or not all(map(callable, stage)):
                raise TypeError(f"Stage {number} must be a function or a list of them: {stage!r}.")
        return stages

    def _shards(self) -> list[list[int]]:
        mapping = self.device_mapping
        if mapping is None:
            is_serial = self.batch_serialization_iterations > 1
            mapping = [0 if is_serial else number for number in range(len(self.stages))]
        _check_type("device_mapping", mapping, list, tuple)
        self._check_length("device_mapping", mapping)
        shards = []
        for number, (stage, entry) in enumerate(zip(self.stages, mapping, strict=True)):
            given = list(entry) if isinstance(entry, list | tuple) else [entry] * len(stage)
            if len(given) != len(stage):
                raise ValueError(
                    f"Stage {number} has {len(stage)} functions, but `device_mapping` gives it "
                    f"{len(given)} shards."
                )
            shards.append([_shard(shard) for shard in given])
        return shards

    def _window(self) -> Any:
        counts = self.gradient_accumulation_count, self.pipeline_depth
        given = [count for count in counts if count is not None]
        if len(given) != 1:
            raise ValueError(
                "Give `gradient_accumulation_count`, or its older name `pipeline_depth`, but not "
                "both. It is the number of micro-batches in one run of the pipeline."
            )
        count = iterations("gradient_accumulation_count", given[0], least=1)
        serial = iterations(
            "batch_serialization_iterations", self.batch_serialization_iterations, 1
        )
        return count if serial == 1 else count * serial

    def _check_serialization(self) -> None:
        if self.continuous_weight_updates:
            raise NotImplementedError(
                "`continuous_weight_updates` is not supported: weights are fixed during a window."
            )
        if self.batch_serialization_iterations == 1:
            return
        if self.method is not GradientAccumulationReductionMethod.SUM:
            raise ValueError(
                f"Batch serialisation needs the reduction method SUM, got {self.method.name}."
            )
        if self.pipeline_schedule not in (None, PipelineSchedule.Sequential):
            raise NotImplementedError("Batch serialisation needs the `Sequential` schedule.")
        if len({shard for shards in self.shards for shard in shards}) > 1:
            raise NotImplementedError(
                f"Batch serialisation needs all stages on one shard, got {self.device_mapping}."
            )

    def _check_outfeed(self) -> None:
        queue = self.outfeed_queue
        _check_type("outfeed_queue", queue, IPUOutfeedQueue)
        _check_type("outfeed_mask", self.outfeed_mask, list, tuple)
        chosen = {"outfeed_loss": self.outfeed_loss, "outfeed_mask": self.outfeed_mask is not None}
        if all(chosen.values()):
            raise ValueError("Set `outfeed_loss` or `outfeed_mask`, but not both.")
        for name, is_set in chosen.items():
            if is_set and self.optimizer_function is None:
                raise ValueError(f"`{name}` is for training, and needs an `optimizer_function`.")
        if self.accumulate_outfeed and (queue is None or mode_of(queue) is not IPUOutfeedMode.ALL):
            raise ValueError("`accumulate_outfeed` needs an `outfeed_queue` of mode ALL.")

    def _check_hints(self) -> None:
        for direction in ("forward", "backward"):
            name = f"{direction}_propagation_stages_poplar_options"
            if (per_stage := getattr(self, name)) is not None:
                _check_type(name, per_stage, list, tuple)
                self._check_length(name, per_stage)
                for options in itertools.chain(*map(_listed, per_stage)):
                    _check_type(f"each of {name}", options, PipelineStageOptions)
        update = self.weight_update_poplar_options
        _check_type("weight_update_poplar_options", update, PipelineStageOptions)
        check_state_sharding(
            self.offload_weight_update_variables, self.replicated_optimizer_state_sharding
        )

    def _check_length(self, name: str, items: Sequence[Any]) -> None:
        if len(items) != len(self.stages):
            raise ValueError(
                f"`{name}` has {len(items)} entries, but there are {len(self.stages)} stages."
            )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _shard(value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"`device_mapping` must hold integers, got {value!r}.")
    if value < 0:
        raise ValueError(f"`device_mapping` must not hold a negative shard, got {value}.")
    return int(value)


def _check_type(name: str, value: Any, *kinds: type) -> None:
    if value is not None and not isinstance(value, kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"`{name}` must be a {expected}, got {type(value).__name__}.")
