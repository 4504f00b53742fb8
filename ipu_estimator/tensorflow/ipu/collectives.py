"""Operations across replicas, with their gradients.

Each adds a marker for the `ipu_ops` function of the same name. Where no runtime runs the ops, as in
eager code and in an exported model, there is one replica and they are plain TensorFlow ops.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import tensorflow as tf

import ipu_ops
from ipu_estimator.tensorflow.graphs.markers import has_runtime, runtime_call
from ipu_estimator.tensorflow.ipu.slices import dense, over_replicas
from ipu_ops import arguments, errors
from ipu_ops.contexts import setting

_Linear: TypeAlias = Callable[[Any, Any], Any]
"""A JAX function that is linear in its first argument. The second has the type of the result."""

_REDUCTIONS = ("COLLECTIVE_OP_ADD", "COLLECTIVE_OP_MEAN")

_are_reduced = contextvars.ContextVar("are_reduced", default=False)


def cross_replica_sum(
    x: Any, replica_group_size: int | None = None, name: str | None = None
) -> tf.Tensor:
    """Returns the sum of `x` over all replicas, or within groups of `replica_group_size`."""
    return _all_reduce(ipu_ops.cross_replica_sum, x, replica_group_size, name)


def cross_replica_mean(
    x: Any, replica_group_size: int | None = None, name: str | None = None
) -> tf.Tensor:
    """Returns the mean of `x`, in its own dtype, over all replicas or within groups."""
    return _all_reduce(ipu_ops.cross_replica_mean, x, replica_group_size, name)


def replication_index(name: str | None = None) -> tf.Tensor:
    """Returns this replica's index, from 0, as an int32 scalar."""
    name, zero = name or "replication_index", tf.constant(0)
    if not has_runtime():
        return tf.identity(zero, name)
    return runtime_call(lambda: [ipu_ops.replication_index()], like=[zero], name=name).outputs[0]


def all_gather(x: Any, replication_factor: int, name: str | None = None) -> Any:
    """Returns the `x` of each of `replication_factor` replicas, stacked along a new first axis.

    A list of tensors gives a list of results.
    """
    if _is_list_of_tensors(x):
        return [all_gather(item, replication_factor, name) for item in x]
    x, group = dense(x), _group(replication_factor)
    fn = functools.partial(ipu_ops.all_gather, replication_factor=group)
    return _collective(fn, x, tf.stack([x] * group), name or "all_gather")


def reduce_scatter(
    x: Any, replication_factor: int, op: str = "COLLECTIVE_OP_ADD", name: str | None = None
) -> Any:
    """Sums or averages a vector over a group of replicas, and gives each replica one chunk.

    The result is padded with zeros to a multiple of the group's size. A list gives a list.
    """
    if op not in _REDUCTIONS:
        raise ValueError(f"`op` must be {' or '.join(map(repr, _REDUCTIONS))}, got {op!r}.")
    if _is_list_of_tensors(x):
        return [reduce_scatter(item, replication_factor, op, name) for item in x]
    x, group = dense(x), _group(replication_factor)
    if x.shape.rank not in (1, None):
        raise ValueError(f"`reduce_scatter` takes a vector, got shape {x.shape}. Flatten it.")
    fn = functools.partial(ipu_ops.reduce_scatter, replication_factor=group, op=op)
    return _collective(fn, x, x[::group], name or "reduce_scatter")


def all_to_all(
    x: Any,
    split_dimension: int,
    concat_dimension: int,
    replication_factor: int,
    name: str | None = None,
) -> tf.Tensor:
    """Sends slice j along `split_dimension` to replica j, which concatenates what it receives.

    The length of `x` along `split_dimension` must equal `replication_factor`.
    """
    x, count = dense(x), arguments.count("replication_factor", replication_factor)
    if x.shape.rank is not None and x.shape.as_list()[split_dimension] not in (None, count):
        raise ValueError(
            f"`all_to_all` needs one slice for each of {count} replicas along axis "
            f"{split_dimension}, but `x` has shape {x.shape}."
        )
    like = tf.concat(tf.split(x, count, split_dimension)[: _group(count)], concat_dimension)

    def exchange(array: Any) -> Any:
        return ipu_ops.all_to_all(array, split_dimension, concat_dimension, count)

    return _collective(exchange, x, like, name or "all_to_all")


def sum_of_gradients(gradients: Sequence[Any], name: str = "sum_of_gradients") -> list[Any]:
    """Returns each gradient's sum over the replicas. `IndexedSlices` stay sparse, and `None` stays.

    It builds far fewer ops than `cross_replica_sum` would, but the results have no gradients.
    """
    return _reduce_gradients(ipu_ops.cross_replica_sum, gradients, name)


def mean_of_gradients(gradients: Sequence[Any], name: str = "mean_of_gradients") -> list[Any]:
    """Like `sum_of_gradients`, but returns the means."""
    return _reduce_gradients(ipu_ops.cross_replica_mean, gradients, name)


def reduced_gradients() -> contextlib.AbstractContextManager[None]:
    """Returns a context for applying gradients that an `IPUStrategy` must not sum again."""
    return setting(_are_reduced, True)


def are_gradients_reduced() -> bool:
    return _are_reduced.get()


def _reduce_gradients(reduce: Callable[..., Any], gradients: Sequence[Any], name: str) -> list[Any]:
    def reduce_each(*arrays: Any) -> list[Any]:
        return [reduce(array).astype(array.dtype) for array in arrays]

    results = list(gradients)
    if not has_runtime():
        return results
    tensors = {}
    for position, gradient in enumerate(gradients):
        if isinstance(gradient, tf.IndexedSlices):
            results[position] = over_replicas(reduce, gradient)
        elif gradient is not None:
            tensors[position] = tf.convert_to_tensor(gradient)
    if given := list(tensors.values()):
        marker = runtime_call(reduce_each, given, given, name=name)
        for position, output in zip(tensors, marker.outputs, strict=True):
            results[position] = output
    return results


def _all_reduce(reduce: Callable[..., Any], x: Any, size: Any, name: str | None) -> tf.Tensor:
    x, size = dense(x), arguments.optional(arguments.count)("replica_group_size", size)
    return _collective(lambda array: reduce(array, size), x, x, name or reduce.__name__)


def _collective(fn: Callable[[Any], Any], x: tf.Tensor, like: tf.Tensor, name: str) -> tf.Tensor:
    """Applies the linear JAX function `fn` to `x`. With no runtime, the result is `like`."""

    def checked(array: Any, template: Any) -> Any:
        result = fn(array)
        if result.shape != template.shape:
            raise errors.FailedPreconditionError(
                f"The collective {name!r} needs a batch on each of its replicas, but runs on one "
                "alone, as happens to the last batches of `evaluate` and `predict`. Make the "
                "number of full batches a multiple of `num_replicas`."
            )
        return result.astype(template.dtype)

    return _linear(checked, x, like, name) if has_runtime() else tf.identity(like, name)


def _linear(fn: _Linear, x: tf.Tensor, like: tf.Tensor, name: str) -> tf.Tensor:
    """Adds a marker for `fn`. Its gradient, of any order, is a marker for the transpose."""

    def transposed(cotangent: Any, template: Any) -> Any:
        _, pull_back = jax.vjp(lambda array: fn(array, cotangent), template)
        return pull_back(cotangent)[0]

    @tf.custom_gradient
    def marked(x: tf.Tensor, like: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        marker = runtime_call(lambda *arrays: [fn(*arrays)], [x, like], [like], name=name)
        return marker.outputs[0], lambda dy: (_linear(transposed, dense(dy), x, name), None)

    return marked(x, tf.stop_gradient(like))


def _group(replication_factor: int) -> int:
    count = arguments.count("replication_factor", replication_factor)
    return count if has_runtime() else 1


def _is_list_of_tensors(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(map(tf.is_tensor, x))
