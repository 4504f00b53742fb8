"""The methods that Graphcore adds to a Keras model."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from ipu_estimator.tensorflow.distribute.ipu_strategy import IPUStrategy
from ipu_estimator.tensorflow.keras import assignments
from ipu_estimator.tensorflow.keras.options import Accumulation, ModelOptions
from ipu_ops.extend import PipelineOptions

_ACCUMULATION_HINTS = ("offload_weight_update_variables", "name")
_SHARDS_STATE = "replicated_optimizer_state_sharding"
_PIPELINE_HINTS = ("offload_", "replicated_", "forward_", "backward_", "weight_update_")
_PIPELINE_KEYWORDS = [
    "pipeline_schedule",
    "recomputation_mode",
    "gradient_accumulation_for_captured_grads",
    "name",
    *(f.name for f in dataclasses.fields(PipelineOptions) if f.name.startswith(_PIPELINE_HINTS)),
]


def extends_keras(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, IPUStrategy) and strategy.enable_keras_extensions


def require_ipu(model: tf.keras.Model, user: str) -> None:
    if not extends_keras(model.distribute_strategy):
        raise RuntimeError(
            f"{user} needs a model on an IPU. Make the model inside `with IPUStrategy().scope():`."
        )


def accumulation_settings(
    gradient_accumulation_steps_per_replica: int | None = None,
    gradient_accumulation_reduction_method: Any = "sum",
    use_v2_gradient_accumulation_optimizer: bool = False,
    *,
    experimental_normalize_gradients: bool | None = None,
    gradient_accumulation_steps: int | None = None,
    dtype: Any = None,
    replicated_optimizer_state_sharding: bool = False,
    **hints: Any,
) -> dict[str, Any]:
    """Makes one weight update from the gradients of several steps on each replica.

    Args:
        gradient_accumulation_reduction_method: `"sum"`, `"mean"` or `"running_mean"` over a
            replica's steps. The replicas' results are then summed.
        use_v2_gradient_accumulation_optimizer: Has no effect.
        experimental_normalize_gradients: Averages over both the steps and the replicas.
        gradient_accumulation_steps: The older name of the first argument.
        dtype: The dtype of the accumulated gradients, or a function from a variable to it.
        replicated_optimizer_state_sharding: Divides the optimizer's state among the replicas' JAX
            devices.
        hints: Options of `GradientAccumulationOptimizerV2` that have no effect.
    """
    _check_keywords("set_gradient_accumulation_options", hints, _ACCUMULATION_HINTS)
    count = gradient_accumulation_steps_per_replica
    count = gradient_accumulation_steps if count is None else count
    if count is None:
        return {"accumulation": None}
    method = gradient_accumulation_reduction_method
    flags = bool(experimental_normalize_gradients), bool(replicated_optimizer_state_sharding)
    return {"accumulation": Accumulation(count, method, dtype, *flags)}


def pipelining_settings(
    gradient_accumulation_steps_per_replica: int | None = None,
    device_mapping: Any = None,
    accumulate_outfeed: bool | None = None,
    gradient_accumulation_reduction_method: Any = "sum",
    *,
    experimental_normalize_gradients: bool | None = None,
    gradient_accumulation_steps: int | None = None,
    gradient_accumulation_dtype: Any = None,
    accumulate_outfeed_dtype: Any = None,
    **pipeline: Any,
) -> dict[str, Any]:
    """Sets how a model with pipeline stages runs. See `set_gradient_accumulation_options` too.

    Args:
        device_mapping: The IPU of each stage, within a replica. By default stage i is on IPU i.
        accumulate_outfeed: Has no effect, since metrics always accumulate on the device.
        pipeline: More arguments of `pipelining_ops.pipeline`, such as `pipeline_schedule`.
    """
    _check_keywords("set_pipelining_options", pipeline, _PIPELINE_KEYWORDS)
    (accumulation,) = accumulation_settings(
        gradient_accumulation_steps_per_replica,
        gradient_accumulation_reduction_method,
        experimental_normalize_gradients=experimental_normalize_gradients,
        gradient_accumulation_steps=gradient_accumulation_steps,
        dtype=gradient_accumulation_dtype,
        replicated_optimizer_state_sharding=pipeline.get(_SHARDS_STATE, False),
    ).values()
    pipeline["device_mapping"] = device_mapping
    return {"pipeline_accumulation": accumulation, "pipeline": pipeline}


def _callback_settings(asynchronous: bool = False) -> dict[str, Any]:
    """Calls the batch callbacks after every weight update, by making each one an execution."""
    return {"calls_back_often": bool(asynchronous)}


def _infeed_settings(**hints: Any) -> dict[str, Any]:
    """Has no effect, since the infeed chooses how far to read ahead."""
    _check_keywords("set_infeed_queue_options", hints, ["prefetch_depth", "optimise_latency"])
    return {}


def _outfeed_settings(**hints: Any) -> dict[str, Any]:
    """Has no effect, since the outfeed grows as needed."""
    _check_keywords("set_outfeed_queue_options", hints, ["buffer_depth"])
    return {}


def _replication_settings(replicated_metric_reduction_method: Any = "NONE") -> dict[str, Any]:
    """Accepts `"NONE"` and `"MEAN"`. With both, a metric covers the examples of all replicas."""
    if str(replicated_metric_reduction_method).upper() not in ("NONE", "MEAN"):
        raise NotImplementedError(
            "A metric always has one value for the examples of all replicas, so "
            f"{replicated_metric_reduction_method=} is not supported. Use 'MEAN'."
        )
    return {}


def get_pipeline_stage_assignment(self: tf.keras.Model) -> list[assignments.Assignment]:
    """Returns an assignment for each call of a layer, to change and give back to the model."""
    return ModelOptions.of(self).assignments(self)


def set_pipeline_stage_assignment(self: tf.keras.Model, pipeline_stage_assignment: Any) -> None:
    """Makes the model a pipeline, given an assignment or a stage's number for each call."""
    require_ipu(self, "`set_pipeline_stage_assignment`")
    calls = assignments.declared_assignments(self)
    checked = assignments.with_stages(calls, pipeline_stage_assignment)
    ModelOptions.change(self, stages=assignments.as_numbers(checked))


def reset_pipeline_stage_assignment(self: tf.keras.Model) -> None:
    """Makes the model run without a pipeline, whatever `PipelineStage` scopes it was made in."""
    ModelOptions.change(self, stages=[])


def print_pipeline_stage_assignment_summary(
    self: tf.keras.Model, line_length: int | None = None, print_fn: Callable[..., Any] | None = None
) -> None:
    """Prints a table with the stage of each call of a layer."""
    table = assignments.summary(get_pipeline_stage_assignment(self), line_length or 89)
    for line in (f'Model: "{self.name}"', *table):
        (print_fn or print)(line)


def model_methods() -> dict[str, Callable[..., Any]]:
    """Returns the methods by name."""
    settings: dict[str, Callable[..., dict[str, Any]]] = {
        "set_asynchronous_callbacks": _callback_settings,
        "set_gradient_accumulation_options": accumulation_settings,
        "set_infeed_queue_options": _infeed_settings,
        "set_outfeed_queue_options": _outfeed_settings,
        "set_pipelining_options": pipelining_settings,
        "set_replication_options": _replication_settings,
    }
    for_stages: list[Callable[..., Any]] = [
        get_pipeline_stage_assignment,
        print_pipeline_stage_assignment_summary,
        reset_pipeline_stage_assignment,
        set_pipeline_stage_assignment,
    ]
    setters = {name: _setter(name, changes) for name, changes in settings.items()}
    return setters | {method.__name__: method for method in for_stages}


def _setter(name: str, changes: Callable[..., dict[str, Any]]) -> Callable[..., None]:
    def method(self: tf.keras.Model, *args: Any, **keywords: Any) -> None:
        require_ipu(self, f"`{name}`")
        ModelOptions.change(self, **changes(*args, **keywords))

    method.__name__, method.__doc__ = name, changes.__doc__
    return method


def _check_keywords(method: str, given: Mapping[str, Any], known: Iterable[str]) -> None:
    if unknown := sorted(given.keys() - set(known)):
        raise TypeError(
            f"`{method}` does not take {', '.join(unknown)}. Besides its named arguments, it takes "
            f"{', '.join(sorted(known))}."
        )
