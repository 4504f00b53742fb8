"""The `check` primitive, a runtime assertion, and its rules for eager mode and plain `jax.jit`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir

from ipu_ops import errors
from ipu_ops.lowering.primitives import check_p
from ipu_ops.precision import NARROW, x64_if

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Check:
    """The static description of a `check`, whose operands are (ok, *details, *guarded).

    The check fails if any element of `ok` is false. It returns the `guarded` values unchanged.

    Attributes:
        message: The error message, with a `{name}` placeholder for each detail (a value to report).
        details: The name and the dtype of each detail. They all have the shape of `ok`.
        error: Makes the exception from the finished message.
    """

    message: str
    details: tuple[tuple[str, np.dtype], ...]
    error: Callable[[str], Exception] = errors.InvalidArgumentError

    def split(self, operands: Sequence[T]) -> tuple[T, list[T], list[T]]:
        """Splits the operands into (ok, details, guarded)."""
        ok, *rest = operands
        return ok, rest[: len(self.details)], rest[len(self.details) :]

    def exception(self, values: Sequence[Any]) -> Exception:
        """Returns the exception to raise, with the failing element's details in its message."""
        message = self.message  # `str.format` would trip over the braces in a name.
        for (name, _), value in zip(self.details, values, strict=True):
            message = message.replace(f"{{{name}}}", str(value))
        return self.error(message)


def _on_host(*operands: Any, check: Check) -> list[Any]:
    ok, details, guarded = check.split(operands)
    if not (flags := np.asarray(ok)).all():
        raise check.exception([np.asarray(x).flat[flags.argmin()] for x in details])
    return guarded


def _with_callback(*operands: Any, check: Check) -> list[Any]:
    ok, _, guarded = check.split(operands)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in guarded]
    fail = functools.partial(_on_host, check=check)
    return lax.cond(ok.all(), lambda: guarded, lambda: jax.pure_callback(fail, types, *operands))


def _under_plain_jit(context: Any, *operands: Any, check: Check) -> Sequence[Any]:
    """Lowers a check under plain `jax.jit` to a host callback that runs only on failure.

    The check is dropped under `jax.export`, which cannot store a callback, and on several devices,
    where the others would wait forever for the device that raised.
    """
    module = context.module_context
    is_one_device = getattr(module.axis_context, "num_devices", None) == 1
    if module.lowering_parameters.for_export or not is_one_device:
        return check.split(operands)[2]
    with x64_if(any(aval.dtype in NARROW for aval in context.avals_in)):
        return mlir.lower_fun(_with_callback)(context, *operands, check=check)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, check: Check) -> tuple[Any, Any]:
    return check_p.bind(*primals, check=check), check.split(tangents)[2]


def _batched(args: Sequence[Any], dims: Sequence[Any], *, check: Check) -> tuple[Any, Any]:
    size = next(jnp.shape(x)[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
    ok, details, guarded = check.split(list(zip(args, dims, strict=True)))
    tested = [batching.bdim_at_front(x, dim, size) for x, dim in (ok, *details)]
    results = check_p.bind(*tested, *(x for x, _ in guarded), check=check)
    return results, [dim for _, dim in guarded]


check_p.def_impl(_on_host)
mlir.register_lowering(check_p, _under_plain_jit, cacheable=False)
ad.primitive_jvps[check_p] = _jvp
batching.primitive_batchers[check_p] = _batched
