"""A Linen module as a flat list of arrays."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from ipu_ops.layers.flat_modules import Applied, Arguments, Role, Trains, is_loss, numbered
from ipu_ops.layers.linen_adapters import adapting
from ipu_ops.layers.linen_calls import KeyPath, LinenCall, UsageTracker
from ipu_ops.layers.pretrained import by_path, is_under

_ROLES = {"params": Role.WEIGHT, "batch_stats": Role.STATISTIC}
_CACHE = (
    "The module decodes with a cache, whose length this call does not give. Make it from an input "
    'of the full length, with `_, cache = layer(inputs, mutable=["cache"])`. Then decode with '
    '`y, cache = layer(token, variables=cache, mutable=["cache"])`.'
)


def flatten(module: nn.Module, key: jax.Array, arguments: Arguments) -> tuple[list[Any], Any]:
    """Initializes a module from an example call, and returns its arrays and their `Structure`."""
    call, usage = LinenCall.of(arguments), UsageTracker()
    made = usage.run(lambda keys: module.init(keys, *call.args, **call.kwargs), key)
    collections = {name: values for name, values in made.items() if not call.holds(name)}
    # Parameters first, each in the order it was made, as Keras lists a layer's weights.
    flat = traverse_util.flatten_dict({"params": {}, **collections})
    flat = {path: nn.meta.unbox(value) for path, value in flat.items()}
    if any((path[0], path[-1]) == ("cache", "cached_key") for path in flat):
        raise ValueError(_CACHE)
    outputs = _sown_outputs(module, flat, usage, key, call)
    for path in outputs:
        del flat[path]
    for path, value in flat.items():
        if isinstance(value, list) and path[0] != "params":  # Checkpoints hold one array.
            flat[path] = jnp.asarray(value)
    trees = {path: jax.tree.structure(value) for path, value in flat.items()}
    arrays = list(map(jnp.asarray, jax.tree.leaves(list(flat.values()))))
    spare = ["cache", *call.variables, *map("/".join, outputs)]
    return arrays, _LinenStructure(
        module, trees, usage, spare, is_partial=bool(call.kwargs.get("method"))
    )


def _sown_outputs(
    module: nn.Module,
    flat: dict[KeyPath, Any],
    usage: UsageTracker,
    key: jax.Array,
    call: LinenCall,
) -> list[KeyPath]:
    """Returns the paths of the variables that hold `sow` outputs: losses and growing tuples."""
    losses = [path for path in flat if path in usage.sown and is_loss("/".join(path))]
    others = (path for path in flat if path[0] != "params" and path not in losses)
    tuples = [path for path in others if type(flat[path]) is tuple]
    if not tuples:
        return losses
    with adapting(trains=lambda _: True):
        after = flat | traverse_util.flatten_dict(call.apply(module, flat, usage, key)[1])
    return losses + [path for path in tuples if len(after[path]) > len(flat[path])]


@dataclasses.dataclass
class _LinenStructure:
    """Rebuilds a Linen variables dict from flat arrays.

    Attributes:
        trees: The treedef of each variable.
        spare: The paths in the variables dict of Linen's `init` that the layer does not store.
        is_partial: Whether the call named a method, which may use only some of the variables.
    """

    module: nn.Module
    trees: dict[KeyPath, Any]
    usage: UsageTracker
    spare: Sequence[str]
    is_partial: bool
    draws: int = 1

    def __post_init__(self) -> None:
        # A path leaves its collection out, unless two collections would then share a variable.
        uses = Counter(path[1:] for path in self.trees)
        paths = [path for path, tree in self.trees.items() for _ in range(tree.num_leaves)]
        self.paths: Sequence[str] = numbered(
            "/".join(path if uses[path[1:]] > 1 and path[0] != "params" else path[1:])
            for path in paths
        )
        self.roles: Sequence[Role] = [_ROLES.get(path[0], Role.STATE) for path in paths]

    @property
    def full_paths(self) -> Sequence[str]:
        leaves = (by_path({path: value}) for path, value in self._flat(self.paths).items())
        return [path for found in leaves for path, leaf in found.items() if leaf is not None]

    def is_spare(self, path: str) -> bool:
        return self.is_partial or is_under(path, self.spare)

    def apply(
        self, arrays: Sequence[Any], keys: Sequence[jax.Array], arguments: Arguments, trains: Trains
    ) -> Applied:
        call, before = LinenCall.of(arguments), self._flat(arrays)
        with adapting(trains=trains):
            result, changed = call.apply(self.module, before, self.usage, keys[0])
        own = {name: values for name, values in changed.items() if not call.holds(name)}
        flat = before | traverse_util.flatten_dict(own)
        if lost := sorted(filter(is_loss, map("/".join, self.usage.dropped))):
            raise ValueError(
                f"The loss {lost[0]!r} is sown inside a transformation that drops it. Name its "
                "collection in the `variable_axes` of `nn.scan` or `nn.vmap`, with the axis 0."
            )
        after = [x for at, tree in self.trees.items() for x in tree.flatten_up_to(flat[at])]
        sown = {"/".join(path): x for path, x in flat.items() if path not in self.trees}
        if call.mutable is not False:
            result = result, {name: x for name, x in changed.items() if call.returns(name)}
        return Applied(result, after, sown, [x for x in sown if call.returns(x.split("/")[0])])

    def export(self, arrays: Sequence[Any]) -> Any:
        return traverse_util.unflatten_dict(self._flat(arrays))

    def merged_with(self, earlier: "_LinenStructure") -> "_LinenStructure":
        return dataclasses.replace(self, trees=earlier.trees | self.trees)

    def _flat(self, arrays: Sequence[Any]) -> dict[KeyPath, Any]:
        values = jax.tree.unflatten(jax.tree_util.treedef_tuple(self.trees.values()), arrays)
        return dict(zip(self.trees, values, strict=True))
