"""Calls a JAX `model_fn` and `input_fn`, passing each the arguments that it names."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax

from ipu_estimator.estimator.engine.protocol import StepResult
from ipu_estimator.estimator.hook_values import hook_values
from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec, needs_element
from ipu_estimator.estimator.specs import ModeKeys, Spec, StepSpec
from ipu_estimator.estimator.step_results import (
    checked_predictions,
    exported_outputs,
    only_output,
    result_of_pipeline,
    result_of_step,
)
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.run_config import RunConfig
from ipu_ops import IPUInfeedQueue, automatic_sharding
from ipu_ops.extend import PipelineOptions, StepContext

CONTEXT = ("mode", "params", "config")
_BATCH_SIZE_ARGUMENTS = {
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
        for mode, size in self.batch_sizes.items():
            if size is not None:
                self._check_batch_size(_BATCH_SIZE_ARGUMENTS[mode], size)

    def make_input(self, input_fn: Callable[..., Any], mode: str) -> Any:
        """Calls `input_fn`, and checks that it returns an iterable of batches."""
        wanted = arguments_of(input_fn, "input_fn", CONTEXT, others_may_default=True)
        if self.batch_sizes.get(mode) is not None and "params" not in wanted:
            raise ValueError(
                f"`{_BATCH_SIZE_ARGUMENTS[mode]}` is set, so `input_fn` must take `params` and "
                "batch by `params['batch_size']`."
            )
        source = input_fn(**self._context(mode, wanted))
        is_iterable = isinstance(source, Iterable | IPUInfeedQueue) or hasattr(
            source, "__getitem__"
        )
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
            result = result_of_pipeline(spec, context, self._run_stages(spec, element, context))
        else:
            assert isinstance(spec, StepSpec)
            result = result_of_step(spec)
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
            return checked_predictions(only_output(self._run_stages(spec, features, context)))
        assert isinstance(spec, StepSpec)
        if isinstance(features, tuple) and len(features) == 2 and features[1] is not None:
            raise ValueError(
                "`serving_input_receiver_fn` returned (features, labels). Return the features "
                "alone, or (features, None) if they are a tuple themselves."
            )
        outputs = getattr(spec, "export_outputs", None)
        return (
            checked_predictions(spec.predictions) if outputs is None else exported_outputs(outputs)
        )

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
        wanted = arguments_of(self.model_fn, "model_fn", ("features", "labels", *CONTEXT))
        if "features" not in wanted:
            raise ValueError(f"`model_fn` must have a `features` argument, but has {wanted}.")
        return wanted

    def _context(self, mode: str, wanted: Collection[str]) -> dict[str, Any]:
        params = copy_containers(self.params)
        if (size := self.batch_sizes.get(mode)) is not None:
            params["batch_size"] = size // self.config.ipu_run_config.num_replicas
        context = {"mode": mode, "params": params, "config": self.config}
        return {name: value for name, value in context.items() if name in wanted}

    def _check_batch_size(self, argument: str, size: int) -> None:
        replicas = self.config.ipu_run_config.num_replicas
        if not hasattr(size, "__index__"):
            raise TypeError(f"`{argument}` must be an integer, got {size!r}.")
        if size < 1 or size % replicas:
            raise ValueError(
                f"`{argument}` is {size}, but it must be a positive multiple of "
                f"num_replicas={replicas}."
            )
        if "batch_size" in self.params:
            raise ValueError(
                f"`{argument}`={size} sets `params['batch_size']` for num_replicas={replicas}, but "
                "`params` already has that key. Give one or the other."
            )


def arguments_of(
    fn: Callable[..., Any], name: str, known: Collection[str], *, others_may_default: bool = False
) -> list[str]:
    """Returns the `known` arguments that `fn` takes, and raises if it takes any other."""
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
    """Returns whether `input_fn`'s result is a single batch of arrays, and not an iterable."""
    parts = source if isinstance(source, tuple) else (source,)
    return any(hasattr(part, "shape") or isinstance(part, Mapping) for part in parts)
