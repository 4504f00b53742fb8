"""Finds values in a list by their jaxpr variables once, so that a run need not search for them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

Picker: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class Positions:
    """The position of each atom's value in a list of values, which may grow.

    >>> x, y, z = object(), object(), object()
    >>> positions = Positions([x, y])
    >>> positions.add([z])
    >>> positions.picker([z, x])("xyz"), positions.picker([y])("xyz")
    (('z', 'x'), 'y')
    """

    def __init__(self, atoms: Iterable[Any]) -> None:
        self._count, self._by_id = 0, dict[int, int]()  # A literal cannot be hashed.
        self.add(atoms)

    def add(self, atoms: Iterable[Any]) -> None:
        """Records that the values of `atoms` follow those that are in the list."""
        for atom in atoms:
            self._by_id[id(atom)] = self._count
            self._count += 1

    def picker(self, atoms: Iterable[Any]) -> Picker:
        """Returns a function that takes the list and returns the values of `atoms`."""
        positions = [self._by_id[id(atom)] for atom in atoms]
        if len(positions) > 1:
            return operator.itemgetter(*positions)
        start = positions[0] if positions else 0
        return operator.itemgetter(slice(start, start + len(positions)))
