"""Runs replicas as a `shard_map` over devices, around a `vmap` over each device's replicas."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ipu_ops.devices.layout import DEVICE_AXIS, Layout

FOLD_AXIS = "ipu_fold"


class Replicas:
    """Maps a function over all replicas on their devices, and implements their collectives.

    Whenever there are several replicas there is a `vmap`, even over one replica per device. Thus
    JAX treats a per-replica value alike, however many devices there are.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.count = layout.replicas
        self.fold = layout.fold
        self._is_sharded = len(layout.devices) > 1

    def over_devices(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Maps `fn` over devices. `inputs` and `outputs` give each array's replica axis."""
        if not self._is_sharded:
            return fn
        in_specs, out_specs = jax.tree.map(
            self._layout.partition, (inputs, outputs), is_leaf=lambda axis: axis is None
        )
        mesh = self._layout.mesh
        return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def over_fold(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Maps `fn` with `vmap` over the replicas that share one device (the device's fold)."""
        if self.count == 1:
            return fn
        return jax.vmap(fn, inputs, outputs, axis_name=FOLD_AXIS, axis_size=self.fold)

    def device_index(self) -> Any:
        return lax.axis_index(DEVICE_AXIS) if self._is_sharded else jnp.int32(0)

    def index(self) -> Any:
        if self.count == 1:
            return jnp.int32(0)
        return self.device_index() * self.fold + lax.axis_index(FOLD_AXIS)

    def all_reduce(self, x: Any, *, group: int | None, mean: bool) -> Any:
        size = group or self.count
        if size == 1:
            return x
        if not mean:
            return self._sum(x, size)
        # In half precision the sum could overflow, although the mean fits.
        dtype = jnp.result_type(x)
        wide = jnp.asarray(x, jnp.promote_types(dtype, jnp.float32))
        return (self._sum(wide, size) / size).astype(dtype)

    def all_gather(self, x: Any, *, group: int) -> Any:
        groups = self._groups(x, group)
        return groups[0] if group == self.count else self._of_group(groups, group)

    def any(self, flag: Any) -> Any:
        """Returns whether `flag` is true on any replica."""
        return self.all_reduce(flag.astype(jnp.int32), group=None, mean=False) > 0

    def sum_devices(self, partial: Any) -> Any:
        """Completes a sum over all replicas, given this device's part of it."""
        return lax.psum(partial, DEVICE_AXIS) if self._is_sharded else partial

    def stack_fold(self, x: Any) -> Any:
        """Stacks the values of `x` from all replicas on this device along a new leading axis."""
        return jnp.asarray(x)[None] if self.count == 1 else lax.all_gather(x, FOLD_AXIS)

    def unstack_fold(self, stacked: Any) -> Any:
        """Returns this replica's row of an array that has one row per replica on this device."""
        return stacked[0] if self.count == 1 else _own_row(stacked, lax.axis_index(FOLD_AXIS))

    def _sum(self, x: Any, size: int) -> Any:
        if size < self.count:
            return self._of_group(self._groups(x, size).sum(1, dtype=jnp.result_type(x)), size)
        return self.sum_devices(lax.psum(x, FOLD_AXIS))

    def _groups(self, x: Any, size: int) -> Any:
        stacked = self.stack_fold(x)
        if self._is_sharded:
            stacked = lax.all_gather(stacked, DEVICE_AXIS, tiled=True)
        return stacked.reshape(self.count // size, size, *jnp.shape(x))

    def _of_group(self, per_group: Any, size: int) -> Any:
        return lax.dynamic_index_in_dim(per_group, self.index() // size, keepdims=False)


@jax.custom_batching.custom_vmap
def _own_row(stacked: Any, index: Any) -> Any:
    return stacked[index]


@_own_row.def_vmap
def _own_rows(_size: int, _batched: Any, stacked: Any, _index: Any) -> tuple[Any, bool]:
    # The indices count up from zero, so the rows are already in place and need no gather.
    return stacked, True
