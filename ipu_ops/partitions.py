"""Splits a sequence of operations into shards of about equal cost."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np


def balanced_cuts(costs: Sequence[int], points: Sequence[int], shards: int) -> list[int]:
    """Fills each shard in turn, up to the least size at which what remains still fits."""
    places = [0, *points, len(costs)]
    before = np.cumsum([0, *costs])[places].tolist()

    def reach(start: int, pieces: int, size: int) -> int:
        for _ in range(pieces):
            start = bisect.bisect_right(before, before[start] + size) - 1
        return start

    start, cuts = 0, []
    for remaining in range(shards, 1, -1):
        reach_with = functools.partial(reach, start, remaining)
        size = bisect.bisect_left(range(before[-1] + 1), len(places) - 1, key=reach_with)
        start = reach(start, 1, size)
        cuts.append(places[start])
    return cuts
