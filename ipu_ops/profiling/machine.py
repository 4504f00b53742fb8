"""The modelled IPU hardware for which reports estimate memory and cycles."""

import dataclasses
from typing import NamedTuple, Self

from ipu_ops.devices import IPUConfig, SelectionOrder


class Chip(NamedTuple):
    """One generation of IPU. Rates are per cycle and per tile, but `link_bytes` is per IPU."""

    tiles: int
    tile_bytes: int
    clock: float
    float32_operations: int
    float16_operations: int
    memory_bytes: int
    link_bytes: int


_CHIPS = {
    "ipu1": Chip(1216, 256 << 10, 1.6e9, 16, 64, 8, 100),
    "ipu2": Chip(1472, 624 << 10, 1.33e9, 32, 128, 8, 120),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """A modelled device that consists of identical IPUs.

    Attributes:
        tiles_per_ipu: The tiles of each IPU, or 0 for the default of `version`.
        ipus: The number of IPUs, if the device has more than the program uses.
        can_interleave: Whether advice may suggest the `Interleaved` pipeline schedule.
    """

    version: str = "ipu2"
    tiles_per_ipu: int = 0
    selection_order: SelectionOrder = SelectionOrder.AUTO
    ipus: int = 0
    can_interleave: bool = True

    @classmethod
    def of(cls, config: IPUConfig) -> Self:
        return cls(config.ipu_model.version, config.ipu_model.tiles_per_ipu, config.selection_order)

    @property
    def chip(self) -> Chip:
        chip = _CHIPS[self.version]
        return chip._replace(tiles=self.tiles_per_ipu or chip.tiles)

    @property
    def capacity(self) -> int:
        """The memory of one IPU, in bytes."""
        return self.chip.tiles * self.chip.tile_bytes

    def physical_ipus(self, count: int, *, is_plain_pipeline: bool) -> list[int]:
        """Returns the physical IPU of each of a replica's `count` shards.

        >>> Machine().physical_ipus(4, is_plain_pipeline=True)
        [0, 1, 3, 2]

        Args:
            is_plain_pipeline: Whether the program has a pipeline with stage i on shard i.
        """
        order = self.selection_order
        if order is SelectionOrder.SNAKE or (order is SelectionOrder.AUTO and is_plain_pipeline):
            return [shard ^ (shard >> 1 & 1) for shard in range(count)]
        if order is SelectionOrder.HOOF:
            return [*range(0, count, 2), *reversed(range(1, count, 2))]
        return list(range(count))
