"""Collectives within groups of consecutive replicas, as XLA's collectives between devices."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.devices.layout import DEVICE_AXIS, Layout


class Groups:
    """Divides the replicas into groups of `size`. Call its methods in a `shard_map` over devices.

    Each method takes and returns a stack, which has one row for each replica on this device. Only
    the devices of one block communicate: the fewest consecutive devices that hold whole groups.
    """

    def __init__(self, layout: Layout, size: int) -> None:
        self._size, self._fold = size, layout.fold
        self._block = math.lcm(size, layout.fold)
        self._count, self._devices = self._block // size, self._block // layout.fold
        self._peers = np.arange(len(layout.devices)).reshape(-1, self._devices).tolist()

    def all_reduce(self, stack: Any) -> Any:
        return self._between_devices(lax.psum, self._partial_sums(stack))[self._own_groups()]

    def all_gather(self, stack: Any) -> Any:
        block = self._between_devices(lax.all_gather, stack, tiled=True)
        return self._by_group(block)[self._own_groups()]

    def reduce_scatter(self, stack: Any) -> Any:
        """Gives member j the sum of row j of each member's value."""
        for_each_replica = lax.collapse(self._partial_sums(stack), 0, 2)
        return self._between_devices(lax.psum_scatter, for_each_replica, tiled=True)

    def all_to_all(self, stack: Any) -> Any:
        """Gives member j row j of each member's value."""
        sent = jnp.concatenate([stack] * self._count, axis=1)  # Other groups ignore their rows.
        block = self._between_devices(lax.all_to_all, sent, split_axis=1, concat_axis=0, tiled=True)
        if self._count == 1:
            return block.swapaxes(0, 1)
        return self._by_group(block)[self._own_groups(), :, np.arange(self._fold)]

    def _partial_sums(self, stack: Any) -> Any:
        """Returns this device's contribution to the sum of each group of its block."""
        if self._is_straddled:
            blank = jnp.zeros((self._block, *stack.shape[1:]), stack.dtype)
            stack = lax.dynamic_update_slice_in_dim(blank, stack, self._offset(), axis=0)
        return self._by_group(stack).sum(1, dtype=stack.dtype)

    def _own_groups(self) -> Any:
        """Returns the group, within the block, of each replica on this device."""
        return (np.arange(self._fold) + (self._offset() if self._is_straddled else 0)) // self._size

    @property
    def _is_straddled(self) -> bool:
        return self._count > 1 and self._devices > 1

    def _offset(self) -> Any:
        return lax.axis_index(DEVICE_AXIS) % self._devices * self._fold

    def _by_group(self, rows: Any) -> Any:
        return rows.reshape(self._count, len(rows) // self._count, *rows.shape[1:])

    def _between_devices(self, collective: Any, x: Any, **options: Any) -> Any:
        if self._devices == 1:
            return x
        peers = self._peers if len(self._peers) > 1 else None
        return collective(x, DEVICE_AXIS, axis_index_groups=peers, **options)
