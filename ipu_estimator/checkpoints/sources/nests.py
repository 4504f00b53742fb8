"""Names the arrays in a dict or another pytree, such as Flax's variables, by their paths."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ipu_estimator.checkpoints.computed import View
from ipu_estimator.checkpoints.contents import check_numeric, native
from ipu_ops import Variable
from ipu_ops.arrays import is_key
from ipu_ops.extend import hosts

# Flax wraps an array in an `nnx.Variable` or an `nn.Partitioned`, which adds nothing to its name.
_BOX = jax.tree_util.GetAttrKey("value")


def is_nest(value: Any) -> bool:
    return isinstance(value, Mapping) or not (value is None or jax.tree_util.all_leaves([value]))


def flatten(argument: str, nest: Any) -> dict[str, Any]:
    """Returns a nest's arrays, by their keys joined with `/`. It copies no NumPy or JAX array.

    >>> list(flatten("nest", {"a": {"b": np.ones(2), "c": [np.ones(1), 2.0]}, "d": [1, 2]}))
    ['a/b', 'a/c/0', 'a/c/1', 'd']
    """
    arrays = {}
    for path, leaf in _leaves(nest, ()):
        if (name := "/".join(path)) in arrays:
            raise ValueError(f"`{argument}` has two arrays whose keys spell {name!r}.")
        try:
            arrays[name] = _as_array(leaf)
            check_numeric(name, arrays[name])
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"`{argument}` must hold arrays of numbers, but NumPy cannot read its {name!r}, a "
                f"{type(leaf).__name__}, as one ({error!s:.120}). Convert it, or leave it out."
            ) from error
    if not arrays:
        raise ValueError(f"`{argument}` holds no arrays.")
    return arrays


def views_of(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns lazy arrays, so that a model's variables never share memory with the user's."""
    for name, array in arrays.items():
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ValueError(f"The array {name!r} has been deleted, or donated to a JAX function.")
    return {name: View(hosts.gather(x), native(x.dtype)) for name, x in arrays.items()}


def _leaves(nest: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(nest, Mapping):  # JAX would sort the keys, and knows only some kinds of mapping.
        for key, value in nest.items():
            yield from _leaves(value, (*path, str(key)))
        return
    for keys, leaf in jax.tree.leaves_with_path(nest, is_leaf=_is_leaf):
        inner = (*path, *(jax.tree_util.keystr((x,), simple=True) for x in keys if x != _BOX))
        if isinstance(leaf, Mapping):
            yield from _leaves(leaf, inner)
        elif not callable(leaf):  # A module's activation function is no weight.
            yield inner, leaf


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Mapping | Variable) or _is_list_of_numbers(value)


def _is_list_of_numbers(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(x, int | float) or _is_list_of_numbers(x) for x in value)
    )


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, Variable):
        return leaf.numpy()
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf)
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
