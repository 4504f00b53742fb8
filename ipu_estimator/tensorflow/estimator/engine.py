"""Runs TensorFlow graphs on the estimator engine."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from ipu_estimator import hooks
from ipu_estimator.checkpoints.contents import Checkpoint
from ipu_estimator.estimator.base import BaseEstimator, Request, call_type
from ipu_estimator.estimator.engine.call import EstimatorCall
from ipu_estimator.estimator.engine.inference import InferenceCall
from ipu_estimator.estimator.engine.model import TracedModel
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_estimator.run_config import RunConfig
from ipu_estimator.tensorflow.distribute.estimators import Replication
from ipu_estimator.tensorflow.estimator import default_hooks, state
from ipu_estimator.tensorflow.estimator.extra_hooks import CheckpointInputPipelineHook
from ipu_estimator.tensorflow.estimator.hooks import GraphHooks, ask, graph_hooks
from ipu_estimator.tensorflow.estimator.model_graph import (
    GraphBuilder,
    build_graph,
    started_session,
)
from ipu_estimator.tensorflow.estimator.specs import ModeKeys
from ipu_estimator.tensorflow.estimator.steps import GraphStep
from ipu_estimator.tensorflow.private.hooks import is_known, watches_for_nan
from ipu_ops import exact_dtypes
from ipu_ops.extend import Snapshot

_v1 = tf.compat.v1


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The ways in which the kinds of TensorFlow estimator differ.

    Attributes:
        hooks_see_each_step: Whether hooks run around each step, and not around each loop of
            `iterations_per_loop` steps.
        counts_steps: Whether `train_op` increments the global step. Otherwise the engine does.
        saves_graph_def: Whether training writes `graph.pbtxt`.
    """

    hooks_see_each_step: bool = True
    counts_steps: bool = True
    saves_graph_def: bool = True


class GraphEstimator(BaseEstimator):
    """The engine behind a TensorFlow estimator. It takes TensorFlow's hooks as well as its own.

    Args:
        model_fn: The user's function, which names the model in logs and reports.
        replication: Returns the replicas for a mode.
    """

    _hook_type = _v1.train.SessionRunHook | hooks.SessionRunHook

    def __init__(
        self,
        builder: GraphBuilder,
        model_fn: Callable[..., Any],
        config: RunConfig,
        dialect: Dialect,
        replication: Callable[[str], Replication],
        *,
        is_warm_started: bool,
    ) -> None:
        super().__init__(config, is_warm_started=is_warm_started)
        self._builder, self._model_fn, self._dialect = builder, model_fn, dialect
        modes = ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT
        self._replications: dict[str, Replication] = {mode: replication(mode) for mode in modes}

    def _call(self, request: Request, watch: Any) -> Any:
        replication, replicated = self._replications[request.mode], copy.copy(self)
        replicated._config = replication.config(self._config)  # noqa: SLF001
        replicated._builder = replication.builder(self._builder)  # noqa: SLF001
        return super(GraphEstimator, replicated)._call(request, watch)

    def weights(self, path: str | None) -> Checkpoint | None:
        """Returns the checkpoint at `path`, or else the newest, if there is one."""
        return self._weights(path, stacklevel=2)

    @contextlib.contextmanager
    def _start(self, request: Request) -> Iterator[EstimatorCall[Any]]:
        with contextlib.ExitStack() as stack:
            # The input builds the graph, because it seeds the shuffles that `input_fn` makes.
            arguments = self._builder, self._model_fn, self.config, self._dialect, request, stack
            started = functools.cache(functools.partial(_GraphCall, *arguments))
            with exact_dtypes():
                data = stack.enter_context(self._input(request, lambda: started().step.batches))
            graph_call = started()
            model = self._trace(graph_call.step, data, ())
            restored = graph_call.runtime_state(model)
            self._restore(model, restored)
            yield graph_call.engine_call(model, data, restored)

    def _resumes_input(self, hooks: Sequence[Any]) -> bool | None:
        is_asked = any(isinstance(hook, CheckpointInputPipelineHook) for hook in hooks)
        return is_asked or self.config.resume_input

    def _predictions(
        self, call: InferenceCall, keys: Sequence[str] | None, *, single_examples: bool
    ) -> Iterator[Any]:
        """Keeps the order of the model's dict, which JAX would sort."""
        order = graph_hooks(call.session).model.spec.predictions
        items = super()._predictions(call, None, single_examples=single_examples)
        return ({key: x[key] for key in order} for x in items) if isinstance(order, dict) else items


class _GraphCall:
    """The graph, the session and the hooks of one call. `stack` closes the session."""

    def __init__(
        self,
        builder: GraphBuilder,
        model_fn: Callable[..., Any],
        config: RunConfig,
        dialect: Dialect,
        request: Request,
        stack: contextlib.ExitStack,
    ) -> None:
        self._request, self._config, self._dialect = request, config, dialect
        checkpoint, seed = request.checkpoint, config.tf_random_seed
        self._model = model = build_graph(
            builder,
            request.input_fn,
            request.mode,
            seed=seed,
            is_restored=checkpoint is not None,
            predict_keys=request.predict_keys,
        )
        given = list(dict.fromkeys([*request.hooks, *model.hooks]))
        self._engine_hooks = [hook for hook in given if isinstance(hook, hooks.SessionRunHook)]
        self._tf_hooks = [hook for hook in given if hook not in self._engine_hooks]
        self._saver: Any = None
        self._saving_hooks: list[hooks.SessionRunHook] = []
        if request.mode == ModeKeys.TRAIN:
            with model.graph.as_default():
                self._add_training_hooks()
        elif request.steps and dialect.hooks_see_each_step:
            self._engine_hooks.append(default_hooks.EvaluationProgress(request.steps))
        self._session = session = stack.enter_context(
            started_session(model, self._tf_hooks, checkpoint, config.session_config)
        )
        self._saver = self._saver or model.spec.scaffold.saver
        if request.mode == ModeKeys.TRAIN:
            self._prepare_saving()
        self._first = first = ask(self._tf_hooks, session, model.step_results)
        self.step = GraphStep(
            model,
            session,
            model_fn,
            config,
            first.feeds,
            first.fetches,
            expects_more=not all(map(is_known, self._tf_hooks)),
            counts_steps=dialect.counts_steps,
            weighs_batches=not dialect.hooks_see_each_step,
        )

    def runtime_state(self, model: TracedModel) -> Snapshot:
        """Returns the saved state that the host's session cannot hold."""
        if (checkpoint := self._request.checkpoint) is None or model.mode != ModeKeys.TRAIN:
            return Snapshot()
        return state.runtime_state(checkpoint, model.store.variables, self._session, self._saver)

    def engine_call(self, model: TracedModel, data: Any, restored: Snapshot) -> EstimatorCall[Any]:
        session, each_step = self._session, self._dialect.hooks_see_each_step
        if each_step and model.main.window > 1:
            raise ValueError(
                f"The model accumulates gradients over {model.main.window} steps, but an Estimator "
                "may stop after any step. Use an IPUEstimator."
            )
        session.share(model.store, restored.variables)
        with model.entered():
            self.step.update_device()
        step = int(model.store.variables[GLOBAL_STEP].numpy())
        runner = GraphHooks(
            self._tf_hooks,
            self._model,
            session,
            self.step,
            self._first,
            most_steps=self._request.steps,
            see_each_step=each_step,
        )
        # As in TensorFlow, hooks find a step's checkpoint already written.
        all_hooks = [*self._saving_hooks, runner, *self._engine_hooks]
        call: Any = call_type(model.mode)(model, data, self._config, all_hooks, step)
        runner.call = call
        if model.mode == ModeKeys.TRAIN:
            call.allows_infinite_loss = True
            on_device = call.session.checkpoint
            call.session.checkpoint = lambda copy=True: state.with_host_values(
                on_device(copy=copy), session, self._saver, self._meta_graph
            )
        return call

    def _add_training_hooks(self) -> None:
        spec, config = self._model.spec, self._config
        if not (spec.scaffold.saver or _v1.get_collection(_v1.GraphKeys.SAVERS)):
            hours = config.keep_checkpoint_every_n_hours or 10000
            options = {"max_to_keep": config.keep_checkpoint_max, "defer_build": True}
            saver = _v1.train.Saver(keep_checkpoint_every_n_hours=hours, **options)
            _v1.add_to_collection(_v1.GraphKeys.SAVERS, saver)
        savers, self._tf_hooks, self._saver = default_hooks.saving_hooks(self._tf_hooks, config)
        self._saving_hooks = savers
        self._engine_hooks.append(default_hooks.FinalLoss())
        self._tf_hooks = [hook for hook in self._tf_hooks if not watches_for_nan(hook, spec.loss)]
        if not savers:
            config = config.replace(save_checkpoints_secs=None, save_checkpoints_steps=None)
        if self._dialect.hooks_see_each_step:
            self._tf_hooks += default_hooks.progress_hooks(spec, config)
            self._config = config.replace(save_summary_steps=None, log_step_count_steps=None)
        else:
            self._config = config
        self._tf_hooks += default_hooks.summary_hooks(spec, config)

    def _prepare_saving(self) -> None:
        """Takes the number of checkpoints to keep from the `Saver`, as TensorFlow does."""
        saver, as_text = self._saver, self._dialect.saves_graph_def
        self._config = self._config.replace(
            keep_checkpoint_max=saver.saver_def.max_to_keep,
            keep_checkpoint_every_n_hours=saver.saver_def.keep_checkpoint_every_n_hours,
        )
        model_dir = str(self._config.model_dir)
        self._meta_graph = state.write_graph(self._model.graph, saver, model_dir, as_text=as_text)
