"""Builds the `DatasetPlan`s that read from arrays, ranges, generators and other iterables."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.arrays import as_numpy, column_as_numpy, columns_of, is_table
from ipu_ops.data import elements, seeking, streams
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import ArraySpec, ListSize, Nest, Signature, flatten
from ipu_ops.data.lists import Lists, as_lists, by_shape
from ipu_ops.data.plans import UNKNOWN, DatasetPlan, no_signature
from ipu_ops.data.seeking import Selection
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream

_Shape = tuple[int | None, ...] | None


def from_slices(tensors: Nest) -> DatasetPlan:
    leaves, tree = flatten(jax.tree.map(_with_lists, tensors, is_leaf=lambda x: type(x) is list))
    columns = [x if isinstance(x, Lists) else elements.as_leaf(x) for x in leaves]
    whole = Signature(tree, tuple(map(_spec_of, columns)))
    sizes = {leaf.shape[:1] for leaf in whole.leaves}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError(
            f"`from_tensor_slices` needs arrays with first axes of one size, but got "
            f"{whole.nest()!r}. For a dataset of a single element, use `from_tensors`."
        )
    arrays = [column for column in columns if not isinstance(column, Lists)]
    if len(arrays) < len(columns):
        return _from_lists(columns, whole.reshape(lambda shape: shape[1:]))
    return from_block(Block(tree, arrays, len(arrays[0])))


def _with_lists(leaf: Any) -> Any:
    if is_table(leaf):
        return columns_of(leaf, lambda x, name: as_lists(x, name) or column_as_numpy(x, name))
    return as_lists(leaf) or leaf


def _spec_of(column: np.ndarray | Lists) -> ArraySpec:
    if isinstance(column, Lists):
        return ArraySpec((len(column), ListSize(), *column.items.shape[1:]), column.items.dtype)
    return ArraySpec(column.shape, column.dtype)


def _from_lists(columns: Sequence[np.ndarray | Lists], signature: Signature) -> DatasetPlan:
    size = len(columns[0])

    def seek(key: PassKey, wanted: Selection) -> Stream:
        for row in wanted.picks.tolist():
            yield from by_shape(signature.tree, columns, row, row + 1)
        for start in range(wanted.start, size, streams.BLOCK_SIZE):
            stop = min(start + streams.BLOCK_SIZE, size)
            yield from by_shape(signature.tree, columns, start, stop)

    return DatasetPlan(
        lambda key: seek(key, Selection(0)),
        size,
        signature,
        lambda: signature,
        seek=seek,
        recipe=tuple((x.items, x.offsets) if isinstance(x, Lists) else x for x in columns),
    )


def from_block(block: Block) -> DatasetPlan:
    block = block.indexed()

    def open(key: PassKey) -> Stream:
        if block.size:
            yield block

    return DatasetPlan(
        open,
        block.size,
        block.signature,
        lambda: block.signature,
        in_memory=True,
        seek=lambda key, wanted: seeking.select(open(key), wanted),
        recipe=(block,),
    )


def from_range(numbers: range, dtype: np.dtype) -> DatasetPlan:
    if numbers and elements.out_of_range(np.array([numbers[0], numbers[-1]]), dtype) is not None:
        raise ValueError(f"{numbers} does not fit in {dtype}. Use a wider `output_type`.")
    signature = Signature(jax.tree.structure(0), (ArraySpec((), dtype),))
    return DatasetPlan(
        lambda key: streams.count(numbers, dtype),
        len(numbers),
        signature,
        lambda: signature,
        in_memory=True,
        seek=functools.partial(seeking.count, numbers, dtype),
        recipe=(str(numbers),),
    )


def from_iterable(
    make: Callable[[], Iterable[Any]],
    convert: Callable[[Any], Block] = lambda x: Block.of_element(elements.from_loader(x)),
    declared: Signature | None = None,
) -> DatasetPlan:
    def open(key: PassKey) -> Stream:
        # Only the loop refers to the iterator, so leaving the loop closes a generator unless the
        # user also holds it.
        for element in make():
            yield convert(element)

    @functools.cache
    def infer() -> Signature:
        if declared:
            return declared
        # Opening the plan here would make a reference cycle, which delays closing the generator.
        for element in make():
            return convert(element).signature
        raise no_signature()

    return DatasetPlan(open, UNKNOWN, declared, infer, is_live=True)


def from_generator(
    make: Callable[[], Iterable[Any]], types: Nest, shapes: Nest, signature: Nest
) -> DatasetPlan:
    if signature is not None:
        if types is not None or shapes is not None:
            raise TypeError("Pass `output_signature` alone, without `output_types` or shapes.")
        types, shapes = _split_signature(signature)
    if types is None:
        if shapes is not None:
            raise TypeError("`output_shapes` needs `output_types`. Or pass `output_signature`.")
        return from_iterable(make)
    leaves, tree = flatten(_lists_to_tuples(types))
    dtypes = [elements.as_dtype(leaf) for leaf in leaves]
    sizes: list[_Shape] = [None] * len(dtypes)
    if shapes is not None:
        given = elements.flatten_like(tree, shapes, name="`output_shapes`")
        sizes = [elements.as_shape(shape) for shape in given]
    specs = tuple(ArraySpec(s, d) for s, d in zip(sizes, dtypes, strict=True) if s is not None)
    declared = Signature(tree, specs) if len(specs) == len(dtypes) else None
    return from_iterable(make, functools.partial(_conform, tree, dtypes, sizes), declared)


def _lists_to_tuples(nest: Nest) -> Nest:
    leaves, tree = flatten(nest)
    return tree.unflatten(_lists_to_tuples(tuple(x)) if isinstance(x, list) else x for x in leaves)


def _split_signature(signature: Nest) -> tuple[Nest, Nest]:
    def is_spec(node: Any) -> bool:
        return hasattr(node, "shape") and hasattr(node, "dtype") and not isinstance(node, type)

    specs, tree = jax.tree.flatten(signature, is_leaf=is_spec)
    if not all(map(is_spec, specs)):
        raise TypeError(
            "The leaves of `output_signature` need a `shape` and a `dtype`, "
            f"as `jax.ShapeDtypeStruct` has, but got {signature!r}."
        )
    dtypes, shapes = [spec.dtype for spec in specs], [spec.shape for spec in specs]
    return jax.tree.unflatten(tree, dtypes), jax.tree.unflatten(tree, shapes)


def _conform(
    tree: PyTreeDef, dtypes: Sequence[np.dtype], shapes: Sequence[_Shape], element: Any
) -> Block:
    leaves = elements.flatten_like(tree, element, name="What the generator yields")
    return Block(tree, list(map(_conform_leaf, leaves, dtypes, shapes)), 1)


def _conform_leaf(value: Any, dtype: np.dtype, shape: _Shape) -> np.ndarray:
    array = np.asarray(value, dtype=object) if dtype.hasobject else as_numpy(value)
    if shape is not None and (
        array.ndim != len(shape)
        or any(size not in (None, actual) for size, actual in zip(shape, array.shape, strict=True))
    ):
        raise ValueError(
            f"The generator yielded shape {array.shape} where {shape} was declared. "
            "Declare a dimension that varies as `None`."
        )
    if array.dtype.hasobject and not dtype.hasobject:
        raise TypeError(f"The generator yielded {value!r} where {dtype} was declared.")
    if (outside := elements.out_of_range(array, dtype)) is not None:
        raise ValueError(f"The generator yielded {array[outside][0]}, which does not fit {dtype}.")
    with np.errstate(invalid="ignore"):
        cast = array[None].astype(dtype, order="C")
    if array.dtype.kind == "f" and dtype.kind in "iu" and (changed := cast[0] != array).any():
        raise ValueError(f"The generator yielded {array[changed][0]} where {dtype} was declared.")
    return cast
