"""Runs the replicas of a program with sharded state as one `vmap`, which XLA partitions.

Inside a `shard_map` an optimizer would see only its device's part of a sharded array, and a norm
would be wrong. Here every array is whole, and XLA's partitioner computes on the parts. Only the
collectives are `shard_map`s, so that they are the same as in any other program.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from ipu_ops.devices.layout import DEVICE_AXIS, Layout
from ipu_ops.lowering.replicas import Replicas
from ipu_ops.lowering.sharded import split_axis


class PartitionedReplicas(Replicas):
    """Replicas whose `vmap` covers those of all devices. `shapes` are those of sharded values."""

    def __init__(self, layout: Layout, shapes: Collection[tuple[int, ...]]) -> None:
        super().__init__(layout)
        self.fold, self._is_in_shard_map, self._shapes = self.count, False, shapes

    def constrain(self, x: Any, axis: int | None) -> Any:
        """Makes XLA shard `x` along `axis`, or with `None` hold all of it on each device."""
        return lax.with_sharding_constraint(x, self._layout.sharding(axis))

    def keep_local(self, x: Any) -> Any:
        """Keeps each replica's `x` on its own device, so that XLA brings sharded weights to it."""
        local = custom_vmap(lambda x: x)
        local.def_vmap(lambda _size, _mapped, stack: (self.constrain(stack, 0), True))
        return local(x)

    def look_up(self, gather: Callable[[Any, Any], Any], table: Any, ids: Any) -> Any:
        """Returns `gather(table, ids)`. The ids travel to a sharded table, and the rows back."""
        if jnp.shape(table) not in self._shapes:
            return gather(table, ids)
        if self.count * jax.eval_shape(gather, table, ids).size > table.size:
            return self.keep_local(gather(table, ids))  # The table is less to move than the rows.

        def for_all(_size: int, mapped: list[bool], table: Any, ids: Any) -> tuple[Any, bool]:
            each = jax.vmap(gather, [0 if flag else None for flag in mapped])
            if mapped[0]:
                return each(table, ids), True
            rows = self.constrain(each(table, self.constrain(ids, None)), None)
            return self.constrain(rows, 0), True

        look_up = custom_vmap(gather)
        look_up.def_vmap(for_all)
        return look_up(table, ids)

    def sum_over_devices(self, partial_sum: Callable[..., Any], *operands: Any) -> Any:
        return self._total(partial_sum, *map(self.stack_fold, operands))

    def _sum(self, x: Any) -> Any:
        def of_stack(_size: int, _mapped: list[bool], stack: Any) -> tuple[Any, bool]:
            return self._total(functools.partial(jnp.sum, axis=0, dtype=stack.dtype), stack), False

        total = custom_vmap(lambda x: x * self.count)  # A shared value needs no communication.
        total.def_vmap(of_stack)
        return total(x)

    def _total(self, partial_sum: Callable[..., Any], *stacks: Any) -> Any:
        """Sums over devices. The gradient of a sharded value arrives sharded: a reduce-scatter."""
        shape = jax.eval_shape(partial_sum, *stacks).shape
        axis = split_axis(shape, len(self._layout.devices)) if shape in self._shapes else None

        def on_device(*stacks: Any) -> Any:
            if axis is None:
                return lax.psum(partial_sum(*stacks), DEVICE_AXIS)
            return lax.psum_scatter(
                partial_sum(*stacks), DEVICE_AXIS, scatter_dimension=axis, tiled=True
            )

        return self._shard_map(on_device, 0, axis)(*stacks)

    def _gather(self, x: Any) -> Any:
        gather = functools.partial(lax.all_gather, axis_name=DEVICE_AXIS, tiled=True)
        return self._shard_map(gather, 0, None)(self.stack_fold(x))

    def _exchange(self, on_device: Callable[[Any], Any], x: Any) -> Any:
        return super()._exchange(self._shard_map(on_device, 0, 0), x)
