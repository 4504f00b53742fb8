"""A Linen module as a flat list of arrays."""

import dataclasses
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

    def initialize(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], "_Structure"]:
        args, kwargs = arguments
        collections = nn.meta.unbox(self._module.init(key, *args, **kwargs))
        # `sow` collects tuples, which are results of one call and not state.
        flat = traverse_util.flatten_dict(collections)
        arrays = {path: value for path, value in flat.items() if not isinstance(value, tuple)}
        for path, value in arrays.items():
            if not hasattr(value, "shape"):
                arrays[path] = jax.numpy.asarray(value)
        return list(arrays.values()), _Structure(self._module, list(arrays))


@dataclasses.dataclass
class _Structure:
    """`keys` are the arrays' places in the variables dict, each starting with its collection."""

    module: nn.Module
    keys: list[tuple[str, ...]]

    def __post_init__(self) -> None:
        self.paths: Sequence[str] = ["/".join(key[1:]) for key in self.keys]
        self.trainable: Sequence[bool] = [key[0] == "params" for key in self.keys]

    def apply(
        self, arrays: Sequence[Any], draw_key: Callable[[], jax.Array], arguments: Arguments
    ) -> tuple[Any, list[Any]]:
        args, kwargs = arguments
        mutable = sorted({key[0] for key in self.keys} - {"params"})
        # Linen serves every random stream that is missing, "dropout" too, from "params".
        result, changed = self.module.apply(
            self.export(arrays), *args, **kwargs, rngs={"params": draw_key()}, mutable=mutable
        )
        flat = traverse_util.flatten_dict(changed)
        return result, list(map(flat.get, self.keys, arrays))

    def export(self, arrays: Sequence[Any]) -> Any:
        return traverse_util.unflatten_dict(dict(zip(self.keys, arrays, strict=True)))
