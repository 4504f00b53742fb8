"""Joins consecutive passes into one call, where each slice of the batch can go through them alone.

A task then takes its examples through all the passes while they are in the cache, and fetches the
next examples during a product.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from ipu_ops.tuned.assembly import Assembly
from ipu_ops.tuned.grouping import CACHED_WEIGHTS
from ipu_ops.tuned.nodes import Node, Slice, Window, Write

_FEWEST_UNITS = 16  # With fewer, threads would be idle.
_MOST_STAGES = 12
_MOST_FLOATS = 96 << 10  # In one unit of a pass, so that it stays in the second-level cache.


@dataclasses.dataclass
class Chain:
    """The passes of one call. The first is group number `position`.

    Attributes:
        units: Into how many independent slices their rows divide, or 0 if nothing links them.
        overwrites: Maps an operand to the output that takes over its buffer.
    """

    position: int
    stages: list[Assembly]
    units: int = 0
    overwrites: dict[Node, Node] = dataclasses.field(default_factory=dict)

    @property
    def outputs(self) -> list[Node]:
        return [node for stage in self.stages for node in stage.outputs]

    @property
    def inputs(self) -> list[Node]:
        outputs = set(self.outputs)
        read = (node for stage in self.stages for node in stage.inputs if node not in outputs)
        return list(dict.fromkeys(read))

    def windows(self) -> dict[Node, Window]:
        read = {node: node.window for node in self.inputs if isinstance(node, Slice)}
        return read | {x: x.window for x in self.outputs if isinstance(x, Write) and x.window}

    def behind_windows(self) -> list[Node]:
        return [node for window in self.windows().values() for node in window]

    def operands(self) -> list[Node]:
        whole = (node for node in self.inputs if not isinstance(node, Slice))
        return list(dict.fromkeys([*whole, *self.behind_windows()]))


def chain(stages: Iterable[Assembly], ready: Mapping[Node, int]) -> list[Chain]:
    """`ready` gives the number of the last pass that each node waits for."""
    chains: list[Chain] = []
    for position, stage in enumerate(stages):
        if chains and (units := _units_with(chains[-1], stage, ready)) >= _FEWEST_UNITS:
            chains[-1].stages.append(stage)
            chains[-1].units = units
        else:
            chains.append(Chain(position, [stage]))
    return chains


def _units_with(chain: Chain, stage: Assembly, ready: Mapping[Node, int]) -> int:
    """Returns the units that `chain` would have with `stage`, or 0 if they are better apart."""
    writers = {node: earlier for earlier in chain.stages for node in earlier.outputs}
    links = [node for node in stage.inputs if node in writers]
    alone = Chain(0, [stage])
    others = {*alone.operands(), *alone.inputs} - set(links)
    if not links or any(ready[node] >= chain.position for node in others):
        return 0
    if any(node in links for node in alone.behind_windows()):
        return 0
    if any(isinstance(node, Write) and node.window for node in links):
        return 0
    units = math.gcd(
        chain.units, *(x.slices(node) for node in links for x in (writers[node], stage))
    )
    stages = [*chain.stages, stage]
    weights = sum(x.product.depth * x.product.columns for x in stages if x.product)
    fits = (
        len(stages) <= _MOST_STAGES
        and weights <= CACHED_WEIGHTS
        and max(x.size for x in stages) <= units * _MOST_FLOATS
    )
    return units if fits else 0
