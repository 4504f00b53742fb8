"""Ops that read or write at positions computed at run time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from ipu_ops.stablehlo.interpreter import Node
from ipu_ops.stablehlo.registry import rule
from ipu_ops.stablehlo.values import is_constant

_SCATTERS: dict[str, Callable[..., Any]] = {
    "add": lax.scatter_add,
    "multiply": lax.scatter_mul,
    "maximum": lax.scatter_max,
    "minimum": lax.scatter_min,
}


@rule("dynamic_slice")
def _dynamic_slice(node: Node, x: Any, *starts: Any) -> Any:
    if x.shape == node.shape:
        return x
    return lax.dynamic_slice(x, _not_negative(starts), node.shape, allow_negative_indices=False)


@rule("dynamic_update_slice")
def _dynamic_update_slice(_: Node, x: Any, update: Any, *starts: Any) -> Any:
    if x.shape == update.shape:  # As for the one output that Keras keeps of a recurrent layer.
        return update
    return lax.dynamic_update_slice(x, update, _not_negative(starts), allow_negative_indices=False)


def _not_negative(starts: Sequence[Any]) -> list[Any]:
    """Clamps the constants, which JAX refuses if they are negative. XLA clamps the others."""
    return [np.maximum(start, 0) if is_constant(start) else start for start in starts]


@rule("gather")
def _gather(node: Node, x: Any, indices: Any) -> Any:
    if not x.size or 0 in node.shape:
        return jnp.zeros(node.shape, node.dtype)
    given = node["dimension_numbers"]
    indices, batching = _vectors_last(indices, given, "start_indices_batching_dims")
    names = "offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims"
    numbers = lax.GatherDimensionNumbers(*_fields(given, names), batching)  # type: ignore[call-arg]
    return lax.gather(x, indices, numbers, node["slice_sizes"], mode="clip")


@rule("scatter")
def _scatter(node: Node, *operands: Any) -> Any:
    if len(operands) > 3:
        raise node.unsupported("on several arrays at once")
    x, indices, updates = operands
    given, unique = node["scatter_dimension_numbers"], node.get("unique_indices", False)
    indices, batching = _vectors_last(indices, given, "scatter_indices_batching_dims")
    names = "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"
    fields = _fields(given, (*names, "input_batching_dims"))
    numbers = lax.ScatterDimensionNumbers(*fields, batching)  # type: ignore[call-arg]
    return scatter(node, 0, x, indices, updates, numbers, unique=unique)


def scatter(
    node: Node, region: int, x: Any, indices: Any, updates: Any, numbers: Any, *, unique: bool
) -> Any:
    """Combines `updates` into `x` with one of the op's regions, dropping those out of range."""
    if not x.size or not updates.size:
        return x

    def using(method: Callable[..., Any], x: Any, indices: Any, updates: Any) -> Any:
        # `indices_are_sorted` is not passed on: TensorFlow sets it for indices that are not.
        return method(x, indices, updates, numbers, unique_indices=unique, mode="drop")

    match node.op.regions[region].expressions[0]:
        case 1:
            return using(lax.scatter, x, indices, updates)
        case ("subtract", 0, 1):
            return using(lax.scatter_add, x, indices, lax.neg(updates))
        case (kind, 0, 1) | (kind, 1, 0) if kind in _SCATTERS and x.dtype != np.bool_:
            return using(_SCATTERS[kind], x, indices, updates)
    # `jax.lax` has no function for a scatter with any other combiner, but its primitive takes one.
    plain = jax.make_jaxpr(lambda *args: using(lax.scatter, *args))(x, indices, updates)
    combiner = jax.make_jaxpr(node.function(region))(*np.zeros(2, x.dtype))
    update = {"update_jaxpr": combiner.jaxpr, "update_consts": tuple(combiner.consts)}
    return primitives.scatter_p.bind(x, indices, updates, **plain.eqns[-1].params | update)


def _fields(numbers: dict[str, Any], names: Sequence[str]) -> list[tuple[int, ...]]:
    return [tuple(numbers.get(name, ())) for name in names]


def _vectors_last(indices: Any, numbers: dict[str, Any], batching: str) -> tuple[Any, Any]:
    """Returns the indices with their vectors on the last axis, and their batching axes then."""
    axis = numbers.get("index_vector_dim", 0)
    moved = indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
    if moved.dtype.itemsize < 4:
        moved = moved.astype(np.int32)  # JAX computes the limits in the dtype of the indices.
    return moved, tuple(i - (i > axis) for i in numbers.get(batching, ()))
