"""Finds the device values that hooks were given inside `model_fn`."""

import contextlib
import functools
import gc
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from ipu_estimator.hooks.base import SessionRunHook
from ipu_ops.arrays import is_key
from ipu_ops.tracing.frames import require_frame

_DEPTH = 6


def watched_values(hooks: Iterable[SessionRunHook]) -> list[Any]:
    """The values of the step being traced that the hooks hold, or that their methods close over.

    A hook names what it wants only in `before_run`, when the program is already fixed. So the step
    returns everything that a hook could name.
    """
    frame = require_frame("A hook")
    return [value for value in held_values(hooks) if frame.owner_of(value) is frame]


def held_values(hooks: Iterable[SessionRunHook]) -> list[Any]:
    """The traced values within the hooks' reach, from any trace."""
    level: list[Any] = list(hooks)
    seen = {id(item): item for item in level}
    found = []
    for _ in range(_DEPTH):
        parts = {id(part): part for item in level for part in _parts(item)}
        level = [part for key, part in parts.items() if key not in seen]
        seen |= parts
        found += [part for part in level if isinstance(part, jax.core.Tracer) and not is_key(part)]
    return found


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
        yield from getattr(item, "__dict__", {}).values()
        if isinstance(item, SessionRunHook):
            yield from (member for kind in type(item).__mro__ for member in vars(kind).values())
