"""Passes `IndexedSlices` through the runtime, which keeps them as rows and ids.

The runtime sees an array with a row for each of the table's, most of them zero. TensorFlow's sparse
optimizers also move a row that was looked up and has no gradient. So the array has one more column,
which counts the lookups.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from ipu_estimator.tensorflow.graphs.constants import is_constant, known
from ipu_estimator.tensorflow.graphs.markers import marker_of, runtime_call
from ipu_estimator.tensorflow.graphs.ranges import Range, note_range
from ipu_estimator.tensorflow.graphs.rewrites.registry import Call, Tensors, rewrites
from ipu_estimator.tensorflow.private.compiler import with_size
from ipu_ops.extend import row_capacities, to_rows
from ipu_ops.stablehlo.values import Padded, array_of

BUFFER_SCOPE = "/slices"
"""Follows the name of a variable in those of the buffers for its `counted` gradients."""

_OPERATORS = ("add", "sub", "mul", "truediv", "pow")


def dense(x: Any) -> tf.Tensor:
    """Converts `x` to a tensor. `IndexedSlices` are added up, without TensorFlow's warning."""
    if not isinstance(x, tf.IndexedSlices) or x.dense_shape is None:
        return tf.convert_to_tensor(x)
    return tf.math.unsorted_segment_sum(x.values, x.indices, x.dense_shape[0])


def parts(gradient: Any) -> list[tf.Tensor]:
    """Returns the values and the ids of `IndexedSlices`, or else the tensor itself in a list."""
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    return [gradient.values, gradient.indices] if is_sparse else [gradient]


def shaped(gradient: Any, variable: Any) -> Any:
    """Returns a gradient, with the variable's shape as its `dense_shape` if it is sparse."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.IndexedSlices(*parts(gradient), tf.constant(variable.shape.as_list(), tf.int64))


def of_any_length(shape: tf.TensorShape) -> tf.TensorShape:
    return tf.TensorShape([None]).concatenate(shape[1:])


def map_values(fn: Callable[[tf.Tensor], tf.Tensor], gradient: Any) -> Any:
    """Applies a linear function to the elements of a dense or sparse gradient."""
    if not isinstance(gradient, tf.IndexedSlices):
        return fn(gradient)
    return tf.IndexedSlices(fn(gradient.values), gradient.indices, gradient.dense_shape)


def added(gradients: Sequence[Any]) -> Any:
    """Returns the sum of one variable's gradients, which is sparse if they all are."""
    if not all(isinstance(x, tf.IndexedSlices) for x in gradients):
        return tf.add_n(list(map(dense, gradients)))
    if len(gradients) == 1:
        return gradients[0]
    values = tf.concat([x.values for x in gradients], 0)
    ids = tf.concat([tf.cast(x.indices, tf.int64) for x in gradients], 0)
    return tf.IndexedSlices(values, ids, gradients[0].dense_shape)


def counted(gradient: Any) -> tf.Tensor:
    """Returns the runtime's form of a gradient. That of `IndexedSlices` has flat rows."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    shape = tf.cast(gradient.dense_shape, tf.int32)
    rows = tf.reshape(gradient.values, [-1, tf.reduce_prod(shape[1:])])
    rows = tf.pad(rows, [[0, 0], [0, 1]], constant_values=1)
    return tf.math.unsorted_segment_sum(rows, gradient.indices, shape[0])


def counted_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Returns the shape that `counted` gives to the slices of a table of this shape."""
    return shape[0], math.prod(shape[1:]) + 1


def uncounted(array: Any, row_shape: Sequence[int], capacity: int | None = None) -> list[Padded]:
    """Undoes `counted` in device code. Returns the values and the ids, of which none repeats."""
    ids, rows = to_rows(array, capacity or row_capacities([array])[0] or len(array))
    is_real = ids < len(array)
    (order,) = jnp.nonzero(is_real, size=len(ids))  # TensorFlow's padding must come last.
    values, size = rows[order, :-1].reshape(len(ids), *row_shape), is_real.sum(dtype=np.int32)
    return [Padded(x, (size, *[None] * (x.ndim - 1))) for x in (values, ids[order])]


@dataclasses.dataclass(frozen=True)
class _Reduction:
    """The function of a marker that combines the replicas' slices. A rule replaces it."""

    reduce: Callable[[Any], Any]

    def __call__(self, array: Any, shape: Any, values: Any, ids: Any) -> list[Any]:
        """Runs in a host session, where there is one replica."""
        return [values, ids]

    def on_device(self, array: Any, template: Any) -> list[Any]:
        capacity, *row_shape = array_of(template).shape
        values, ids = uncounted(self.reduce(array), row_shape, capacity)
        return [values.array, ids.array, ids.sizes[0]]


def over_replicas(reduce: Callable[[Any], Any], slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """Returns a slice for each id that any replica has, with the rows that `reduce` gives there.

    Args:
        reduce: `ipu_ops.cross_replica_sum` or `ipu_ops.cross_replica_mean`.
    """
    like = [tf.compat.v1.placeholder_with_default(x, of_any_length(x.shape)) for x in parts(slices)]
    arguments = [counted(slices), tf.convert_to_tensor(slices.dense_shape), *parts(slices)]
    marker = runtime_call(_Reduction(reduce), arguments, like, name="reduce_slices")
    return tf.IndexedSlices(*marker.outputs, slices.dense_shape)


def _reduction_of(op: tf.Operation) -> Any:
    marker = marker_of(op)
    return marker.fn if marker and isinstance(marker.fn, _Reduction) else None


@rewrites("PyFunc", when=_reduction_of, inputs=4)
def _reduce_on_device(op: tf.Operation, inputs: Tensors, call: Call) -> Tensors:
    """The results need room for the ids of all replicas, whose number the graph does not know."""
    array, shape, values, ids = inputs
    if not is_constant(shape := known(shape)):
        raise ValueError("the `dense_shape` of its `IndexedSlices` depends on the data")
    (length, *row_shape), replicas = shape.tolist(), call.replicas()
    room = length if replicas is None else tf.minimum(tf.size(ids) * replicas, length)
    like = [tf.zeros([room, *row_shape], values.dtype), tf.zeros([room], ids.dtype), tf.constant(0)]
    values, ids, size = call(_reduction_of(op).on_device, [array, like[0]], like)
    note_range(ids, Range(0, length - 1))
    return [with_size(values, 0, size), with_size(ids, 0, size)]


def install() -> None:
    """Gives `IndexedSlices` a tensor's arithmetic, with dense results.

    Graphcore's wrappers made every gradient dense, so an optimizer inside them may say `grad / n`.
    """

    def as_dense(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda slices, *others: function(dense(slices), *others)

    for name in _OPERATORS:
        function = getattr(operator, name)
        setattr(tf.IndexedSlices, f"__{name}__", as_dense(function))
        setattr(tf.IndexedSlices, f"__r{name}__", as_dense(functools.partial(_swapped, function)))
    tf.IndexedSlices.get_shape = lambda slices: slices.shape


def _swapped(function: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    return function(y, x)
