"""Indexing with variables, as in `table[ids]` and `rates[global_step]`.

An index that is out of range raises an error, whereas JAX would clamp it. JAX accepts objects with
`__jax_array__` as function arguments but not as indices, so this module wraps JAX's `__getitem__`
methods when the first integer or boolean variable is created.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.arrays import as_array
from ipu_ops.tracing.checks import checked_range


def checked_index(index: Any, shape: Sequence[int], what: str) -> tuple[Any, ...]:
    """Returns an array index as a tuple, checking that its integers are within `shape`.

    Negative integers count from the end. The `InvalidArgumentError` calls the array `what`.
    """
    parts = [as_array(x) if _is_variable(x) or isinstance(x, list) else x for x in _parts(index)]
    spare = len(shape) - sum(map(_axes_taken, parts))
    if spare < 0:  # JAX says what is wrong.
        return tuple(parts)
    axis = 0
    for position, part in enumerate(parts):
        if _has_dtype(part, jnp.integer) and axis < len(shape):
            parts[position] = _within(part, shape[axis], f"axis {axis} of {what}")
        axis += spare if part is Ellipsis else _axes_taken(part)
    return tuple(parts)


def _within(ids: Any, size: int, what: str) -> Any:
    if not isinstance(size, int):  # A symbolic size has no value to compare with.
        return ids
    if not isinstance(ids, jax.core.Tracer):
        known = np.asarray(ids)
        if ((-size <= known) & (known < size)).all():
            return ids
    message = f"The index {{value}} is outside {what}, of size {size}. Clip or mask it first."
    return checked_range(as_array(ids), -size, size, message)


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return np.ndim(part) if _has_dtype(part, jnp.bool_) else 1


def _has_dtype(part: Any, kind: Any) -> bool:
    dtype = type(part) if type(part) in (bool, int) else getattr(part, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, kind)


def _is_variable(part: Any) -> bool:
    return hasattr(part, "__jax_array__") and not isinstance(part, jax.Array)


@functools.cache
def allow_variables_as_indices() -> None:
    kinds: list[Any] = [jax.core.Tracer, *jax.Array.__subclasses__()]
    jax.eval_shape(lambda array: kinds.append(type(array.at)), 0)
    for kind in kinds:
        if "__getitem__" in vars(kind):
            kind.__getitem__ = _reading_variables(kind.__getitem__)


def _reading_variables(get_item: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(get_item)
    def reading(self: Any, index: Any) -> Any:
        if not any(map(_is_variable, _parts(index))):
            return get_item(self, index)
        if isinstance(self, jax.Array):
            return get_item(self, checked_index(index, self.shape, "an array"))
        # After `.at[index]`, a `mode` says what an index out of range means.
        return get_item(self, tuple(as_array(x) if _is_variable(x) else x for x in _parts(index)))

    return reading
