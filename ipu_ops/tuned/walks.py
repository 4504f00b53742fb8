"""Strided views of a buffer, by which a kernel reads a rearranged array without copying it."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, TypeAlias

Loop: TypeAlias = tuple[int, int]
"""A count and a stride."""


class Walk(NamedTuple):
    """Nested loops, the outermost first, that give each index `0, 1, ...` an offset in a buffer.

    A bias of 8 elements that is added to 3 rows is read by the loops `(3, 0), (8, 1)`. Loops are
    merged wherever they can be, so walks that give the same offsets are equal.

    >>> Walk.of([(3, 8), (1, 5), (8, 1)])
    Walk(loops=((24, 1),), start=0)
    """

    loops: tuple[Loop, ...]
    start: int = 0

    @classmethod
    def of(cls, loops: Iterable[Loop], start: int = 0) -> Self:
        merged: list[Loop] = []
        for count, stride in loops:
            if merged and merged[-1][1] == count * stride:
                merged[-1] = merged[-1][0] * count, stride
            elif count != 1:
                merged.append((count, stride))
        return cls(tuple(merged), start)

    @classmethod
    def dense(cls, size: int) -> Self:
        return cls.of([(size, 1)])

    @property
    def size(self) -> int:
        return math.prod(count for count, _ in self.loops)

    @property
    def inner(self) -> Loop:
        return self.loops[-1] if self.loops else (1, 0)

    @property
    def is_scalar(self) -> bool:
        return not any(stride for _, stride in self.loops)

    def split(self, columns: int) -> "tuple[Walk, Walk] | None":
        """Returns walks over rows and columns whose offsets add up to this one's, if there are any.

        >>> Walk.dense(24).split(8)
        (Walk(loops=((3, 8),), start=0), Walk(loops=((8, 1),), start=0))
        """
        outer, inner = list(self.loops), list[Loop]()
        while columns > 1:
            count, stride = outer.pop()
            taken = min(count, columns)
            if count % taken or columns % taken:
                return None
            inner.insert(0, (taken, stride))
            outer += [(count // taken, stride * taken)] * (count > taken)
            columns //= taken
        return Walk(tuple(outer), self.start), Walk(tuple(inner))

    def slices(self, size: int) -> int:
        """Returns into how many equal slices both it and a buffer of `size` divide, so that each
        slice of the walk stays within its own slice of the buffer.

        >>> Walk.of([(6, 10), (3, 2)], start=1).slices(60)
        6
        """
        (count, stride), *inner = self.loops or [(1, 0)]
        reaches = [(n - 1) * step for n, step in inner]
        lowest, highest = (self.start + sum(limit(0, x) for x in reaches) for limit in (min, max))
        return count if count * stride == size and 0 <= lowest <= highest < stride else 1

    def words(self) -> list[int]:
        """Returns the form that `csrc/plan.h` reads."""
        loops = self.loops or [(1, 0)]
        return [self.start, len(loops), *itertools.chain(*loops)]


@dataclasses.dataclass(frozen=True)
class View:
    """An array whose axes are walks over a buffer. Its methods follow `jax.lax`'s.

    Those that return `None` could not give their result without a copy.
    """

    axes: tuple[Walk, ...]
    start: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> Self:
        """Views a buffer that holds the axes in `order`, the outermost first."""
        axes, stride = {}, 1
        for axis in reversed(range(len(shape)) if order is None else order):
            axes[axis] = Walk.of([(shape[axis], stride)])
            stride *= shape[axis]
        return cls(tuple(axes[axis] for axis in range(len(shape))))

    def walk(self, order: Iterable[int], *, start: bool = True) -> Walk:
        """Returns the walk over some axes, the outermost first."""
        loops = (loop for axis in order for loop in self.axes[axis].loops)
        return Walk.of(loops, self.start if start else 0)

    def in_memory_order(self, axes: Iterable[int]) -> list[int]:
        """Sorts `axes` from the outermost in the buffer to the innermost."""
        return sorted(axes, key=lambda axis: -abs(self.axes[axis].inner[1]) or -math.inf)

    def memory_order(self) -> list[int]:
        """Sorts all axes so. One with a single element or no stride follows the axis before it."""
        runs: dict[int, list[int]] = {-1: []}
        for axis, walk in enumerate(self.axes):
            runs.setdefault(max(runs) if walk.is_scalar else axis, []).append(axis)
        leading = runs.pop(-1)
        return leading + [axis for first in self.in_memory_order(runs) for axis in runs[first]]

    @property
    def distinct(self) -> int:
        """The number of elements, without repeats."""
        return math.prod(count for axis in self.axes for count, stride in axis.loops if stride)

    def transpose(self, permutation: Sequence[int]) -> "View":
        return View(tuple(self.axes[axis] for axis in permutation), self.start)

    def broadcast(self, shape: Sequence[int], dimensions: Sequence[int]) -> "View":
        own = {new: axis for new, axis in zip(dimensions, self.axes, strict=True) if axis.loops}
        axes = (own.get(i) or Walk.of([(size, 0)]) for i, size in enumerate(shape))
        return View(tuple(axes), self.start)

    def reshape(self, shape: Sequence[int]) -> "View | None":
        rest, axes = self.walk(range(len(self.axes))), list[Walk]()
        for size in reversed(shape):
            if (parts := rest.split(size)) is None:
                return None
            rest = parts[0]
            axes.insert(0, parts[1])
        return View(tuple(axes), self.start)

    def slice(self, axis: int, first: int, count: int, step: int = 1) -> "View | None":
        old = self.axes[axis]
        if count == old.size and step == 1:
            return self
        if len(old.loops) > 1:
            return None
        stride = old.inner[1]
        axes = *self.axes[:axis], Walk.of([(count, stride * step)]), *self.axes[axis + 1 :]
        return View(axes, self.start + first * stride)
