"""Operations across replicas.

A group is a set of consecutive replicas, and its size must divide the number of replicas. On the
host, and in a program that runs on one replica alone, every group has one member.
"""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.arrays import as_array, as_float, is_array_data
from ipu_ops.devices.layout import count_replicas
from ipu_ops.devices.system import ipu_count
from ipu_ops.lowering.primitives import (
    all_gather_p,
    all_reduce_p,
    all_to_all_p,
    reduce_scatter_p,
    replica_index_p,
)
from ipu_ops.precision import NARROW
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.tracing.frames import current_frame


def cross_replica_sum(
    x: Any, replica_group_size: int | None = None, name: str | None = None
) -> jax.Array:
    """Returns the sum of `x` over all replicas, or within groups of `replica_group_size`.

    Its gradient is the sum of the incoming gradients over the same replicas.
    """
    return _all_reduce(_number(x), _group("replica_group_size", replica_group_size), mean=False)


def cross_replica_mean(
    x: Any, replica_group_size: int | None = None, name: str | None = None
) -> jax.Array:
    """Returns the mean of `x` over all replicas, or within groups of `replica_group_size`.

    The mean of 64-bit integers is float64, and that of other integers is float32.
    """
    return _all_reduce(_number(x), _group("replica_group_size", replica_group_size), mean=True)


def pooled_sum(x: Any, group: int) -> jax.Array:
    """Returns `cross_replica_sum(x, group)`, for a sum that is part of a model's forward pass.

    If the replicas' batches differ in size, their gradients are weighted by their shares of the
    examples. This sum then weights what it passes back, so the result is that of one large batch.
    """
    array = _number(x)
    if group == 1 or not _is_uneven() or not jnp.issubdtype(array.dtype, jnp.inexact):
        return cross_replica_sum(array, group)
    member = replication_index() % group
    share = cross_replica_mean(jnp.arange(group) == member, group)[member]
    total = cross_replica_mean(as_float(array) / jnp.where(share > 0, share, 1), group)
    return total.astype(array.dtype)


def replication_index(name: str | None = None) -> jax.Array:
    """Returns this replica's index, from 0, as an int32 scalar."""
    return replica_index_p.bind() if current_frame() else jnp.int32(0)


def replica_count() -> int:
    """Returns the number of replicas while tracing, for code whose shapes or constants need it.

    A program that then uses more shards, and so has fewer replicas, is traced again.
    """
    frame = current_frame()
    if frame is None or frame.tracing.single_replica:
        return 1
    ipus, shards = ipu_count(current_ordinal()), frame.tracing.shards
    return _sized_group(frame.tracing.replicas or count_replicas(ipus=ipus, shards=shards))


def all_gather(x: Any, replication_factor: int, name: str | None = None) -> Any:
    """Returns the `x` of each of `replication_factor` replicas, stacked along a new first axis.

    A list of arrays gives a list of results.
    """
    if isinstance(x, list | tuple) and not is_array_data(x):
        return [all_gather(item, replication_factor) for item in x]
    array, group = jnp.asarray(as_array(x)), _sized_group(replication_factor)
    return array[None] if group == 1 else all_gather_p.bind(array, group=group)


def reduce_scatter(
    x: Any, replication_factor: int, op: str = "COLLECTIVE_OP_ADD", name: str | None = None
) -> Any:
    """Sums a vector over a group of replicas, and gives each replica one chunk of the sum.

    The sum is padded with zeros to a multiple of the group's size. With two replicas, [1, 2, 3]
    and [10, 20, 30] give [11, 22] and [33, 0]. A list of vectors gives a list of chunks.

    Args:
        op: `"COLLECTIVE_OP_ADD"` or `"COLLECTIVE_OP_MEAN"`.
    """
    if op not in ("COLLECTIVE_OP_ADD", "COLLECTIVE_OP_MEAN"):
        raise ValueError(f"`op` must be 'COLLECTIVE_OP_ADD' or 'COLLECTIVE_OP_MEAN', got {op!r}.")
    if isinstance(x, list | tuple) and not is_array_data(x):
        return [reduce_scatter(item, replication_factor, op) for item in x]
    vector, group = _number(x), _sized_group(replication_factor)
    if vector.ndim != 1:
        raise ValueError(f"`reduce_scatter` takes a vector, got shape {vector.shape}. Flatten it.")
    chunk = math.ceil(len(vector) / group)
    chunks = jnp.pad(vector, (0, chunk * group - len(vector))).reshape(group, chunk)
    mean = op == "COLLECTIVE_OP_MEAN"
    if group == 1 or _is_uneven():  # Only an all-reduce weights replicas by their examples.
        total = _all_reduce(chunks, group, mean=mean)
        return lax.dynamic_index_in_dim(total, replication_index() % group, keepdims=False)
    if not mean:
        return reduce_scatter_p.bind(chunks, group=group)
    chunks = _inexact(chunks)  # In half precision the sum could overflow, although the mean fits.
    return (reduce_scatter_p.bind(as_float(chunks), group=group) / group).astype(chunks.dtype)


def all_to_all(
    x: Any,
    split_dimension: int,
    concat_dimension: int,
    replication_factor: int,
    name: str | None = None,
) -> jax.Array:
    """Sends slice j along `split_dimension` to replica j, which concatenates what it receives.

    The length of `x` along `split_dimension` must equal `replication_factor`.
    """
    array = jnp.asarray(as_array(x))
    for label, axis in (("split", split_dimension), ("concat", concat_dimension)):
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(f"`{label}_dimension` is {axis}, but `x` has shape {array.shape}.")
    split, group = split_dimension % array.ndim, _sized_group(replication_factor)
    if array.shape[split] != replication_factor:
        raise ValueError(
            f"`all_to_all` needs one slice for each of {replication_factor} replicas along axis "
            f"{split_dimension}, but `x` has shape {array.shape}."
        )
    slices = jnp.moveaxis(array, split, 0)
    received = slices[:1] if group == 1 else all_to_all_p.bind(slices, group=group)
    concat = concat_dimension % array.ndim
    pieces = jnp.moveaxis(jnp.expand_dims(received, split + 1), 0, concat)
    return lax.collapse(pieces, concat, concat + 2)


def _all_reduce(array: jax.Array, group: int | None, *, mean: bool) -> jax.Array:
    array = _inexact(array) if mean else array
    return array if group == 1 else all_reduce_p.bind(array, group=group, mean=mean)


def _inexact(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    return as_array(array, np.float64 if array.dtype in NARROW else np.float32)


def _is_uneven() -> bool:
    frame = current_frame()
    while frame and not frame.uneven:
        frame = frame.parent
    return frame is not None


def _number(x: Any) -> jax.Array:
    array = jnp.asarray(as_array(x))
    return array.astype(jnp.int32) if array.dtype == bool else array


def _group(argument: str, size: int | None) -> int | None:
    if size is not None and operator.index(size) < 1:
        raise ValueError(f"`{argument}` must be at least 1, got {size}.")
    frame = current_frame()
    if frame is None or frame.tracing.single_replica:
        return 1
    if size is None:
        return None
    frame.tracing.groups.add(int(size))
    return int(size)


def _sized_group(size: int) -> int:
    return _group("replication_factor", operator.index(size)) or 1
