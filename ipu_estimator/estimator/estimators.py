"""The estimators for a `model_fn` that is written in JAX."""

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ipu_estimator.checkpoints.state import to_state, to_weights
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.checkpoints.warm_start import WarmStart
from ipu_estimator.checkpoints.warm_start_settings import WarmStartReport
from ipu_estimator.estimator.base import (
    BaseEstimator,
    Request,
    call_type,
    checked_path,
    choose_directory,
)
from ipu_estimator.estimator.engine.call import EstimatorCall
from ipu_estimator.estimator.engine.eager import EagerModel
from ipu_estimator.estimator.engine.inputs import Input
from ipu_estimator.estimator.engine.model import TracedModel, state_for
from ipu_estimator.estimator.export import export_model
from ipu_estimator.estimator.model_fn import JaxModel, JaxPipeline, copy_containers
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_estimator.run_config import IPURunConfig, RunConfig
from ipu_ops import VariableStore
from ipu_ops.contexts import setting
from ipu_ops.extend import Program, Snapshot, current_store, regions
from ipu_ops.files import PathLike

_LARGE_BYTES = 64 << 20
_is_training = contextvars.ContextVar("is_training", default=False)


class IPUEstimator(BaseEstimator):
    """Trains, evaluates and runs the model that `model_fn` describes, on replicated IPUs.

    Args:
        model_fn: Takes `features`, and any of `labels`, `mode`, `params` and `config`, by name. It
            returns an `EstimatorSpec`, `IPUEstimatorSpec` or `IPUPipelineEstimatorSpec` for one
            step on one replica, and is traced in each call, for each shape of batch.
        model_dir: The folder or URL for checkpoints and events. The default is `config.model_dir`
            if that is set, and otherwise a temporary directory.
        config: Required. `RunConfig()` gives one IPU and the defaults.
        params: A dict for `model_fn` and each `input_fn`.
        warm_start_from: A checkpoint, a safetensors file, an Orbax tree, a dict of arrays, or
            `WarmStartSettings`. The weights start from there if `model_dir` has no checkpoint.
        train_batch_size: The batch size of all replicas together. In training,
            `params["batch_size"]` is then the batch size of one replica.
        eval_batch_size: The same, for `evaluate`.
        predict_batch_size: The same, for `predict`.
    """

    _model_type = JaxModel

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None = None,
        config: RunConfig | None = None,
        params: dict[str, Any] | None = None,
        warm_start_from: Any = None,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
    ) -> None:
        if not isinstance(config, RunConfig):
            layout = "ipu_run_config=config" if isinstance(config, IPURunConfig) else ""
            raise ValueError(
                f"`config` must be an `ipu_estimator.RunConfig`, got {type(config).__name__}. "
                f"Pass `config=ipu_estimator.RunConfig({layout})`."
            )
        if not isinstance(params, dict | None):
            raise ValueError(f"`params` must be a dict, got {type(params).__name__}.")
        self._warm_start = None if warm_start_from is None else WarmStart(warm_start_from)
        batch_sizes = {
            ModeKeys.TRAIN: train_batch_size,
            ModeKeys.EVAL: eval_batch_size,
            ModeKeys.PREDICT: predict_batch_size,
        }
        params = copy_containers(dict(params or {}))
        self._model_type(model_fn, config, params, batch_sizes)  # Checks before a folder is made.
        config = config.replace(model_dir=choose_directory(model_dir, config.model_dir))
        super().__init__(config, is_warm_started=self._warm_start is not None)
        self._model = self._model_type(model_fn, config, params, batch_sizes)
        self._idle_store: VariableStore | None = None
        self._input_store = current_store()  # A call from a hook is inside a model's store.

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the `params` dict that was passed to the constructor."""
        return copy_containers(self._model.params)

    @property
    def model_fn(self) -> Callable[..., Any]:
        return self._model.model_fn

    @property
    def warm_start_report(self) -> WarmStartReport | None:
        """What the last warm start matched and missed, or `None` if none has taken place."""
        return self._warm_start.report if self._warm_start else None

    def export_saved_model(
        self,
        export_dir_base: PathLike,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, PathLike] | None = None,
        as_text: bool = False,
        checkpoint_path: PathLike | None = None,
    ) -> str:
        """Writes the model for `load_exported`, and returns its new, timestamp-named folder.

        Args:
            serving_input_receiver_fn: Returns one batch of features, as arrays,
                `jax.ShapeDtypeStruct`s or `ArrayType`s. The export takes any batch size, and any
                size on an axis that an `ArrayType` leaves free.
            assets_extra: Files to copy, by their names under `assets.extra/`.
            as_text: Also write the StableHLO as text.
            checkpoint_path: A checkpoint's prefix, or a directory. The default is the newest.
        """
        weights = self._weights_to_export(self._checkpoint(checked_path(checkpoint_path)))
        with self._system().applied():
            return export_model(
                self._model,
                weights,
                export_dir_base,
                serving_input_receiver_fn,
                assets_extra,
                as_text,
            )

    @contextlib.contextmanager
    def _start(self, request: Request) -> Iterator[EstimatorCall[Any]]:
        make_source = functools.partial(self._model.make_input, request.input_fn, request.mode)
        with contextlib.ExitStack() as stack:
            with self._input_store:
                data = stack.enter_context(self._input(request, make_source))
            model = self._first_trace(request, data)
            state = self._initial_state(model, request.checkpoint)
            self._restore(model, state, reuse=self._idle_store)
            self._idle_store, step = None, _step_of(state)
            if is_large := sum(map(regions.nbytes, model.store.variables.values())) >= _LARGE_BYTES:
                gc.collect()  # An earlier call's variables are in reference cycles.
            if request.mode == ModeKeys.TRAIN:
                stack.enter_context(setting(_is_training, True))
                state = Snapshot()  # Each saved array is released once it is on the device.
                if request.checkpoint:
                    request.checkpoint.variables.clear()
            yield call_type(request.mode)(model, data, self.config, request.hooks, step)
        if request.mode == ModeKeys.TRAIN:
            return
        if is_large and _is_training.get():  # Training goes on, and needs the memory.
            Snapshot().restore(model.store)
            state.restore(model.store)
        else:  # The next call finds its weights on the device.
            self._idle_store = model.store

    def _first_trace(self, request: Request, data: Input) -> TracedModel:
        if not self.config.run_eagerly:
            return self._trace(self._model, data, request.hooks)
        saved = to_weights(request.checkpoint) if request.checkpoint else Snapshot()
        with self._system().applied():
            state = saved if request.mode == ModeKeys.TRAIN else saved.averaged()
            return EagerModel.start(self._model, data, request.hooks, state)

    def _initial_state(self, model: TracedModel, checkpoint: Checkpoint | None) -> Snapshot:
        is_training = model.mode == ModeKeys.TRAIN
        if checkpoint and is_training:
            return model.state_from(to_state(checkpoint)).without_other_averages(model.store)
        if checkpoint:
            return model.state_from(to_weights(checkpoint).averaged())
        if self._warm_start:
            variables, controls = model.store.variables, model.training_controls()
            return self._warm_start.state(variables, is_training=is_training, controls=controls)
        return Snapshot()

    def _weights_to_export(
        self, checkpoint: Checkpoint | None
    ) -> Callable[[Program[Any], VariableStore], Snapshot]:
        if not checkpoint and (warm_start := self._warm_start):
            return lambda _, store: warm_start.state(store.variables)
        return functools.partial(state_for, to_weights(checkpoint or self._newest()).averaged())

    def _first_step(self) -> int:
        return self._warm_start.first_step() if self._warm_start else 0


class IPUPipelineEstimator(IPUEstimator):
    """An `IPUEstimator` whose model is a pipeline.

    Args:
        model_fn: Takes any of `mode`, `params` and `config`, and returns an
            `IPUPipelineEstimatorSpec`. The first stage gets each batch with its labels: a tuple as
            positional arguments, or a dict as keywords.
    """

    _model_type = JaxPipeline

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None = None,
        config: RunConfig | None = None,
        params: dict[str, Any] | None = None,
        warm_start_from: Any = None,
    ) -> None:
        super().__init__(model_fn, model_dir, config, params, warm_start_from)


def _step_of(state: Snapshot) -> int:
    saved = state.variables.get(GLOBAL_STEP)
    return 0 if saved is None else int(saved.array)
