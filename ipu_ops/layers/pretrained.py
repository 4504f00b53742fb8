"""The initial values that a layer is given as `variables=`."""

import difflib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.arrays import is_array_data
from ipu_ops.state.initializers import Start, start_from

_MOST_LISTED = 5


def by_path(tree: Any) -> dict[str, Any]:
    """Returns the leaves of nested dicts, lists and Flax's boxes, with keys joined by slashes.

    >>> by_path({"a": {"b": [1, 2], "c": (3, None)}})
    {'a/b': [1, 2], 'a/c/0': 3, 'a/c/1': None}
    """
    items = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None or is_array_data(x))
    return {"/".join(str(key) for entry in path for key in _keys(entry)): x for path, x in items}


def _keys(entry: Any) -> tuple[Any, ...]:
    if isinstance(entry, jax.tree_util.DictKey):
        return entry.key if isinstance(entry.key, tuple) else (entry.key,)
    return (entry.idx,) if isinstance(entry, jax.tree_util.SequenceKey) else ()


class Pretrained:
    """Arrays by path, which replace the initial values of a layer's variables.

    No array is read, copied or traced until its variable needs a first value. A path whose value
    is `None` leaves the variables at or under it to the layer's own initializers.
    """

    def __init__(self, variables: Any) -> None:
        if not isinstance(variables, Mapping):
            raise TypeError(
                "`variables` must be a dict of arrays, flat or nested, or an NNX state, got "
                f"{variables!r:.80}."
            )
        leaves = by_path(variables)
        self._fresh = [path for path, value in leaves.items() if value is None]
        self._arrays = {path: _array(path, x) for path, x in leaves.items() if x is not None}

    def starts(
        self,
        layer: str,
        own: Mapping[str, Start],
        aliases: Mapping[str, Sequence[str]],
        is_spare: Callable[[str], bool],
    ) -> dict[str, Start]:
        """Returns `own`, a layer's initial values by path, with the given arrays in their place.

        Args:
            layer: The layer's name, for errors.
            aliases: The other paths under which each variable may be given.
            is_spare: Whether an array may be given at a path that has no variable.
        """
        spellings = {path: (path, *aliases.get(path, ())) for path in own}
        sources = {
            path: name for path in own for name in spellings[path][::-1] if name in self._arrays
        }
        missing = [
            p for p in own if p not in sources and not any(map(self._is_fresh, spellings[p]))
        ]
        used = set(sources.values())
        unknown = [path for path in self._arrays if path not in used and not is_spare(path)]
        if missing or unknown:
            raise ValueError(_mismatch(layer, missing, unknown))
        return {
            path: self._start(layer, sources[path], start[0]) if path in sources else start
            for path, start in own.items()
        }

    def _is_fresh(self, path: str) -> bool:
        return is_under(path, self._fresh)

    def _start(self, layer: str, path: str, aval: Any) -> Start:
        array, subject = self._arrays[path], f"`variables[{path!r}]` of layer {layer!r}"
        if (shape := tuple(array.shape)) != aval.shape:
            advice = " Transpose it." if shape[::-1] == aval.shape else ""
            raise ValueError(
                f"{subject} has shape {shape}, but the layer needs {aval.shape}.{advice}"
            )
        for kind in (jnp.inexact, jnp.complexfloating):
            if jnp.issubdtype(array.dtype, kind) and not jnp.issubdtype(aval.dtype, kind):
                raise TypeError(f"{subject} is {array.dtype}, but the layer needs {aval.dtype}.")
        read = start_from(array)[1] if isinstance(array, jax.core.Tracer) else lambda: array
        return aval, functools.partial(_cast, read, aval.dtype, subject)


def is_under(path: str, prefixes: Iterable[str]) -> bool:
    """Returns whether `path` is one of `prefixes`, or is nested in one."""
    return any(f"{path}/".startswith(f"{prefix}/") for prefix in prefixes)


def _array(path: str, value: Any) -> Any:
    is_array = isinstance(value, jax.Array) or isinstance(getattr(value, "dtype", None), np.dtype)
    array = value if is_array and hasattr(value, "__array__") else np.asarray(value)
    if not isinstance(array, jax.Array) and array.dtype.kind in "OSU":
        raise TypeError(f"`variables[{path!r}]` must be an array of numbers, got {value!r:.80}.")
    return array


def _cast(read: Callable[[], Any], dtype: np.dtype, subject: str) -> np.ndarray:
    given = np.asarray(read())
    if given.dtype == dtype:
        return given
    with np.errstate(over="ignore"):
        cast = given.astype(dtype)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if (lost := np.isfinite(cast) != np.isfinite(given) if is_float else cast != given).any():
        raise ValueError(f"{subject} has the value {given[lost][0]}, which {dtype} cannot hold.")
    return cast


def _mismatch(layer: str, missing: Sequence[str], unknown: Sequence[str]) -> str:
    lines = [f"`variables` does not fit layer {layer!r}."]
    if missing:
        lines.append(
            f"It lacks {_listed(missing)}. To leave a variable to its initializer, give `None` "
            "for its path, or for a part of the model that holds it."
        )
    if unknown:
        lines.append(f"The layer has no variable for {_listed(unknown)}. Rename or drop those.")
        if close := difflib.get_close_matches(unknown[0], missing, n=1):
            lines.append(f"Is {unknown[0]!r} meant to be {close[0]!r}?")
    return " ".join(lines)


def _listed(paths: Collection[str]) -> str:
    shown, more = ", ".join(map(repr, list(paths)[:_MOST_LISTED])), len(paths) - _MOST_LISTED
    return f"{shown} and {more} more" if more > 0 else shown
