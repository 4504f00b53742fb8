"""An NNX module as a flat list of arrays."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ipu_ops.arrays import is_key
from ipu_ops.layers.flat_modules import Applied, Arguments, Role, Trains, is_loss, numbered
from ipu_ops.layers.nnx_adapters import adapt
from ipu_ops.layers.nnx_calls import NnxCall
from ipu_ops.layers.pretrained import by_path, is_under


def flatten(source: Any, key: jax.Array, arguments: Arguments) -> tuple[list[Any], Any]:
    """Returns the arrays and `Structure` of an NNX module, or of the one that a factory makes."""
    module = source if isinstance(source, nnx.Module) else source(nnx.Rngs(key))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"The factory must return an NNX module, got {module!r:.80}.")
    graph, params, streams, others = _split(module)
    items, tree = jax.tree.flatten_with_path((params, others))
    stream_leaves, stream_tree = jax.tree.flatten(streams)
    statistics = _names(jax.tree.leaves_with_path(nnx.filter_state(others, nnx.BatchStat)))
    roles = dict.fromkeys(_names(jax.tree.leaves_with_path(params)), Role.WEIGHT)
    roles |= dict.fromkeys(statistics, Role.STATISTIC)
    structure = _NnxStructure(
        graph,
        tree,
        stream_tree,
        stream_types=[jax.typeof(leaf) for leaf in stream_leaves],
        stream_paths=by_path(streams).keys(),
        needs_rngs=NnxCall(module, arguments).needs_rngs(has_streams=bool(stream_leaves)),
        paths=_names(items),
        roles=[roles.get(name, Role.STATE) for name in _names(items)],
    )
    arrays = [leaf if hasattr(leaf, "shape") else jnp.asarray(leaf) for _, leaf in items]
    return arrays, structure


@dataclasses.dataclass
class _NnxStructure:
    """Rebuilds an NNX module. Its random streams are not stored: each call gets new keys."""

    graph: Any
    tree: Any
    stream_tree: Any
    stream_types: list[Any]
    stream_paths: Collection[str]
    needs_rngs: bool
    paths: Sequence[str]
    roles: Sequence[Role]

    def __post_init__(self) -> None:
        self.draws = sum(map(is_key, self.stream_types)) + self.needs_rngs

    @property
    def full_paths(self) -> Sequence[str]:
        return self.paths

    def is_spare(self, path: str) -> bool:
        return path in self.stream_paths

    def apply(
        self, arrays: Sequence[Any], keys: Sequence[jax.Array], arguments: Arguments, trains: Trains
    ) -> Applied:
        module = self._merge(arrays, keys)
        call = NnxCall(module, arguments)
        call.prepare(module)
        adapt(module, trains=trains)
        before = {path: variable.get_value() for path, variable in _other_variables(module)}
        result = call(module, keys[-1] if self.needs_rngs else None)
        returned, held = {}, set(call.variables)
        if call.mutable is not None:
            state = nnx.clone(nnx.state(module, call.mutable))
            result, returned = (result, state), dict(nnx.to_flat_state(state))
            held |= {path for path, x in returned.items() if isinstance(x, nnx.Cache)}
        sown = _take_sown(module, before, held)
        _, params, _, others = _split(module)
        items = jax.tree.leaves_with_path((params, others))
        prefixes = ["/".join(map(str, path)) for path in held]
        pairs = zip(_names(items), items, strict=True)
        after = {name: leaf for name, (_, leaf) in pairs if not is_under(name, prefixes)}
        names = [_sown_name(path, variable) for path, variable in returned.items()]
        return Applied(result, list(map(after.get, self.paths, arrays)), sown, names)

    def export(self, arrays: Sequence[Any]) -> Any:
        return self._merge(arrays, [jax.random.key(seed) for seed in range(self.draws)])

    def merged_with(self, earlier: "_NnxStructure") -> "_NnxStructure":
        return self  # An NNX module has all its arrays from the start.

    def _merge(self, arrays: Sequence[Any], keys: Sequence[jax.Array]) -> Any:
        unused = iter(keys)
        streams = self.stream_tree.unflatten(
            jax.random.split(next(unused), aval.shape)
            if is_key(aval)
            else jnp.zeros(aval.shape, aval.dtype)
            for aval in self.stream_types
        )
        return nnx.merge(self.graph, *self.tree.unflatten(arrays), streams)


def _split(module: nnx.Module) -> Any:
    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def _other_variables(module: nnx.Module) -> list[tuple[Any, nnx.Variable[Any]]]:
    return [
        (path, node)
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param | nnx.RngState)
    ]


def _take_sown(module: nnx.Module, before: dict[Any, Any], held: Collection[Any]) -> dict[str, Any]:
    """Returns the values that `sow` added to `module` since its variables were as in `before`."""
    sown = {}
    for path, variable in _other_variables(module):
        if path in held:
            continue
        name, value = _sown_name(path, variable), variable.get_value()
        if path not in before:
            sown[name] = value
            continue
        old = before[path]
        has_grown = type(value) is type(old) is tuple and len(value) > len(old)
        # A moving average of the loss may be state, but not in a type that exists to be sown.
        is_result = is_loss(name if isinstance(variable, nnx.Intermediate) else name.split("/")[0])
        if has_grown or (is_result and value is not old):
            sown[name] = value[len(old) :] if has_grown else value
            variable.set_value(old)
    return sown


def _sown_name(path: Any, variable: nnx.Variable[Any]) -> str:
    return "/".join(map(str, (type(variable).__name__, *path)))


def _names(items: Sequence[tuple[Any, Any]]) -> list[str]:
    return numbered(
        "/".join(str(entry.key) for entry in path if isinstance(entry, jax.tree_util.DictKey))
        for path, _ in items
    )
