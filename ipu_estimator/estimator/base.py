"""`train`, `evaluate` and `predict`, with their checkpoints, for any kind of model."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import secrets
import tempfile
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from ipu_estimator.checkpoints.cache import CheckpointCache
from ipu_estimator.checkpoints.directory import (
    latest_checkpoint,
    read_at,
    read_newest,
    read_newest_together,
)
from ipu_estimator.checkpoints.locks import training_lock
from ipu_estimator.checkpoints.names import checkpoint_name
from ipu_estimator.checkpoints.state import value_of
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.estimator.engine import evaluation, inference
from ipu_estimator.estimator.engine.call import EstimatorCall
from ipu_estimator.estimator.engine.inference import InferenceCall
from ipu_estimator.estimator.engine.inputs import Input
from ipu_estimator.estimator.engine.model import TracedModel
from ipu_estimator.estimator.engine.protocol import StepModel
from ipu_estimator.estimator.engine.reporting import reporting, timing
from ipu_estimator.estimator.engine.training import TrainingCall
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.hooks import CheckpointSaverListener, SessionRunHook
from ipu_estimator.hooks.base import checked_hooks
from ipu_estimator.run_config import RunConfig, check_ipu_count
from ipu_estimator.summaries.events import event_writer, flushing_events
from ipu_estimator.summaries.history import History, eval_directory, rewind_histories, scalars_of
from ipu_ops import VariableStore, arguments, errors
from ipu_ops.extend import Snapshot, Stored, System, hosts
from ipu_ops.files import PathLike, absolute_path, as_path
from ipu_ops.profiling.measuring import Part, Stopwatch, timed

_logger = logging.getLogger("ipu_estimator")


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of one call of `train`, `evaluate` or `predict`.

    Attributes:
        checkpoint: The checkpoint to start from, if there is one.
        steps: The most steps that the call will run.
        first_step: The global step at which training begins.
        place: The saved position in the data to resume from.
        predict_keys: The only predictions that are wanted, if not all are.
    """

    mode: str
    input_fn: Callable[..., Any]
    hooks: Sequence[Any]
    checkpoint: Checkpoint | None
    steps: int | None = None
    first_step: int = 0
    place: dict[str, Any] | None = None
    predict_keys: Sequence[str] | None = None


class BaseEstimator:
    """The part of an estimator that is the same for every kind of model.

    A subclass implements `_start`, which reads the data and traces the model for one call.

    Args:
        config: Its `model_dir` must be set.
    """

    _hook_type: Any = SessionRunHook

    def __init__(self, config: RunConfig, *, is_warm_started: bool) -> None:
        assert config.model_dir is not None
        self._config, self._model_dir = config, config.model_dir
        self._is_warm_started = is_warm_started
        self._read = CheckpointCache()
        self._unsaved_step = 0

    @property
    def model_dir(self) -> str:
        return self._model_dir

    @property
    def config(self) -> RunConfig:
        return self._config

    def latest_checkpoint(self) -> str | None:
        """Returns the path prefix of the newest checkpoint in `model_dir`, or `None` if none."""
        return latest_checkpoint(self.model_dir)

    def eval_dir(self, name: str | None = None) -> str:
        """Returns the folder to which the evaluation called `name` writes its events."""
        return str(eval_directory(self.model_dir, name))

    def get_variable_names(self) -> list[str]:
        """Lists the newest checkpoint's variables, including optimizer state and `global_step`."""
        return sorted(self._newest(names=()).variables)

    def get_variable_value(self, name: str) -> Any:
        """Returns a variable's value in the newest checkpoint.

        If the replicas have different values of a float variable, the result is their mean.
        """
        checkpoint = self._newest(names=[name])
        if name not in checkpoint.variables:
            names = sorted(checkpoint.variables)
            raise errors.NotFoundError(f"The checkpoint has no variable {name!r}. It has {names}.")
        return value_of(checkpoint, name)[()]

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
        hooks = checked_hooks("hooks", hooks, self._hook_type)
        listeners = checked_hooks("saving_listeners", saving_listeners, CheckpointSaverListener)
        alone = training_lock(self.model_dir) if hosts.is_chief() else contextlib.nullcontext()
        with alone, Stopwatch().running() as watch:
            self._read.clear()  # Training makes it stale.
            checkpoint = read_newest_together(self.model_dir, CheckpointCache())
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
            resume = self._resumes_input(hooks)
            place = _place(checkpoint, resume)
            request = Request(ModeKeys.TRAIN, input_fn, hooks, checkpoint, steps, step, place)
            with self._call(request, watch) as call:
                call.session.restored = checkpoint
                if hosts.is_chief():
                    rewind_histories(self.model_dir, checkpoint.step if checkpoint else None)
                if max_steps is not None:  # An initializer may have set the global step.
                    steps = max(0, max_steps - call.session.step)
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
        steps, hooks = checked_steps("steps", steps), checked_hooks("hooks", hooks, self._hook_type)
        directory, checkpoint_path = self.eval_dir(name), checked_path(checkpoint_path)
        with Stopwatch().running() as watch:
            checkpoint = self._weights(checkpoint_path, stacklevel=3)
            step = self._own_step(checkpoint_path, checkpoint) if hosts.is_chief() else None
            if step is not None:
                History(directory).announce(step)
            request = Request(ModeKeys.EVAL, input_fn, hooks, checkpoint, steps)
            with self._call(request, watch) as call:
                results = evaluation.evaluate(call, steps)
        if step is not None:
            History(directory).record(step, results)
        with flushing_events():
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
        checked, watch = checked_hooks("hooks", hooks, self._hook_type), Stopwatch()
        keys = [predict_keys] if isinstance(predict_keys, str) else predict_keys
        path = checked_path(checkpoint_path)

        def generate() -> Generator[Any, None, None]:
            checkpoint = self._weights(path, stacklevel=4)
            request = Request(ModeKeys.PREDICT, input_fn, checked, checkpoint, predict_keys=keys)
            with self._call(request, watch) as call:
                items = self._predictions(call, keys, single_examples=yield_single_examples)
                yield from itertools.islice(items, limit)
                if limit != 0:
                    call.end()

        return timing(generate(), watch)

    def _start(self, request: Request) -> AbstractContextManager[EstimatorCall[Any]]:
        """Returns a context that holds the call's data and its traced, restored model."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _call(self, request: Request, watch: Stopwatch) -> Iterator[Any]:
        with (
            flushing_events(),
            self._start(request) as call,
            call.session.cleanup,
            reporting(call, watch, self.model_dir),
        ):
            yield call

    @contextlib.contextmanager
    def _input(self, request: Request, make_source: Callable[[], Any]) -> Iterator[Input]:
        """Opens the data that `make_source` returns, at the place where the request starts."""
        data = Input(make_source, self.config, request.mode, request.steps, request.first_step)
        with contextlib.closing(data):
            with self._system().applied(), timed(Part.INPUT):
                data.open(request.place)
            yield data

    def _trace(self, model: StepModel, data: Input, hooks: Sequence[Any]) -> TracedModel:
        with self._system().applied():
            return TracedModel(model, data.mode, data.element, hooks)

    def _restore(
        self, model: TracedModel, state: Snapshot, *, reuse: VariableStore | None = None
    ) -> None:
        if model.mode != ModeKeys.TRAIN and self.config.tf_random_seed is None:
            state = _with_new_random_numbers(state)
        state.restore(model.store, reuse=reuse)

    def _system(self) -> System:
        run_config = self.config.ipu_run_config
        if run_config.ipu_options is None:
            return System.current()
        check_ipu_count(run_config)  # The options may have been edited since.
        return System(run_config.ipu_options)

    def _resumes_input(self, hooks: Sequence[Any]) -> bool | None:
        """Returns the value of `RunConfig.resume_input` for a call of `train` with `hooks`."""
        return self.config.resume_input

    def _predictions(
        self, call: InferenceCall, keys: Sequence[str] | None, *, single_examples: bool
    ) -> Iterator[Any]:
        return inference.predictions(call, keys, single_examples=single_examples)

    def _first_step(self) -> int:
        """Returns the global step at which training starts if there is no checkpoint."""
        return 0

    def _own_step(self, path: PathLike | None, checkpoint: Checkpoint | None) -> int | None:
        """Returns the checkpoint's global step if it comes from `model_dir`, or else `None`."""
        if checkpoint is None:
            return None
        own = as_path(self.model_dir) / checkpoint_name(checkpoint.step)
        return checkpoint.step if path is None or as_path(path).resolve() == own.resolve() else None

    def _checkpoint(self, path: PathLike | None) -> Checkpoint | None:
        """Reads the checkpoint at `path`, or for `None` the newest that all processes see."""
        read = self._read
        return read_newest_together(self.model_dir, read) if path is None else read_at(path, read)

    def _newest(self, names: Collection[str] | None = None) -> Checkpoint:
        if newest := read_newest(self.model_dir, functools.partial(self._read, names=names)):
            return newest[1]
        raise ValueError(f"There is no checkpoint in {self.model_dir}. Call `train` first.")

    def _weights(self, path: PathLike | None, *, stacklevel: int) -> Checkpoint | None:
        """Returns the checkpoint for inference. Warns if the model will have fresh weights."""
        checkpoint = self._checkpoint(path)
        if path is None and self._unsaved_step > (checkpoint.step if checkpoint else 0):
            raise ValueError(
                f"`train` reached step {self._unsaved_step}, but those weights are gone, since "
                "RunConfig disables checkpoints. Set `save_checkpoints_steps` or "
                "`save_checkpoints_secs`."
            )
        if not (checkpoint or self._is_warm_started):
            warnings.warn(
                f"There is no checkpoint in {self.model_dir}, so the model is freshly initialised.",
                stacklevel=stacklevel,
            )
        return checkpoint


def call_type(mode: str) -> type[EstimatorCall[Any]]:
    return TrainingCall if mode == ModeKeys.TRAIN else InferenceCall


def choose_directory(argument: PathLike | None, configured: str | None) -> str:
    """Returns the `model_dir` that was given in either place, or else a new temporary one."""
    given = {absolute_path("model_dir", path) for path in (argument, configured) if path}
    if len(given) > 1:
        raise ValueError(
            f"`model_dir` is {as_path(argument or '')}, but `config.model_dir` is {configured}. "
            "Give only one."
        )
    if given:
        return given.pop()
    return hosts.from_chief(tempfile.mkdtemp(prefix="ipu-estimator-") if hosts.is_chief() else "")


def checked_path(path: PathLike | None) -> str | None:
    return None if path is None else absolute_path("checkpoint_path", path)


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
