"""The modelled IPU hardware for which reports estimate memory and cycles."""

import dataclasses
from typing import NamedTuple

from ipu_ops.devices.options import SelectionOrder


class Chip(NamedTuple):
    """The size and speed of one generation of IPU, whose cores are called tiles.

    The `operations` fields and `memory_bytes` are per cycle and tile. `link_bytes`, the bandwidth
    to other IPUs, is per cycle and IPU.
    """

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
        tiles_per_ipu: The tiles (cores) of each IPU, or 0 for as many as the chip `version` has.
        ipus: The least number of IPUs to report. A program that needs more gets more.
        can_interleave: Whether advice may suggest the `Interleaved` pipeline schedule.
    """

    version: str = "ipu2"
    tiles_per_ipu: int = 0
    selection_order: SelectionOrder = SelectionOrder.AUTO
    ipus: int = 0
    can_interleave: bool = True

    @property
    def chip(self) -> Chip:
        chip = _CHIPS[self.version]
        return chip._replace(tiles=self.tiles_per_ipu or chip.tiles)

    @property
    def capacity(self) -> int:
        """The memory of one IPU, in bytes."""
        return self.chip.tiles * self.chip.tile_bytes

    def physical_ipus(self, count: int, *, is_plain_pipeline: bool) -> list[int]:
        """Returns the physical IPU for each of the `count` shards (one-IPU parts) of a model.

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


def format_bytes(count: float) -> str:
    """Formats a number of bytes with a binary prefix.

    >>> format_bytes(512), format_bytes(3 << 19)
    ('512 B', '1.5 MiB')
    """
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
