"""How many micro-batches one run takes, and what each kind of anchor returns of them."""

import dataclasses
from typing import Self

from ipu_estimator.popart.settings.dataflow import AnchorReturnType, AnchorReturnTypeId, DataFlow
from ipu_estimator.popart.settings.options import SessionOptions


@dataclasses.dataclass(frozen=True)
class Batching:
    """The batches per step, the accumulation factor and the number of replicas."""

    batches: int
    accumulation: int
    replicas: int

    @classmethod
    def of(cls, flow: DataFlow, options: SessionOptions) -> Self:
        return cls(
            flow.batchesPerStep(),
            options.accumulationFactor if options.enableGradientAccumulation else 1,
            options.replicatedGraphCount if options.enableReplicatedGraphs else 1,
        )

    @property
    def steps(self) -> int:
        """The micro-batches of one replica."""
        return self.batches * self.accumulation

    def leading(self, art: AnchorReturnType) -> tuple[int, ...]:
        """The axes that an anchor's array has before the tensor's own."""
        if art.id() in (AnchorReturnTypeId.Final, AnchorReturnTypeId.Sum):
            sizes = [self.replicas]
        else:
            sizes = [self.batches // (art.rp() or 1), self.accumulation, self.replicas]
        return tuple(size for size in sizes if size > 1)

    def __str__(self) -> str:
        return (
            f"{self.batches} batches per step, an accumulation factor of {self.accumulation} and "
            f"{self.replicas} replicas"
        )
