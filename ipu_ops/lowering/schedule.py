"""The order in which a pipeline's stages work, as one table."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import NamedTuple


class PipelineSchedule(enum.IntEnum):
    """When each of K stages runs which micro-batch. It changes memory and time, but no result.

    Attributes:
        Grouped: All stages take a forward step, and then all take a backward step. Stage k keeps
            the activations of up to `2 * (K - 1 - k) + 1` micro-batches.
        Interleaved: Neighbours alternate between forward and backward. Stage k keeps up to `K - k`.
        Sequential: One micro-batch at a time.
    """

    Grouped = 0
    Interleaved = 1
    Sequential = 2


class Recompute(enum.Enum):
    """What a stage keeps between its forward and its backward step."""

    NOTHING = "keeps its activations"
    FROM_INPUTS = "keeps its inputs"
    FROM_CHECKPOINTS = "keeps its inputs, and the values given to `recomputation_checkpoint`"


class Slot(NamedTuple):
    """One stage's step on one micro-batch."""

    stage: int
    backward: bool
    micro_batch: int


@dataclasses.dataclass(frozen=True)
class PipelineForm:
    """What makes a loop over micro-batches a pipeline.

    Attributes:
        parts: The stage and the shard of each stage function, in order. A stage may have several.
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
        period, starts = self._rhythm()
        for tick in range(max(starts.values()) + period * (micro_batches - 1) + 1):
            due = ((step, *divmod(tick - start, period)) for step, start in starts.items())
            yield [Slot(*step, m) for step, m, rest in due if not rest and 0 <= m < micro_batches]

    def _rhythm(self) -> tuple[int, dict[tuple[int, bool], int]]:
        """The ticks between two micro-batches, and the tick of each step of the first one."""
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
