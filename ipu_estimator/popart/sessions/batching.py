"""How many micro-batches one run takes, and what each kind of anchor returns of them."""

import dataclasses
from typing import Self

from ipu_estimator.popart.errors import popart_exception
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
        def count(name: str, is_enabled: bool) -> int:
            if is_enabled and getattr(options, name) < 1:
                raise popart_exception(
                    f"`{name}` must be at least 1, got {getattr(options, name)}."
                )
            return getattr(options, name) if is_enabled else 1

        return cls(
            flow.batchesPerStep(),
            count("accumulationFactor", options.enableGradientAccumulation),
            count("replicatedGraphCount", options.enableReplicatedGraphs),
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
            sizes = [self.batches // period(art), self.accumulation, self.replicas]
        return tuple(size for size in sizes if size > 1)

    def __str__(self) -> str:
        return (
            f"{self.batches} batches per step, an accumulation factor of {self.accumulation} and "
            f"{self.replicas} replicas"
        )


def period(art: AnchorReturnType) -> int:
    return art.rp() if art.id() is AnchorReturnTypeId.EveryN else 1
