"""Combines the values of all replicas, as a strategy does."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from ipu_estimator.tensorflow.ipu import collectives
from ipu_estimator.tensorflow.ipu.collectives import sum_of_gradients
from ipu_estimator.tensorflow.ipu.slices import map_values, parts

ReduceOp: TypeAlias = tf.distribute.ReduceOp


def all_reduce(reduce_op: ReduceOp, values: Sequence[Any], replicas: int | None) -> list[Any]:
    """Returns the sum or the mean of each value over the replicas. The results have no gradients.

    `IndexedSlices` stay sparse, so an optimizer leaves the rows that no replica used as they are.

    Args:
        replicas: The number of replicas, or `None` if only the runtime knows it.
    """
    others = [None if _can_join(value, replicas) else value for value in values]
    results = zip(values, sum_of_gradients(others, "all_reduce"), strict=True)
    sums = [_joined(value, replicas) if total is None else total for value, total in results]
    if reduce_op == ReduceOp.SUM:
        return sums

    def divided(x: tf.Tensor) -> tf.Tensor:
        return x / (replicas or tf.cast(sum_of_gradients([1])[0], x.dtype))

    return [map_values(divided, total) for total in sums]


def all_gather(value: Any, axis: int, replicas: int) -> tf.Tensor:
    """Returns the replicas' values, which must have one shape, concatenated along `axis`."""
    return tf.concat(tf.unstack(collectives.all_gather(value, replicas), replicas), axis)


def from_first_replica(value: tf.Tensor) -> tf.Tensor:
    is_first = tf.equal(collectives.replication_index(), 0)
    number = tf.cast(value, tf.int32) if value.dtype.is_bool else value
    (total,) = sum_of_gradients([tf.where(is_first, number, tf.zeros_like(number))], "all_reduce")
    return tf.cast(total, value.dtype)


def _can_join(value: Any, replicas: int | None) -> bool:
    """Returns whether `value` is `IndexedSlices` of which all replicas have equally many."""
    if not (replicas and isinstance(value, tf.IndexedSlices)):
        return False
    return value.indices.shape.is_fully_defined() or value.dense_shape is None


def _joined(slices: tf.IndexedSlices, replicas: Any) -> tf.IndexedSlices:
    """Returns all the replicas' slices, one after another, as TensorFlow's strategies do."""
    values, ids = (all_gather(x, 0, replicas) for x in parts(slices))
    return tf.IndexedSlices(values, ids, slices.dense_shape)
