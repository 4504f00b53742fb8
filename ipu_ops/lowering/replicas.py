"""Runs replicas as a `shard_map` over devices, around a `vmap` over each device's replicas."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from ipu_ops.devices.layout import DEVICE_AXIS, Layout
from ipu_ops.lowering.groups import Groups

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
        self._is_in_shard_map = len(layout.devices) > 1

    def over_devices(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Maps `fn` over devices. `inputs` and `outputs` give each array's replica axis."""
        return self._shard_map(fn, inputs, outputs) if self._is_in_shard_map else fn

    def over_fold(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Maps `fn` with `vmap` over the replicas that share one device (the device's fold)."""
        if self.count == 1:
            return fn
        return jax.vmap(fn, inputs, outputs, axis_name=FOLD_AXIS, axis_size=self.fold)

    def device_index(self) -> Any:
        return lax.axis_index(DEVICE_AXIS) if self._is_in_shard_map else jnp.int32(0)

    def index(self) -> Any:
        if self.count == 1:
            return jnp.int32(0)
        return self.device_index() * self.fold + lax.axis_index(FOLD_AXIS)

    def all_reduce(self, x: Any, *, group: int | None, mean: bool) -> Any:
        size = group or self.count
        if size == 1:
            return x
        if mean:  # In half precision the sum could overflow, although the mean fits.
            dtype = jnp.result_type(x)
            wide = jnp.asarray(x, jnp.promote_types(dtype, jnp.float32))
            return (self.all_reduce(wide, group=group, mean=False) / size).astype(dtype)
        if size == self.count:
            return self._sum(x)
        return self._exchange(Groups(self._layout, size).all_reduce, x)

    def all_gather(self, x: Any, *, group: int) -> Any:
        if group == self.count:
            return self._gather(x)
        return self._exchange(Groups(self._layout, group).all_gather, x)

    def reduce_scatter(self, x: Any, *, group: int) -> Any:
        return self._exchange(Groups(self._layout, group).reduce_scatter, x)

    def all_to_all(self, x: Any, *, group: int) -> Any:
        return self._exchange(Groups(self._layout, group).all_to_all, x)

    def any(self, flag: Any) -> Any:
        """Returns whether `flag` is true on any replica."""
        return self.all_reduce(flag.astype(jnp.int32), group=None, mean=False) > 0

    def sum_over_devices(self, partial_sum: Callable[..., Any], *operands: Any) -> Any:
        """Adds up each device's `partial_sum`, which takes its replicas' operands, stacked."""
        return self._sum_devices(partial_sum(*map(self.stack_fold, operands)))

    def stack_fold(self, x: Any) -> Any:
        """Stacks the values of `x` from all replicas on this device along a new leading axis."""
        return jnp.asarray(x)[None] if self.count == 1 else lax.all_gather(x, FOLD_AXIS)

    def unstack_fold(self, stacked: Any) -> Any:
        """Returns this replica's row of an array that has one row per replica on this device."""
        return self._own_row(lambda rows: rows, stacked)

    def _sum(self, x: Any) -> Any:
        return self._sum_devices(lax.psum(x, FOLD_AXIS))

    def _sum_devices(self, partial: Any) -> Any:
        return lax.psum(partial, DEVICE_AXIS) if self._is_in_shard_map else partial

    def _gather(self, x: Any) -> Any:
        stack = self.stack_fold(x)
        return lax.all_gather(stack, DEVICE_AXIS, tiled=True) if self._is_in_shard_map else stack

    def _exchange(self, on_device: Callable[[Any], Any], x: Any) -> Any:
        """Returns this replica's row of `on_device`'s result for the device's stack of `x`."""
        return self._own_row(on_device, self.stack_fold(x))

    def _own_row(self, fn: Callable[[Any], Any], stacked: Any) -> Any:
        """Returns this replica's row of `fn(stacked)`, which is computed outside the `vmap`."""
        if self.count == 1:
            return fn(stacked)[0]
        row = custom_vmap(lambda stacked, index: fn(stacked)[index])
        # The indices count up from zero, so the rows are already in place and need no gather.
        row.def_vmap(lambda _size, _mapped, stacked, _index: (fn(stacked), True))
        return row(stacked, lax.axis_index(FOLD_AXIS))

    def _shard_map(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        in_specs, out_specs = jax.tree.map(
            self._layout.partition, (inputs, outputs), is_leaf=lambda axis: axis is None
        )
        mesh = self._layout.mesh
        return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
