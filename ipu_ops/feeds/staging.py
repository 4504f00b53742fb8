"""Turns blocks into chunks: gathered arrays, in dtypes that a device accepts."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops import errors
from ipu_ops.feeds.blocks import Block, aligned_empty, gather
from ipu_ops.feeds.elements import ArraySpec, Signature, misfits

_Layout = tuple[tuple[int, ...], np.dtype]


class ElementSpec(NamedTuple):
    """The structure of an element, and the shapes and dtypes of its leaves on the device.

    >>> print(device_spec(jax.tree.structure({"x": 0}), [((2, 3), np.dtype("float64"))]))
    {'x': float32[2, 3]}
    """

    tree: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    def __str__(self) -> str:
        return str(Signature(self.tree, tuple(ArraySpec(x.shape, x.dtype) for x in self.leaves)))


def device_spec(tree: PyTreeDef, layouts: Iterable[_Layout]) -> ElementSpec:
    """Describes an element as a device will see it, or raises if it cannot be fed."""
    return _device_spec(tree, tuple(layouts), jax.enable_x64.value)


@functools.lru_cache(maxsize=256)
def _device_spec(tree: PyTreeDef, layouts: tuple[_Layout, ...], x64: bool) -> ElementSpec:
    element = Signature(tree, tuple(ArraySpec(*layout) for layout in layouts))
    leaves = []
    for shape, dtype in layouts:
        if dtype.kind in "OSUTMm" or dtype.names:
            raise TypeError(
                f"Only numbers and booleans can be fed to a device, but an element is {element}. "
                "Encode or remove its strings and objects, for example with `Dataset.map`."
            )
        if 0 in shape:
            message = f"An element with a zero-sized dimension cannot be fed, but got {element}."
            raise errors.InvalidArgumentError(None, None, message)
        native = dtype if dtype.isnative else dtype.newbyteorder()
        leaves.append(jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(native)))
    return ElementSpec(tree, tuple(leaves))


@dataclasses.dataclass(slots=True)
class Chunk:
    """Consecutive elements that are ready for the device, from position `start` of the data."""

    spec: ElementSpec
    arrays: list[np.ndarray]
    start: int
    size: int

    def slice(self, start: int, stop: int) -> "Chunk":
        arrays = [array[start:stop] for array in self.arrays]
        return Chunk(self.spec, arrays, self.start + start, min(stop, self.size) - start)


def stage(block: Block, start: int) -> Iterator[Chunk]:
    """Yields a block as one chunk. If an element is at fault, those before it still come first."""
    spec = device_spec(block.tree, ((column.shape[1:], column.dtype) for column in block.columns))
    pairs = [(gather(c), leaf.dtype) for c, leaf in zip(block.columns, spec.leaves, strict=True)]
    size, error = block.size, None
    for array, dtype in pairs:
        if (outside := misfits(array[:size], dtype)) is not None:
            where = np.unravel_index(outside.argmax(), outside.shape)
            size = int(where[0])
            error = ValueError(
                f"Element {start + size} holds {array[where]}, which does not fit the device's "
                f"{dtype}. Convert it to a float or a smaller integer, or set `jax_enable_x64`."
            )
    if size:
        yield Chunk(spec, [_cast(array[:size], dtype) for array, dtype in pairs], start, size)
    if error:
        raise error


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == dtype:
        return array
    narrow = aligned_empty(array.shape, dtype)
    np.copyto(narrow, array, casting="unsafe")
    return narrow


def stack(chunks: list[Chunk], spec: ElementSpec) -> tuple[int, list[np.ndarray]]:
    """Counts and concatenates the elements of some chunks. A single chunk is not copied."""
    if len(chunks) == 1:
        return chunks[0].size, list(chunks[0].arrays)
    size = sum(chunk.size for chunk in chunks)
    arrays = [aligned_empty((size, *leaf.shape), leaf.dtype) for leaf in spec.leaves]
    for i, array in enumerate(arrays if chunks else []):
        np.concatenate([chunk.arrays[i] for chunk in chunks], out=array)
    return size, arrays
