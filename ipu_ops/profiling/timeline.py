"""The timeline of a pipeline, computed from its schedule and the cycles of its stages."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from ipu_ops.lowering.schedule import Slot
from ipu_ops.profiling.machine import Chip
from ipu_ops.profiling.operations import PipelineRun


class Bar(NamedTuple):
    """The interval that one IPU spends on one stage's forward or backward pass of a micro-batch."""

    slot: Slot
    shard: int
    start: float
    cycles: float


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The timing of a pipeline over the micro-batches of one weight update.

    All shards (IPUs) start each step of the schedule together, and wait for the slowest to end it.

    Attributes:
        costs: By (stage, is_backward), the cycles that one micro-batch takes on each shard.
    """

    run: PipelineRun
    costs: Mapping[tuple[int, bool], Mapping[int, float]]

    @classmethod
    def of(cls, run: PipelineRun, chip: Chip) -> Self:
        costs: dict[tuple[int, bool], dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for operation in run.operations:
            site = operation.site
            assert site.task is not None
            share = site.count / (run.windows * run.micro_batches) if run.windows else 0
            step = site.task.stage, run.form.training and site.is_backward
            costs[step][operation.shard] += share * operation.work.cycles(chip)
        return cls(run, dict(costs))

    def stage_cycles(self, stage: int, backward: bool) -> float:
        return sum(self.costs.get((stage, backward), {}).values())

    def bars(self) -> Iterator[Bar]:
        now = 0.0
        for slots in self.run.form.table(self.run.micro_batches):
            busy: dict[int, float] = defaultdict(float)
            for slot in slots:
                for shard, cycles in self.costs.get((slot.stage, slot.backward), {}).items():
                    yield Bar(slot, shard, now + busy[shard], cycles)
                    busy[shard] += cycles
            now += max(busy.values(), default=0)

    def cycles(self) -> float:
        return max((bar.start + bar.cycles for bar in self.bars()), default=0)

    def idle_share(self) -> float:
        """Returns the fraction of the time that the pipeline's shards are idle, on average."""
        busy = self.run.micro_batches * sum(sum(each.values()) for each in self.costs.values())
        available = self.cycles() * len({shard for _, shard in self.run.form.parts})
        return max(0, 1 - busy / available) if available else 0
