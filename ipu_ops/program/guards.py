"""Detects changes to the Python values that a traced function read, so that it is retraced."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ipu_ops.program.program import Program
from ipu_ops.program.reach import ABSENT, PLAIN, Place, Reach, sample

_MOST_ELEMENTS = 2**16


class Guards:
    """Watches the Python values that a traced function reads, and its variables' `trainable`.

    Args:
        before, after: The values that the function can read, before and after tracing.
    """

    def __init__(self, program: Program[Any], before: Reach, after: Reach) -> None:
        self._iterator = next(iter(after.iterators), None)
        places = (
            *_unchanged_places(before, after),
            *_array_contents(after, program),
            *_trainability(program),
        )
        self._places = [(x.path, x.read, x.value) for x in places]  # Plain tuples unpack faster.

    def change(self) -> str | None:
        """Returns the name, such as `self.rate`, of a value changed since the trace, or `None`."""
        for path, read, value in self._places:
            try:
                now = read()
            except IndexError:  # A list has shrunk.
                return path
            if now is not value and not _same(value, now):
                return path
        return self._iterator


def _unchanged_places(before: Reach, after: Reach) -> Iterator[Place]:
    """Yields the places (names, attributes and items) that tracing the function did not change.

    Watching a value that tracing changes, such as a trace counter, would retrace on every call. A
    place that the function sets for the first time, as a layer does when it is built, is watched.
    """
    changed = {
        key
        for key, old in before.places.items()
        if old.value is not ABSENT and old.value is not None
        if not _same(old.value, after.places.get(key, old).value)
    }
    for (holder, key), place in after.places.items():
        is_in_resized_list = type(key) is int and (holder, len) in changed
        if not (is_in_resized_list or (holder, key) in changed):
            yield place


def _array_contents(reach: Reach, program: Program[Any]) -> Iterator[Place]:
    """Yields a `Place` that reads each writable array's bytes, or a sample of a large array's."""
    most = max([_MOST_ELEMENTS, *(constant.size for constant in program.constants)])
    for path, array in reach.arrays:
        if _can_change(array):
            part = sample(array.size, whole_up_to=most)
            read = array.tobytes if part.step == 1 else functools.partial(_bytes_of, array, part)
            yield Place(path, read, read())


def _trainability(program: Program[Any]) -> Iterator[Place]:
    for cell in program.cells:
        read = functools.partial(getattr, cell, "trainable")
        yield Place(f"trainable of {cell.label}", read, read())


def _can_change(array: np.ndarray) -> bool:
    return array.flags.writeable or (isinstance(array.base, np.ndarray) and _can_change(array.base))


def _bytes_of(array: np.ndarray, part: slice) -> bytes:
    return array.flat[part].tobytes()


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, float | complex | np.inexact):  # `==` is wrong for NaN and for -0.0.
        return np.array(old).tobytes() == np.array(new).tobytes()
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, (*PLAIN, frozenset)) and bool(old == new)
