"""The statistics of batch normalization, over groups of replicas."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.arrays import as_float
from ipu_ops.devices.system import active_config
from ipu_ops.layers.replica_axis import axis_names, group_size_of, is_bound
from ipu_ops.tracing.collectives import cross_replica_sum, pooled_sum


def group_size() -> int:
    """Returns the number of replicas that share their batch normalization statistics."""
    return active_config().norms.experimental.distributed_batch_norm_replica_group_size


def pooled_replicas(norm: Any) -> int | None:
    """Returns how many replicas a Linen or NNX `BatchNorm` pools, or `None` to leave it to Flax.

    An `axis_name` that no enclosing `vmap` binds stands for the replicas.
    """
    names = axis_names(norm.axis_name)
    if names and not any(map(is_bound, names)):
        return group_size_of(norm.axis_index_groups)
    if names and group_size() > 1:
        raise errors.UnimplementedError(
            f"A BatchNorm pools the axes {names}, so `distributed_batch_norm_replica_group_size` "
            "cannot apply to it. Unset that option, or leave out `axis_name`."
        )
    return group_size() if group_size() > 1 else None


def pooled_moments(
    x: jax.Array, feature_axes: Any, group: int, mask: Any = None
) -> tuple[jax.Array, ...]:
    """Returns each feature's mean, biased variance and count of the values where `mask` is true.

    The values come from the `group` consecutive replicas that include this one.
    """
    x = as_float(x)
    axes = tuple(np.setdiff1d(range(x.ndim), np.mod(feature_axes, x.ndim)).tolist())
    if mask is None:
        # Not a scalar: an estimator would take that sum for a count by which the loss is divided.
        features = [size for axis, size in enumerate(x.shape) if axis not in axes]
        count = jnp.full(features, math.prod(x.shape[axis] for axis in axes), jnp.float32)
    else:
        mask = jnp.broadcast_to(jnp.asarray(mask, bool), x.shape)
        count = mask.sum(axes, dtype=jnp.float32)
    count = cross_replica_sum(count, group)

    def mean_of(values: jax.Array) -> jax.Array:
        return pooled_sum(values.sum(axes, where=mask), group) / count

    mean = mean_of(x)
    deviation = x - jnp.expand_dims(mean, axes)
    return mean, mean_of((deviation * deviation.conj()).real), count


def moving_average(average: jax.Array, sample: jax.Array, momentum: float) -> jax.Array:
    return (momentum * average + (1 - momentum) * sample).astype(average.dtype)
