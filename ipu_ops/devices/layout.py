"""Which JAX device hosts which replica."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ipu_ops import errors

DEVICE_AXIS = "ipu_device"


def count_replicas(*, ipus: int, shards: int) -> int:
    """Returns how many copies of a program fit on a device.

    A replica takes a power-of-two number of IPUs, as on the hardware.

    >>> count_replicas(ipus=8, shards=3)
    2
    """
    footprint = 1 << (shards - 1).bit_length()
    if ipus % footprint:
        raise errors.InternalError(
            None,
            None,
            f"The program uses {shards} shards, so each replica takes {footprint} IPUs, but the "
            f"device has {ipus}. Configure a multiple of {footprint} IPUs, for example with "
            f"`IPUConfig.auto_select_ipus = {footprint}`.",
        )
    return ipus // footprint


@dataclasses.dataclass(frozen=True)
class Layout:
    """Replicas spread evenly, in order, over JAX devices."""

    replicas: int
    devices: tuple[jax.Device, ...]

    @classmethod
    @functools.cache
    def fit(cls, replicas: int, available: Sequence[jax.Device]) -> Self:
        """Uses as many of the available devices as can hold equal numbers of replicas."""
        used = max(n for n in range(1, len(available) + 1) if replicas % n == 0)
        return cls(replicas, tuple(available[:used]))

    @classmethod
    def spread(
        cls, replicas: int, shards: Sequence[int], available: Sequence[jax.Device]
    ) -> dict[int, Self]:
        """Gives each of a pipeline's shards devices of its own, or none if there are too few."""
        count = len(shards)
        if not 1 < count <= len(available):
            return {}
        usable = tuple(available[: len(available) // count * count])
        return {shard: cls.fit(replicas, usable[i::count]) for i, shard in enumerate(shards)}

    @property
    def fold(self) -> int:
        """The number of replicas that share one device."""
        return self.replicas // len(self.devices)

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (DEVICE_AXIS,))

    @staticmethod
    def partition(replica_axis: int | None) -> PartitionSpec:
        """Splits `replica_axis` over the devices. With `None`, each device has the whole array."""
        if replica_axis is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * replica_axis, DEVICE_AXIS)

    @functools.cache  # noqa: B019 (layouts are few, and `fit` keeps them anyway)
    def sharding(self, replica_axis: int | None) -> Sharding:
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, self.partition(replica_axis))
