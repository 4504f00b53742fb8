"""A Linen module as a flat list of arrays."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from ipu_ops.layers.flat_modules import (
    Applied,
    Arguments,
    DrawKey,
    Role,
    Structure,
    is_loss,
    numbered,
)
from ipu_ops.layers.linen_adapters import adapting
from ipu_ops.layers.linen_calls import Place, Requests

_ROLES = {"params": Role.WEIGHT, "batch_stats": Role.STATISTIC}


class FlatLinen:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.default_name = type(module).__name__.lower()
        self.needs_example = True

    def initialize(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], Structure]:
        args, kwargs = arguments
        if taken := sorted({"mutable", "rngs"} & kwargs.keys()):
            raise TypeError(
                f"Leave out {taken}. The layer supplies random keys and stores what changes."
            )
        requests = Requests()
        collections = requests.run(lambda keys: self._module.init(keys, *args, **kwargs), key)
        # Parameters first, each in the order it was made, as Keras lists a layer's weights.
        flat = traverse_util.flatten_dict({"params": {}, **collections})
        flat = {place: nn.meta.unbox(value) for place, value in flat.items()}
        for place in self._results(flat, requests, key, arguments):
            del flat[place]
        for place, value in flat.items():
            if isinstance(value, list) and place[0] != "params":  # Checkpoints hold one array.
                flat[place] = jnp.asarray(value)
        trees = {place: jax.tree.structure(value) for place, value in flat.items()}
        arrays = list(map(jnp.asarray, jax.tree.leaves(list(flat.values()))))
        return arrays, _LinenStructure(self._module, trees, requests)

    def _results(
        self, flat: dict[Place, Any], requests: Requests, key: jax.Array, arguments: Arguments
    ) -> list[Place]:
        """The sown values that are not state: losses, and tuples that grow with each call."""
        losses = [place for place in flat if place in requests.sown and is_loss("/".join(place))]
        others = (place for place in flat if place[0] != "params" and place not in losses)
        tuples = [place for place in others if type(flat[place]) is tuple]
        after = _apply(self._module, flat, requests, key, arguments)[1] if tuples else {}
        return losses + [place for place in tuples if len(after[place]) > len(flat[place])]


@dataclasses.dataclass
class _LinenStructure:
    """`trees` has the form of the value at each place, which is usually one array."""

    module: nn.Module
    trees: dict[Place, Any]
    requests: Requests

    def __post_init__(self) -> None:
        # A path leaves its collection out, unless two collections would then share a variable.
        uses = Counter(place[1:] for place in self.trees)
        places = [place for place, tree in self.trees.items() for _ in range(tree.num_leaves)]
        self.paths: Sequence[str] = numbered(
            "/".join(place if uses[place[1:]] > 1 and place[0] != "params" else place[1:])
            for place in places
        )
        self.roles: Sequence[Role] = [_ROLES.get(place[0], Role.STATE) for place in places]

    def apply(
        self, arrays: Sequence[Any], draw_key: DrawKey, arguments: Arguments, *, is_frozen: bool
    ) -> Applied:
        with adapting(is_frozen=is_frozen):
            before = self._flat(arrays)
            result, flat = _apply(self.module, before, self.requests, draw_key(), arguments)
        if lost := sorted(filter(is_loss, map("/".join, self.requests.dropped))):
            raise ValueError(
                f"The loss {lost[0]!r} is sown inside a transformation that drops it. Name its "
                "collection in the `variable_axes` of `nn.scan` or `nn.vmap`, with the axis 0."
            )
        after = [x for at, tree in self.trees.items() for x in tree.flatten_up_to(flat[at])]
        sown = {"/".join(place): x for place, x in flat.items() if place not in self.trees}
        return result, after, sown

    def export(self, arrays: Sequence[Any]) -> Any:
        return traverse_util.unflatten_dict(self._flat(arrays))

    def merged_with(self, earlier: "_LinenStructure") -> "_LinenStructure":
        return _LinenStructure(self.module, earlier.trees | self.trees, self.requests)

    def _flat(self, arrays: Sequence[Any]) -> dict[Place, Any]:
        values = jax.tree.unflatten(jax.tree_util.treedef_tuple(self.trees.values()), arrays)
        return dict(zip(self.trees, values, strict=True))


def _apply(
    module: nn.Module,
    flat: dict[Place, Any],
    requests: Requests,
    key: jax.Array,
    arguments: Arguments,
) -> tuple[Any, dict[Place, Any]]:
    """Calls the module, and returns its result and its values, changed or not."""
    args, kwargs = arguments

    def call(keys: dict[str, jax.Array]) -> Any:
        mutable = sorted({place[0] for place in flat} - {"params"} | requests.collections)
        variables = traverse_util.unflatten_dict(flat)
        return module.apply(variables, *args, **kwargs, rngs=keys, mutable=mutable)

    result, changed = requests.run(call, key)
    return result, flat | traverse_util.flatten_dict(changed)
