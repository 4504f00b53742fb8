"""Pipeline schedules: which stage works on which micro-batch at each time step (tick)."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import NamedTuple


class PipelineSchedule(enum.IntEnum):
    """The order in which K pipeline stages run micro-batches. It affects only memory and time.

    Attributes:
        Grouped: All stages take a forward step, and then all take a backward step. Stage k keeps
            the activations of up to `2 * (K - 1 - k) + 1` micro-batches.
        Interleaved: Each stage alternates between forward and backward steps, in the opposite phase
            to its neighbours. Stage k keeps the activations of up to `K - k` micro-batches.
        Sequential: One micro-batch at a time.
    """

    Grouped = 0
    Interleaved = 1
    Sequential = 2


class Recompute(enum.Enum):
    """Which activations a pipeline stage recomputes in its backward pass instead of storing."""

    NOTHING = "keeps its activations"
    FROM_INPUTS = "keeps its inputs"
    FROM_CHECKPOINTS = "keeps its inputs, and the values given to `recomputation_checkpoint`"


class Slot(NamedTuple):
    """One entry of a pipeline's schedule: a stage's forward or backward pass on a micro-batch."""

    stage: int
    backward: bool
    micro_batch: int


@dataclasses.dataclass(frozen=True)
class PipelineForm:
    """The static description of a pipeline: its stages, their shards and its schedule.

    Attributes:
        parts: A (stage, shard) pair for each function, in order. A stage may have many functions.
    """

    parts: tuple[tuple[int, int], ...]
    schedule: PipelineSchedule
    training: bool
    recompute: Recompute = Recompute.NOTHING

    @property
    def stages(self) -> int:
        return self.parts[-1][0] + 1

    def table(self, micro_batches: int) -> Iterator[list[Slot]]:
        """Yields, for each tick, the steps that can run at the same time.

        >>> form = PipelineForm(((0, 0), (1, 1)), PipelineSchedule.Interleaved, training=True)
        >>> for tick in form.table(2):
        ...     print(*(f"{'FB'[slot.backward]}{slot.stage}:{slot.micro_batch}" for slot in tick))
        F0:0
        F1:0
        F0:1 B1:0
        F1:1 B0:0
        B1:1
        B0:1
        """
        period, starts = self._timing()
        for tick in range(max(starts.values()) + period * (micro_batches - 1) + 1):
            due = ((step, *divmod(tick - start, period)) for step, start in starts.items())
            yield [Slot(*step, m) for step, m, rest in due if not rest and 0 <= m < micro_batches]

    def _timing(self) -> tuple[int, dict[tuple[int, bool], int]]:
        """Returns the ticks between micro-batches, and the tick of each pass of micro-batch 0."""
        forward = [(stage, False) for stage in range(self.stages)]
        backward = [(stage, True) for stage in reversed(range(self.stages))]
        steps = forward + backward if self.training else forward
        starts = {step: position for position, step in enumerate(steps)}
        if self.schedule is PipelineSchedule.Sequential:
            return len(steps), starts
        if not self.training:
            return 1, starts
        if self.schedule is PipelineSchedule.Interleaved:
            return 2, starts
        # Forward steps take the even ticks, and backward steps the odd ones.
        return 2, {step: 2 * position - step[1] for step, position in starts.items()}
