"""Iterators that can be read only once, and the one reader that each of them has.

What a reader has taken ahead exists nowhere else. So the reader is kept for as long as the user
holds the iterator, and whichever queue or call is given that iterator next goes on with it.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeGuard, TypeVar

T = TypeVar("T")

_readers: dict[int, tuple["Borrowed", Any]] = {}


def is_one_shot(source: object) -> TypeGuard[Iterator[Any]]:
    """Whether `iter(source)` goes on from where the source stands.

    Some loaders are their own iterators, and rewind themselves in `__iter__`. One that only returns
    `self` uses no other name.
    """
    if not isinstance(source, Iterator):
        return False
    code = getattr(type(source).__iter__, "__code__", None)
    return code is None or not code.co_names


class Borrowed:
    """Stands for an iterator without keeping it alive, so a dropped generator is closed at once."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._get: Callable[[], Any]
        try:
            self._get = weakref.ref(iterator, functools.partial(_readers.pop, id(iterator)))
        except TypeError:  # Such as a `map` or a list's iterator.
            self._get = _Counted(iterator)

    @property
    def is_dropped(self) -> bool:
        """Whether nobody else holds the iterator."""
        return self._get.is_alone if isinstance(self._get, _Counted) else self._get() is None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        iterator = self._get()
        if iterator is None:
            raise StopIteration
        return next(iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get(), name)


class _Counted:
    """In place of a weak reference: a strong one that can tell when it is the last."""

    def __init__(self, value: object) -> None:
        self._value, self._unshared = value, object()

    def __call__(self) -> object:
        return self._value

    @property
    def is_alone(self) -> bool:
        return sys.getrefcount(self._value) <= sys.getrefcount(self._unshared)


def reader_of(iterator: Iterator[Any], make: Callable[[Borrowed], T]) -> T:
    """The iterator's reader, which is made the first time. The caller must hold the iterator."""
    forget_dropped()
    if id(iterator) not in _readers:
        borrowed = Borrowed(iterator)
        _readers[id(iterator)] = borrowed, make(borrowed)
    return _readers[id(iterator)][1]


def forget_dropped() -> None:
    for key, (borrowed, _) in _readers.copy().items():
        if borrowed.is_dropped:
            _readers.pop(key, None)
