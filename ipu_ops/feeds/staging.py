"""Casts stacked dataset elements (`Block`s) to the dtypes that a device uses, giving `Chunk`s."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops import errors, precision
from ipu_ops.arrays import aligned_array
from ipu_ops.data.blocks import Block, Column, Rows, gather
from ipu_ops.data.elements import ArraySpec, Signature
from ipu_ops.strings import device_type, fingerprints, holds_strings

_Layout = tuple[tuple[int, ...], np.dtype]
_LostValue = tuple[int, Any]  # An element's index, and its value that 32 bits would corrupt.

_WIDE = {narrow: wide for wide, narrow in precision.NARROW.items()}
_SAMPLE_SIZE = 2**18  # How many values of an array in memory decide its dtype.
_UNFEEDABLE = (
    "Only numbers, booleans and strings can be fed to a device, but {}. Encode or remove the other "
    "values, for example with `Dataset.map`."
)


class ElementSpec(NamedTuple):
    """The pytree structure of an input element, and the shape and device dtype of each leaf.

    >>> print(ElementSpec(jax.tree.structure({"x": 0}), (jax.ShapeDtypeStruct((2, 3), "float32"),)))
    {'x': float32[2, 3]}
    """

    tree: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    def __str__(self) -> str:
        return str(Signature(self.tree, tuple(ArraySpec(x.shape, x.dtype) for x in self.leaves)))


@functools.lru_cache(maxsize=256)
def _element_spec(tree: PyTreeDef, layouts: tuple[_Layout, ...]) -> ElementSpec:
    element = Signature(tree, tuple(ArraySpec(*layout) for layout in layouts))
    for shape, dtype in layouts:
        if dtype.kind in "Mm" or dtype.names:
            raise TypeError(_UNFEEDABLE.format(f"an element is {element}"))
        if 0 in shape:
            raise errors.InvalidArgumentError(
                f"An element with a zero-sized dimension cannot be fed, but got {element}. Batch "
                "lists that may be empty with `padded_batch`, and `filter` out empty batches."
            )
    types, tree = jax.tree.flatten(tree.unflatten(device_type(*layout) for layout in layouts))
    return ElementSpec(tree, tuple(types))


@dataclasses.dataclass(slots=True)
class Chunk:
    """`size` stacked input elements in device dtypes. The first has index `start` in the data."""

    spec: ElementSpec
    arrays: list[np.ndarray]
    start: int
    size: int

    def slice(self, start: int, stop: int) -> "Chunk":
        arrays = [array[start:stop] for array in self.arrays]
        return Chunk(self.spec, arrays, self.start + start, min(stop, self.size) - start)


class Stager:
    """Casts one infeed's elements for the device, choosing 32 or 64 bits for each leaf.

    A 64-bit leaf is narrowed to 32 bits until an element has a value that narrowing would corrupt.
    From then on it stays 64-bit. For an array in memory, a sample of the whole array decides.
    A leaf of strings becomes their fingerprints, which the spec wraps in `Strings`.

    Attributes:
        advice: A hint for the dtype-mismatch error, set when a leaf becomes 64-bit midway.
    """

    def __init__(self) -> None:
        self._keeps_dtypes = precision.keeps_dtypes()
        self._widths: dict[PyTreeDef, list[_LeafWidth]] = {}
        self.advice = ""

    def may_narrow(self, signature: Signature) -> bool:
        """Whether any leaf is 64-bit and will be cast to 32 bits if its values allow that."""
        return not self._keeps_dtypes and any(x.dtype in precision.NARROW for x in signature.leaves)

    def spec(self, tree: PyTreeDef, layouts: Iterable[_Layout]) -> ElementSpec:
        """Returns the device's `ElementSpec` for leaves with the `(shape, dtype)`s `layouts`."""
        pairs = zip(self._widths_of(tree), layouts, strict=True)
        return _element_spec(tree, tuple((shape, w.dtype(dtype)) for w, (shape, dtype) in pairs))

    def stage(self, block: Block, start: int) -> Iterator[Chunk]:
        """Casts `block`, and yields it as one `Chunk`, or several if a leaf turns 64-bit in it."""
        widths = self._widths_of(block.tree)
        for width, column in zip(widths, block.columns, strict=True):
            if not width.has_started:
                width.start(column)
        spec = self.spec(block.tree, ((column.shape[1:], column.dtype) for column in block.columns))
        arrays, losses = [], []
        for leaf, width in enumerate(widths):
            array, loss = width.cast(_as_numbers(block, leaf), spec.leaves[leaf].dtype)
            arrays.append(array)
            losses += [(*loss, leaf)] if loss else []
        chunk = Chunk(spec, arrays, start, block.size)
        if not losses:
            yield chunk
            return
        size, value, leaf = min(losses)
        if size:
            yield chunk.slice(0, size)
        widths[leaf].is_wide = True
        self.advice = (
            f"Element {start + size} holds {value} in `element{_path(block.tree, leaf)}`, which "
            f"{arrays[leaf].dtype} would change. To feed 64 bits from the start, give it as a "
            "NumPy array and run inside `with ipu_ops.exact_dtypes():`."
        )
        yield from self.stage(block[size:], start + size)

    def widen_like(self, spec: ElementSpec) -> None:
        """Keeps 64 bits from now on in each leaf that has them in `spec`."""
        for widths in list(self._widths.values()):  # Their trees lack the `Strings` of `spec`.
            for width, leaf in zip(widths, spec.leaves, strict=False):
                width.is_wide |= leaf.dtype in precision.NARROW

    def _widths_of(self, tree: PyTreeDef) -> "list[_LeafWidth]":
        if tree not in self._widths:
            self._widths[tree] = [_LeafWidth(self._keeps_dtypes) for _ in range(tree.num_leaves)]
        return self._widths[tree]


@dataclasses.dataclass(slots=True)
class _LeafWidth:
    """Decides whether one leaf of an infeed is fed in 32 or 64 bits.

    Attributes:
        is_wide: Whether the leaf has held a value that needs 64 bits.
        whole: For each feature of a float leaf, whether the first data read held only whole
            numbers. Those may be ids, which must stay exact. Others are checked only for overflow.
    """

    keeps_dtype: bool
    is_wide: bool = False
    has_started: bool = False
    whole: np.ndarray | None = None

    def dtype(self, given: np.dtype) -> np.dtype:
        given = precision.native(given)
        if self.is_wide:  # Python's numbers arrive as 32-bit where they can.
            return _WIDE.get(given, given)
        return given if self.keeps_dtype else precision.NARROW.get(given, given)

    def start(self, column: Column) -> None:
        self.has_started = True
        if self.keeps_dtype or column.dtype.kind not in "iufc" or 0 in column.shape:
            return
        is_64_bit = precision.native(column.dtype) in precision.NARROW
        if not isinstance(column, Rows):
            first = column[0]
        else:
            count = _SAMPLE_SIZE // column.table[0].size if is_64_bit else 0
            first = precision.sample(column.table, max(2, count))
        self.is_wide = is_64_bit and precision.lost_value(first) is not None
        if first.dtype.kind == "f":
            columns = precision.as_columns(first)
            self.whole = ((columns == np.rint(columns)) | np.isnan(columns)).all(0)

    def cast(self, given: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, _LostValue | None]:
        """Returns the stacked elements `given` cast to `dtype`, and what the cast corrupted.

        The second result is the first corrupted element's index and value, or `None` if none is.
        """
        if given.dtype == dtype:
            return given, None
        cast = aligned_array(given.shape, dtype)
        try:
            with np.errstate(over="raise"):  # NumPy raises once it has converted them all.
                np.copyto(cast, given, casting="unsafe")
        except FloatingPointError:
            return cast, _first_lost_value(given)
        if cast.itemsize >= given.itemsize or dtype.kind == "c":
            return cast, None
        return cast, _first_lost_value(
            self._integer_columns(given, cast) if dtype.kind == "f" else given
        )

    def _integer_columns(self, given: np.ndarray, cast: np.ndarray) -> np.ndarray:
        whole = np.ones(1, bool) if self.whole is None else self.whole
        if not whole.any() or max(map(abs, precision.extremes(cast))) < precision.WHOLE_LIMIT:
            return given[:0]
        if whole.all():
            return given[..., None] if given.ndim < 3 else given
        return given[..., whole] if given.shape[2:][-1:] == whole.shape else given[:0]


def _as_numbers(block: Block, leaf: int) -> np.ndarray:
    array = gather(block.columns[leaf])
    try:
        return fingerprints(array) if holds_strings(array.dtype) else array
    except TypeError as error:
        problem = f"`element{_path(block.tree, leaf)}` holds other objects"
        raise TypeError(f"{_UNFEEDABLE.format(problem)} {error}") from error


def _first_lost_value(elements: np.ndarray) -> _LostValue | None:
    if precision.lost_value(elements) is None:
        return None
    losses = enumerate(map(precision.lost_value, elements))
    return next((loss for loss in losses if loss[1] is not None), None)


def _path(tree: PyTreeDef, leaf: int) -> str:
    paths = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    return jax.tree_util.keystr(paths[leaf][0])


def stack(chunks: list[Chunk], spec: ElementSpec) -> tuple[int, list[np.ndarray]]:
    """Returns the number of elements in `chunks`, and their arrays concatenated leaf by leaf."""
    if len(chunks) == 1:
        return chunks[0].size, list(chunks[0].arrays)
    size = sum(chunk.size for chunk in chunks)
    arrays = [aligned_array((size, *leaf.shape), leaf.dtype) for leaf in spec.leaves]
    for i, array in enumerate(arrays if chunks else []):
        np.concatenate([chunk.arrays[i] for chunk in chunks], out=array)
    return size, arrays
