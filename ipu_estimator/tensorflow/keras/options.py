"""The settings that a Keras model has on an IPU."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, Self

import tensorflow as tf

from ipu_estimator.tensorflow.keras.assignments import (
    Assignment,
    as_numbers,
    declared_assignments,
    with_stages,
    without_stages,
)
from ipu_ops import PipelineSchedule, RecomputationMode, arguments
from ipu_ops.extend import PipelineOptions
from ipu_ops.optimizers import GradientAccumulationReductionMethod as Method

_ENUMS: dict[str, type[enum.Enum]] = {
    "pipeline_schedule": PipelineSchedule,
    "recomputation_mode": RecomputationMode,
}


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """How the gradients of several steps make one weight update.

    Attributes:
        count: The number of steps on each replica.
        dtype: The dtype of the sums, a function from a variable to one, or `None` for the default.
        normalizes: Whether to average over the replicas, and over the steps whatever `method` is.
        shards_state: Whether the optimizer's state is divided among the replicas' JAX devices.
    """

    count: int
    method: Method = Method.SUM
    dtype: Any = None
    normalizes: bool = False
    shards_state: bool = False

    def __post_init__(self) -> None:
        arguments.count("gradient_accumulation_steps_per_replica", self.count)
        method = Method.parse(self.method)
        is_changed = self.normalizes and method is Method.SUM
        object.__setattr__(self, "method", Method.MEAN if is_changed else method)
        if self.dtype is not None and (isinstance(self.dtype, type) or not callable(self.dtype)):
            object.__setattr__(self, "dtype", tf.as_dtype(self.dtype).name)


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """All that the `set_*` methods of one model have been given.

    Attributes:
        accumulation: From `set_gradient_accumulation_options`.
        pipeline_accumulation: From `set_pipelining_options`.
        pipeline: The other arguments for `PipelineOptions`.
        stages: The stage of each call, as `as_numbers` gives it. `None` leaves that to the
            `PipelineStage` scopes, and an empty list means that there is no pipeline.
        calls_back_often: Whether an execution is a single weight update.
    """

    accumulation: Accumulation | None = None
    pipeline_accumulation: Accumulation | None = None
    pipeline: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stages: list[Any] | None = None
    calls_back_often: bool = False

    @classmethod
    def of(cls, model: tf.keras.Model) -> Self:
        return vars(model).get("_ipu_options") or cls()

    @classmethod
    def change(cls, model: tf.keras.Model, **changes: Any) -> None:
        """Changes a model's options, and discards what was compiled with the old ones."""
        vars(model)["_ipu_options"] = dataclasses.replace(cls.of(model), **changes)
        model.train_function = model.test_function = model.predict_function = None

    def assignments(self, model: tf.keras.Model) -> list[Assignment]:
        declared = declared_assignments(model)
        if self.stages is None:
            return declared
        return with_stages(declared, self.stages) if self.stages else without_stages(declared)

    def accumulation_for(self, *, is_pipeline: bool) -> Accumulation | None:
        if is_pipeline:
            return self.pipeline_accumulation or self.accumulation
        return self.accumulation or self.pipeline_accumulation

    def pipeline_options(self, stages: int) -> PipelineOptions:
        """Returns the runtime's options. The stages are found by labels, so they are stand-ins."""
        accumulation = self.accumulation_for(is_pipeline=True) or Accumulation(1)
        return PipelineOptions(
            computational_stages=[tuple] * stages,
            gradient_accumulation_count=accumulation.count,
            reduction_method=accumulation.method,
            **self.pipeline,
        )


def saved_options(model: tf.keras.Model) -> dict[str, Any]:
    """Returns the options that affect training, as JSON can hold them. It is empty by default."""
    options, saved = ModelOptions.of(model), dict[str, Any]()
    for name in ("accumulation", "pipeline_accumulation"):
        if given := getattr(options, name):
            dtype = None if callable(given.dtype) else given.dtype
            saved[name] = vars(given) | {"method": given.method.name, "dtype": dtype}
    if mapping := options.pipeline.get("device_mapping"):
        saved["device_mapping"] = list(map(int, mapping))
    given = {name: options.pipeline.get(name) for name in _ENUMS}
    saved |= {name: value.name for name, value in given.items() if value is not None}
    stages = as_numbers(options.assignments(model))
    if any(tf.nest.flatten(stages)) and None not in tf.nest.flatten(stages):
        saved["stages"] = stages
    return saved


def restore_options(model: tf.keras.Model, saved: Mapping[str, Any]) -> None:
    """Gives a model the options that `saved_options` returned."""
    names = {"accumulation", "pipeline_accumulation"} & saved.keys()
    pipeline: dict[str, Any] = {name: _ENUMS[name][saved[name]] for name in _ENUMS.keys() & saved}
    ModelOptions.change(
        model,
        **{name: Accumulation(**saved[name]) for name in names},
        pipeline=pipeline | {"device_mapping": saved.get("device_mapping")},
        stages=saved.get("stages"),
    )
