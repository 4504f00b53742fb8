"""Rectangular parts of arrays, by which a large array moves without a second copy of all of it.

A region has a `range` for each axis. A slab is a region that is small enough to copy freely.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from ipu_ops.precision import NARROW, x64_if

Region: TypeAlias = tuple[range, ...]

LARGE_BYTES = 1 << 20
SLAB_BYTES = 8 << 20


def whole(shape: Sequence[int]) -> Region:
    """Returns the region that covers an array."""
    return tuple(map(range, shape))


def shape_of(region: Region) -> tuple[int, ...]:
    """Returns the shape of the array that a region holds."""
    return tuple(map(len, region))


def nbytes(array: Any) -> int:
    """Returns the size in bytes of anything that has a shape and a dtype."""
    return int(math.prod(array.shape) * array.dtype.itemsize)


def is_large(array: Any) -> bool:
    """Returns whether an array is worth the work of avoiding a copy."""
    return nbytes(array) >= LARGE_BYTES


def overlap(first: Region, second: Region) -> Region:
    """Returns the region, possibly empty, that lies in both."""
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def index(region: Region, within: Region | None = None) -> tuple[Any, ...]:
    """Returns the NumPy index of `region` in an array that holds `within`, by default all."""
    starts = [0] * len(region) if within is None else [axis.start for axis in within]
    return (*(slice(x.start - s, x.stop - s) for x, s in zip(region, starts, strict=True)), ...)


def tiles(region: Region, shape: Sequence[int]) -> Iterator[Region]:
    """Splits a region into tiles of `shape`, in C order. Those at the edges may be smaller."""
    cuts = ([x[i : i + n] for i in range(0, len(x), n)] for x, n in zip(region, shape, strict=True))
    return itertools.product(*cuts)


def slabs(region: Region, dtype: np.dtype) -> Iterator[Region]:
    """Splits a region into slabs whose bytes follow one another in C order."""
    room, shape = SLAB_BYTES // dtype.itemsize, list[int]()
    for axis in reversed(region):
        shape.insert(0, max(1, min(len(axis), room)))
        room //= max(1, len(axis))
    return tiles(region, shape)


def holders(sharding: jax.sharding.Sharding, shape: Sequence[int]) -> dict[Region, list[Any]]:
    """Returns the devices that hold each distinct shard of an array, in every process."""
    found: dict[Region, list[Any]] = {}
    for device, slices in sharding.devices_indices_map(tuple(shape)).items():
        found.setdefault(_region_of(slices, shape), []).append(device)
    return found


def local_parts(array: Any) -> Mapping[Region, Any]:
    """Returns the distinct parts of an array that this process holds."""
    if not isinstance(array, jax.Array):
        return {whole(array.shape): array}
    return {_region_of(x.index, array.shape): x.data for x in array.addressable_shards}


def read(array: Any, region: Region) -> np.ndarray:
    """Returns a region of a NumPy, JAX or lazy array, perhaps as a view. It never communicates."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)[index(region)]
    if not isinstance(array, jax.Array):
        return np.asarray(array.read(region))
    parts = local_parts(array)
    return assemble(region, array.dtype, list(parts), lambda x, at: _fetch(parts[x], index(at, x)))


def copy(array: Any, region: Region | None = None) -> np.ndarray:
    """Returns a new NumPy array with a region of `array`, by default all of it."""
    if region is None and not is_large(array):
        return np.array(array)
    region = whole(array.shape) if region is None else region
    result = np.empty(shape_of(region), array.dtype)
    for slab in slabs(region, array.dtype):
        result[index(slab, region)] = read(array, slab)
    return result


def assemble(
    region: Region,
    dtype: np.dtype,
    parts: Sequence[Region],
    read_part: Callable[[Region, Region], np.ndarray],
) -> np.ndarray:
    """Returns a region of an array that is kept in `parts`, from `read_part(part, wanted)`."""
    wanted = {part: common for part in parts if all(common := overlap(part, region))}
    if list(wanted.values()) == [region]:
        return read_part(*wanted.popitem())
    result = np.empty(shape_of(region), dtype)
    assert sum(math.prod(shape_of(common)) for common in wanted.values()) == result.size
    for part, common in wanted.items():
        result[index(common, region)] = read_part(part, common)
    return result


def _region_of(slices: Sequence[slice], shape: Sequence[int]) -> Region:
    return tuple(range(size)[part] for part, size in zip(slices, shape, strict=True))


def _fetch(shard: Any, where: tuple[Any, ...]) -> np.ndarray:
    if shard.device.platform == "cpu" or not is_large(shard):
        return np.asarray(shard)[where]  # On the CPU, this copies nothing.
    with jax.core.eval_context(), x64_if(shard.dtype in NARROW):
        return np.asarray(shard[where])  # JAX would keep a host copy of the whole shard.
