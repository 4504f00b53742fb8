"""Where a program runs, and in what form its values are held there."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout
from ipu_ops.lowering.bodies import Atom
from ipu_ops.lowering.placement import ShardPlacement
from ipu_ops.lowering.variation import Variation


@dataclasses.dataclass(frozen=True)
class Target:
    """The devices of a program, or of one of its pieces.

    Attributes:
        variation: Which values have a leading replica axis.
        shards: The layout of each shard, if a pipeline has enough JAX devices to keep them apart.
        placement: In that case, which shard does what.
        runs_once: Whether the program only computes initial values.
    """

    layout: Layout
    variation: Variation
    shards: Mapping[int, Layout] = dataclasses.field(default_factory=dict)
    placement: ShardPlacement | None = None
    runs_once: bool = False

    def on(self, shard: int, *, whole: bool = False) -> Self:
        """The target of work on one shard. If `whole`, none of that work is put elsewhere."""
        layout = self.shards.get(shard, self.layout)
        return dataclasses.replace(self, layout=layout, placement=None if whole else self.placement)

    def put(self, value: Any, atom: Atom) -> Any:
        """Brings a value to these devices, in the form that a variable holds it."""
        return self.split(value, self.axis(atom))

    def putter(self, atoms: Sequence[Atom]) -> Callable[[Sequence[Any]], list[Any]]:
        """Makes a `put` for all of some variables, which is quick for values that need no move."""
        wanted = [(atom, self.layout.sharding(self.axis(atom))) for atom in atoms]
        as_it_is = None if self.layout.spans_hosts else np.ndarray
        return lambda values: [
            x if type(x) is as_it_is or getattr(x, "sharding", None) is place else self.put(x, atom)
            for x, (atom, place) in zip(values, wanted, strict=True)
        ]

    def split(self, value: Any, replica_axis: int | None) -> Any:
        """Gives each device its rows. In one process, host data can go with the kernel's call."""
        sharding = self.layout.sharding(replica_axis)
        if isinstance(value, jax.Array):
            return value if value.sharding == sharding else hosts.put(value, sharding)
        return hosts.put(value, sharding) if self.layout.spans_hosts else value

    def axis(self, atom: Atom) -> int | None:
        return 0 if atom in self.variation else None

    def convert(self, value: Any, source: Atom, destination: Atom) -> Any:
        """Passes a value from one variable to another, which may be the first to vary."""
        if not isinstance(value, jax.Array):  # A literal may be a Python number.
            value = np.asarray(value, source.aval.dtype)
        if destination in self.variation and source not in self.variation:
            return self.spread(value)
        return value

    def convert_all(
        self, values: Sequence[Any], sources: Sequence[Atom], destinations: Sequence[Atom]
    ) -> list[Any]:
        return list(map(self.convert, values, sources, destinations))

    def spread(self, value: Any) -> Any:
        """Gives each replica a copy."""
        return jnp.broadcast_to(value, (self.layout.replicas, *jnp.shape(value)))
