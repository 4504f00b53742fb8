"""Implements `Dataset.batch`, `padded_batch` and `unbatch`, and computes their element shapes."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.data import threads
from ipu_ops.data.blocks import Block, BlockReader, gather, join
from ipu_ops.data.elements import ArraySpec, Nest, Signature, as_shape, flatten_like
from ipu_ops.data.streams import Stream, Transform
from ipu_ops.errors import InvalidArgumentError


def batch(blocks: Iterator[Block], size: int, drop_remainder: bool, workers: int) -> Stream:
    def groups() -> Generator[list[Block], None, None]:
        reader = BlockReader(blocks)
        while block := reader.peek():
            if block.size >= size:
                yield [reader.read(block.size - block.size % size)]
            elif parts := _next_batch(reader, size, drop_remainder):
                yield parts

    return threads.mapped(lambda parts: stack(parts, size), groups(), workers)


def stack(parts: Sequence[Block], size: int) -> Block:
    """Returns the elements of `parts` as batches of `size`, or as one batch if they are fewer."""
    if len(parts) > 1:
        _check_stackable(parts, parts[0].signature)
    joined = join(parts)
    return _as_batches(joined, min(size, joined.size))


def bundle(blocks: Iterator[Block], size: int, drop_remainder: bool) -> Stream:
    """Yields an element for each batch that only lists its blocks, whose shapes may yet differ."""
    reader, leaf = BlockReader(blocks), jax.tree.structure(0)
    while parts := _next_batch(reader, size, drop_remainder):
        yield Block(leaf, [np.fromiter([parts], object)], 1)


def unbundle(decode: Callable[[Stream], Stream], stack: Transform, bundles: Stream) -> Stream:
    """Yields the batch that each bundle stands for, by decoding and stacking its blocks."""
    lists = (parts for block in bundles for parts in gather(block.columns[0]))
    batches, to_decode = threads.fork(lists, 2)
    with contextlib.closing(decode(part for parts in to_decode for part in parts)) as decoded:
        reader = BlockReader(decoded)
        for parts in batches:
            yield from stack(reader.take(sum(part.size for part in parts)))


def _next_batch(reader: BlockReader, size: int, drop_remainder: bool) -> list[Block]:
    parts = list(reader.take(size))
    return [] if drop_remainder and sum(part.size for part in parts) < size else parts


def _as_batches(block: Block, size: int) -> Block:
    count = block.size // size
    return Block(block.tree, [c.reshape((count, size, *c.shape[1:])) for c in block.columns], count)


def _check_stackable(parts: Sequence[Block], first: Signature) -> None:
    shapes = [leaf.shape for leaf in first.leaves]
    for part in parts:
        if part.tree != first.tree or [column.shape[1:] for column in part.columns] != shapes:
            raise InvalidArgumentError(
                f"Cannot batch {first} with {part.signature}. "
                "Give all elements one structure and shape, or use `padded_batch`."
            )


def padded_batch(
    blocks: Iterator[Block], size: int, drop_remainder: bool, shapes: Nest, values: Nest
) -> Stream:
    reader = BlockReader(blocks)
    while parts := _next_batch(reader, size, drop_remainder):
        yield pad(parts, shapes, values)


def pad(parts: Sequence[Block], shapes: Nest, values: Nest) -> Block:
    """Returns the elements of `parts` as one batch, padded with `values` to `shapes`."""
    tree = parts[0].tree
    if other := next((part for part in parts if part.tree != tree), None):
        raise InvalidArgumentError(f"Cannot batch {parts[0].signature} with {other.signature}.")
    columns = list(zip(*(map(gather, part.columns) for part in parts), strict=True))
    dtypes = list(map(_common_dtype, columns))
    padding = _padding_values(tree, values, dtypes)
    leaves = zip(columns, dtypes, given_shapes(tree, shapes), padding, strict=True)
    return Block(tree, [_concatenate_padded(*leaf)[None] for leaf in leaves], 1)


def given_shapes(tree: PyTreeDef, shapes: Nest) -> list[tuple[int | None, ...] | None]:
    """Returns each leaf's entry in `padded_shapes`, or `None` if it has none."""
    return list(map(as_shape, flatten_like(tree, shapes, name="`padded_shapes`", optional=True)))


def _common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    # An empty list is read as floats, which must not spread to the rest of its batch.
    return np.result_type(*{array.dtype for array in arrays if array.size} or {arrays[0].dtype})


def _padding_values(tree: PyTreeDef, values: Nest, dtypes: Sequence[np.dtype]) -> list[Any]:
    """Returns each leaf's value. One for all is for strings or for numbers, whichever it is."""
    if values is None or isinstance(values, tuple | list | Mapping):
        return flatten_like(tree, values, name="`padding_values`", optional=True)
    suits = [dtype.hasobject == _is_text(values) for dtype in dtypes]
    return [values if is_suited or not any(suits) else None for is_suited in suits]


def _is_text(value: Any) -> bool:
    return isinstance(np.asarray(value).item(0), str | bytes)


def _concatenate_padded(
    arrays: Sequence[np.ndarray], dtype: np.dtype, wanted: Sequence[int | None] | None, value: Any
) -> np.ndarray:
    if wanted is None:
        wanted = (None,) * (arrays[0].ndim - 1)
    for array in arrays:
        shape = array.shape[1:]
        if len(shape) != len(wanted) or any(
            limit is not None and size > limit for size, limit in zip(shape, wanted, strict=True)
        ):
            raise InvalidArgumentError(
                f"Cannot pad an element of shape {shape} to {wanted}. "
                "`padded_shapes` must have the elements' rank, and be at least as large."
            )
    # At least 1, since a dimension of size 0 cannot be fed.
    longest = [max(1, *(array.shape[i] for array in arrays)) for i in range(1, len(wanted) + 1)]
    sizes = [most if size is None else size for size, most in zip(wanted, longest, strict=True)]
    if value is None or not sizes:
        value = "" if dtype.hasobject else 0
    elif _is_text(value) and not any(array.size for array in arrays):
        dtype = np.dtype(object)
    else:
        dtype = _dtype_that_holds(value, dtype)
    padded = np.full((sum(map(len, arrays)), *sizes), value, dtype)
    start = 0
    for array in arrays:
        padded[start:][tuple(map(slice, array.shape))] = array
        start += len(array)
    return padded


def _dtype_that_holds(padding: Any, dtype: np.dtype) -> np.dtype:
    if dtype.hasobject or _is_text(padding):
        if dtype.hasobject and _is_text(padding):
            return dtype
    elif dtype.kind in "iu":
        for wanted in (dtype, np.dtype(np.int64)) if dtype == np.int32 else (dtype,):
            if np.iinfo(wanted).min <= padding <= np.iinfo(wanted).max and padding == int(padding):
                return wanted
    elif dtype.kind != "b" or padding in (0, 1):
        return dtype
    raise ValueError(
        f"`padding_values` has {padding!r} for {'string' if dtype.hasobject else dtype} elements, "
        "which cannot hold it. Give each leaf a value of its own type, in a dict or tuple."
    )


def padded_signature(signature: Signature, shapes: Nest) -> Signature:
    """Returns the structure, shapes and dtypes of elements that have been padded to `shapes`."""
    leaves = []
    for leaf, shape in zip(signature.leaves, given_shapes(signature.tree, shapes), strict=True):
        if shape is not None and len(shape) != len(leaf.shape):
            raise ValueError(f"Cannot pad {leaf} to {shape}: `padded_shapes` must keep the rank.")
        leaves.append(leaf if shape is None else ArraySpec(shape, leaf.dtype))
    return Signature(signature.tree, tuple(leaves))


def unbatch(blocks: Iterator[Block]) -> Stream:
    for block in blocks:
        sizes = {column.shape[1:2] for column in block.columns}
        if len(sizes) != 1 or sizes == {()}:
            raise InvalidArgumentError(_cannot_unbatch(block.signature))
        if size := block.size * sizes.pop()[0]:
            yield Block(block.tree, [c.reshape((size, *c.shape[2:])) for c in block.columns], size)


def unbatched_signature(signature: Signature) -> Signature:
    if not all(leaf.shape for leaf in signature.leaves):
        raise ValueError(_cannot_unbatch(signature))
    return signature.reshape(lambda shape: shape[1:])


def _cannot_unbatch(signature: Signature) -> str:
    return f"Cannot unbatch {signature}: every leaf needs a first axis, and all of one size."
