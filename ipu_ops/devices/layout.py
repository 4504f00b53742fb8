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
    """Returns how many replicas of a program that uses `shards` IPUs fit in `ipus` IPUs.

    Each replica's IPU count is rounded up to a power of two, as on the hardware.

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

    A distributed job's processes share the replicas equally. If there is just one replica, every
    process runs it.
    """

    replicas: int
    devices: tuple[jax.Device, ...]

    @classmethod
    @functools.cache
    def fit(cls, replicas: int, available: Sequence[jax.Device]) -> Self:
        """Returns the layout on as many `available` devices as can share `replicas` equally."""
        groups = _devices_per_process(replicas, available)
        share, most = replicas // len(groups), min(map(len, groups))
        used = max(n for n in range(1, most + 1) if share % n == 0)
        return cls(replicas, tuple(device for group in groups for device in group[:used]))

    @classmethod
    def spread(
        cls, replicas: int, shards: Sequence[int], available: Sequence[jax.Device]
    ) -> dict[int, Self]:
        """Returns a layout for each of a pipeline's `shards` (IPU numbers), on disjoint devices.

        Returns `{}` if there is one shard, or too few devices. Each replica stays in one process.
        """
        count = len(shards)
        if count < 2 or not available:
            return {}
        groups = _devices_per_process(replicas, available)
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
        """Returns a `PartitionSpec` that shards the axis `replica_axis`. `None` replicates."""
        if replica_axis is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * replica_axis, DEVICE_AXIS)

    @functools.cache  # noqa: B019 (layouts are few, and `fit` keeps them anyway)
    def sharding(self, replica_axis: int | None) -> Sharding:
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, self.partition(replica_axis))


def _devices_per_process(replicas: int, available: Sequence[jax.Device]) -> list[list[jax.Device]]:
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
