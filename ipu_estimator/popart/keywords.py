"""Accepts the keyword arguments of older PopART releases."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def old_keywords(**current: str) -> Callable[[F], F]:
    """Returns a decorator that renames keyword arguments, given as `old_name="current_name"`.

    >>> old_keywords(passes="patterns")(lambda patterns: patterns)(passes=["InPlace"])
    ['InPlace']
    """

    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            for old, new in current.items():
                if old in kwargs:
                    if new in kwargs:
                        raise TypeError(f"Pass `{new}` or its older name `{old}`, but not both.")
                    kwargs[new] = kwargs.pop(old)
            return fn(*args, **kwargs)

        return cast(F, call)

    return decorate


old_debug_keywords = old_keywords(debugPrefix="debugContext", debugName="debugContext")
