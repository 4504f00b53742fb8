"""Transposes and reshapes an array as a text such as `"out in -> in out"` says."""

import dataclasses
import math
import re
from typing import Self, TypeAlias

import numpy as np

# For each axis of an array, the named axes that it is made of. An axis of size 1 may have none.
Side: TypeAlias = tuple[tuple[str, ...], ...]

_REST = ("...",)
_NAME = r"[^\W\d]\w*+(?:=[1-9]\d*+)?"
_AXIS = rf"\.\.\.|1\b|{_NAME}|\((?:\s*{_NAME})+\s*\)"
_PART = re.compile(r"\b(\d+)/(\d+)\b")
_SIDE = re.compile(rf"(?:\s*(?:{_AXIS}))*\s*")


@dataclasses.dataclass(frozen=True)
class Axes:
    """A way to rearrange the axes of an array, which can be undone.

    >>> axes = Axes.parse("(heads size) in -> in heads size")
    >>> axes.plan((6, 5), (5, 2, 3))
    Plan(split=(2, 3, 5), order=(2, 0, 1), shape=(5, 2, 3))
    >>> axes.reversed().plan((5, 2, 3)).shape
    (6, 5)

    Attributes:
        part: For a source that is several variables fused, as `"(2/3 out) in -> in out"` says, this
            one's index and their number. `after` then starts with an axis that stacks them.
    """

    text: str
    before: Side
    after: Side
    sizes: dict[str, int]
    part: tuple[int, int] | None

    @classmethod
    def parse(cls, text: str) -> Self:
        sides, part = text.split("->"), None
        if (found := _PART.search(sides[0])) and 1 <= int(found[1]) <= int(found[2]):
            part = int(found[1]) - 1, int(found[2])
            sides[0] = _PART.sub(r"_part=\2", sides[0], count=1)
            sides[-1] = f"_part {sides[-1]}"
        if len(sides) != 2 or not all(map(_SIDE.fullmatch, sides)):
            raise ValueError(
                f"{text!r} is not a layout. Name the source's axes and then the variable's, as in "
                "'out in -> in out' or '(heads size) in -> in heads size'."
            )
        before, after = map(_side, sides)
        old, new = (sorted(_names(side)) for side in (before, after))
        if old != new or len(set(old)) < len(old):
            raise ValueError(f"The layout {text!r} must name each axis once on each side.")
        sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", " ".join(sides))}
        return cls(text, before, after, sizes, part)

    def reversed(self) -> Self:
        return dataclasses.replace(self, before=self.after, after=self.before)

    def plan(self, shape: tuple[int, ...], wanted: tuple[int, ...] | None = None) -> "Plan":
        """Returns the steps for an array of `shape`. Raises `ValueError` if there are none.

        Args:
            wanted: The shape that the result must have.
        """
        rest = [(f"...{i}",) for i in range(len(shape) - len(self.before) + 1)]
        before, after = (_expanded(side, rest) for side in (self.before, self.after))
        misfit = ValueError(f"the layout {self.text!r} does not fit")
        if len(before) != len(shape) or (wanted is not None and len(after) != len(wanted)):
            raise misfit
        known = [*zip(before, shape, strict=True), *zip(after, wanted or (), strict=False)]
        sizes, names = _solved(known, self.sizes), _names(before)
        if unknown := [name for name in names if name not in sizes]:
            raise ValueError(
                f"the layout {self.text!r} leaves the sizes of {unknown} open. Give one, as in "
                f"'{unknown[0]}=4'"
            )
        if any(math.prod(sizes[name] for name in axis) != size for axis, size in known):
            raise misfit
        return Plan(
            split=tuple(sizes[name] for name in names),
            order=tuple(map(names.index, _names(after))),
            shape=tuple(math.prod(sizes[name] for name in axis) for axis in after),
        )


@dataclasses.dataclass(frozen=True)
class Plan:
    """A reshape into the named axes, a transpose, and a reshape that joins them."""

    split: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.split).transpose(self.order).reshape(self.shape)


def _side(text: str) -> Side:
    axes = re.findall(_AXIS, text)
    return tuple(tuple(re.findall(r"\.\.\.|[^\W\d]\w*", axis)) for axis in axes)


def _names(side: Side) -> list[str]:
    return [name for axis in side for name in axis]


def _expanded(side: Side, rest: list[tuple[str]]) -> Side:
    return tuple(part for axis in side for part in (rest if axis == _REST else [axis]))


def _solved(known: list[tuple[tuple[str, ...], int]], given: dict[str, int]) -> dict[str, int]:
    sizes = dict(given)
    for _ in known:
        for axis, size in known:
            if len(unknown := [name for name in axis if name not in sizes]) == 1:
                sizes[unknown[0]] = size // (math.prod(sizes.get(x, 1) for x in axis) or 1)
    return sizes
