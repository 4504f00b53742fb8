"""Splits a sequence of operations into consecutive parts (shards) of about equal cost."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np


def balanced_cuts(costs: Sequence[int], points: Sequence[int], shards: int) -> list[int]:
    """Returns `shards - 1` cut positions that minimize the cost of the most expensive shard.

    `costs` has the cost of each operation in order, and `points` the positions where a cut may go.
    """
    places = [0, *points, len(costs)]
    cost_before = np.cumsum([0, *costs])[places].tolist()

    def furthest_cut(start: int, pieces: int, size: int) -> int:
        for _ in range(pieces):
            start = bisect.bisect_right(cost_before, cost_before[start] + size) - 1
        return start

    start, cuts = 0, []
    for remaining in range(shards, 1, -1):
        furthest_with = functools.partial(furthest_cut, start, remaining)
        size = bisect.bisect_left(range(cost_before[-1] + 1), len(places) - 1, key=furthest_with)
        start = furthest_cut(start, 1, size)
        cuts.append(places[start])
    return cuts
