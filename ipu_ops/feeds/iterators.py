"""Gives each one-shot iterator (one that cannot restart) a `Prefetcher` that its readers share.

Elements that were read ahead exist only in the prefetcher's buffer. So the prefetcher lives as long
as the user holds the iterator, and the next queue or call that gets the iterator reuses it.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeGuard, TypeVar

T = TypeVar("T")

_readers: dict[int, tuple["WeakIterator", Any]] = {}


def is_one_shot(source: object) -> TypeGuard[Iterator[Any]]:
    """Whether `source` is an iterator that `iter(source)` does not rewind.

    Some loaders are their own iterators, and rewind in `__iter__`. An `__iter__` that refers to no
    global or attribute is taken to be just `return self`.
    """
    if not isinstance(source, Iterator):
        return False
    code = getattr(type(source).__iter__, "__code__", None)
    return code is None or not code.co_names


class WeakIterator:
    """Forwards to an iterator without keeping it alive, so a dropped generator closes at once."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._strong: Iterator[Any] | None = None
        try:
            self._weak = weakref.ref(iterator, functools.partial(_readers.pop, id(iterator)))
        except TypeError:  # A `map` or a list's iterator, say. Its references are counted instead.
            self._strong, self._unshared = iterator, object()

    @property
    def is_dropped(self) -> bool:
        """Whether the user no longer holds the iterator."""
        if self._strong is None:
            return self._weak() is None
        return sys.getrefcount(self._strong) <= sys.getrefcount(self._unshared)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        iterator = self._get()
        if iterator is None:
            raise StopIteration
        return next(iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get(), name)

    def _get(self) -> Iterator[Any] | None:
        return self._weak() if self._strong is None else self._strong


def reader_of(iterator: Iterator[Any], make: Callable[[WeakIterator], T]) -> T:
    """Returns the `Prefetcher` that reads `iterator`. The first call creates it with `make`."""
    forget_dropped()
    if id(iterator) not in _readers:
        weak = WeakIterator(iterator)
        _readers[id(iterator)] = weak, make(weak)
    return _readers[id(iterator)][1]


def forget_dropped() -> None:
    for key, (weak, _) in _readers.copy().items():
        if weak.is_dropped:
            _readers.pop(key, None)
