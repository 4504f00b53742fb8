"""A Linen module as a flat list of arrays."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from ipu_ops.layers.flax_layer import Arguments, numbered

Place: TypeAlias = tuple[str, ...]
"""Where a value is in a variables dict, starting with its collection."""


class LinenWeights:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.kind = type(module).__name__.lower()
        self.needs_example = True

    def initialize(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], "_Structure"]:
        args, kwargs = arguments
        if taken := sorted({"mutable", "rngs"} & kwargs.keys()):
            raise TypeError(
                f"Leave out {taken}. The layer supplies random keys and stores what changes."
            )
        collections = self._module.init(_streams(key), *args, **kwargs)
        # Parameters first, each in the order it was made, as Keras lists a layer's weights.
        flat = traverse_util.flatten_dict({"params": {}, **collections})
        flat = {place: nn.meta.unbox(value) for place, value in flat.items()}
        for place in self._sown(flat, key, arguments):
            del flat[place]
        for place, value in flat.items():
            if isinstance(value, list) and place[0] != "params":  # Checkpoints hold one array.
                flat[place] = jnp.asarray(value)
        trees = {place: jax.tree.structure(value) for place, value in flat.items()}
        arrays = list(map(jnp.asarray, jax.tree.leaves(list(flat.values()))))
        return arrays, _Structure(self._module, trees)

    def _sown(self, flat: dict[Place, Any], key: jax.Array, arguments: Arguments) -> list[Place]:
        """The results that `sow` collects. Unlike a tuple of state, they grow with each call."""
        tuples = [place for place in flat if place[0] != "params" and type(flat[place]) is tuple]
        after = _apply(self._module, flat, key, arguments)[1] if tuples else {}
        return [place for place in tuples if len(after[place]) > len(flat[place])]


@dataclasses.dataclass
class _Structure:
    """`trees` has the form of the value at each place, which is usually one array."""

    module: nn.Module
    trees: dict[Place, Any]

    def __post_init__(self) -> None:
        # A path leaves its collection out, unless two collections would then share a variable.
        uses = Counter(place[1:] for place in self.trees)
        places = [place for place, tree in self.trees.items() for _ in range(tree.num_leaves)]
        self.paths: Sequence[str] = numbered(
            "/".join(place if uses[place[1:]] > 1 and place[0] != "params" else place[1:])
            for place in places
        )
        self.trainable: Sequence[bool] = [place[0] == "params" for place in places]

    def apply(
        self, arrays: Sequence[Any], draw_key: Callable[[], jax.Array], arguments: Arguments
    ) -> tuple[Any, list[Any]]:
        result, flat = _apply(self.module, self._flat(arrays), draw_key(), arguments)
        return result, [x for at, tree in self.trees.items() for x in tree.flatten_up_to(flat[at])]

    def export(self, arrays: Sequence[Any]) -> Any:
        return traverse_util.unflatten_dict(self._flat(arrays))

    def including(self, earlier: "_Structure") -> "_Structure":
        return _Structure(self.module, earlier.trees | self.trees)

    def _flat(self, arrays: Sequence[Any]) -> dict[Place, Any]:
        values = jax.tree.unflatten(jax.tree_util.treedef_tuple(self.trees.values()), arrays)
        return dict(zip(self.trees, values, strict=True))


def _apply(
    module: nn.Module, flat: dict[Place, Any], key: jax.Array, arguments: Arguments
) -> tuple[Any, dict[Place, Any]]:
    """Calls the module, and returns its result and its values, changed or not."""
    args, kwargs = arguments
    mutable = sorted({place[0] for place in flat} - {"params"})
    result, changed = module.apply(
        traverse_util.unflatten_dict(flat), *args, **kwargs, rngs=_streams(key), mutable=mutable
    )
    return result, flat | traverse_util.flatten_dict(changed)


def _streams(key: jax.Array) -> dict[str, jax.Array]:
    # Linen serves a missing stream from "params", but `nn.scan` splits only those that exist.
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}
