"""An Equinox module and its state as a flat list of arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_array, is_key
from ipu_ops.layers.equinox_adapters import adapt, path_of
from ipu_ops.layers.equinox_calls import Batching, call
from ipu_ops.layers.flat_modules import Applied, Arguments, Role, Trains


def module_and_state(value: Any) -> tuple[eqx.Module, eqx.nn.State | None] | None:
    """Returns a module, or a pair of one and its state, as a pair. Anything else gives `None`."""
    match value:
        case eqx.Module():
            return value, None
        case (eqx.Module() as module, eqx.nn.State() as state):
            return module, state
    return None


def flatten(source: Any, key: jax.Array, batching: Batching) -> tuple[list[Any], Any]:
    """Returns the arrays and `Structure` of a module, or of the one that a function makes."""
    made = source if module_and_state(source) else source(key)
    if (built := module_and_state(made)) is None:
        raise TypeError(f"The function must return an Equinox module, got {made!r:.80}.")
    module, state = built
    whole = _with_values(module, _initial_state(module) if state is None else state)
    stored, rest = eqx.partition(whole, _is_stored)
    items, tree = jax.tree.flatten_with_path(stored)
    indices = jax.tree.map(_is_index, module, is_leaf=_is_index)
    roles = jax.tree.leaves(_roles(module, stored))
    structure = _EquinoxStructure(
        tree, rest, indices, batching, [path_of(keys) for keys, _ in items], roles
    )
    return [x if isinstance(x, jax.ShapeDtypeStruct) else as_array(x) for _, x in items], structure


@dataclasses.dataclass
class _EquinoxStructure:
    """Rebuilds an Equinox module.

    Attributes:
        tree: The treedef of the arrays, in a module that has a value in place of each `StateIndex`.
        rest: That module's other leaves, such as functions.
        indices: The module with a bool for each leaf, which is true for a `StateIndex`.
    """

    tree: Any
    rest: Any
    indices: Any
    batching: Batching
    paths: Sequence[str]
    roles: Sequence[Role]
    draws: int = 1

    @property
    def full_paths(self) -> Sequence[str]:
        return self.paths

    @property
    def has_state(self) -> bool:
        return any(jax.tree.leaves(self.indices))

    def is_spare(self, path: str) -> bool:
        return False

    def apply(
        self, arrays: Sequence[Any], keys: Sequence[jax.Array], arguments: Arguments, trains: Trains
    ) -> Applied:
        module = self._merge(arrays)
        state = eqx.nn.State(module) if self.has_state else None
        adapted = functools.partial(adapt, trains=trains, examples=self.batching.bound_name)
        result, state = call(module, adapted, state, keys[0], arguments, self.batching)
        after = (
            arrays
            if state is None
            else filter(_is_stored, jax.tree.leaves(_with_values(module, state)))
        )
        return Applied(result, list(after), {})

    def export(self, arrays: Sequence[Any]) -> Any:
        module = self._merge(arrays)
        return eqx.nn.make_with_state(lambda: module)() if self.has_state else module

    def merged_with(self, earlier: Any) -> "_EquinoxStructure":
        return self  # An Equinox module has all its arrays from the start.

    def _merge(self, arrays: Sequence[Any]) -> Any:
        whole = eqx.combine(self.tree.unflatten(arrays), self.rest)
        return jax.tree.map(
            lambda is_index, x: eqx.nn.StateIndex(x) if is_index else x, self.indices, whole
        )


def _initial_state(module: eqx.Module) -> eqx.nn.State:
    try:
        return eqx.nn.State(module)
    except ValueError as error:
        raise ValueError(
            "The module comes from `eqx.nn.make_with_state`, which took its state out. Pass both, "
            "as in `layers.Equinox((module, state))`."
        ) from error


def _with_values(module: Any, state: eqx.nn.State) -> Any:
    """Returns `module` with the value in `state` in place of each `StateIndex`."""
    return jax.tree.map(lambda x: state.get(x) if _is_index(x) else x, module, is_leaf=_is_index)


def _roles(module: Any, stored: Any, of_state: Role = Role.STATE) -> Any:
    """Returns `stored`, the arrays of `module`, with each one's `Role` in its place."""

    def role(node: Any, arrays: Any) -> Any:
        if _is_index(node):
            return jax.tree.map(lambda _: of_state, arrays)
        if is_inner_norm(node):
            return _roles(node, arrays, Role.STATISTIC)
        if arrays is None:
            return None
        return Role.WEIGHT if jnp.issubdtype(arrays.dtype, jnp.inexact) else Role.STATE

    def is_inner_norm(node: Any) -> bool:
        return isinstance(node, eqx.nn.BatchNorm) and of_state is Role.STATE

    return jax.tree.map(role, module, stored, is_leaf=lambda x: _is_index(x) or is_inner_norm(x))


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _is_stored(leaf: Any) -> bool:
    return (eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)) and not is_key(leaf)
