"""Calls a user's `model_fn` and `input_fn`, and converts the returned spec to a `StepResult`."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_estimator.estimator.engine.protocol import StepResult
from ipu_estimator.estimator.hook_values import hook_values
from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec, needs_element
from ipu_estimator.estimator.specs import ModeKeys, Spec, StepSpec
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.run_config import RunConfig
from ipu_ops import IPUInfeedQueue, automatic_sharding
from ipu_ops.arrays import as_array, as_arrays
from ipu_ops.callables import check_takes
from ipu_ops.export import Signature, flat_dict
from ipu_ops.extend import PipelineOptions, StepContext
from ipu_ops.strings import is_strings

_CONTEXT = ("mode", "params", "config")
BATCH_SIZE_ARGUMENTS = {
    ModeKeys.TRAIN: "train_batch_size",
    ModeKeys.EVAL: "eval_batch_size",
    ModeKeys.PREDICT: "predict_batch_size",
}
_NO_LABELS = (
    "`labels` is None here. It is given only in training and evaluation, and only if each element "
    "of the data is a tuple (features, labels)."
)


@dataclasses.dataclass(frozen=True)
class JaxModel:
    """Implements `StepModel` for a user's `model_fn`, and holds the arguments to pass to it.

    Attributes:
        batch_sizes: For each mode, the batch size of all replicas together, or `None` if unset.
    """

    model_fn: Callable[..., Any]
    config: RunConfig
    params: dict[str, Any]
    batch_sizes: Mapping[str, int | None]

    def __post_init__(self) -> None:
        if "input_fn" in self.params:
            raise ValueError("`params` must not hold the reserved key 'input_fn'. Rename it.")
        wanted = self._model_arguments()
        if self.params and "params" not in wanted:
            raise ValueError("`params` were given, but `model_fn` has no `params` argument.")
        replicas = self.config.ipu_run_config.num_replicas
        for mode, size in self.batch_sizes.items():
            if size is not None:
                check_batch_size(BATCH_SIZE_ARGUMENTS[mode], size, replicas, self.params)

    def make_input(self, input_fn: Callable[..., Any], mode: str) -> Any:
        """Calls `input_fn`, and checks that it returns an iterable of batches."""
        wanted = _arguments_of(input_fn, "input_fn", _CONTEXT, others_may_default=True)
        if self.batch_sizes.get(mode) is not None and "params" not in wanted:
            raise ValueError(
                f"`{BATCH_SIZE_ARGUMENTS[mode]}` is set, so `input_fn` must take `params` and "
                "batch by `params['batch_size']`."
            )
        source = input_fn(**self._context(mode, wanted))
        is_indexable = hasattr(source, "__getitem__")
        is_iterable = is_indexable or isinstance(source, Iterable | IPUInfeedQueue)
        if not is_iterable or isinstance(source, str | bytes | Mapping) or _is_one_batch(source):
            raise ValueError(
                "`input_fn` must return a Dataset, an IPUInfeedQueue or another iterable of "
                f"batches, but returned a {type(source).__name__}. For arrays, use "
                "`Dataset.from_tensor_slices(arrays).batch(size)`."
            )
        return source

    def step(
        self, element: Any, mode: str, context: StepContext, hooks: Sequence[SessionRunHook]
    ) -> StepResult:
        spec = self._make_spec(element, mode)
        if isinstance(spec, IPUPipelineEstimatorSpec):
            result = _result_of_pipeline(spec, context, self._run_stages(spec, element, context))
        else:
            assert isinstance(spec, StepSpec)
            result = _result_of_step(spec)
            if self.config.ipu_run_config.autosharding:
                self._shard(spec, element)
        own_hooks = spec._hooks()
        fetches = hook_values([*own_hooks, *hooks], context)

        def fetch_name(item: Any) -> str | None:
            return next((name for name, value in fetches.items() if value is item), None)

        return dataclasses.replace(result, hooks=own_hooks, fetches=fetches, fetch_name=fetch_name)

    def serve(self, features: Any, context: StepContext) -> Any:
        spec = self._make_spec(features, ModeKeys.PREDICT)
        if isinstance(spec, IPUPipelineEstimatorSpec):
            return _checked_predictions(only_output(self._run_stages(spec, features, context)))
        assert isinstance(spec, StepSpec)
        if isinstance(features, tuple) and len(features) == 2 and features[1] is not None:
            raise ValueError(
                "`serving_input_receiver_fn` returned (features, labels). Return the features "
                "alone, or (features, None) if they are a tuple themselves."
            )
        outputs = getattr(spec, "export_outputs", None)
        if outputs is None:
            return _checked_predictions(spec.predictions)
        return _exported_outputs(outputs)

    def _make_spec(self, element: Any, mode: str) -> Spec:
        spec = self._call_model(element, mode)
        if spec.mode != mode:
            raise ValueError(f"`model_fn` was called for {mode!r} but returned {spec.mode!r}.")
        return spec

    def _run_stages(
        self, spec: IPUPipelineEstimatorSpec, element: Any, context: StepContext
    ) -> Any:
        options = spec._options(self.config.ipu_run_config.num_shards)
        fed = (element,) if self._feeds_first_stage(options) else ()
        return context.pipeline(options).run_stages(fed)

    def _feeds_first_stage(self, options: PipelineOptions) -> bool:
        """Returns false if `model_fn` has already passed the data to the stages as `inputs`."""
        return needs_element(options)

    def _shard(self, spec: StepSpec, element: Any) -> None:
        result = spec.predictions if spec.mode == ModeKeys.PREDICT else spec.loss
        data = jax.tree.leaves(element)
        computed = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.core.Tracer)]
        automatic_sharding(
            self.config.ipu_run_config.num_shards,
            data,
            computed or data,  # Constant results leave nothing to cut.
            frozen_inference=spec.mode != ModeKeys.TRAIN,
        )

    def _call_model(self, element: Any, mode: str) -> Spec:
        wanted = self._model_arguments()
        if isinstance(element, tuple) and len(element) == 1:  # As PyTorch gives features alone.
            element = (*element, None)
        if isinstance(element, tuple) and len(element) != 2:
            raise ValueError(
                f"An element of the data must be (features, labels), or features alone, but it is "
                f"a tuple of {len(element)}. Put several inputs in a dict."
            )
        features, labels = element if isinstance(element, tuple) else (element, None)
        labels = None if mode == ModeKeys.PREDICT else labels
        if labels is not None and "labels" not in wanted:
            raise ValueError("The data has labels, but `model_fn` has no `labels` argument.")
        data = {"features": features} | ({"labels": labels} if "labels" in wanted else {})
        try:
            spec = self.model_fn(**data, **self._context(mode, wanted))
        except Exception as error:
            if labels is None and "labels" in wanted and "None" in str(error):
                error.add_note(_NO_LABELS)
            raise
        if not isinstance(spec, Spec):
            raise ValueError(
                "`model_fn` must return an EstimatorSpec or an IPUEstimatorSpec, or for a pipeline "
                f"an IPUPipelineEstimatorSpec, but returned {type(spec).__name__}."
            )
        return spec

    def _model_arguments(self) -> Collection[str]:
        wanted = _arguments_of(self.model_fn, "model_fn", ("features", "labels", *_CONTEXT))
        if "features" not in wanted:
            raise ValueError(f"`model_fn` must have a `features` argument, but has {wanted}.")
        return wanted

    def _context(self, mode: str, wanted: Collection[str]) -> dict[str, Any]:
        params = copy_containers(self.params)
        if (size := self.batch_sizes.get(mode)) is not None:
            params["batch_size"] = size // self.config.ipu_run_config.num_replicas
        context = {"mode": mode, "params": params, "config": self.config}
        return {name: value for name, value in context.items() if name in wanted}


class JaxPipeline(JaxModel):
    """A `model_fn` that takes no features or labels, and returns pipeline stages."""

    def _feeds_first_stage(self, options: PipelineOptions) -> bool:
        return True

    def _call_model(self, element: Any, mode: str) -> Spec:
        spec = self.model_fn(**self._context(mode, self._model_arguments()))
        if not isinstance(spec, IPUPipelineEstimatorSpec):
            raise TypeError(
                f"`model_fn` must return an IPUPipelineEstimatorSpec, got {type(spec).__name__}."
            )
        return spec

    def _model_arguments(self) -> Collection[str]:
        return check_pipeline_arguments(self.model_fn)


def check_pipeline_arguments(model_fn: Any) -> list[str]:
    """Returns the names of a pipeline's `model_fn`'s arguments, and raises for any other."""
    names = inspect.signature(model_fn).parameters if callable(model_fn) else ()
    if "features" in names or "labels" in names:
        raise ValueError(
            "A pipeline's `model_fn` must not have `features` or `labels`. They are the "
            "arguments of its first stage."
        )
    return _arguments_of(model_fn, "model_fn", _CONTEXT)


def check_batch_size(argument: str, size: int, replicas: int, params: Mapping[str, Any]) -> None:
    """Raises unless the batch size of all replicas, `size`, can set `params["batch_size"]`."""
    if not hasattr(size, "__index__"):
        raise TypeError(f"`{argument}` must be an integer, got {size!r}.")
    if size < 1 or size % replicas:
        raise ValueError(
            f"`{argument}` is {size}, but it must be a positive multiple of "
            f"num_replicas={replicas}."
        )
    if "batch_size" in params:
        raise ValueError(
            f"`{argument}`={size} sets `params['batch_size']` for num_replicas={replicas}, but "
            "`params` already has that key. Give one or the other."
        )


def _arguments_of(
    fn: Callable[..., Any], name: str, known: Collection[str], *, others_may_default: bool = False
) -> list[str]:
    """Returns the names of `fn`'s parameters that are in `known`. Raises for an unknown one."""
    if not callable(fn):
        raise ValueError(f"`{name}` must be a function, got {type(fn).__name__}.")
    bound = getattr(fn, "keywords", {})  # Those that `functools.partial` has filled in.
    parameters = [
        parameter
        for parameter in inspect.signature(fn).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in bound
    ]
    for parameter in parameters:
        is_optional = others_may_default and parameter.default is not parameter.empty
        if parameter.name not in known and not is_optional:
            raise ValueError(
                f"`{name}` has the unknown argument `{parameter.name}`. It may have "
                f"{', '.join(known)}. Pass other values in `params`."
            )
    return [parameter.name for parameter in parameters if parameter.name in known]


def copy_containers(nest: Any) -> Any:
    """Copies nested dicts and lists. Their other contents, such as arrays, are shared."""
    if type(nest) is dict:
        return {key: copy_containers(value) for key, value in nest.items()}
    return list(map(copy_containers, nest)) if type(nest) is list else nest


def _is_one_batch(source: Any) -> bool:
    parts = source if isinstance(source, tuple) else (source,)
    return any(hasattr(part, "shape") or isinstance(part, Mapping) for part in parts)


def _result_of_step(spec: StepSpec) -> StepResult:
    if spec.mode == ModeKeys.PREDICT:
        return StepResult(predictions=_checked_predictions(spec.predictions))
    is_training = spec.mode == ModeKeys.TRAIN
    field = "host_call" if is_training else "eval_metrics"
    fn, arrays = getattr(spec, field) or (None, ())
    return StepResult(
        loss=as_array(spec.loss, np.float32).reshape(()),
        metrics={} if is_training else dict(spec.eval_metric_ops or {}),
        host_fn=fn,
        host_args=() if fn is None else _host_args(fn, f"The `{field}` function", arrays),
    )


def _result_of_pipeline(
    spec: IPUPipelineEstimatorSpec, context: StepContext, outputs: Any
) -> StepResult:
    """Returns a pipeline step's result from its last stage's `outputs`, and trains if in TRAIN."""
    batch, loss = context.micro_batch, None
    assert batch is not None
    if spec.mode == ModeKeys.TRAIN:
        loss = batch.optimize(outputs)
        result = StepResult(loss=jnp.mean(as_array(loss, np.float32)))
    elif not outputs:
        raise ValueError(f"In mode {spec.mode!r} the last stage must return its results.")
    elif spec.mode == ModeKeys.EVAL:
        fn, what = spec.eval_metrics_fn, "`eval_metrics_fn`, which follows the last stage,"
        result = StepResult(host_fn=fn, host_args=_host_args(fn, what, outputs))
    else:
        result = StepResult(predictions=_checked_predictions(only_output(outputs)))
    if batch.options.outfeed_queue is not None:
        batch.enqueue(outputs, loss)
    return result


def _checked_predictions(predictions: Any) -> Any:
    arrays = as_arrays(dict(predictions) if isinstance(predictions, Mapping) else predictions)
    if any(map(is_strings, jax.tree.leaves(arrays, is_leaf=is_strings))):
        raise ValueError(
            "`predictions` cannot hold strings, since a device has only their fingerprints. "
            "Predictions come in the order of the data, so `zip` them with its strings."
        )
    parts = list(arrays.values()) if isinstance(arrays, dict) else [arrays]
    if not parts or not jax.tree_util.all_leaves(parts):
        raise ValueError(
            "`predictions` must be an array or a non-empty dict of arrays, got "
            f"{jax.tree.structure(arrays)}."
        )
    return arrays


def only_output(outputs: Any) -> Any:
    """Returns the last pipeline stage's `outputs` if they are a dict, or else their only array."""
    if isinstance(outputs, dict):
        return outputs
    if len(outputs) != 1:
        raise ValueError(
            f"In prediction the last stage must return one array or a dict, got {len(outputs)} "
            "outputs."
        )
    return outputs[0]


def _exported_outputs(outputs: Any) -> Any:
    """Returns `export_outputs` as an array or a flat dict, unwrapping a dict of one signature."""
    signature = "serving_default"
    if isinstance(outputs, dict) and len(outputs) == 1:
        ((signature, only),) = outputs.items()
        outputs = only if signature == "serving_default" or isinstance(only, dict) else outputs
    try:
        flat = flat_dict(outputs) if isinstance(outputs, dict) else outputs
        return Signature(_checked_predictions(flat), str(signature))
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`export_outputs` must be an array, a dict of arrays, or a dict of such dicts, got "
            f"{outputs!r:.200}."
        ) from error


def _host_args(fn: Any, what: str, arrays: Any) -> tuple[Any, ...] | dict[str, Any]:
    """Returns `arrays` as arguments for `fn`. Raises during tracing if `fn` cannot take them."""
    if isinstance(arrays, dict):
        check_takes(fn, what, (), arrays, f"the keywords {list(arrays)}")
        return arrays
    check_takes(fn, what, arrays, {}, f"{len(arrays)} arrays")
    return tuple(map(as_arrays, arrays))
