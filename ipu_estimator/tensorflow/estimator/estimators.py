"""`tf.estimator.Estimator`."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import tensorflow as tf

from ipu_estimator.checkpoints.layout import find_index
from ipu_estimator.estimator.base import choose_directory
from ipu_estimator.hooks.base import checked_hooks
from ipu_estimator.tensorflow.distribute.estimators import Replication, replication_for
from ipu_estimator.tensorflow.estimator.default_hooks import SavingListeners
from ipu_estimator.tensorflow.estimator.engine import Dialect, GraphEstimator
from ipu_estimator.tensorflow.estimator.export import ExportMethods, export_saved_model
from ipu_estimator.tensorflow.estimator.model_graph import GraphBuilder
from ipu_estimator.tensorflow.estimator.reporting import as_tensorflow, report_evaluation
from ipu_estimator.tensorflow.estimator.run_config import (
    RunConfig,
    absolute_directory,
    agreed_directory,
    engine_config,
    whole_steps,
)
from ipu_estimator.tensorflow.estimator.specs import EstimatorSpec
from ipu_estimator.tensorflow.estimator.warm_starts import as_settings, warm_start
from ipu_estimator.tensorflow.graphs.errors import tensorflow_errors
from ipu_ops.files import PathLike, RemotePath, as_path, hide_secrets

_MODEL_ARGUMENTS = ("features", "labels", "mode", "params", "config")
_MOST_STEPS_PER_LOOP = 1000


class Estimator(ExportMethods):
    """`tf.estimator.Estimator`: trains, evaluates and predicts with a TensorFlow `model_fn`."""

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None = None,
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: Any = None,
    ) -> None:
        if not isinstance(config, RunConfig | None):
            raise ValueError(f"`config` must be a `tf.estimator.RunConfig`, got {config!r:.80}.")
        self._check_model_fn(model_fn, params)
        config = config or RunConfig()
        given = agreed_directory(model_dir or None, config.model_dir, "RunConfig")
        self._model_dir = given or choose_directory(None, None)
        session_config = config.session_config or tf.compat.v1.ConfigProto(
            allow_soft_placement=True
        )
        self._config = config.replace(model_dir=self._model_dir, session_config=session_config)
        self._model_fn, self._params = model_fn, copy.deepcopy(params or {})
        self._warm_start_settings = as_settings(warm_start_from)
        self._engine = GraphEstimator(
            GraphBuilder(self._call_input_fn, self._build_model, self._warm_start),
            model_fn,
            self._engine_config(),
            self._dialect(),
            self._replication,
            is_warm_started=warm_start_from is not None,
        )

    @property
    def model_dir(self) -> str:
        return self._model_dir

    @property
    def config(self) -> RunConfig:
        return self._config

    @property
    def params(self) -> Any:
        return copy.deepcopy(self._params)

    @property
    def model_fn(self) -> Callable[..., EstimatorSpec]:
        """The model as a function of `(features, labels, mode, config)`, with its `params`."""

        def public_model_fn(features: Any, labels: Any, mode: str, config: Any) -> EstimatorSpec:
            return self._call_model_fn(features, labels, mode, config)

        return public_model_fn

    def latest_checkpoint(self) -> str | None:
        prefix = self._engine.latest_checkpoint()
        return prefix and self._as_given(prefix)

    def eval_dir(self, name: str | None = None) -> str:
        return self._as_given(self._engine.eval_dir(name))

    def get_variable_names(self) -> list[str]:
        with tensorflow_errors():
            return self._engine.get_variable_names()

    def get_variable_value(self, name: str) -> Any:
        with tensorflow_errors():
            return self._engine.get_variable_value(name.removesuffix(":0"))

    def train(
        self,
        input_fn: Callable[..., Any],
        hooks: Iterable[Any] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[Any] | None = None,
    ) -> Self:
        kind = tf.compat.v1.train.CheckpointSaverListener
        listeners = SavingListeners(checked_hooks("saving_listeners", saving_listeners, kind))
        hooks = [*checked_hooks("hooks", hooks, object), listeners]
        with as_tensorflow():
            self._engine.train(input_fn, hooks, whole_steps(steps), whole_steps(max_steps))
        return self

    def evaluate(
        self,
        input_fn: Callable[..., Any],
        steps: int | None = None,
        hooks: Iterable[Any] | None = None,
        checkpoint_path: PathLike | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        path = _existing_checkpoint(checkpoint_path)
        given: Any = checkpoint_path or self.latest_checkpoint()
        shown_path = given and hide_secrets(os.fsdecode(given))
        with as_tensorflow():
            results = self._engine.evaluate(input_fn, whole_steps(steps), hooks, path, name)
        return report_evaluation(results, self._engine.eval_dir(name), shown_path)

    def predict(
        self,
        input_fn: Callable[..., Any],
        predict_keys: Sequence[str] | None = None,
        hooks: Iterable[Any] | None = None,
        checkpoint_path: PathLike | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        return self._predict(input_fn, predict_keys, hooks, checkpoint_path, yield_single_examples)

    def _predict(
        self, input_fn: Any, keys: Any, hooks: Any, path: Any, *more: Any
    ) -> Iterator[Any]:
        with as_tensorflow():
            yield from self._engine.predict(
                input_fn, keys, hooks, _existing_checkpoint(path), *more
            )

    def _export(
        self, base: Any, receivers: Any, assets: Any, as_text: bool, path: Any, strip: bool = True
    ) -> bytes:
        is_trained, source = path or self.latest_checkpoint(), self._warm_start_settings
        if not (is_trained or source):
            raise ValueError(f"Couldn't find trained model at {self.model_dir}. Train first.")
        # A warm start that selects no variables leaves it to `model_fn` to load them.
        if source and source.vars_to_warm_start != [] and not is_trained:
            path = source.ckpt_to_initialize_from
        with as_tensorflow():
            checkpoint = self._engine.weights(_existing_checkpoint(path))
            return export_saved_model(
                base,
                self._build_model,
                receivers,
                checkpoint,
                self._config.tf_random_seed,
                assets=assets or {},
                as_text=as_text,
                strip_default_attrs=strip,
            )

    def _as_given(self, path: str) -> str:
        """Returns a path in `model_dir`, beginning with `model_dir` as the user wrote it."""
        if isinstance(as_path(path), RemotePath):
            return path
        relative = os.path.relpath(path, self._engine.model_dir)
        return os.path.join(self._model_dir, relative)  # noqa: PTH118 (`Path` would drop "./")

    # The other kinds of estimator override the methods below.

    def _engine_config(self) -> Any:
        config = engine_config(self._config)
        layout = config.ipu_run_config._replace(iterations_per_loop=_MOST_STEPS_PER_LOOP)
        return config.replace(ipu_run_config=layout)

    def _dialect(self) -> Dialect:
        return Dialect(saves_graph_def=self._config.checkpoint_save_graph_def)

    def _replication(self, mode: str) -> Replication:
        return replication_for(self._config, mode)

    def _check_model_fn(self, model_fn: Any, params: Any) -> None:
        if not callable(model_fn):
            raise ValueError(f"`model_fn` must be a function, got {model_fn!r:.80}.")
        names = argument_names(model_fn)
        if "features" not in names:
            raise ValueError(f"`model_fn` must include a `features` argument, but has {names}.")
        if params is not None and "params" not in names:
            raise ValueError("`params` were given, but `model_fn` has no `params` argument.")
        if unknown := [name for name in names if name not in (*_MODEL_ARGUMENTS, "self")]:
            raise ValueError(
                f"`model_fn` has the unknown arguments {unknown}. It may have "
                f"{', '.join(_MODEL_ARGUMENTS)}. Pass other values in `params`."
            )

    def _params_for(self, mode: str) -> Any:
        return self.params

    def _call_input_fn(self, input_fn: Callable[..., Any], mode: str) -> Any:
        return call_by_name(input_fn, mode=mode, params=self._params_for(mode), config=self.config)

    def _call_model_fn(self, features: Any, labels: Any, mode: str, config: Any) -> Any:
        if labels is not None and "labels" not in argument_names(self._model_fn):
            raise ValueError("`input_fn` gives labels, but `model_fn` has no `labels` argument.")
        context = {"mode": mode, "params": self._params_for(mode), "config": config}
        return call_by_name(self._model_fn, features=features, labels=labels, **context)

    def _build_model(self, features: Any, labels: Any, mode: str) -> EstimatorSpec:
        spec = self._call_model_fn(features, labels, mode, self.config)
        if not isinstance(spec, EstimatorSpec):
            raise ValueError(f"`model_fn` must return an EstimatorSpec, got {spec!r:.80}.")
        return spec

    def _warm_start(self) -> None:
        if self._warm_start_settings:
            warm_start(self._warm_start_settings)


def argument_names(fn: Callable[..., Any]) -> list[str]:
    """Returns the names of the parameters of `fn` that no `functools.partial` has filled in."""
    bound, parameters = getattr(fn, "keywords", {}), inspect.signature(fn).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [parameter.name for parameter in named if parameter.name not in bound]


def call_by_name(fn: Callable[..., Any], /, **offered: Any) -> Any:
    """Calls `fn` with those of the `offered` arguments that it has parameters for."""
    return fn(**{name: offered[name] for name in argument_names(fn) if name in offered})


def call_logit_fn(logit_fn: Any, features: Any, mode: str, params: Any, config: Any) -> Any:
    """Calls `logit_fn` with the arguments that it has. It returns a tensor or a dict of them."""
    logits = call_by_name(logit_fn, features=features, mode=mode, params=params, config=config)
    named = logits if isinstance(logits, dict) else {"": logits}
    if not all(isinstance(name, str) and tf.is_tensor(x) for name, x in named.items()):
        raise ValueError(f"`logit_fn` must return a Tensor or a dict of them, got {logits!r:.80}.")
    return logits


def _existing_checkpoint(path: Any) -> str | None:
    if not path:
        return None
    absolute = absolute_directory("checkpoint_path", path)
    if not (find_index(absolute).exists() or as_path(absolute).is_dir()):
        raise ValueError(
            f"{absolute} is not a valid checkpoint. Give a prefix such as `latest_checkpoint()` "
            "returns, without `.index` or `.meta`."
        )
    return absolute
