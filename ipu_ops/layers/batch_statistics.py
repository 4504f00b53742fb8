"""Batch normalization over groups of replicas."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.devices import active_config
from ipu_ops.program.collectives import all_gather, replication_index


def group_size() -> int:
    """How many replicas pool the statistics of their batches."""
    return active_config().norms.experimental.distributed_batch_norm_replica_group_size


def on_pooled_batch(
    normalize: Callable[..., jax.Array], x: jax.Array, mask: Any, feature_axes: Any
) -> jax.Array:
    """Calls one of Flax's batch norms on the whole group's batch, and keeps this replica's part."""
    others = np.setdiff1d(range(x.ndim), np.mod(feature_axes, x.ndim)).tolist()
    if group_size() == 1 or not others:
        return normalize(x, mask=mask)
    axis = others[0]
    parts = all_gather(x, group_size())
    if mask is not None:
        mask = jnp.concatenate(all_gather(jnp.broadcast_to(mask, x.shape), group_size()), axis)
    whole = normalize(jnp.concatenate(parts, axis), mask=mask)
    start = replication_index() % len(parts) * x.shape[axis]
    return jax.lax.dynamic_slice_in_dim(whole, start, x.shape[axis], axis)
