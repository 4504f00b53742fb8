"""Builds one micro-batch of a pipeline as ops of the default graph.

The stages and TensorFlow's gradients of them are ordinary ops, labelled with their stage. Two
markers make the step that runs those ops a micro-batch of the runtime's pipeline: the first starts
it, and the second accumulates the gradients. The runtime then splits the step by the labels.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

import ipu_ops
from ipu_estimator.tensorflow.graphs.markers import has_runtime, runtime_call
from ipu_estimator.tensorflow.graphs.origins import around_ops
from ipu_estimator.tensorflow.graphs.reading import has_effect
from ipu_estimator.tensorflow.graphs.walking import (
    ancestors,
    used_variables,
    variable_of,
    written_variables,
)
from ipu_estimator.tensorflow.ipu.accumulation import (
    AccumulatingOptimizer,
    merged_gradients,
)
from ipu_estimator.tensorflow.ipu.optimizers import apply_with, has_optimizer, reduces_first
from ipu_estimator.tensorflow.ipu.updates import GradsAndVars, GraphUpdate, gradient_dtype
from ipu_estimator.tensorflow.private.labels import label_of, labelling, set_label
from ipu_estimator.tensorflow.private.loops import accessed_variables
from ipu_ops.extend import Part, PipelineOptions, Stages, StepContext, as_list

_PART, _SHARED = "_ipu_part", "_ipu_shared"


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerFunctionOutput(ipu_ops.OptimizerFunctionOutput):
    """What a pipeline's `optimizer_function` returns.

    Attributes:
        opt: A `tf.train` or Keras optimizer. The pipeline accumulates gradients for it.
        loss: One micro-batch's loss.
        variables: The variables to train. The default is all trainable variables.
        tape: A `GradientTape` whose watched variables are trained, if `variables` is not given.
    """

    def __post_init__(self) -> None:
        if not hasattr(self.opt, "apply_gradients") or isinstance(self.opt, type):
            raise TypeError(f"`opt` must be a TensorFlow optimizer, got {self.opt!r:.80}.")
        if not tf.is_tensor(self.loss):
            raise TypeError(f"`loss` must be a Tensor, got {self.loss!r:.80}.")
        self._check(accumulates=has_optimizer(self.opt, AccumulatingOptimizer))


class GraphMicroBatch:
    """One micro-batch's pass through a pipeline. Its ops must run in a `StepLoop`'s step.

    Attributes:
        effects: The ops that every step must run, whether or not a result depends on them. They
            include the stages' assignments, such as those of batch norm's statistics.
    """

    def __init__(self, options: PipelineOptions) -> None:
        self._options, self._stages = options, Stages(options)
        self.effects: list[tf.Operation] = []

    def run_stages(self, element: tuple[Any, ...]) -> Any:
        """Builds all the stages, and returns the last one's outputs as a dict or a list.

        Args:
            element: A tuple that holds the infeed's element, or is empty if there is no infeed.
        """
        inputs = tf.nest.map_structure(tf.convert_to_tensor, as_list(self._options.inputs))
        values = self._started(inputs) if has_runtime() else inputs
        return self._stages.run(values, element, self._run_part)

    def optimize(self, outputs: Any) -> tf.Tensor:
        """Builds `optimizer_function`, the gradients and the update, and returns the loss."""
        with labelling(_PART, self._stages.last), self._collecting_effects():
            task = self._stages.call_optimizer_function(outputs, OptimizerFunctionOutput)
        with self._collecting_effects():
            pairs = merged_gradients(_gradients(task))
        chosen = self._options.gradient_accumulation_dtype
        args, keywords = task.apply_gradients_args or (), task.apply_gradients_kwargs or {}
        update = GraphUpdate(
            lambda totals: apply_with(task.opt, totals, *args, **keywords),
            pairs,
            chosen,
            reduces_first=reduces_first(task.opt),
        )
        dtype = None if chosen is None else update.gradient_dtype
        with tf.control_dependencies(self.effects):
            accumulate = functools.partial(accumulate_in_pipeline, update, dtype)
            self.effects.append(update.marker(accumulate, "update", self._in_stage_of))
        return task.loss

    def enqueue(self, queue: Any, outputs: Any, loss: tf.Tensor | None) -> None:
        """Adds the op that sends `outputs` or `loss` to `queue`, as the options say."""
        options = self._options
        if (entry := self._stages.outfeed_entry(outputs, loss, trains=loss is not None)) is None:
            return
        if options.accumulate_outfeed:
            dtype_of = functools.partial(gradient_dtype, options.accumulate_outfeed_dtype)
            with labelling(_PART, self._stages.last):
                entry = tf.nest.map_structure(lambda x: tf.cast(x, dtype_of(x)), entry)
        with tf.control_dependencies(self.effects):
            self.effects.append(queue.enqueue_with(lambda x: _micro_batch().send(x), entry))

    def _in_stage_of(self, handle: tf.Operation) -> contextlib.AbstractContextManager[Any]:
        """A sparse gradient is converted in its variable's stage, which so holds the buffer."""
        return labelling(_PART, self._stages.first_user(handle))

    def _started(self, inputs: list[Any]) -> list[Any]:
        """Starts the micro-batch, and returns `inputs` as they were at the window's start."""

        def start(*arrays: Any) -> list[Any]:
            context = StepContext.current()
            batch = context.micro_batch or context.pipeline(self._options)
            return list(map(batch.at_window_start, arrays))

        varying = [x for x in tf.nest.flatten(inputs) if tf.get_static_value(x) is None]
        self.effects.append(marker := runtime_call(start, varying, varying, name="pipeline"))
        held = {old.name: new for old, new in zip(varying, marker.outputs, strict=True)}
        return tf.nest.map_structure(lambda x: held.get(x.name, x), inputs)

    def _run_part(
        self, part: Part, fn: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        with labelling(_PART, part), self._collecting_effects() as ops:
            outputs = _outputs_of(fn(*args, **keywords))
        for handle in used_variables(op for op in ops if not label_of(op, _SHARED)):
            if not (handle.get_attr("dtype").is_integer and not handle.get_attr("shape").dim):
                self._stages.record_use(part, handle, f"the variable {handle.name!r}")
        return outputs

    @contextlib.contextmanager
    def _collecting_effects(self) -> Iterator[list[tf.Operation]]:
        """Yields a list that gets the ops made in the block, apart from those that initialize."""
        graph, ops, variables = tf.compat.v1.get_default_graph(), list[Any](), list[Any]()
        start = len(graph.get_operations())

        def record(create: Callable[..., Any], **options: Any) -> Any:
            variables.append(create(**options))
            return variables[-1]

        with tf.compat.v1.variable_creator_scope(record):
            yield ops
        tables = graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
        initializers = [*(x.initializer for x in variables), *tables]  # An eager one has `None`.
        setup = set(ancestors([x for x in initializers if x is not None]))
        ops += (op for op in graph.get_operations()[start:] if op not in setup)
        self.effects += [op for op in ops if _changes_state(op)]


def accumulate_in_pipeline(
    update: GraphUpdate, dtype: Any, pairs: GradsAndVars, *, captured: Sequence[Any]
) -> None:
    """Adds the gradients of the micro-batch that the runtime is tracing to those of its window."""
    apply = functools.partial(update.apply_gradients, captured=captured)
    _micro_batch().accumulate(pairs, apply, dtype, update)


def shared_by_stages() -> contextlib.AbstractContextManager[Any]:
    """Returns a context for ops whose variables may be used by stages on several shards."""
    return contextlib.nullcontext() if tf.executing_eagerly() else labelling(_SHARED, True)


def with_runtime_dtypes(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a pipeline's keyword arguments with NumPy's dtypes in place of TensorFlow's."""
    return {key: x.as_numpy_dtype if isinstance(x, tf.DType) else x for key, x in options.items()}


def recomputation_checkpoint(tensors: Any, name: str | None = None) -> Any:
    """Returns a nest of tensors unchanged, and marks them to be stored rather than recomputed.

    It has an effect only inside a pipeline stage, and only with
    `RecomputationMode.RecomputeAndBackpropagateInterleaved`.
    """

    @tf.custom_gradient
    def stored(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], Any]]:
        marker = runtime_call(_checkpoint, [x], [x], name=name or "recomputation_checkpoint")
        return marker.outputs[0], lambda gradient: gradient

    tensors = tf.nest.map_structure(tf.convert_to_tensor, tensors)
    return tf.nest.map_structure(stored, tensors) if has_runtime() else tensors


def _micro_batch() -> Any:
    return StepContext.current().micro_batch


def _checkpoint(array: Any) -> list[Any]:
    return [ipu_ops.recomputation_checkpoint(array)]


def assign_to_part(op: tf.Operation, part: Part) -> None:
    """Makes an op that has already been built run in one function of a pipeline's stage."""
    set_label(op, _PART, part)


@around_ops
def _stage_scope(op: tf.Operation) -> contextlib.AbstractContextManager[Any]:
    label = label_of(op, _PART)
    return Part(*label).scope() if label else contextlib.nullcontext()


def _gradients(task: OptimizerFunctionOutput) -> GradsAndVars:
    args, keywords = task.compute_gradients_args or (), dict(task.compute_gradients_kwargs or {})
    opt, variables = task.opt, _variables_of(task)
    if isinstance(opt, tf.compat.v1.train.Optimizer):
        chosen = {} if variables is None or args else {"var_list": variables}
        return list(opt.compute_gradients(task.loss, *args, **chosen | keywords))
    if variables is None:
        variables = _reaching(task.loss, tf.compat.v1.trainable_variables())
    if hasattr(opt, "get_gradients"):
        gradients = opt.get_gradients(task.loss, variables, *args, **keywords)
    elif hasattr(opt, "get_scaled_loss"):
        scaled = tf.gradients(opt.get_scaled_loss(task.loss), variables, *args, **keywords)
        gradients = opt.get_unscaled_gradients(scaled)
    else:
        gradients = tf.gradients(task.loss, variables, *args, **keywords)
    return list(zip(gradients, variables, strict=True))


def _variables_of(task: OptimizerFunctionOutput) -> list[Any] | None:
    """Returns the variables to train, or `None` for those of the graph's collection."""
    if task.variables is not None:
        return list(task.variables)
    if watched := task.tape and task.tape.watched_variables():
        return _reaching(task.loss, watched)
    if tf.compat.v1.executing_eagerly_outside_functions():
        return _reaching(task.loss, [x for x in accessed_variables() if x.trainable])
    return None


def _reaching(loss: tf.Tensor, variables: Iterable[Any]) -> list[Any]:
    """Returns the variables from which `loss` is computed, in the order of their first use."""
    used = {handle: i for i, handle in enumerate(used_variables(ancestors([loss])))}
    ranks = ((used.get(variable_of(x.handle)), x) for x in variables)
    found = {rank: variable for rank, variable in ranks if rank is not None}
    if not found:
        raise ValueError("The pipeline has no variables to train: its loss depends on none.")
    return [found[rank] for rank in sorted(found)]


def _changes_state(op: tf.Operation) -> bool:
    """Tells assignments and enqueues from the other effects, such as reads and random numbers."""
    return has_effect(op) and (not op.outputs or bool(written_variables([op])))


def _outputs_of(returned: Any) -> Any:
    """Returns a stage's results without any op, and with each variable or number as a tensor.

    A `None` before a value stays, so that the value reaches the argument that it is meant for.
    """
    if isinstance(returned, Mapping):
        return _as_tensors(dict(returned))
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    while items and isinstance(items[-1], tf.Operation | None):
        items.pop()
    return _as_tensors([item for item in items if not isinstance(item, tf.Operation)])


def _as_tensors(nest: Any) -> Any:
    def convert(x: Any) -> Any:
        is_kept = x is None or (tf.is_tensor(x) and not isinstance(x, tf.Variable))
        return x if is_kept else tf.convert_to_tensor(x)

    return tf.nest.map_structure(convert, nest)
