"""The batches that `train` has consumed: those that are still in memory, or else read again."""

import contextlib
import logging
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from ipu_estimator.estimator.engine.inputs import Input
from ipu_ops import errors
from ipu_ops.extend import ElementSpec, Prefetcher

_logger = logging.getLogger("ipu_estimator")

MOST_SECONDS = 30 * 60  # To read the data again, and of steps to run again.
QUIET_SECONDS = 30
LONG_REPLAY = "The loss or a weight is not finite. To find the cause, %s. Ctrl-C skips that."
OTHER_BATCHES = "`input_fn` gave other batches when it was called again."
_PATIENCE_SECONDS = 120.0
_SKIP_AT_ONCE = 64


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
            self._reader = self._cleanup.enter_context(self._data.reopened(_PATIENCE_SECONDS))
        _skip(self._reader, start)
        found, leaves = self._reader.peek(count, spec)
        if found < count:
            raise errors.FailedPreconditionError(OTHER_BATCHES)
        self._reader.advance(count)
        return leaves


def _skip(reader: Prefetcher, position: int) -> None:
    if reader.can_seek:
        reader.seek(position)
    began, has_warned = time.monotonic(), False
    while reader.position < position:
        if reader.spec_at(0) is None:
            raise errors.FailedPreconditionError(OTHER_BATCHES)
        reader.skip_to(min(position, reader.position + _SKIP_AT_ONCE))
        if (seconds := time.monotonic() - began) > MOST_SECONDS:
            raise errors.FailedPreconditionError("Reading the data again took too long.")
        if seconds > QUIET_SECONDS and not has_warned:
            _logger.warning(LONG_REPLAY, f"{position} batches are being read again")
            has_warned = True
