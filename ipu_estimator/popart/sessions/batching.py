"""The number of micro-batches in one run, and the resulting shapes of the anchors' arrays."""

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
        """The number of micro-batches that each replica processes in one run."""
        return self.batches * self.accumulation

    def leading(self, art: AnchorReturnType) -> tuple[int, ...]:
        """Returns the sizes of the axes that precede the tensor's own in an anchor's array."""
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
