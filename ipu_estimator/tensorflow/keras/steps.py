"""A model's `train_step`, `test_step` or `predict_step` as device code."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import tensorflow as tf

import ipu_ops
from ipu_estimator.tensorflow.distribute.functions import TracedFunction
from ipu_estimator.tensorflow.graphs.variables import runtime_variable
from ipu_estimator.tensorflow.graphs.walking import variable_of
from ipu_estimator.tensorflow.ipu.optimizers import Applier
from ipu_estimator.tensorflow.ipu.pipelining import assign_to_part
from ipu_estimator.tensorflow.ipu.updates import GradsAndVars
from ipu_estimator.tensorflow.keras.options import ModelOptions
from ipu_estimator.tensorflow.keras.stages import Staging
from ipu_estimator.tensorflow.keras.updates import accumulate, intercepting
from ipu_estimator.tensorflow.private.keras_training import with_autograph
from ipu_ops import Variable
from ipu_ops.extend import PipelineOptions, Stages, StepContext
from ipu_ops.stablehlo.values import Padded, on_device


class ModelStep:
    """One step of a model, traced by TensorFlow for one shape of batch.

    Args:
        mode: `"train"`, `"test"` or `"predict"`.
        signature: A nest of `TensorSpec`s that describes the batch.

    Attributes:
        handles: The eager variables that the step uses.
        weights: Those of them that are trainable, as the runtime's variables.
        overwritten: The names of the metrics' variables that it changes other than by adding.
    """

    def __init__(self, model: tf.keras.Model, mode: str, signature: Any) -> None:
        self.mode, self.name = mode, f"{model.name}_{mode}"
        self._options = ModelOptions.of(model)
        concrete = tf.function(functools.partial(self._build, model)).get_concrete_function(
            signature
        )
        self._structure = concrete.structured_outputs
        self._pipeline = self._as_pipeline(concrete.graph) if self._staging.is_pipeline else None
        self._function = TracedFunction(concrete)
        self.handles = self._function.variables

        of_metrics = [variable for metric in model.metrics for variable in metric.variables]
        known = [*concrete.variables, *model.variables, *of_metrics]
        by_handle = {variable_of(variable.handle): variable for variable in known}
        used = {runtime_variable(x): by_handle[x] for x in self.handles if x in by_handle}
        self.weights = [ours for ours, theirs in used.items() if theirs.trainable]
        self._totals = _combined_by(tf.VariableAggregation.SUM, used)
        replaced = set(map(runtime_variable, _overwritten_variables(concrete.graph)))
        self.overwritten = [used[total].name for total in self._totals if total in replaced]
        self._means = _combined_by(tf.VariableAggregation.MEAN, used) if mode == "train" else []

    def __call__(self, context: StepContext, arrays: Sequence[Any]) -> list[Any]:
        """Traces the step in a program of the runtime, and returns its flat results."""
        if self._pipeline:
            context.pipeline(self._pipeline)
        results = self._function(arrays)
        if any(isinstance(result, Padded) for result in results):
            raise NotImplementedError(
                f"`{self.mode}_step` returns a tensor whose shape depends on the data. Pad it to a "
                "fixed shape."
            )
        return list(map(on_device, results))

    def pack(self, results: Sequence[Any]) -> Any:
        """Returns flat results in the structure that the model's method returned."""
        remaining = iter(results)
        return tf.nest.map_structure(lambda x: x if x is None else next(remaining), self._structure)

    @contextlib.contextmanager
    def combining_replicas(self) -> Iterator[None]:
        """Makes metrics and batch statistics cover all replicas, for steps traced in the block.

        Each replica adds to its own share of a metric's totals, and the shares are then summed.
        """
        for total in self._totals:
            total.assign(_share_of(jnp.asarray(total)))
        yield
        for total in self._totals:
            total.assign(ipu_ops.cross_replica_sum(total).astype(total.dtype))
        for mean in self._means:
            mean.assign(ipu_ops.cross_replica_mean(mean).astype(mean.dtype))

    def _build(self, model: tf.keras.Model, batch: Any) -> Any:
        """Adds the step's ops to the graph. TensorFlow calls it again if it makes variables."""
        is_explicit = self._options.stages is not None
        self._staging = Staging(self._options.assignments(model), is_explicit=is_explicit)
        self._updates = 0
        step = getattr(model, f"{self.mode}_step")
        step = with_autograph(getattr(step, "python_function", step))  # Without a cached trace.
        with self._staging.applied(), intercepting(model, self._update):
            results = model.distribute_strategy.extended.call_for_each_replica(step, (batch,))
        if self.mode == "train":
            self._check_updates()
        return results

    def _update(self, pairs: GradsAndVars, applier: Applier) -> Any:
        self._updates += 1
        is_pipeline = self._staging.is_pipeline
        accumulation = self._options.accumulation_for(is_pipeline=is_pipeline)
        if accumulation is None:
            return applier.apply_gradients(pairs)
        return accumulate(pairs, applier, accumulation, in_pipeline=is_pipeline)

    def _check_updates(self) -> None:
        is_pipeline = self._staging.is_pipeline
        accumulation = self._options.accumulation_for(is_pipeline=is_pipeline)
        if is_pipeline and not accumulation:
            raise ValueError(
                "The model has pipeline stages, so training needs a number of steps for each "
                "update. Call `set_pipelining_options(gradient_accumulation_steps_per_replica=n)`."
            )
        if is_pipeline and self._updates > 1:
            raise NotImplementedError(
                f"A pipeline makes one update, but `train_step` applies {self._updates}. Pass all "
                "the gradients to one call of `apply_gradients`."
            )
        if accumulation and not self._updates:
            raise ValueError(
                "The model accumulates gradients, but `train_step` applies none with an optimizer "
                "of the model. Make the optimizer an attribute of the model."
            )

    def _as_pipeline(self, graph: tf.Graph) -> PipelineOptions:
        stages = self._staging.stages_of(graph)
        options = self._options.pipeline_options(len(self._staging.stages))
        parts = Stages(options).parts
        for op, stage in stages.items():
            assign_to_part(op, parts[stage][0])
        return options


def _combined_by(aggregation: Any, variables: dict[Variable, tf.Variable]) -> list[Variable]:
    """Returns the variables that each replica assigns by itself, and that combine in this way."""
    wanted = tf.VariableSynchronization.ON_READ, aggregation
    return [key for key, x in variables.items() if (x.synchronization, x.aggregation) == wanted]


def _overwritten_variables(graph: tf.Graph) -> Iterator[Any]:
    """Yields each variable that is assigned anything but the sum of itself and another value."""
    for op in graph.get_operations():
        if op.type == "AssignVariableOp" and (variable := variable_of(op.inputs[0])):
            value = op.inputs[1].op
            terms = [x.op for x in value.inputs] if value.type in ("Add", "AddV2") else []
            reads = (term for term in terms if term.type == "ReadVariableOp")
            if all(variable_of(read.inputs[0]) != variable for read in reads):
                yield variable


def _share_of(total: Any) -> Any:
    replicas = ipu_ops.cross_replica_sum(jnp.int32(1))
    if jnp.issubdtype(total.dtype, jnp.inexact):
        return total / replicas.astype(total.dtype)
    return ((total + ipu_ops.replication_index()) // replicas).astype(total.dtype)
