"""Turns users' values into elements, which are nests of NumPy arrays, and describes them."""

import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.arrays import as_numpy, has_dtype
from ipu_ops.precision import narrowest_dtype

Nest = Any
"""Tuples, namedtuples and dicts, nested to any depth."""


@dataclasses.dataclass(frozen=True)
class Usually:
    """A dimension that has this size in a full element, and may not in a short batch."""

    size: int


Dimension = int | Usually | None


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of one leaf of an element."""

    shape: tuple[Dimension, ...]
    dtype: np.dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Signature(NamedTuple):
    """What is known about every element of a dataset."""

    tree: PyTreeDef
    leaves: tuple[ArraySpec, ...]

    def __str__(self) -> str:
        return repr(self.tree.unflatten(self.leaves))

    @property
    def has_unknown_dimension(self) -> bool:
        return any(None in leaf.shape for leaf in self.leaves)

    def reshape(self, change: Callable[[tuple[Dimension, ...]], tuple[Dimension, ...]]) -> Self:
        leaves = tuple(ArraySpec(change(leaf.shape), leaf.dtype) for leaf in self.leaves)
        return self._replace(leaves=leaves)

    def nest(self) -> Nest:
        """The element's structure, with `None` for each dimension that may vary."""
        plain = self.reshape(lambda shape: tuple(d if isinstance(d, int) else None for d in shape))
        return self.tree.unflatten(plain.leaves)

    def nominal(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """Each leaf's shape and dtype in a full element. An unknown dimension counts as 1."""
        return [(tuple(map(nominal_size, leaf.shape)), leaf.dtype) for leaf in self.leaves]

    def zeros(self) -> Nest:
        return self.tree.unflatten(
            np.full(shape, "" if dtype.hasobject else 0, dtype)[()]
            for shape, dtype in self.nominal()
        )


def nominal_size(dimension: Dimension) -> int:
    if isinstance(dimension, Usually):
        return dimension.size
    return 1 if dimension is None else dimension


def as_dtype(dtype: Any) -> np.dtype:
    """Accepts NumPy's, JAX's and TensorFlow's dtypes. Strings are kept as objects."""
    dtype = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    return np.dtype(object) if dtype.kind in "SU" else dtype


def as_shape(shape: Any) -> tuple[int | None, ...] | None:
    """Reads a shape in which `None` or -1 is an unknown size. `None` is an unknown rank."""
    if shape is None or getattr(shape, "rank", 0) is None:
        return None
    sizes = shape if np.iterable(shape) else [shape]
    return tuple(None if size is None or size == -1 else operator.index(size) for size in sizes)


def misfits(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Marks the integers that a cast to `dtype` would wrap, or gives `None` if all fit."""
    if array.dtype.kind not in "iu" or dtype.kind not in "iu" or np.can_cast(array.dtype, dtype):
        return None
    limits = np.iinfo(dtype)
    outside = (array < limits.min) | (array > limits.max)
    return outside if outside.any() else None


def as_leaf(value: Any) -> np.ndarray:
    """Converts one leaf, without a copy if it can. Python's numbers become 32-bit if they fit.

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
    """Flattens tuples and mappings. A list is array data, so it stays whole unless it is records.

    >>> flatten([(1, 2), (3, 4)])[0], flatten([(1, 0.5), (3, 2.5)])[0]
    ([[(1, 2), (3, 4)]], [[1, 3], [0.5, 2.5]])
    """
    if isinstance(nest, Mapping) and not isinstance(nest, dict):
        nest = dict(nest)
    leaves, tree = jax.tree.flatten(nest, is_leaf=lambda node: isinstance(node, list))
    for leaf in leaves:
        if _opened(leaf) is not leaf:
            return flatten(jax.tree.unflatten(tree, map(_opened, leaves)))
    return leaves, tree


def _opened(leaf: Any) -> Any:
    """Gives the structure that JAX does not see in a leaf, or else the leaf itself."""
    if type(leaf) is np.ndarray:
        return leaf
    if isinstance(leaf, Mapping):  # Such as a tokenizer's output.
        return dict(leaf)
    return _fields(leaf) if isinstance(leaf, list) else leaf


def _fields(rows: list[Any]) -> Any:
    """Splits tuples into a list for each field, if stacking them would change a field's kind."""
    if not rows or not all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows):
        return rows
    fields = list(map(list, zip(*rows, strict=True)))
    kinds = {np.asarray(field).dtype.kind for field in fields}
    if len(kinds) < 2 or not kinds <= set("biufc"):
        return rows
    return getattr(rows[0], "_make", tuple)(fields)


def flatten_like(tree: PyTreeDef, nest: Nest, *, name: str) -> list[Any]:
    """Finds what `nest` holds at each leaf of `tree`.

    Any list or tuple may stand for a tuple, and any mapping for a dict.
    """
    if (node := tree.node_data()) is None:
        return [nest]
    (kind, keys), children, parts = node, tree.children(), None
    if issubclass(kind, tuple) and isinstance(nest, list | tuple):
        parts = nest
    elif kind in (dict, OrderedDict) and isinstance(nest, Mapping) and set(nest) == set(keys):
        parts = [nest[key] for key in keys]
    if parts is not None and len(parts) == len(children):
        pairs = zip(children, parts, strict=True)
        return [leaf for pair in pairs for leaf in flatten_like(*pair, name=name)]
    try:
        return tree.flatten_up_to(nest)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must have the structure {tree}. {error}") from error


def from_loader(element: Any) -> Nest:
    """Reads a list of arrays as a tuple, which is what a data loader means by it.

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
    """Calls a user's function, spreading a plain tuple over its arguments."""
    return fn(*element) if type(element) is tuple else fn(element)
