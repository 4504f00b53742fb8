"""Pipelining: running a model as a sequence of stages on different IPUs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from ipu_ops.arrays import as_arrays
from ipu_ops.callables import code_of
from ipu_ops.feeds.infeed import IPUInfeedQueue
from ipu_ops.feeds.outfeed import IPUOutfeedQueue
from ipu_ops.lowering.primitives import CHECKPOINT
from ipu_ops.lowering.schedule import PipelineSchedule
from ipu_ops.program.compiling import run_once
from ipu_ops.program.loops import iterations
from ipu_ops.tracing.calls import as_list, check_infeed
from ipu_ops.tracing.frames import current_frame
from ipu_ops.tracing.values import Op
from ipu_ops.training.accumulation import GradientAccumulationReductionMethod
from ipu_ops.training.pipeline_options import (
    OptimizerFunctionOutput,
    PipelineOptions,
    PipelineStageOptions,
    RecomputationMode,
)
from ipu_ops.training.steps import StepContext, StepLoop


def pipeline(
    computational_stages: Sequence[Callable[..., Any] | Sequence[Callable[..., Any]]],
    gradient_accumulation_count: Any = None,
    gradient_accumulation_dtype: Any = None,
    gradient_accumulation_for_captured_grads: bool = True,
    repeat_count: Any = 1,
    batch_serialization_iterations: int = 1,
    inputs: Any = None,
    infeed_queue: IPUInfeedQueue | None = None,
    outfeed_queue: IPUOutfeedQueue | None = None,
    optimizer_function: Callable[..., OptimizerFunctionOutput] | None = None,
    device_mapping: Sequence[int | Sequence[int]] | None = None,
    pipeline_schedule: PipelineSchedule | None = None,
    recomputation_mode: RecomputationMode | None = None,
    forward_propagation_stages_poplar_options: Sequence[PipelineStageOptions] | None = None,
    backward_propagation_stages_poplar_options: Sequence[PipelineStageOptions] | None = None,
    weight_update_poplar_options: PipelineStageOptions | None = None,
    offload_weight_update_variables: bool | None = None,
    replicated_optimizer_state_sharding: bool = False,
    offload_activations: bool | None = None,
    offload_gradient_accumulation_buffers: bool | None = None,
    replicated_weight_sharding: bool | None = None,
    offload_weights: bool | None = None,
    continuous_weight_updates: bool = False,
    outfeed_loss: bool = False,
    accumulate_outfeed: bool = False,
    accumulate_outfeed_dtype: Any = None,
    outfeed_mask: Sequence[bool] | None = None,
    reduction_method: Any = GradientAccumulationReductionMethod.SUM,
    name: str | None = None,
    *,
    pipeline_depth: Any = None,
) -> Op:
    """Runs micro-batches through stages, each on a shard (IPU), and trains if given an optimizer.

    A window is `gradient_accumulation_count` micro-batches on each replica. They all see the same
    weights, and their gradients make one update. The schedule, `device_mapping`, recomputation and
    the number of JAX devices change results only by rounding.

    >>> from ipu_ops import Dataset, compile
    >>> infeed, outfeed = IPUInfeedQueue(Dataset.range(4)), IPUOutfeedQueue()
    >>> stages = [lambda x: x + 1, lambda x: 10 * x]
    >>> compile(lambda: pipeline(
    ...     stages, 4, infeed_queue=infeed, outfeed_queue=outfeed, device_mapping=[0, 0]))
    >>> outfeed.dequeue()
    array([10, 20, 30, 40], dtype=int32)

    Args:
        computational_stages: At least two functions. The first takes `inputs` and then an infeed
            element, and each later stage takes the outputs of the one before. A stage may be a list
            of functions, which take the same arguments and whose outputs are joined.
        gradient_accumulation_count: The number of micro-batches in a window: an integer or a device
            scalar. `pipeline_depth` is another name for it.
        gradient_accumulation_dtype: The dtype of the gradient buffers, or a function that maps a
            variable to it. The default is each variable's dtype, but at least float32.
        repeat_count: How many windows to run.
        batch_serialization_iterations: Multiplies the length of a window. A value above 1 needs all
            stages on one shard, the `Sequential` schedule and the reduction method SUM.
        outfeed_queue: Gets the last stage's outputs for each micro-batch. In training, each entry
            is a list, even of a single output.
        optimizer_function: Takes the last stage's outputs and returns an `OptimizerFunctionOutput`.
            A learning rate that it computes is taken from the window's last micro-batch.
        device_mapping: Each stage's shard. By default stage i is on shard i. Stages that share a
            variable must share a shard.
        outfeed_loss: Enqueue only the loss.
        accumulate_outfeed: Enqueue one sum for each window, in `accumulate_outfeed_dtype`. The
            default is each output's dtype, widened to at least 32 bits.
        outfeed_mask: True for each output that is not to be enqueued.
        replicated_optimizer_state_sharding: Divides the optimizer's state and the gradient buffers
            among the JAX devices that run a stage's replicas.
        replicated_weight_sharding: Does the same for the weights.
        name: Stage i is called `<name>_stage_<i>` in profiles.

    The `*_poplar_options`, `offload_*` and `*_captured_grads` arguments are hints with no effect.
    """
    arguments = dict(locals())
    del arguments["repeat_count"], arguments["infeed_queue"]
    options = PipelineOptions(**arguments)
    repeats = iterations("repeat_count", repeat_count)
    check_infeed(infeed_queue)

    def micro_batch(context: StepContext) -> None:
        batch = context.pipeline(options)
        outputs = batch.run_stages(() if infeed_queue is None else (next(infeed_queue),))
        batch.enqueue(outputs, batch.optimize(outputs) if optimizer_function else None)

    def add_to_program() -> None:
        options.inputs = [as_arrays(value) for value in as_list(inputs)]  # Read variables now.
        bound = repeats if isinstance(repeats, int) else None
        StepLoop(micro_batch).add_windows(as_arrays(repeats), bound=bound)

    if frame := current_frame():
        frame.require_innermost("run a pipeline")
    run_once(add_to_program, owner=tuple(code_of(fn) for stage in options.stages for fn in stage))
    return Op()


def recomputation_checkpoint(tensors: Any, name: str | None = None) -> Any:
    """Returns a nest of arrays unchanged, and marks them to be stored rather than recomputed.

    It has an effect only inside a pipeline stage, and only with
    `RecomputationMode.RecomputeAndBackpropagateInterleaved`.
    """
    return jax.tree.map(lambda array: checkpoint_name(array, CHECKPOINT), as_arrays(tensors))
