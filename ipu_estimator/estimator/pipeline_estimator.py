"""The estimator whose `model_fn` returns pipeline stages and never sees the data."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from ipu_estimator.checkpoints.warm_start import WarmStartSettings
from ipu_estimator.estimator.estimators import IPUEstimator
from ipu_estimator.estimator.model_fn import CONTEXT, JaxModel, arguments_of
from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec
from ipu_estimator.estimator.specs import Spec
from ipu_estimator.run_config import RunConfig
from ipu_ops.extend import PipelineOptions
from ipu_ops.files import PathLike


class _JaxPipeline(JaxModel):
    """A `model_fn` that does not see the data."""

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
        names = inspect.signature(self.model_fn).parameters if callable(self.model_fn) else ()
        if "features" in names or "labels" in names:
            raise ValueError(
                "A pipeline's `model_fn` must not have `features` or `labels`. They are the "
                "arguments of its first stage."
            )
        return arguments_of(self.model_fn, "model_fn", CONTEXT)


class IPUPipelineEstimator(IPUEstimator):
    """An `IPUEstimator` whose model is a pipeline.

    Args:
        model_fn: Takes any of `mode`, `params` and `config`, and returns an
            `IPUPipelineEstimatorSpec`. The first stage gets each batch with its labels: a tuple as
            positional arguments, or a dict as keywords.
    """

    _model_type = _JaxPipeline

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None = None,
        config: RunConfig | None = None,
        params: dict[str, Any] | None = None,
        warm_start_from: WarmStartSettings | PathLike | None = None,
    ) -> None:
        super().__init__(model_fn, model_dir, config, params, warm_start_from)
