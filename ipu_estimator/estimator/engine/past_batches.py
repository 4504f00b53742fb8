"""The batches that `train` has consumed: those that are still in memory, or else read again."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from ipu_estimator.estimator.engine.inputs import Input
from ipu_ops import errors
from ipu_ops.extend import ElementSpec, Prefetcher


class PastBatches:
    """Hands out consumed batches again, from `position` on. Close it afterwards.

    Args:
        chunks: The newest batches, as the reader stacked them.
    """

    def __init__(self, data: Input, chunks: Iterable[Any]) -> None:
        self._data, self._chunks, self.position = data, list(chunks), 0
        self._reader: Prefetcher | None = None
        self._cleanup = contextlib.ExitStack()

    def take(self, count: int, spec: ElementSpec) -> list[np.ndarray]:
        """Returns the next `count` batches, with each of their arrays stacked."""
        start, self.position = self.position, self.position + count
        if not self._chunks or start < self._chunks[0].start:
            return self._read(start, count, spec)
        parts = [
            chunk.slice(max(0, start - chunk.start), self.position - chunk.start).arrays
            for chunk in self._chunks
            if start < chunk.start + chunk.size and chunk.start < self.position
        ]
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def are_verified(self) -> bool:
        """Returns whether the data, if it was read again, has a batch that is known to be right."""
        if self._reader is None or not self._chunks:
            return True
        known = self._chunks[0].slice(0, 1)
        pairs = zip(self._read(known.start, 1, known.spec), known.arrays, strict=True)
        return all(new.tobytes() == old.tobytes() for new, old in pairs)

    def close(self) -> None:
        self._cleanup.close()

    def _read(self, start: int, count: int, spec: ElementSpec) -> list[np.ndarray]:
        if self._reader is None or self._reader.position > start:
            self.close()
            self._reader = self._cleanup.enter_context(self._data.reopened())
        self._reader.seek(start)
        found, leaves = self._reader.peek(count, spec)
        if found < count:
            raise errors.FailedPreconditionError(
                "`input_fn` gave other batches when it was called again."
            )
        self._reader.advance(count)
        return leaves
