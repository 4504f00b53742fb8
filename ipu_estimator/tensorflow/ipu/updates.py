"""Lets the runtime decide when a TensorFlow optimizer updates the weights.

Accumulation and pipelines run `apply_gradients` once for several steps. So its ops are built in a
graph of their own, which the runtime calls as it would any of its optimizers.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from ipu_estimator.tensorflow.graphs.device_function import DeviceFunction
from ipu_estimator.tensorflow.graphs.eager_variables import lone_variable
from ipu_estimator.tensorflow.graphs.markers import runtime_call
from ipu_estimator.tensorflow.graphs.variables import runtime_variable, variable_spec
from ipu_estimator.tensorflow.graphs.walking import variable_of
from ipu_estimator.tensorflow.ipu import slices
from ipu_estimator.tensorflow.ipu.side_effects import required_ops
from ipu_estimator.tensorflow.private.subgraphs import captured_ops, captured_tensors, subgraph
from ipu_ops import Variable
from ipu_ops.extend import Op
from ipu_ops.optimizers import Optimizer

GradsAndVars: TypeAlias = list[tuple[Any, Any]]


class GraphUpdate(Optimizer):
    """An optimizer of the runtime whose update is TensorFlow code.

    Make it while building the graph, which then gets the slots under TensorFlow's names. Then
    use it in the function that you give to `marker`.

    Args:
        apply: Takes (gradient, variable) pairs and returns the op that updates the variables, as
            `optimizer.apply_gradients` does. It is called once, now.
        pairs: One step's gradient, or `None`, for each variable. If that is sparse, so is the one
            that `apply` gets.
        dtype: The dtype of what `apply` gets, in any form that `gradient_dtype` takes.
        reduces_first: Whether `apply` starts by summing or averaging them over the replicas.
    """

    def __init__(
        self,
        apply: Callable[[GradsAndVars], Any],
        pairs: GradsAndVars,
        dtype: Any = None,
        *,
        reduces_first: bool = False,
    ) -> None:
        super().__init__()
        self._is_reducing = reduces_first
        with subgraph("update") as graph, tf.variable_creator_scope(_with_constant_start):
            totals = [(_total_like(grad, var, dtype), var) for grad, var in pairs]
            done = tf.group(apply([(_in_range(x), var) for x, var in totals]), required_ops())
        where = "an `apply_gradients` that runs only once for several steps"
        warn_of_summaries(graph, where, "Make them in `compute_gradients`.")
        self._gradients = [
            _Gradient(grad, total, _handle_of(var))
            for (grad, var), (total, _) in zip(pairs, totals, strict=True)
            if grad is not None
        ]
        captured = [pair for pair in captured_tensors(graph) if pair[0].dtype != tf.resource]
        feeds = [x for gradient in self._gradients for x in slices.parts(gradient.total)]
        self._function = DeviceFunction.between([*feeds, *(x for _, x in captured)], [done])
        self._captures = [outer for outer, _ in captured]  # Such as a learning rate.
        self._prerequisites = captured_ops(graph)  # Such as `UPDATE_OPS`.

    def marker(
        self,
        accumulate: Callable[..., object],
        name: str,
        place: Callable[[tf.Operation], Any] = contextlib.nullcontext,
    ) -> tf.Operation:
        """Returns the op that hands one step's gradients to the runtime.

        Args:
            accumulate: Device code. It takes the runtime's (gradient, variable) pairs and the
                keyword `captured`, and passes both on to `apply_gradients` when an update is due.
            place: Returns the context for the ops that convert the gradient of a `VarHandleOp`.
        """

        def call(*arrays: Any) -> list[Any]:
            pairs = [(x, each.weight()) for x, each in zip(arrays, self._gradients, strict=False)]
            accumulate(pairs, captured=arrays[len(pairs) :])
            return []

        tensors = []
        for gradient in self._gradients:
            with place(gradient.handle):
                tensors.append(slices.counted(gradient.step))
        handles = [*(gradient.handle for gradient in self._gradients), *self._function.variables]
        with tf.control_dependencies(self._prerequisites):
            arguments = [*tensors, *self._captures]
            return runtime_call(call, arguments, (), list(dict.fromkeys(handles)), name)

    def gradient_dtype(self, weight: Variable) -> Any:
        """Returns the dtype in which the TensorFlow code takes the gradient of `weight`."""
        return next(x.dtype for x in self._gradients if x.weight() is weight)

    def apply_gradients(  # type: ignore[override]
        self, grads_and_vars: Iterable[tuple[Any, Variable]], *, captured: Sequence[Any] = ()
    ) -> Op:
        """Traces the update, given totals of the gradients that `marker` handed out."""
        given = {var: grad for grad, var in grads_and_vars}
        totals = [x for each in self._gradients for x in each.arguments(given[each.weight()])]
        self._function([*totals, *captured])
        return Op()

    def _reduces_first(self) -> bool:
        return self._is_reducing


class _Gradient:
    """Converts one variable's gradient between TensorFlow's form and the runtime's.

    Attributes:
        step: The gradient of one step.
        total: The placeholder for what the update gets.
        handle: The variable's `VarHandleOp`.
    """

    def __init__(self, step: Any, total: Any, handle: tf.Operation) -> None:
        self.step, self.total, self.handle = step, total, handle
        self.dtype, spec = total.dtype.as_numpy_dtype, variable_spec(handle)
        self._shape, self._stand_in = spec.shape.as_list(), None
        if isinstance(step, tf.IndexedSlices):  # Its buffer has another shape than the variable.
            spec = tf.TensorSpec(slices.counted_shape(self._shape), spec.dtype)
            self._stand_in = lone_variable(handle.name + slices.BUFFER_SCOPE, spec)

    def weight(self) -> Variable:
        return runtime_variable(self.handle) if self._stand_in is None else self._stand_in

    def arguments(self, total: Any) -> list[Any]:
        """Returns the values for the placeholders, given the runtime's total."""
        total = total.astype(self.dtype)
        return [total] if self._stand_in is None else slices.uncounted(total, self._shape[1:])


def gradient_dtype(option: Any, variable: Any) -> tf.DType:
    """Returns the dtype of `variable`'s accumulated gradient, given a dtype, function or `None`."""
    dtype = variable.dtype if option is None else option
    is_function = callable(dtype) and not isinstance(dtype, type)
    return tf.as_dtype(dtype(variable) if is_function else dtype).base_dtype


def _total_like(gradient: Any, variable: Any, option: Any) -> Any:
    """Returns a placeholder for the sum of many gradients, which is sparse if `gradient` is."""
    if gradient is None:
        return None
    placeholder, dtype = tf.compat.v1.placeholder, gradient_dtype(option, variable)
    if not isinstance(gradient, tf.IndexedSlices):
        return placeholder(dtype, variable.shape, "gradient")
    values = placeholder(dtype, slices.of_any_length(variable.shape), "gradient")
    return slices.shaped(tf.IndexedSlices(values, placeholder(tf.int32, [None], "ids")), variable)


def _in_range(total: Any) -> Any:
    """Shows that the ids need no check. To undo an update whose check fails takes a whole copy."""
    if not isinstance(total, tf.IndexedSlices):
        return total
    ids = tf.minimum(tf.maximum(total.indices, 0), total.shape.as_list()[0] - 1)
    return tf.IndexedSlices(total.values, ids, total.dense_shape)


def _with_constant_start(create: Callable[..., Any], **options: Any) -> Any:
    """Lets a variable start from a constant of the subgraph, which its initializer cannot use."""
    start: Any = options.get("initial_value")
    if tf.is_symbolic_tensor(start) and (value := tf.get_static_value(start)) is not None:
        options["initial_value"] = lambda: tf.constant(value, start.dtype)
    return create(**options)


def warn_of_summaries(graph: tf.Graph, where: str, advice: str) -> None:
    """Warns if the subgraph `graph` has summaries, which no session can fetch."""
    summaries = graph.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
    if names := [summary.op.name for summary in summaries if summary.graph is graph]:
        message = "The summaries %s are not written, since they are made in %s. %s"
        tf.get_logger().warning(message, names, where, advice)


def _handle_of(variable: Any) -> tf.Operation:
    handle = variable_of(variable.handle) if hasattr(variable, "handle") else None
    if handle is None:
        raise TypeError(
            f"The device cannot update {variable!r:.80}. Use a resource variable, and let the "
            "function refer to it rather than take it as an argument."
        )
    return handle
