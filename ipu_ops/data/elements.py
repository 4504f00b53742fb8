"""Converts users' values to dataset elements (nests of NumPy arrays), and describes elements."""

import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.arrays import as_numpy, columns_of, has_dtype, is_table
from ipu_ops.precision import narrowest_dtype

Nest = Any
"""Tuples, namedtuples and dicts, nested to any depth."""


@dataclasses.dataclass(frozen=True)
class NominalSize:
    """A dimension that is usually `size`, but may differ, as it does in a short last batch."""

    size: int


@dataclasses.dataclass(frozen=True)
class ListSize:
    """The length of a table's lists. It is unknown, but an infeed takes it to be the first's."""


Dimension = int | NominalSize | ListSize | None


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of one leaf of an element."""

    shape: tuple[Dimension, ...]
    dtype: np.dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Signature(NamedTuple):
    """The structure, shapes and dtypes that all the elements of a dataset share."""

    tree: PyTreeDef
    leaves: tuple[ArraySpec, ...]

    def __str__(self) -> str:
        return repr(self.tree.unflatten(self.leaves))

    @property
    def has_unknown_dimension(self) -> bool:
        return any(None in leaf.shape or ListSize() in leaf.shape for leaf in self.leaves)

    def reshape(self, change: Callable[[tuple[Dimension, ...]], tuple[Dimension, ...]]) -> Self:
        leaves = tuple(ArraySpec(change(leaf.shape), leaf.dtype) for leaf in self.leaves)
        return self._replace(leaves=leaves)

    def nest(self) -> Nest:
        """Returns a nest of `ArraySpec`s, with `None` for each dimension that may vary."""
        plain = self.reshape(lambda shape: tuple(d if isinstance(d, int) else None for d in shape))
        return self.tree.unflatten(plain.leaves)

    def nominal(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """Returns each leaf's usual shape (that of a full batch) and dtype. Unknown sizes are 1."""
        return [(tuple(map(nominal_size, leaf.shape)), leaf.dtype) for leaf in self.leaves]

    def zeros(self) -> Nest:
        return self.tree.unflatten(
            np.full(shape, "" if dtype.hasobject else 0, dtype)[()]
            for shape, dtype in self.nominal()
        )


def nominal_size(dimension: Dimension) -> int:
    if isinstance(dimension, NominalSize):
        return dimension.size
    return dimension if isinstance(dimension, int) else 1


def as_dtype(dtype: Any) -> np.dtype:
    """Converts a NumPy, JAX or TensorFlow dtype to NumPy's. String dtypes become `object`."""
    dtype = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    return np.dtype(object) if dtype.kind in "SU" else dtype


def as_shape(shape: Any) -> tuple[int | None, ...] | None:
    """Converts a shape to a tuple with `None` for unknown sizes, or to `None` for unknown rank."""
    if shape is None or getattr(shape, "rank", 0) is None:
        return None
    sizes = shape if np.iterable(shape) else [shape]
    return tuple(None if size is None or size == -1 else operator.index(size) for size in sizes)


def out_of_range(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Returns a mask of the integers in `array` that overflow `dtype`, or `None` if none does."""
    if array.dtype.kind not in "iu" or dtype.kind not in "iu" or np.can_cast(array.dtype, dtype):
        return None
    limits = np.iinfo(dtype)
    outside = (array < limits.min) | (array > limits.max)
    return outside if outside.any() else None


def as_leaf(value: Any) -> np.ndarray:
    """Converts a value to a NumPy array, avoiding a copy. Python numbers get 32 bits if they fit.

    >>> as_leaf([1.5, 2]).dtype, as_leaf(np.zeros(2)).dtype, as_leaf(2**40).dtype
    (dtype('float32'), dtype('float64'), dtype('int64'))
    """
    try:
        array = as_numpy(value)
    except ValueError as error:
        if not isinstance(value, list) or "inhomogeneous" not in str(error):
            raise
        raise ValueError(
            "A list in a dataset is one array, so its items must have one shape. Put separate "
            "arrays in a tuple or a dict. For items that vary in length, yield them one by one "
            "from a generator, and use `padded_batch`."
        ) from error
    if array.dtype.kind in "SU":
        # Fixed-width strings would differ in dtype by length, and lose trailing zero bytes.
        return np.asarray(value, dtype=object)
    return array if has_dtype(value) else array.astype(narrowest_dtype(array), copy=False)


def flatten(nest: Nest) -> tuple[list[Any], PyTreeDef]:
    """Returns the leaves and the structure of tuples, mappings and tables. A list is one leaf.

    A list of tuples whose fields differ in type, such as (int, float), is split into one list per
    field.

    >>> flatten([(1, 2), (3, 4)])[0], flatten([(1, 0.5), (3, 2.5)])[0]
    ([[(1, 2), (3, 4)]], [[1, 3], [0.5, 2.5]])
    """
    if isinstance(nest, Mapping) and not isinstance(nest, dict):
        nest = dict(nest)
    leaves, tree = jax.tree.flatten(nest, is_leaf=lambda node: isinstance(node, list))
    for leaf in leaves:
        if _as_nest(leaf) is not leaf:
            return flatten(jax.tree.unflatten(tree, map(_as_nest, leaves)))
    return leaves, tree


def _as_nest(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return leaf
    if isinstance(leaf, Mapping):  # Such as a tokenizer's output.
        return dict(leaf)
    if is_table(leaf):
        return columns_of(leaf)
    return _fields(leaf) if isinstance(leaf, list) else leaf


def _fields(rows: list[Any]) -> Any:
    """Transposes a list of tuples into a tuple of lists, if the fields differ in numeric type."""
    if not rows or not all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows):
        return rows
    fields = list(map(list, zip(*rows, strict=True)))
    kinds = {np.asarray(field).dtype.kind for field in fields}
    if len(kinds) < 2 or not kinds <= set("biufc"):
        return rows
    return getattr(rows[0], "_make", tuple)(fields)


def flatten_like(tree: PyTreeDef, nest: Nest, *, name: str, optional: bool = False) -> list[Any]:
    """Like `tree.flatten_up_to(nest)`, but lists match tuples and any mapping matches a dict.

    If `optional`, a dict may leave out keys, and each leaf that is left out is `None`.
    """
    if optional and nest is None:
        return [None] * tree.num_leaves
    if (node := tree.node_data()) is None:
        return [nest]
    (kind, keys), children, parts = node, tree.children(), None
    nest = columns_of(nest) if is_table(nest) else nest
    if issubclass(kind, tuple) and isinstance(nest, list | tuple):
        parts = nest
    elif kind in (dict, OrderedDict) and isinstance(nest, Mapping):
        matches = set(nest) <= set(keys) if optional else set(nest) == set(keys)
        parts = [nest.get(key) for key in keys] if matches else None
    if parts is not None and len(parts) == len(children):
        pairs = zip(children, parts, strict=True)
        return [x for pair in pairs for x in flatten_like(*pair, name=name, optional=optional)]
    try:
        return tree.flatten_up_to(nest)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must have the structure {tree}. {error}") from error


def from_loader(element: Any) -> Nest:
    """Converts a list of arrays to a tuple, since data loaders yield `[features, labels]`.

    >>> from_loader([np.zeros(2), np.ones(1)]), from_loader([1, 2])
    ((array([0., 0.]), array([1.])), [1, 2])
    """
    return tuple(map(from_loader, element)) if _is_list_of_arrays(element) else element


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, Mapping)
        or (hasattr(item, "shape") and not isinstance(item, np.generic))
        or _is_list_of_arrays(item)
        for item in value
    )


def call(fn: Callable[..., Any], element: Nest) -> Any:
    """Returns `fn(*element)` if the element is a plain tuple, and otherwise `fn(element)`."""
    return fn(*element) if type(element) is tuple else fn(element)
