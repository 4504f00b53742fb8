"""The estimator classes, which train, evaluate, predict with and export a `model_fn`."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import secrets
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from ipu_estimator.checkpoints.directory import (
    latest_checkpoint,
    read_at,
    read_newest,
    read_newest_together,
)
from ipu_estimator.checkpoints.locks import training_lock
from ipu_estimator.checkpoints.names import checkpoint_name
from ipu_estimator.checkpoints.state import to_state, to_weights
from ipu_estimator.checkpoints.storage import Checkpoint, checkpoint_stamp, read_checkpoint
from ipu_estimator.checkpoints.warm_start import WarmStart, WarmStartSettings
from ipu_estimator.estimator.engine import evaluation, inference
from ipu_estimator.estimator.engine.call import EstimatorCall
from ipu_estimator.estimator.engine.inference import InferenceCall
from ipu_estimator.estimator.engine.inputs import Input
from ipu_estimator.estimator.engine.model import TracedModel
from ipu_estimator.estimator.engine.reporting import reporting, timing
from ipu_estimator.estimator.engine.training import TrainingCall
from ipu_estimator.estimator.export import export_model
from ipu_estimator.estimator.model_fn import JaxModel, JaxPipeline, copy_containers
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_estimator.hooks import CheckpointSaverListener, SessionRunHook
from ipu_estimator.hooks.base import checked_hooks
from ipu_estimator.run_config import IPURunConfig, RunConfig, check_ipu_count
from ipu_estimator.summaries.events import event_writer
from ipu_estimator.summaries.history import History, eval_directory, rewind_histories, scalars_of
from ipu_ops import VariableStore, arguments, errors
from ipu_ops.extend import Snapshot, Stored, System, current_store, hosts
from ipu_ops.files import PathLike, local_path
from ipu_ops.profiling.measuring import Part, Stopwatch, timed

S = TypeVar("S", bound=EstimatorCall[Any])

_logger = logging.getLogger("ipu_estimator")


class IPUEstimator:
    """Trains, evaluates and runs the model that `model_fn` describes, on replicated IPUs.

    Args:
        model_fn: Takes `features`, and any of `labels`, `mode`, `params` and `config`, by name. It
            returns an `EstimatorSpec`, `IPUEstimatorSpec` or `IPUPipelineEstimatorSpec` for one
            step on one replica, and is traced in each call, for each shape of batch.
        model_dir: The directory for checkpoints and event files. The default is `config.model_dir`
            if that is set, and otherwise a temporary directory.
        config: Required. `RunConfig()` gives one IPU and the defaults.
        params: A dict for `model_fn` and each `input_fn`.
        warm_start_from: A checkpoint's prefix, a directory or `WarmStartSettings`. The weights
            start from there if `model_dir` has no checkpoint.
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
        warm_start_from: WarmStartSettings | PathLike | None = None,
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
        self._model_dir = _choose_directory(model_dir, config.model_dir)
        config = config.replace(model_dir=self._model_dir)
        self._model = self._model_type(model_fn, config, params, batch_sizes)
        self._idle_stores: dict[str, VariableStore] = {}
        self._read = _caching_reader()
        self._input_store = current_store()  # A call from a hook is inside a model's store.
        self._unsaved_step = 0

    @property
    def model_dir(self) -> str:
        return self._model_dir

    @property
    def config(self) -> RunConfig:
        return self._model.config

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the `params` dict that was passed to the constructor."""
        return copy_containers(self._model.params)

    @property
    def model_fn(self) -> Callable[..., Any]:
        return self._model.model_fn

    def latest_checkpoint(self) -> str | None:
        """Returns the path prefix of the newest checkpoint in `model_dir`, or `None` if none."""
        return latest_checkpoint(self.model_dir)

    def eval_dir(self, name: str | None = None) -> str:
        """Returns the folder to which the evaluation called `name` writes its events."""
        return str(eval_directory(self.model_dir, name))

    def get_variable_names(self) -> list[str]:
        """Lists the newest checkpoint's variables, including optimizer state and `global_step`."""
        return sorted(self._newest().variables)

    def get_variable_value(self, name: str) -> Any:
        """Returns a variable's value in the newest checkpoint.

        If the replicas have different values of a float variable, the result is their mean.
        """
        variables = to_weights(self._newest()).variables
        if name not in variables:
            message = f"The checkpoint has no variable {name!r}. It has {sorted(variables)}."
            raise errors.NotFoundError(message)
        return np.array(variables[name].array)[()]

    def train(
        self,
        input_fn: Callable[..., Any],
        hooks: Iterable[SessionRunHook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[CheckpointSaverListener] | None = None,
    ) -> Self:
        """Trains the model, starting from the newest checkpoint if there is one.

        Args:
            input_fn: Takes any of `mode`, `params` and `config`. It returns a `Dataset`, an
                `IPUInfeedQueue` or any iterable, whose element is one replica's batch:
                `(features, labels)`, or features alone.
            steps: How many more steps to run.
            max_steps: The global step to stop at. Training stops earlier if the data runs out.
        """
        if steps is not None and max_steps is not None:
            raise ValueError(f"Give `steps` or `max_steps`, not both. Got {steps} and {max_steps}.")
        steps, max_steps = checked_steps("steps", steps), checked_steps("max_steps", max_steps)
        hooks = checked_hooks("hooks", hooks)
        listeners = checked_hooks("saving_listeners", saving_listeners, CheckpointSaverListener)
        alone = training_lock(self.model_dir) if hosts.is_chief() else contextlib.nullcontext()
        with alone, Stopwatch().running() as watch:
            checkpoint = self._checkpoint(None)
            step = checkpoint.step if checkpoint else self._first_step()
            if max_steps is not None and (steps := max_steps - step) <= 0:
                _logger.warning(
                    "Nothing is trained: the global step in %s is %d, and `max_steps` is %d. To "
                    "train on, raise `max_steps` or pass `steps`.",
                    self.model_dir,
                    step,
                    max_steps,
                )
                return self
            resume = self.config.resume_input
            state = to_state(checkpoint) if checkpoint else None
            place = _place(checkpoint, resume)
            data = self._input(input_fn, ModeKeys.TRAIN, steps, step)
            with self._call(TrainingCall, data, hooks, watch, state, place) as call:
                call.session.restored = checkpoint
                if hosts.is_chief():
                    rewind_histories(self.model_dir, checkpoint.step if checkpoint else None)
                call.train(steps, listeners, may_restart=bool(resume))
                is_saved = call.session.savers or not call.session.steps_run
                self._unsaved_step = 0 if is_saved else call.session.step
        return self

    def evaluate(
        self,
        input_fn: Callable[..., Any],
        steps: int | None = None,
        hooks: Iterable[SessionRunHook] | None = None,
        checkpoint_path: PathLike | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Evaluates the model, and returns its metrics, `"loss"` and `"global_step"` in a dict.

        Scalar results are also written for TensorBoard. The loss is a NumPy float32, the step an
        int64, and each built-in metric a float64.

        Args:
            steps: The largest number of steps. By default all the data is used, each example once.
            checkpoint_path: A checkpoint's prefix, or a directory. The default is the newest.
            name: Sends the results to the folder `eval_<name>` in `model_dir`, in place of `eval`.
        """
        steps, hooks = checked_steps("steps", steps), checked_hooks("hooks", hooks)
        directory, checkpoint_path = self.eval_dir(name), _checked_path(checkpoint_path)
        with Stopwatch().running() as watch:
            weights = self._weights(checkpoint_path, stacklevel=3)
            step = self._own_step(checkpoint_path, weights) if hosts.is_chief() else None
            if step is not None:
                History(directory).announce(step)
            data = self._input(input_fn, ModeKeys.EVAL, steps)
            with self._call(InferenceCall, data, hooks, watch, weights) as call:
                results = evaluation.evaluate(call, steps)
        if step is not None:
            History(directory).record(step, results)
        for tag, value in scalars_of(results).items():
            event_writer(directory).scalar(tag, value, call.session.step)
        return results

    def predict(
        self,
        input_fn: Callable[..., Any],
        predict_keys: Sequence[str] | None = None,
        hooks: Iterable[SessionRunHook] | None = None,
        checkpoint_path: PathLike | None = None,
        yield_single_examples: bool = True,
        num_predictions: int | None = None,
    ) -> Iterator[Any]:
        """Yields the predictions for every example, in order, running one loop at a time.

        Args:
            predict_keys: The entries to keep, if the predictions are a dict.
            yield_single_examples: If false, each item holds the predictions of a whole step, with a
                leading replica axis if there are several replicas.
            num_predictions: The largest number of items to yield.
        """
        limit = checked_steps("num_predictions", num_predictions, least=0)
        checked, watch = checked_hooks("hooks", hooks), Stopwatch()
        keys = [predict_keys] if isinstance(predict_keys, str) else predict_keys
        path = _checked_path(checkpoint_path)

        def generate() -> Generator[Any, None, None]:
            weights = self._weights(path, stacklevel=4)
            data = self._input(input_fn, ModeKeys.PREDICT)
            with self._call(InferenceCall, data, checked, watch, weights) as call:
                items = inference.predictions(call, keys, single_examples=yield_single_examples)
                yield from itertools.islice(items, limit)
                if limit != 0:
                    call.end()

        return timing(generate(), watch)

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
            serving_input_receiver_fn: Returns one batch of features, as arrays or
                `jax.ShapeDtypeStruct`s. The export takes any batch size.
            assets_extra: Files to copy, by their names under `assets.extra/`.
            as_text: Also write the StableHLO as text.
            checkpoint_path: A checkpoint's prefix, or a directory. The default is the newest.
        """
        checkpoint_path = _checked_path(checkpoint_path)
        weights = to_weights(self._checkpoint(checkpoint_path) or self._newest())
        with self._system().applied():
            return export_model(
                self._model,
                weights,
                export_dir_base,
                serving_input_receiver_fn,
                assets_extra,
                as_text,
            )

    def _input(
        self, input_fn: Callable[..., Any], mode: str, steps: int | None = None, first_step: int = 0
    ) -> Input:
        make_source = functools.partial(self._model.make_input, input_fn, mode)
        return Input(make_source, self.config, mode, steps, first_step)

    @contextlib.contextmanager
    def _call(
        self,
        call_type: type[S],
        data: Input,
        hooks: Sequence[SessionRunHook],
        watch: Stopwatch,
        saved: Snapshot | None,
        place: dict[str, Any] | None = None,
    ) -> Iterator[S]:
        mode, system = data.mode, self._system()
        with contextlib.closing(data):
            with system.applied():
                with timed(Part.INPUT), self._input_store:
                    data.open(place)
                model = TracedModel(self._model, mode, data.element, hooks)
            state = Snapshot()
            if saved is not None:
                state = model.state_from(saved)
            elif self._warm_start:
                state = self._warm_start.state(
                    model.store.variables,
                    is_training=mode == ModeKeys.TRAIN,
                    controls=model.training_controls(),
                )
            if mode != ModeKeys.TRAIN and self.config.tf_random_seed is None:
                state = _with_new_random_numbers(state)
            state.restore(model.store, reuse=self._idle_stores.pop(mode, None))
            call = call_type(model, data, self.config, hooks, _step_of(state))
            with call.session.cleanup, reporting(call, watch, self.model_dir):
                yield call
            if mode != ModeKeys.TRAIN:  # The next call finds its weights on the device.
                self._idle_stores[mode] = model.store

    def _system(self) -> System:
        run_config = self.config.ipu_run_config
        if run_config.ipu_options is None:
            return System.current()
        check_ipu_count(run_config)  # The options may have been edited since.
        return System(run_config.ipu_options)

    def _first_step(self) -> int:
        return self._warm_start.first_step() if self._warm_start else 0

    def _own_step(self, path: PathLike | None, weights: Snapshot | None) -> int | None:
        """Returns the global step of the weights if they come from `model_dir`, or else `None`."""
        if weights is None:
            return None
        step = _step_of(weights)
        own = Path(self.model_dir, checkpoint_name(step))
        return step if path is None or Path(path).resolve() == own.resolve() else None

    def _checkpoint(self, path: PathLike | None) -> Checkpoint | None:
        """Reads the checkpoint at `path`, or for `None` the newest that all processes see."""
        read = self._read
        return read_newest_together(self.model_dir, read) if path is None else read_at(path, read)

    def _newest(self) -> Checkpoint:
        if newest := read_newest(self.model_dir, self._read):
            return newest[1]
        raise ValueError(f"There is no checkpoint in {self.model_dir}. Call `train` first.")

    def _weights(self, path: PathLike | None, *, stacklevel: int) -> Snapshot | None:
        checkpoint = self._checkpoint(path)
        if path is None and self._unsaved_step > (checkpoint.step if checkpoint else 0):
            raise ValueError(
                f"`train` reached step {self._unsaved_step}, but those weights are gone, since "
                "RunConfig disables checkpoints. Set `save_checkpoints_steps` or "
                "`save_checkpoints_secs`."
            )
        if checkpoint:
            return to_weights(checkpoint)
        if not self._warm_start:
            warnings.warn(
                f"There is no checkpoint in {self.model_dir}, so the model is freshly initialised.",
                stacklevel=stacklevel,
            )
        return None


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
        warm_start_from: WarmStartSettings | PathLike | None = None,
    ) -> None:
        super().__init__(model_fn, model_dir, config, params, warm_start_from)


def _choose_directory(argument: PathLike | None, configured: str | None) -> str:
    given = {local_path("model_dir", path) for path in (argument, configured) if path}
    if len(given) > 1:
        raise ValueError(
            f"`model_dir` is {argument}, but `config.model_dir` is {configured}. Give only one."
        )
    if given:
        return given.pop()
    return hosts.from_chief(tempfile.mkdtemp(prefix="ipu-estimator-") if hosts.is_chief() else "")


def _caching_reader() -> Callable[[PathLike], Checkpoint]:
    """Returns a `read_checkpoint` that caches the last checkpoint until its files change."""

    @functools.lru_cache(maxsize=1)
    def read(prefix: str, _stamp: object) -> Checkpoint:
        with timed(Part.CHECKPOINTS):
            return read_checkpoint(prefix)

    return lambda prefix: read(os.fspath(prefix), checkpoint_stamp(prefix))


def _checked_path(path: PathLike | None) -> str | None:
    return None if path is None else local_path("checkpoint_path", path)


def _step_of(state: Snapshot) -> int:
    saved = state.variables.get(GLOBAL_STEP)
    return 0 if saved is None else int(saved.array)


def _with_new_random_numbers(state: Snapshot) -> Snapshot:
    """Returns `state` with a freshly drawn random-number counter, the same in every process."""
    draws = np.asarray(hosts.from_chief(secrets.randbits(32)), np.uint32)
    return dataclasses.replace(state, draws=Stored(draws))


def _place(checkpoint: Checkpoint | None, resume: bool | None) -> dict[str, Any] | None:
    """Returns the saved position in the data to resume from, or `None` to start over."""
    saved = checkpoint.extras.get("input") if checkpoint else None
    return saved if saved and (saved["interrupted"] if resume is None else resume) else None


def checked_steps(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else arguments.integer(name, value, least)
