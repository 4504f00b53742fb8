"""Values that take no memory until it is known which devices need which part of them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from ipu_ops.execution import regions
from ipu_ops.execution.regions import Region


class LazyArray:
    """An immutable array that is read or computed on demand, such as one in a checkpoint."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.nbytes = regions.nbytes(self)

    def read(self, region: Region) -> np.ndarray:
        """Returns the elements in a region, which has a `range` for each axis."""
        raise NotImplementedError

    def put(self, sharding: Sharding) -> jax.Array:
        """Returns a new JAX array. Each process reads only what its own devices hold."""
        return put_in_slabs(self, sharding)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(regions.copy(self, regions.whole(self.shape)), dtype)


def put_in_slabs(source: Any, sharding: Sharding) -> jax.Array:
    """Copies a NumPy or lazy array to devices, holding only one slab on the host at a time."""
    shards = []
    for region, devices in regions.holders(sharding, source.shape).items():
        if local := [device for device in devices if device in sharding.addressable_devices]:
            shard = _shard(source, region, local[0])
            shards += [shard, *(jax.device_put(shard, device) for device in local[1:])]
    return jax.make_array_from_single_device_arrays(source.shape, sharding, shards)


def _shard(source: Any, region: Region, device: Any) -> jax.Array:
    """The result owns its memory. A buffer that a CPU device borrowed could not be donated."""
    slabs = list(regions.slabs(region, source.dtype))
    if len(slabs) <= 1:
        borrowed = jax.device_put(regions.read(source, region), device)
        return jax.block_until_ready(jax.device_put(borrowed, device, may_alias=False))
    shard = _zeros_on(device)(regions.shape_of(region), source.dtype)
    for slab in slabs:
        corner = [part.start - axis.start for part, axis in zip(slab, region, strict=True)]
        shard = _update(shard, regions.read(source, slab), corner).block_until_ready()
    return shard


@functools.cache
def _zeros_on(device: Any) -> Any:
    sharding = jax.sharding.make_single_device_sharding(device)
    return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=sharding)


_update = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)
