"""The spec of a model that runs as a pipeline."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ipu_estimator.estimator.specs import ModeKeys, Spec
from ipu_ops.extend import PipelineOptions
from ipu_ops.optimizers import GradientAccumulationReductionMethod

_SET_BY_THE_ESTIMATOR = ("accumulate_outfeed", "infeed_queue", "repeat_count")
_FOR_TRAINING = ("optimizer_function", "outfeed_loss", "outfeed_mask")


class IPUPipelineEstimatorSpec(Spec):
    """What a `model_fn` returns to run as a pipeline of stages.

    The first stage takes the `inputs` keyword argument, if given, and then one batch of the data. A
    step is one micro-batch, so `iterations_per_loop` must be a multiple of
    `gradient_accumulation_count` in training. In PREDICT, the last stage returns one array or a
    dict.

    Args:
        eval_metrics_fn: For EVAL. After each loop it gets the last stage's outputs on the host, as
            `[steps, replicas, ...]`, or `[steps, ...]` if there is one replica. It returns a dict
            of metrics, and under `"loss"` an array whose elements are averaged.
        optimizer_function: For TRAIN. Takes the last stage's outputs, and returns an
            `OptimizerFunctionOutput`.
        loss_accumulator_dtype: Has no effect. The logged loss is averaged in float64.
        **pipeline_op_kwargs: Other arguments of `ipu_ops.pipeline`.
    """

    def __init__(
        self,
        mode: str,
        computational_stages: Sequence[Any],
        gradient_accumulation_count: int | None = None,
        eval_metrics_fn: Callable[..., Mapping[str, Any]] | None = None,
        optimizer_function: Callable[..., Any] | None = None,
        device_mapping: Sequence[Any] | None = None,
        loss_accumulator_dtype: Any = None,
        training_hooks: Any = None,
        evaluation_hooks: Any = None,
        prediction_hooks: Any = None,
        reduction_method: Any = GradientAccumulationReductionMethod.SUM,
        **pipeline_op_kwargs: Any,
    ) -> None:
        if gradient_accumulation_count is None:
            gradient_accumulation_count = pipeline_op_kwargs.pop("pipeline_depth", None)
        self.mode = mode
        self.computational_stages = computational_stages
        self.gradient_accumulation_count = gradient_accumulation_count
        self.eval_metrics_fn = eval_metrics_fn
        self.optimizer_function = optimizer_function
        self.device_mapping = device_mapping
        self.loss_accumulator_dtype = loss_accumulator_dtype
        self.training_hooks = training_hooks
        self.evaluation_hooks = evaluation_hooks
        self.prediction_hooks = prediction_hooks
        self.reduction_method = reduction_method
        self.pipeline_op_kwargs = pipeline_op_kwargs
        self.__post_init__()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("computational_stages", "gradient_accumulation_count")
        if self.mode != ModeKeys.PREDICT:
            self._require(
                "optimizer_function" if self.mode == ModeKeys.TRAIN else "eval_metrics_fn"
            )
        if self.mode == ModeKeys.EVAL and not callable(self.eval_metrics_fn):
            raise TypeError(
                f"`eval_metrics_fn` must be a function, got {type(self.eval_metrics_fn).__name__}."
            )
        if self.loss_accumulator_dtype is not None:
            np.dtype(self.loss_accumulator_dtype)  # Raises unless it is one.
        known = {field.name for field in dataclasses.fields(PipelineOptions)}
        for name in self.pipeline_op_kwargs:
            if name in _SET_BY_THE_ESTIMATOR:
                raise ValueError(
                    f"The estimator decides `{name}` itself. Leave it out of the spec."
                )
            if name not in known:
                raise TypeError(f"`{name}` is an argument of neither the spec nor `pipeline`.")

    def _replace(self, **changes: Any) -> Self:
        fields = dict(vars(self))
        return type(self)(**fields.pop("pipeline_op_kwargs") | fields | changes)

    def _options(self, num_shards: int) -> PipelineOptions:
        self._check_shards(num_shards)
        arguments: dict[str, Any] = {"optimizer_function": self.optimizer_function}
        arguments |= self.pipeline_op_kwargs
        if self.mode != ModeKeys.TRAIN:
            arguments = {name: x for name, x in arguments.items() if name not in _FOR_TRAINING}
        options = PipelineOptions(
            computational_stages=self.computational_stages,
            gradient_accumulation_count=self.gradient_accumulation_count,
            device_mapping=self.device_mapping,
            reduction_method=self.reduction_method,
            **arguments,
        )
        if not isinstance(options.window, int):
            raise ValueError("In an estimator, `gradient_accumulation_count` must be a Python int.")
        return options

    def _check_shards(self, num_shards: int) -> None:
        mapping = self.device_mapping
        if not isinstance(self.computational_stages if mapping is None else mapping, list | tuple):
            return  # `PipelineOptions` says what is wrong.
        if mapping is None:
            is_serial = self.pipeline_op_kwargs.get("batch_serialization_iterations", 1) != 1
            used = 1 if is_serial else len(self.computational_stages)
        else:
            used = len({shard for entry in mapping for shard in np.ravel(entry).tolist()})
        if not num_shards / 2 < used <= num_shards:
            raise ValueError(
                f"The pipeline uses {used} shards, but `num_shards` is {num_shards}. It must use "
                "more than half of them, and no more than all."
            )


def needs_element(options: PipelineOptions) -> bool:
    """Returns whether the first stage has required arguments that `inputs` does not fill."""
    signature, inputs = inspect.signature(options.stages[0][0]), options.inputs
    if type(inputs) not in (list, tuple):
        inputs = [] if inputs is None else [inputs]
    try:
        signature.bind(*inputs)
    except TypeError:
        return True
    # `*args` and `**kwargs` would otherwise get nothing at all.
    return not inputs and any(p.default is p.empty for p in signature.parameters.values())
