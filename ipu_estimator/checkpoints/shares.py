"""Cuts a job's variables into chunks, and gives each chunk to one of the processes that hold it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ipu_estimator.checkpoints.contents import array_checksum
from ipu_ops.extend import hosts, regions

_CHUNK_BYTES = 128 << 20


class Share(NamedTuple):
    """The shape of a variable's chunks, and the process that writes each, in C order."""

    chunk_shape: tuple[int, ...]
    writers: list[int]


def share_out(arrays: Mapping[str, Any], processes: int) -> dict[str, Share]:
    """Gives each process about as many bytes to write. If there are several, all must call it."""
    shares, loads = {}, [0] * processes
    common = _common(arrays) if processes > 1 else set(arrays)
    for name in sorted(arrays):
        array, writers = arrays[name], []
        if name not in common:  # Process 0's value counts, and a mixture would be nobody's.
            shape, holders = _cut(array, 1)
            shares[name] = Share(shape, [0] * len(holders))
            continue
        shape, holders = _cut(array, processes)
        for candidates in holders:
            writers.append(writer := min(candidates, key=loads.__getitem__))
            loads[writer] += math.prod(shape) * array.dtype.itemsize
        shares[name] = Share(shape, writers)
    return shares


def _common(arrays: Mapping[str, Any]) -> set[str]:
    """Returns the names of the arrays that are the same in every process."""
    own = {
        name: [x.shape, x.dtype.name, None if hosts.spans_processes(x) else array_checksum(x)]
        for name, x in arrays.items()
    }
    first, *others = hosts.exchange(own)
    return {name for name in first if all(other.get(name) == first[name] for other in others)}


def _cut(array: Any, processes: int) -> tuple[tuple[int, ...], list[Sequence[int]]]:
    """Returns the shape of an array's chunks, and the processes that hold each."""
    everything = regions.whole(array.shape)
    if not hosts.is_split(array):
        rounds = math.ceil(regions.nbytes(array) / (processes * _CHUNK_BYTES))
        shape = _divided(array.shape, rounds * processes if regions.is_large(array) else 1)
        return shape, [range(processes) for _ in regions.tiles(everything, shape)]
    shards = regions.holders(array.sharding, array.shape)
    shape = _divided_exactly(array.sharding.shard_shape(array.shape), array.dtype.itemsize)
    holders = {
        chunk: sorted({device.process_index for device in devices})
        for shard, devices in shards.items()
        for chunk in regions.tiles(shard, shape)
    }
    return shape, [holders[chunk] for chunk in regions.tiles(everything, shape)]


def _divided(shape: Sequence[int], parts: int) -> tuple[int, ...]:
    """Divides the first axis that needs little padding, or else the longest."""
    suitable = (i for i, size in enumerate(shape) if size % parts == 0 or size >= 8 * parts)
    axis = next(suitable, shape.index(max(shape)) if shape else None)
    return tuple(max(1, -(-size // parts) if i == axis else size) for i, size in enumerate(shape))


def _divided_exactly(shard: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Chunks form a regular grid, so they must divide a shard or they would cross into the next."""
    least = max(1, math.ceil(math.prod(shard) * itemsize / _CHUNK_BYTES))
    parts = next((n for n in range(least, 4 * least) if shard[0] % n == 0), 1)
    return _divided(shard, parts)
