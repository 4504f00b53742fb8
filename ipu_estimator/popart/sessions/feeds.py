"""The feeds that pass a run's inputs and anchors (outputs) between a program and an `IStepIO`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_estimator.popart.narrowing import narrowed
from ipu_estimator.popart.sessions.stepio import IStepIO, Type
from ipu_estimator.popart.settings.dataflow import AnchorReturnType, AnchorReturnTypeId
from ipu_ops.extend import ElementSpec, Keep, dequeue, enqueue

_KEEP = {AnchorReturnTypeId.Final: Keep.LAST, AnchorReturnTypeId.Sum: Keep.SUM}


class Feed:
    """An infeed or outfeed of a session's program. `open` attaches it to a run's `IStepIO`."""

    def open(self, io: IStepIO) -> None:
        self._io = io

    def connect(self, replicas: int) -> Any:
        return self

    def close(self) -> None:
        """Delivers any output that was held back until the end of a successful run."""


class Inputs(Feed):
    """The infeed of all the model's inputs. It never runs out, as their sizes are checked first."""

    def __init__(self, types: Mapping[str, Type]) -> None:
        self._types = types

    def dequeue(self) -> dict[str, jax.Array]:
        if not self._types:
            return {}
        leaves, tree = jax.tree.flatten(list(self._types.values()))
        values = dequeue(self, self, ElementSpec(tree, tuple(leaves)))
        return dict(zip(self._types, values, strict=True))

    def open(self, io: IStepIO) -> None:
        super().open(io)
        self._held, self._rows = 0, list[np.ndarray]()

    def peek(self, count: int, at_least: int) -> tuple[int, list[np.ndarray]]:
        if count > self._held:
            new = self._io._read(count - self._held)
            self._rows = (
                list(map(np.concatenate, zip(self._rows, new, strict=True))) if self._held else new
            )
            self._held = count
        return count, [rows[:count] for rows in self._rows]

    def stalled(self, offset: int) -> bool:
        return False

    def advance(self, count: int) -> None:
        self._held, self._rows = self._held - count, [rows[count:] for rows in self._rows]


class Anchor(Feed):
    """The outfeed of one anchor, which is a tensor whose values a run returns.

    Attributes:
        type: The shape and dtype of the tensor, once it has been traced.
    """

    type: Type

    def __init__(self, name: str, art: AnchorReturnType) -> None:
        self._name, self._period = name, art.rp() or 1
        self.keep = _KEEP.get(art.id(), Keep.ALL)

    def enqueue(self, value: Any) -> None:
        self.type = Type(value.shape, value.dtype)
        dtype = _total_dtype(value.dtype) if self.keep is Keep.SUM else value.dtype
        enqueue(self, self, [jnp.asarray(value, dtype)], self.keep)

    def open(self, io: IStepIO) -> None:
        super().open(io)
        self._seen = 0
        self._result: Any = None

    def receive(self, leaves: list[np.ndarray]) -> None:
        (entries,) = leaves
        if self.keep is Keep.ALL:
            self._write(entries[(-self._seen - 1) % self._period :: self._period])
        elif self.keep is Keep.SUM and self._seen:
            self._result = self._result + entries
        else:
            self._result = entries
        self._seen += len(entries)

    def close(self) -> None:
        if self._result is not None:
            what, remedy = f"The sum of {self._name!r}", "Anchor a cast of it to a wider type."
            self._write(narrowed(self._result, self.type.dtype, what, remedy))

    def _write(self, entries: np.ndarray) -> None:
        steps, replicas, *shape = entries.shape
        self._io._write(self._name, entries.reshape(steps * replicas, *shape))


def _total_dtype(dtype: np.dtype) -> Any:
    """Returns a 64-bit dtype for sums, so that they neither overflow nor lose small terms."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.float64
    return {"i": np.int64, "u": np.uint64}.get(dtype.kind, dtype)
