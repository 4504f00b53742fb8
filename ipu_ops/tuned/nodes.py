"""The values of a body, as the kernels see them: flat buffers, and walks over those buffers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ipu_ops.lowering.bodies import Atom
from ipu_ops.tuned.atoms import shape_of, size_of
from ipu_ops.tuned.walks import View, Walk


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Node:
    """A buffer that holds the value of `atom`, with its axes in `order`.

    Attributes:
        operands: What a program reads to compute it.
        row_length: If it has one value for each row of a matrix, being reduced from those rows or
            computed from such values, the length of the rows.
    """

    atom: Atom
    order: Sequence[int]
    operands: Sequence["Operand"] = ()
    row_length: int | None = None

    def __post_init__(self) -> None:
        self.size = size_of(self.atom)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(shape_of(self.atom)[axis] for axis in self.order)

    @property
    def view(self) -> View:
        return View.dense(shape_of(self.atom), self.order)

    def pack(self, value: Any) -> Any:
        """Returns the buffer, given the value of `atom`."""
        return value if self._is_in_order else value.transpose(self.order)

    def unpack(self, buffer: Any) -> Any:
        return buffer if self._is_in_order else buffer.transpose(np.argsort(self.order))

    @property
    def _is_in_order(self) -> bool:
        return list(self.order) == sorted(self.order)


class Value(NamedTuple):
    """An array of the jaxpr, as a view of a node's buffer."""

    node: Node
    view: View

    def read(self, order: Sequence[int]) -> "Operand":
        return Operand(self.node, self.view.walk(order))


class Operand(NamedTuple):
    """A node, and where in its buffer each element of the reader's is."""

    node: Node
    walk: Walk

    @property
    def is_pointwise(self) -> bool:
        return self.walk == Walk.dense(self.node.size)

    @property
    def is_spread(self) -> bool:
        """Whether it repeats each row's value along the row that the value came from."""
        length = self.node.row_length
        return bool(length and self.walk == Walk.of([(self.node.size, 1), (length, 0)]))


class Window(NamedTuple):
    """Consecutive entries along the first axis of `base`, from an index known at run time."""

    base: Node
    start: Node


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Given(Node):
    """What a kernel cannot compute: an input, a constant, or the result of an equation for XLA."""

    sources: Sequence[Node] = ()


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Slice(Given):
    """A window, which a kernel reads where it lies."""

    window: Window


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Map(Node):
    """An elementwise operation."""

    operation: str


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class RowReduction(Node):
    """The sum or maximum of every `row_length` consecutive elements."""

    operation: str


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ColumnSum(Node):
    """A sum that keeps the innermost axis. `target` gives each element the sum that it goes to."""

    target: Walk


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Write(Node):
    """An array in which each operand goes to its `targets`: side by side, or into a `window`."""

    targets: Sequence[Walk]
    window: Window | None = None


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Product(Node):
    """A matrix product or convolution of `a` and `b`. `words` describe it to `csrc/product.h`.

    Attributes:
        slices: Into how many equal slices `a` and the result divide, each made from its own.
        groups: The result's axis `order[-1]` is divided into this many parts, which are outermost.
    """

    a: Node
    b: Node
    words: Sequence[int]
    columns: int
    depth: int
    slices: int
    groups: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, last = super().shape
        return (*outer, last) if self.groups == 1 else (self.groups, *outer, last // self.groups)

    @property
    def view(self) -> View:
        if self.groups == 1:
            return super().view
        group, *outer, last = View.dense(self.shape).axes
        axes = *outer, Walk.of([*group.loops, *last.loops])
        return View(axes).transpose(np.argsort(self.order).tolist())

    def unpack(self, buffer: Any) -> Any:
        if self.groups > 1:
            rank = buffer.ndim
            buffer = buffer.transpose(*range(1, rank - 1), 0, rank - 1).reshape(super().shape)
        return super().unpack(buffer)
