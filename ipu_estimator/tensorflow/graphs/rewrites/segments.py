"""Reduces sorted segments, whose number is one more than the last id, and joins partitions."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from ipu_estimator.tensorflow.graphs.constants import is_constant, known
from ipu_estimator.tensorflow.graphs.ranges import value_range
from ipu_estimator.tensorflow.graphs.rewrites.assertions import require, require_range
from ipu_estimator.tensorflow.graphs.rewrites.registry import Call, Tensors, is_gradient, rewrites
from ipu_estimator.tensorflow.private.compiler import with_size
from ipu_ops.extend import from_rows
from ipu_ops.stablehlo.values import array_of, masked, on_device

_REDUCTIONS = {
    "SegmentSum": tf.math.unsorted_segment_sum,
    "SegmentMean": tf.math.unsorted_segment_sum,
    "SegmentProd": tf.math.unsorted_segment_prod,
    "SegmentMax": tf.math.unsorted_segment_max,
    "SegmentMin": tf.math.unsorted_segment_min,
}
_TOO_MANY = (
    "The segment id {value} is not in [0, {stop}). On the device there can be no more segments "
    "than rows. Use the `unsorted_` form of the op, which takes their number"
)


@rewrites(*_REDUCTIONS)
def _reduce_segments(op: tf.Operation, inputs: Tensors, call: Call) -> Tensors:
    data, ids = inputs
    most = value_range(ids).high + 1
    most = tf.size(ids) if most == np.inf else int(most)
    if not is_gradient(op):
        require_range(op, call, ids, 0, most, _TOO_MANY)
        require(op, call, ids[1:] >= ids[:-1], "segment ids are not increasing")
    result = _REDUCTIONS[op.type](data, ids, most)
    counts = tf.math.unsorted_segment_sum(tf.fill(tf.shape(ids), 1), ids, most)
    counts = counts[(..., *[None] * (data.shape.rank - 1))]
    if op.type == "SegmentMean":
        divide = tf.truncatediv if data.dtype.is_integer else tf.realdiv
        result = divide(result, tf.cast(tf.maximum(counts, 1), data.dtype))
    elif op.type in ("SegmentMax", "SegmentMin"):
        result = tf.where(counts > 0, result, tf.zeros([], data.dtype))
    if is_constant(known(ids)):
        return [result]
    return [with_size(result, 0, tf.cast(tf.maximum(tf.reduce_max(ids), -1) + 1, tf.int32))]


def _may_fill_few_rows(op: tf.Operation) -> bool:
    return op.get_attr("T").is_floating and op.inputs[1].op.type != "Unique"


@rewrites("UnsortedSegmentSum", when=_may_fill_few_rows)
def _sum_into_rows(op: tf.Operation, inputs: Tensors, call: Call) -> Tensors:
    """This op makes a lookup's gradient dense. The runtime can still skip the unused rows."""
    data, ids, count = inputs
    length, row_shape = known(count), data.shape[ids.shape.rank :]
    is_list = ids.shape.rank == 1 and row_shape.is_fully_defined()
    if not (is_list and is_constant(length) and (ids.shape.num_elements() or 0) < length):
        return [tf.math.unsorted_segment_sum(data, ids, count)]
    add_up = functools.partial(_from_padded_rows, int(length))
    return call(add_up, [ids, data], [tf.zeros([length, *row_shape], data.dtype)])


def _from_padded_rows(length: int, ids: Any, rows: Any) -> list[Any]:
    room = min(len(array_of(ids)), len(array_of(rows)))  # They may have been padded separately.
    ids, rows = on_device(masked(ids, -1)), on_device(array_of(rows))
    return [from_rows(ids[:room], rows[:room], length)]


def _undoes_partition(op: tf.Operation) -> bool:
    """Returns whether the indices are all the parts of a `tf.range(n)`, and so a permutation."""
    partition = op.inputs[0].op
    if partition.type != "DynamicPartition" or partition.inputs[0].op.type != "Range":
        return False
    start, _, step = map(tf.get_static_value, partition.inputs[0].op.inputs)
    names = {x.name for x in op.inputs[: op.get_attr("N")]}
    return (start, step) == (0, 1) and names == {x.name for x in partition.outputs}


@rewrites(
    "DynamicStitch",
    "ParallelDynamicStitch",
    when=_undoes_partition,
    inputs=lambda op: [*op.inputs, op.inputs[0].op.inputs[0]],
)
def _stitch(op: tf.Operation, inputs: Tensors, _: Call) -> Tensors:
    """XLA's own kernel would give room for every part's padding."""
    count, (*parts, positions) = op.get_attr("N"), inputs
    shape = tf.concat([tf.shape(positions), tf.shape(parts[-1])[1:]], 0)
    result = tf.fill(shape, tf.zeros([], parts[-1].dtype))
    result.set_shape(positions.shape.concatenate(parts[-1].shape[1:]))
    for indices, rows in zip(parts[:count], parts[count:], strict=True):
        result = tf.tensor_scatter_nd_update(result, indices[:, None], rows)
    return [result]
