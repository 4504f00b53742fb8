"""Finds the tracers that were given to hooks inside `model_fn`, so that steps can output them.

A hook asks for values only in `before_run`, after the program has been traced. So each step sends
the host every tracer that a hook refers to, in case the hook asks for it.
"""

import contextlib
import functools
import gc
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from ipu_estimator.hooks.base import SessionRunHook
from ipu_ops.arrays import is_key
from ipu_ops.extend import StepContext

_DEPTH = 6  # References to follow from a hook, which may also refer to a whole dataset.


def hook_values(hooks: Iterable[SessionRunHook], context: StepContext) -> dict[str, Any]:
    """Returns the tracers of this step that the hooks refer to, as `hook_value_0` and so on."""
    level: list[Any] = list(hooks)
    seen = {id(item): item for item in level}
    found = []
    for _ in range(_DEPTH):
        parts = {id(part): part for item in level for part in _parts(item)}
        level = [part for key, part in parts.items() if key not in seen]
        seen |= parts
        found += [part for part in level if isinstance(part, jax.core.Tracer) and not is_key(part)]
    values = filter(context.computed, found)
    return {f"hook_value_{number}": value for number, value in enumerate(values)}


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, dict):
        yield from dict.values(item)
    elif isinstance(item, Mapping):  # Its own `values` may read a whole file, as `np.load`'s does.
        yield from gc.get_referents(item)
    elif isinstance(item, list | tuple):
        yield from item
    elif isinstance(item, types.FunctionType):
        yield from item.__defaults__ or ()
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # The name is not bound yet.
                yield cell.cell_contents
    elif isinstance(item, types.MethodType):
        yield from (item.__func__, item.__self__)
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif not isinstance(item, jax.Array | type | types.ModuleType):
        state: Any = object.__getstate__(item)  # The instance dict, or a pair with the slots.
        for attributes in state if isinstance(state, tuple) else [state]:
            yield from (attributes or {}).values()
        if isinstance(item, SessionRunHook):
            yield from (member for kind in type(item).__mro__ for member in vars(kind).values())
