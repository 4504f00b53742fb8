"""Lets a variable index a JAX array, as in `rates[global_step]`.

JAX honours `__jax_array__` in its functions but raises for it in an index, and has no hook there.
So its `__getitem__` methods are wrapped, once a variable that can be an index exists.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax


def _read(index: Any) -> Any:
    """Replaces each variable in an index with its value."""
    if isinstance(index, tuple):
        return tuple(map(_read, index))
    is_variable = hasattr(index, "__jax_array__") and not isinstance(index, jax.Array)
    return index.__jax_array__() if is_variable else index


@functools.cache
def allow_variables_as_indices() -> None:
    kinds: list[Any] = [jax.core.Tracer, *jax.Array.__subclasses__()]
    jax.eval_shape(lambda array: kinds.append(type(array.at)), 0)
    for kind in kinds:
        if "__getitem__" in vars(kind):
            kind.__getitem__ = _reading_variables(kind.__getitem__)


def _reading_variables(get_item: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return functools.wraps(get_item)(lambda self, index: get_item(self, _read(index)))
