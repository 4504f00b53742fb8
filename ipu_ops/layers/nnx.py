"""An NNX module as a flat list of arrays."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ipu_ops.arrays import is_key
from ipu_ops.layers.flax_layer import Arguments, numbered


class NnxWeights:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._is_factory = not isinstance(module, nnx.Module)
        self.kind = "module" if self._is_factory else type(module).__name__.lower()
        self.needs_example = False

    def initialize(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], "_Structure"]:
        module = self._module(nnx.Rngs(key)) if self._is_factory else self._module
        if not isinstance(module, nnx.Module):
            raise TypeError(f"The factory must return an NNX module, got {module!r:.80}.")
        graph, params, streams, others = _split(module)
        items, tree = jax.tree.flatten_with_path((params, others))
        stream_leaves, stream_tree = jax.tree.flatten(streams)
        structure = _Structure(
            graph,
            tree,
            stream_tree,
            stream_types=[jax.typeof(leaf) for leaf in stream_leaves],
            paths=_names(items),
            trainable=[path[0].idx == 0 for path, _ in items],
        )
        arrays = [leaf if hasattr(leaf, "shape") else jnp.asarray(leaf) for _, leaf in items]
        return arrays, structure


@dataclasses.dataclass
class _Structure:
    """The module's own random streams are not stored: each call gets new ones."""

    graph: Any
    tree: Any
    stream_tree: Any
    stream_types: list[Any]
    paths: Sequence[str]
    trainable: Sequence[bool]

    def apply(
        self, arrays: Sequence[Any], draw_key: Callable[[], jax.Array], arguments: Arguments
    ) -> tuple[Any, list[Any]]:
        args, kwargs = arguments
        module = self._merge(arrays, draw_key)
        if kwargs.get("training") is not None:
            module.train() if kwargs["training"] else module.eval()
        result = _call(module, *args, **kwargs)
        _, params, _, others = _split(module)
        items = jax.tree.leaves_with_path((params, others))
        after = {name: leaf for name, (_, leaf) in zip(_names(items), items, strict=True)}
        return result, list(map(after.get, self.paths, arrays))

    def export(self, arrays: Sequence[Any]) -> Any:
        seeds = iter(range(len(self.stream_types)))
        return self._merge(arrays, lambda: jax.random.key(next(seeds)))

    def including(self, earlier: "_Structure") -> "_Structure":
        return self  # An NNX module has all its arrays from the start.

    def _merge(self, arrays: Sequence[Any], draw_key: Callable[[], jax.Array]) -> Any:
        streams = self.stream_tree.unflatten(
            jax.random.split(draw_key(), aval.shape)
            if is_key(aval)
            else jnp.zeros(aval.shape, aval.dtype)
            for aval in self.stream_types
        )
        return nnx.merge(self.graph, *self.tree.unflatten(arrays), streams)


def _split(module: nnx.Module) -> Any:
    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def _call(module: Any, /, *args: Any, method: Any = None, **kwargs: Any) -> Any:
    """Runs a method given as in Linen, and passes `training` on only if the method names it."""
    fn = method if callable(method) else getattr(type(module), method or "__call__")
    if "training" not in inspect.signature(fn).parameters:
        kwargs.pop("training", None)
    return fn(module, *args, **kwargs)


def _names(items: Sequence[tuple[Any, Any]]) -> list[str]:
    return numbered(
        "/".join(str(entry.key) for entry in path if isinstance(entry, jax.tree_util.DictKey))
        for path, _ in items
    )
