"""Logs why a function is traced again."""

import enum
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ipu_ops.lowering.fingerprint import Identity

_MOST_CHANGES = 3
_SLOW_AFTER = 5
_PLAIN = (bool, str, bytes, type, enum.Enum)


def log_retrace(
    logger: logging.Logger,
    fn: Callable[..., Any],
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    *,
    otherwise: str,
) -> None:
    """Logs, at INFO level, which inputs of `fn` changed and caused it to be traced again.

    Args:
        old, new: The inputs by name. Each is a pytree of `jax.ShapeDtypeStruct`s and of static
            values wrapped in `Identity`.
        otherwise: The reason to log if the inputs are the same.
    """
    if not logger.isEnabledFor(logging.INFO):
        return
    before, after = _by_path(old), _by_path(new)
    leaves = ((path, before.get(path), after.get(path)) for path in before | after)
    changes = [
        f"`{path}` was {_describe(was)} and is now {_describe(now)}"
        for path, was, now in leaves
        if not (type(was) is type(now) and was == now)
    ]
    if len(changes) > _MOST_CHANGES:
        changes[_MOST_CHANGES:] = [f"and {len(changes) - _MOST_CHANGES} more"]
    logger.info("Tracing `%s` again: %s.", _name(fn), "; ".join(changes) or otherwise)


def log_change(logger: logging.Logger, fn: Callable[..., Any], path: str, in_a_row: int) -> None:
    """Logs that a change at `path` retraces `fn`. Warns on the fifth consecutive retrace."""
    logger.info("Tracing `%s` again: `%s` changed.", _name(fn), path)
    if in_a_row == _SLOW_AFTER:
        logger.warning(
            "`%s` was traced again for each of its last %d calls, which is slow, because `%s` "
            "keeps changing. Pass that value as an argument, or keep it in a Variable.",
            _name(fn),
            in_a_row,
            path,
        )


def _name(fn: Callable[..., Any]) -> str:
    return getattr(inspect.unwrap(fn), "__name__", type(fn).__name__)


def _by_path(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name + jax.tree_util.keystr(path): leaf
        for name, nest in inputs.items()
        for path, leaf in jax.tree.leaves_with_path(nest)
    }


def _describe(leaf: Any) -> str:
    if leaf is None:
        return "absent"
    if not isinstance(leaf, Identity):
        return f"{leaf.dtype}{list(leaf.shape)}"
    if isinstance(leaf.value, _PLAIN):
        return f"{leaf.value!r:.60}"
    # The value's `repr` may be long, may read the device, or may not tell old from new.
    return f"the {type(leaf.value).__name__} at {id(leaf.value):#x}"
