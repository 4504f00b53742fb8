"""The devices that run a program, and how its values are sharded over them."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout
from ipu_ops.execution.run import Distribution
from ipu_ops.lowering.bodies import Atom
from ipu_ops.lowering.placement import ShardPlacement
from ipu_ops.lowering.sharded import NOTHING_SHARDED, ShardedValues
from ipu_ops.lowering.variation import Variation


@dataclasses.dataclass(frozen=True)
class Target:
    """The devices that run a program or a part of it.

    Attributes:
        variation: The values that differ between replicas, and so have a leading replica axis.
        sharded: The values that all replicas share, and of which each device holds a part.
        shards: The layout of each shard (IPU), if there are enough JAX devices for them all.
        placement: The shard that runs each equation, if there are `shards`.
        runs_once: Whether the program only computes initial values.
    """

    layout: Layout
    variation: Variation
    sharded: ShardedValues = NOTHING_SHARDED
    shards: Mapping[int, Layout] = dataclasses.field(default_factory=dict)
    placement: ShardPlacement | None = None
    runs_once: bool = False

    def on(self, shard: int, *, whole: bool = False) -> Self:
        """Returns the target for one shard.

        If `whole` is true, equations in inner loops and branches also run on that shard.
        """
        layout = self.shards.get(shard, self.layout)
        return dataclasses.replace(self, layout=layout, placement=None if whole else self.placement)

    def put(self, value: Any, atom: Atom) -> Any:
        """Puts a value on these devices, with the sharding of the jaxpr variable `atom`."""
        return self.shard(value, self._split_axis(atom))

    def shard(self, value: Any, axis: int | None) -> Any:
        """Divides a value among the devices along `axis`. With one process, NumPy data stays."""
        sharding = self.layout.sharding(axis)
        if isinstance(value, jax.Array):
            return value if value.sharding == sharding else hosts.put(value, sharding)
        return hosts.put(value, sharding) if self.layout.spans_hosts else value

    def sharding(self, atom: Atom) -> jax.sharding.Sharding:
        """Returns how the value of the jaxpr variable `atom` is laid out over these devices."""
        return self.layout.sharding(self._split_axis(atom))

    def _split_axis(self, atom: Atom) -> int | None:
        return 0 if atom in self.variation else self.sharded.axis(atom)

    def axis(self, atom: Atom) -> int | None:
        """Returns the position of the replica axis in the value of `atom`, if it has one."""
        return 0 if atom in self.variation else None

    def distribution(self, atom: Atom) -> Distribution:
        return Distribution.of(varies=atom in self.variation)

    def form(self, atom: Atom) -> Hashable:
        """Returns the `Stored.form` of the value of `atom`, when it is on these devices."""
        return self.sharding(atom), self.layout.replicas if atom in self.variation else None

    def convert(self, value: Any, source: Atom, destination: Atom) -> Any:
        """Adds a replica axis to `value` if the atom `destination` has one and `source` has not."""
        if not isinstance(value, jax.Array):  # A literal may be a Python number.
            value = np.asarray(value, source.aval.dtype)
        if destination in self.variation and source not in self.variation:
            return self.broadcast(value)
        return value

    def convert_all(
        self, values: Sequence[Any], sources: Sequence[Atom], destinations: Sequence[Atom]
    ) -> list[Any]:
        return list(map(self.convert, values, sources, destinations))

    def broadcast(self, value: Any) -> Any:
        """Adds a leading replica axis, with a copy of the value for each replica."""
        return jnp.broadcast_to(value, (self.layout.replicas, *jnp.shape(value)))
