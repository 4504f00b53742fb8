"""Adds range checks to Equinox's `Embedding`, and axes and freezing to its `BatchNorm`."""

import copy
import functools
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ipu_ops.layers.batch_statistics import group_size
from ipu_ops.layers.flat_modules import Trains
from ipu_ops.layers.replica_axis import axis_names, is_bound, naming_replicas
from ipu_ops.nn.embedding import checked_flax_ids
from ipu_ops.tracing.collectives import replica_count

_GROUP_AXIS = "ipu_batch_norm"


def path_of(keys: Any) -> str:
    """Returns a pytree's key path in the form `layers/0/weight`."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def adapt(module: Any, *, trains: Trains, examples: Hashable | None) -> Any:
    """Returns `module`, in which each `Embedding` checks its ids and `BatchNorm` finds its axes.

    A `BatchNorm` whose statistics do not train uses the moving ones. `examples` names the axis of
    the examples, if there is one. Subclasses that override `__call__` are not adapted.
    """

    def adapted(keys: Any, node: Any) -> Any:
        kind: Any = type(node)
        if _is_plain(node, eqx.nn.Embedding):
            return _as(_embedding(kind, path_of(keys)), node)
        if _is_plain(node, eqx.nn.BatchNorm):
            means = f"{path_of(keys)}/{node.mode}_state_index/0".lstrip("/")
            return _as(_batch_norm(kind, examples, not trains(means)), node)
        return node

    kinds = eqx.nn.Embedding, eqx.nn.BatchNorm
    return jax.tree.map_with_path(adapted, module, is_leaf=lambda x: isinstance(x, kinds))


def _is_plain(node: Any, kind: type) -> bool:
    owners = (base for base in type(node).__mro__ if "__call__" in vars(base))
    return isinstance(node, kind) and next(owners) is kind


def _as(kind: type, node: Any, **fields: Any) -> Any:
    """Returns a copy of the module `node` with another class, and with these `fields` replaced."""
    result = copy.copy(node)
    for name, value in {"__class__": kind, **fields}.items():
        object.__setattr__(result, name, value)
    return result


@functools.cache
def _embedding(kind: Any, name: str) -> type:
    class Embedding(kind):
        def __call__(self, x: Any, *, key: Any = None) -> Any:
            return super().__call__(checked_flax_ids(jnp.asarray(x), len(self.weight), name))

    return Embedding


@functools.cache
def _batch_norm(kind: Any, examples: Hashable | None, is_frozen: bool) -> type:
    class BatchNorm(kind):
        def __call__(self, x: Any, state: Any, *, key: Any = None, inference: Any = None) -> Any:
            if is_frozen or (self.inference if inference is None else inference):
                return super().__call__(x, state, inference=True)
            names, group = _axes(axis_names(self.axis_name), examples)
            if group == 1:
                return _as(kind, self, axis_name=names)(x, state, inference=False)
            norm = _as(kind, self, axis_name=(*names, _GROUP_AXIS))
            return naming_replicas(_GROUP_AXIS, lambda: norm(x, state, inference=False), group)

    return BatchNorm


def _axes(
    names: tuple[Hashable, ...], examples: Hashable | None
) -> tuple[tuple[Hashable, ...], int]:
    """Returns the bound axes that a `BatchNorm` with these `names` pools, and how many replicas.

    Of the names that nothing binds, one stands for the examples unless `examples` is listed, and
    any other for the replicas.
    """
    bound = tuple(filter(is_bound, names))
    free = len(names) - len(bound)
    if free and examples is not None and examples not in names:
        bound, free = (*bound, examples), free - 1
    return bound, replica_count() if free else group_size()
