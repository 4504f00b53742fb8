"""Identifies users' functions, and checks their signatures."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any


def code_of(fn: Callable[..., Any]) -> Hashable:
    """Returns a key that is equal for functions that come from the same `def` or `lambda`."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return code_of(fn.func)
    code = getattr(fn, "__code__", None)
    identity: Any = (code, code.co_filename) if code else type(fn)
    return identity


def name_of(code: Hashable) -> str:
    """Returns a function's name for logs and reports, given the key from `code_of`.

    >>> name_of(code_of(functools.partial(code_of, len)))
    'code_of'
    """
    code = code[0] if isinstance(code, tuple) else code
    if isinstance(code, tuple):  # A pipeline's key has one entry for each stage.
        return "pipeline"
    return str(getattr(code, "co_name", getattr(code, "__name__", "program")))


def check_takes(
    fn: Any, what: str, args: Sequence[Any], keywords: dict[str, Any], given: str, advice: str = ""
) -> None:
    """Raises `TypeError` unless `fn` can be called with `args` and `keywords`.

    The message describes `fn` as `what` and the arguments as `given`, and ends with `advice`.
    """
    if not callable(fn):
        raise TypeError(f"{what} must be a function, got {type(fn).__name__}.")
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # A built-in, such as `dict`, may have none.
        return
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        problem = f"{what} is given {given}, but it takes {len(signature.parameters)}: {signature}."
        raise TypeError(f"{problem} {advice}".rstrip()) from error
