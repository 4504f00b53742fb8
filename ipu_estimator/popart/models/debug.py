"""The name that a program gives to a tensor or a node, in each of its spellings."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def old_debug_spellings(fn: F) -> F:
    """Lets a function's `debugContext` also be passed as `debugPrefix=` or `debugName=`.

    >>> old_debug_spellings(lambda debugContext="": debugContext)(debugPrefix="dense")
    'dense'
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        old = [kwargs.pop(key) for key in ("debugPrefix", "debugName") if key in kwargs]
        if len(old) + ("debugContext" in kwargs) > 1:
            raise TypeError("Pass only one of debugContext, debugPrefix and debugName.")
        return fn(*args, **kwargs, **({"debugContext": old[0]} if old else {}))

    return cast(F, call)
