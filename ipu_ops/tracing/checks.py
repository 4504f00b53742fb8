"""Run-time assertions on device values.

On the host a failed check raises at once. In a program, the first failure on any replica undoes
its step and ends the run, and the call that ran the program raises the error.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops import errors
from ipu_ops.devices.system import System
from ipu_ops.lowering.check import Check
from ipu_ops.lowering.primitives import check_p
from ipu_ops.precision import explicit_dtypes


def checked(value: Any, ok: Any, message: str, /, **details: Any) -> jax.Array:
    """Returns `value`, or raises `InvalidArgumentError` unless every element of `ok` is true.

    The check is removed as dead code if nothing uses the result.

    >>> ids = jnp.array([1, -4, -5])
    >>> checked(ids, ids >= 0, "The id {id} is negative.", id=ids)
    Traceback (most recent call last):
    ipu_ops.errors.InvalidArgumentError: The id -4 is negative.

    Args:
        details: Arrays that broadcast to the shape of `ok`. In the message, `{name}` becomes the
            element of the array `name` at the first position where `ok` is false.
    """
    return _bind([jnp.asarray(value)], ok, message, details, errors.InvalidArgumentError)[0]


def checked_range(values: Any, start: Any, stop: Any, message: str) -> jax.Array:
    """Returns `values` as int32 or int64, and raises unless all are in `range(start, stop)`.

    The first value out of range replaces `{value}` in the message.
    """
    if jnp.issubdtype(values.dtype, jnp.unsignedinteger):
        start = max(start, 0)  # A huge value turns negative below.
    with explicit_dtypes():
        integers = signed(values)
        return checked(integers, (integers >= start) & (integers < stop), message, value=values)


def signed(integers: Any) -> Any:
    """Casts 64-bit integers to int64 and all others to int32, so that they can hold any index."""
    return integers.astype(jnp.int64 if integers.dtype.itemsize == 8 else jnp.int32)


def check(
    ok: Any,
    message: str,
    /,
    *,
    error: Callable[[str], Exception] = errors.InvalidArgumentError,
    **details: Any,
) -> None:
    """Raises unless every element of `ok` is true. It works on the host and in device code.

    In a program, a failure undoes the current step and ends the run, and the call that ran the
    program raises the error. Unlike `checked`, the check is never removed as dead code.

    Args:
        error: Makes the exception from the message. Pass a class or a module-level function:
            programs share a compiled executable only if their `error`s are equal.
        details: Arrays that broadcast to the shape of `ok`. In the message, `{name}` becomes the
            element of the array `name` at the first position where `ok` is false.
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
    values = {name: jnp.broadcast_to(_at_least_32_bits(x), ok.shape) for name, x in details.items()}
    description = Check(message, tuple((name, x.dtype) for name, x in values.items()), error)
    return check_p.bind(ok, *values.values(), *guarded, check=description)


def _at_least_32_bits(value: Any) -> jax.Array:
    array = jnp.asarray(value)
    if array.dtype.itemsize >= 4:
        return array
    return array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)


def trap(values: Iterable[Any], what: str) -> None:
    """Checks `values` for NaN and infinity, if `IPUConfig.floating_point_behaviour` asks for it.

    Pass only what a program stores or outputs: JAX's own functions produce and discard infinities.
    """
    system = System.current()
    for value in values if system.traps_nan or system.traps_infinity else ():
        if not jnp.issubdtype(value.dtype, jnp.inexact):
            continue
        if system.traps_nan:
            _refuse(jnp.isnan(value), f"A NaN reached {what}", "`inv` traps")
        if system.traps_infinity:
            _refuse(jnp.isinf(value), f"An infinity reached {what}", "`div0` or `oflo` traps")


def _refuse(is_bad: Any, event: str, options: str) -> None:
    message = f"{event}, which {options} in `IPUConfig.floating_point_behaviour`."
    check(~is_bad.any(), message, error=FloatingPointError)
