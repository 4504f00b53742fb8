"""A Linen module as a flat list of arrays."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util

from ipu_ops.layers.flax_layer import Arguments


class LinenWeights:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.kind = type(module).__name__.lower()
        self.needs_example = True

    def initialize(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], "_Structure"]:
        args, kwargs = arguments
        collections = self._module.init(_streams(key), *args, **kwargs)
        # Parameters first, each in the order it was made, as Keras lists a layer's weights.
        flat = traverse_util.flatten_dict({"params": {}, **collections})
        arrays = {
            path: jax.numpy.asarray(nn.meta.unbox(value))
            for path, value in flat.items()
            if not isinstance(value, tuple)  # `sow` collects results of one call, not state.
        }
        return list(arrays.values()), _Structure(self._module, list(arrays))


@dataclasses.dataclass
class _Structure:
    """`keys` are the arrays' places in the variables dict, each starting with its collection."""

    module: nn.Module
    keys: list[tuple[str, ...]]

    def __post_init__(self) -> None:
        # A path leaves its collection out, unless two collections would then share a variable.
        uses = Counter(key[1:] for key in self.keys)
        self.paths: Sequence[str] = [
            "/".join(key if uses[key[1:]] > 1 and key[0] != "params" else key[1:])
            for key in self.keys
        ]
        self.trainable: Sequence[bool] = [key[0] == "params" for key in self.keys]

    def apply(
        self, arrays: Sequence[Any], draw_key: Callable[[], jax.Array], arguments: Arguments
    ) -> tuple[Any, list[Any]]:
        args, kwargs = arguments
        mutable = sorted({key[0] for key in self.keys} - {"params"})
        result, changed = self.module.apply(
            self.export(arrays), *args, **kwargs, rngs=_streams(draw_key()), mutable=mutable
        )
        flat = traverse_util.flatten_dict(changed)
        return result, list(map(flat.get, self.keys, arrays))

    def export(self, arrays: Sequence[Any]) -> Any:
        return traverse_util.unflatten_dict(dict(zip(self.keys, arrays, strict=True)))

    def including(self, earlier: "_Structure") -> "_Structure":
        return _Structure(self.module, list(dict.fromkeys(earlier.keys + self.keys)))


def _streams(key: jax.Array) -> dict[str, jax.Array]:
    # Linen serves a missing stream from "params", but `nn.scan` splits only those that exist.
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}
