"""Checksums of consumed elements, with which a resumed run detects that its data has changed.

Each pytree leaf has its own checksums, so labels can be compared even if images vary at random.
"""

import collections
import copy
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ipu_ops.feeds.staging import Chunk

_HEAD_LENGTH = 8
_SAMPLE_SIZE = 256
_KEPT_BYTES, _KEPT_CHUNKS = 64 << 20, 4096

Checksums = Sequence[int]
"""A checksum for each leaf."""


class InputHistory:
    """Records checksums of the input elements that a program has consumed.

    Attributes:
        head: The checksums of each of the first few elements.
        totals: The running checksums of all the consumed elements, or `None` if several processes
            have divided them.
        has_checksums: Whether `head` and `totals` cover every element, and are still updated.
        origin: The random seeds with which the source started, as JSON values.
        kept: The most recently consumed elements, if the source cannot produce them again.
    """

    def __init__(self, origin: dict[str, Any], *, has_checksums: bool, keeps_chunks: bool) -> None:
        self.has_checksums = has_checksums
        self.head: list[Checksums] = []
        self.totals: list[int] | None = []
        self.origin = origin
        self.kept: collections.deque[Chunk] = collections.deque()
        self._keeps_chunks, self._kept_bytes = keeps_chunks, 0

    @property
    def missing_from_head(self) -> int:
        """How many more elements `head` will take."""
        return _HEAD_LENGTH - len(self.head) if self.has_checksums else 0

    def add(self, chunk: Chunk) -> None:
        if self.has_checksums and chunk.start < _HEAD_LENGTH:
            self.head += _element_checksums(chunk.slice(0, _HEAD_LENGTH - chunk.start))
        if self.has_checksums and self.totals is not None:
            self.totals += [0] * (len(chunk.arrays) - len(self.totals))
            for leaf, array in enumerate(chunk.arrays):
                self.totals[leaf] = zlib.crc32(_sample(array), self.totals[leaf])
        if self._keeps_chunks:
            self.kept.append(chunk)
            self._kept_bytes += _nbytes(chunk)
            while self._kept_bytes > _KEPT_BYTES or len(self.kept) > _KEPT_CHUNKS:
                self._kept_bytes -= _nbytes(self.kept.popleft())

    def take_back(self, position: int) -> list[Chunk] | None:
        """Removes and returns the stored copies of the consumed elements from `position` on.

        Returns `None` if the element at `position` is no longer stored.
        """
        if not self.kept or self.kept[0].start > position:
            return None
        chunks = []
        while self.kept and self.kept[-1].start >= position:  # Each holds one element.
            chunks.append(self.kept.pop())
            self._kept_bytes -= _nbytes(chunks[-1])
        return chunks[::-1]

    def checksums(self) -> dict[str, Any] | None:
        if not self.has_checksums:
            return None
        return {"head": list(self.head), "totals": copy.copy(self.totals)}

    def restore(self, checksums: dict[str, Any] | None) -> None:
        """Loads the `checksums` that a checkpoint saved. If they are `None`, stops checksumming."""
        if checksums:
            self.head, self.totals = list(checksums["head"]), copy.copy(checksums["totals"])
        else:
            self.has_checksums = False

    def differing(self, totals: Checksums) -> set[int]:
        """Returns the indices of the leaves whose running checksums differ from `totals`."""
        return _differing([self.totals or ()], [totals])


class Preview:
    """The next few input elements and their checksums, to compare two iterations over the data."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = list(chunks)
        self.sums = [sums for chunk in self._chunks for sums in _element_checksums(chunk)]

    def differing(self, sums: Sequence[Checksums]) -> set[int]:
        """Returns the indices of the leaves whose checksum differs from `sums` in any element."""
        return _differing(self.sums, sums)

    def varying(self) -> set[int]:
        """Returns the indices of the leaves that are not the same in all the elements."""
        return _differing(self.sums[1:], self.sums[:-1])

    def is_shuffle_of(self, other: "Preview", leaf: int) -> bool:
        """Whether most examples that both previews share have moved, judging by pytree `leaf`."""
        ours, theirs = self.example_checksums(leaf), other.example_checksums(leaf)
        known = set(theirs)
        stayed = sum(a == b for a, b in zip(ours, theirs, strict=False))
        return sum(example in known for example in ours) > 2 * stayed

    def example_checksums(self, leaf: int) -> list[int]:
        arrays = (array for chunk in self._chunks for array in chunk.arrays[leaf : leaf + 1])
        batches = (np.atleast_1d(batch) for array in arrays for batch in array)
        return [zlib.crc32(example.tobytes()) for batch in batches for example in batch]


def _differing(ours: Sequence[Checksums], theirs: Sequence[Checksums]) -> set[int]:
    pairs = itertools.zip_longest(ours, theirs, fillvalue=())
    leaves = (enumerate(itertools.zip_longest(*pair)) for pair in pairs)
    return {leaf for element in leaves for leaf, (a, b) in element if a != b}


def _element_checksums(chunk: Chunk) -> list[Checksums]:
    return [[zlib.crc32(_sample(x[i : i + 1])) for x in chunk.arrays] for i in range(chunk.size)]


def _sample(elements: np.ndarray) -> bytes:
    rows = elements.reshape(len(elements), -1)
    return rows[:, :: (rows.shape[1] // _SAMPLE_SIZE) | 1].tobytes()


def _nbytes(chunk: Chunk) -> int:
    return sum(array.nbytes for array in chunk.arrays)
