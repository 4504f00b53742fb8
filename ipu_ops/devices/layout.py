"""Assigns the replicas of a program to JAX devices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ipu_ops import errors
from ipu_ops.devices import hosts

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
            f"The program uses {shards} shards, so each replica takes {footprint} IPUs, but the "
            f"device has {ipus}. Configure a multiple of {footprint} IPUs, for example with "
            f"`IPUConfig.auto_select_ipus = {footprint}`."
        )
    return ipus // footprint


@dataclasses.dataclass(frozen=True)
class Layout:
    """An assignment of replicas to JAX devices, in order and equally many to each device.

    Each process of a distributed job has an equal share. If there is one replica, they all run it.
    """

    replicas: int
    devices: tuple[jax.Device, ...]

    @classmethod
    @functools.cache
    def fit(cls, replicas: int, available: Sequence[jax.Device]) -> Self:
        """Returns the layout with the most devices that can hold equal numbers of replicas."""
        groups = _by_process(replicas, available)
        share, most = replicas // len(groups), min(map(len, groups))
        used = max(n for n in range(1, most + 1) if share % n == 0)
        return cls(replicas, tuple(device for group in groups for device in group[:used]))

    @classmethod
    def spread(
        cls, replicas: int, shards: Sequence[int], available: Sequence[jax.Device]
    ) -> dict[int, Self]:
        """Returns a layout on separate devices for each pipeline shard, or `{}` if too few exist.

        All the shards of one replica are in one process.
        """
        count = len(shards)
        if count < 2 or not available:
            return {}
        groups = _by_process(replicas, available)
        each = min(map(len, groups)) // count
        usable = tuple(device for group in groups for device in group[: each * count])
        return {s: cls.fit(replicas, usable[i::count]) for i, s in enumerate(shards) if usable}

    @functools.cached_property
    def spans_hosts(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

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
        """Returns the spec that shards `replica_axis` over the devices, or replicates if `None`."""
        if replica_axis is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * replica_axis, DEVICE_AXIS)

    @functools.cache  # noqa: B019 (layouts are few, and `fit` keeps them anyway)
    def sharding(self, replica_axis: int | None) -> Sharding:
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, self.partition(replica_axis))


def _by_process(replicas: int, available: Sequence[jax.Device]) -> list[list[jax.Device]]:
    """Returns the devices of each process that runs a share of the replicas."""
    groups, processes = hosts.devices_by_process(available), hosts.count()
    if not all(groups):
        raise ValueError(
            f"`jax_devices` has no device of process {groups.index([])}. Give every process the "
            "same list, with devices of them all, or an int for the first few of each."
        )
    if replicas == 1:
        return [groups[jax.process_index()]]
    if replicas % processes:
        raise ValueError(
            f"{replicas} replicas cannot be shared equally among {processes} processes. Use a "
            f"multiple of {processes} replicas, or a number of processes that divides {replicas}."
        )
    return groups
