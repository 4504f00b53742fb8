"""A record of the elements that were consumed, by which a resumed run recognises its data.

Each leaf has its own checksums, so labels can show the order of images that are randomly augmented.
"""

import collections
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ipu_ops.feeds.staging import Chunk

_HEAD_LENGTH = 8
_SAMPLE_SIZE = 256
_KEPT_BYTES, _KEPT_CHUNKS = 64 << 20, 4096

Sums = Sequence[int]
"""A checksum for each leaf."""


class Trail:
    """Follows the elements of a source as they are consumed.

    Attributes:
        head: The checksums of each of the first few elements.
        totals: The checksums of all the elements together.
        is_whole: Whether those cover every element so far. If not, they are no longer computed.
        origin: JSON values that say how to make the source start in the same way again.
        kept: The last chunks, if they are being kept because the source cannot make them again.
    """

    def __init__(self, origin: dict[str, Any], *, is_whole: bool, keeps_chunks: bool) -> None:
        self.is_whole = is_whole
        self.head: list[Sums] = []
        self.totals: list[int] = []
        self.origin = origin
        self.kept: collections.deque[Chunk] = collections.deque()
        self._keeps_chunks, self._kept_bytes = keeps_chunks, 0

    def add(self, chunk: Chunk) -> None:
        if self.is_whole:
            self._sum(chunk)
        if self._keeps_chunks:
            self._keep(chunk)

    def take_back(self, position: int) -> list[Chunk] | None:
        """Gives up the chunks from `position` on, or `None` if they are no longer all here."""
        if not self.kept or self.kept[0].start > position:
            return None
        chunks = []
        while self.kept and self.kept[-1].start >= position:  # Each holds one element.
            chunks.append(self.kept.pop())
            self._kept_bytes -= _nbytes(chunks[-1])
        return chunks[::-1]

    def checksums(self) -> dict[str, Any] | None:
        return {"head": list(self.head), "totals": list(self.totals)} if self.is_whole else None

    def restore(self, checksums: dict[str, Any] | None) -> None:
        """Goes on from saved checksums, or without any."""
        if checksums:
            self.head, self.totals = list(checksums["head"]), list(checksums["totals"])
        else:
            self.is_whole = False

    def differing(self, totals: Sums) -> set[int]:
        """The leaves whose totals are not these."""
        return _differing([self.totals], [totals])

    def _sum(self, chunk: Chunk) -> None:
        if chunk.start < _HEAD_LENGTH:
            self.head += _each_sums(chunk.slice(0, _HEAD_LENGTH - chunk.start))
        self.totals += [0] * (len(chunk.arrays) - len(self.totals))
        for leaf, array in enumerate(chunk.arrays):
            self.totals[leaf] = zlib.crc32(_sample(array), self.totals[leaf])

    def _keep(self, chunk: Chunk) -> None:
        self.kept.append(chunk)
        self._kept_bytes += _nbytes(chunk)
        while self._kept_bytes > _KEPT_BYTES or len(self.kept) > _KEPT_CHUNKS:
            self._kept_bytes -= _nbytes(self.kept.popleft())


class Preview:
    """Some leading elements, to compare with a trail's head or with another reading of them."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = list(chunks)
        self.sums = [sums for chunk in self._chunks for sums in _each_sums(chunk)]

    def differing(self, sums: Sequence[Sums]) -> set[int]:
        """The leaves in which any element lacks the checksum that is given for it."""
        return _differing(self.sums, sums)

    def varying(self) -> set[int]:
        """The leaves that tell the elements apart."""
        return _differing(self.sums[1:], self.sums[:-1])

    def is_shuffle_of(self, other: "Preview", leaf: int) -> bool:
        """Whether the two share more examples at different places than at the same place."""
        ours, theirs = self._examples(leaf), other._examples(leaf)
        known = set(theirs)
        stayed = sum(a == b for a, b in zip(ours, theirs, strict=False))
        return sum(example in known for example in ours) > 2 * stayed

    def _examples(self, leaf: int) -> list[int]:
        arrays = (array for chunk in self._chunks for array in chunk.arrays[leaf : leaf + 1])
        batches = (np.atleast_1d(batch) for array in arrays for batch in array)
        return [zlib.crc32(example.tobytes()) for batch in batches for example in batch]


def _differing(ours: Sequence[Sums], theirs: Sequence[Sums]) -> set[int]:
    pairs = itertools.zip_longest(ours, theirs, fillvalue=())
    leaves = (enumerate(itertools.zip_longest(*pair)) for pair in pairs)
    return {leaf for element in leaves for leaf, (a, b) in element if a != b}


def _each_sums(chunk: Chunk) -> list[Sums]:
    return [[zlib.crc32(_sample(x[i : i + 1])) for x in chunk.arrays] for i in range(chunk.size)]


def _sample(elements: np.ndarray) -> bytes:
    """All of each small element, or evenly spaced values of each large one."""
    rows = elements.reshape(len(elements), -1)
    return rows[:, :: (rows.shape[1] // _SAMPLE_SIZE) | 1].tobytes()


def _nbytes(chunk: Chunk) -> int:
    return sum(array.nbytes for array in chunk.arrays)
