"""Checks of values that only the device knows.

On the host a failed check raises at once. In a program, the first failure on any replica undoes
its step and ends the run, and the call that ran the program raises it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops.lowering.check import Check, invalid_argument
from ipu_ops.lowering.primitives import check_p
from ipu_ops.precision import explicit_dtypes


def checked(value: Any, ok: Any, message: str, /, **details: Any) -> jax.Array:
    """Returns `value`, or raises `InvalidArgumentError` unless every element of `ok` is true.

    The check is part of computing the result, so it is dropped where nothing uses that.

    >>> ids = jnp.array([1, -4, -5])
    >>> checked(ids, ids >= 0, "The id {id} is negative.", id=ids)
    Traceback (most recent call last):
    ipu_ops.errors.InvalidArgumentError: The id -4 is negative.

    Args:
        details: Real arrays that broadcast to the shape of `ok`. Their elements at the first
            failure take the place of each `{name}` in the message.
    """
    return _bind([jnp.asarray(value)], ok, message, details, invalid_argument)[0]


def checked_range(values: Any, start: Any, stop: Any, message: str) -> jax.Array:
    """Returns integers as int32 or int64, and raises unless all are from `start` to `stop - 1`.

    The first that is outside takes the place of `{value}` in the message.
    """
    if jnp.issubdtype(values.dtype, jnp.unsignedinteger):
        start = max(start, 0)  # A huge value turns negative below.
    with explicit_dtypes():
        integers = signed(values)
        return checked(integers, (integers >= start) & (integers < stop), message, value=values)


def signed(integers: Any) -> Any:
    """Converts to int32, or int64 if need be. A narrower type could not hold a length."""
    return integers.astype(jnp.int64 if integers.dtype.itemsize == 8 else jnp.int32)


def check(
    ok: Any,
    message: str,
    /,
    *,
    error: Callable[[str], Exception] = invalid_argument,
    **details: Any,
) -> None:
    """Like `checked`, but it guards no value and is never dropped from a program.

    Args:
        error: Makes the exception from the message. Pass a class or a module's function, since
            programs share an executable only if theirs are equal.
    """
    _bind([], ok, message, details, error)


def _bind(
    guarded: Sequence[jax.Array],
    ok: Any,
    message: str,
    details: Mapping[str, Any],
    error: Callable[[str], Exception],
) -> Sequence[jax.Array]:
    ok = jnp.asarray(ok, bool)
    if 0 in ok.shape:
        return guarded
    values = {name: jnp.broadcast_to(_whole_words(x), ok.shape) for name, x in details.items()}
    description = Check(message, tuple((name, x.dtype) for name, x in values.items()), error)
    return check_p.bind(ok, *values.values(), *guarded, check=description)


def _whole_words(value: Any) -> jax.Array:
    array = jnp.asarray(value)
    if array.dtype.itemsize >= 4:
        return array
    return array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)
