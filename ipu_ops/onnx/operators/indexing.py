"""Gather, scatter and other operators that take indices. An index out of range raises an error."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._ranges import checked_lengths, in_range
from ipu_ops.onnx.operators.shapes import namespace
from ipu_ops.onnx.registry import operator

Coordinates = tuple[Any, ...]  # An array of indices for each leading axis.


@operator("Gather")
def gather(node: Node, x: Any, indices: Any) -> Any:
    axis = normalize_axis_index(node["axis"], x.ndim)
    indices = _checked(node, indices, x.shape[axis])
    if isinstance(indices, np.ndarray) and indices.ndim == 0:  # A slice has a cheaper gradient.
        return x[(slice(None),) * axis + (indices.item(),)]
    return namespace(x, indices).take(x, indices, axis)


@operator("GatherElements")
def gather_elements(node: Node, x: Any, indices: Any) -> Any:
    return _read(x, _element_coordinates(node, x, indices))


@operator("GatherND")
def gather_nd(node: Node, x: Any, indices: Any) -> Any:
    return _read(x, _slice_coordinates(node, x, indices))


@operator("Scatter", "ScatterElements")
def scatter_elements(node: Node, x: Any, indices: Any, updates: Any) -> jax.Array:
    return _write(node, x, _element_coordinates(node, x, indices), updates)


@operator("ScatterND")
def scatter_nd(node: Node, x: Any, indices: Any, updates: Any) -> jax.Array:
    return _write(node, x, _slice_coordinates(node, x, indices), updates)


@operator("TensorScatter")
def tensor_scatter(node: Node, cache: Any, update: Any, starts: Any = None) -> jax.Array:
    axis = normalize_axis_index(node["axis"], cache.ndim)
    if axis == 0 or node["mode"] not in ("linear", "circular"):
        raise node.unsupported(f"the mode {node['mode']!r} on axis {axis}")
    *leading, positions = np.indices(update.shape[: axis + 1], np.int32, sparse=True)
    if starts is not None:
        positions = starts.reshape(-1, *[1] * axis) + positions
    length = cache.shape[axis]
    positions = positions % length if node["mode"] == "circular" else positions
    return _write(node, cache, (*leading, _checked(node, positions, length)), update)


@operator("TopK", static=[1])
def top_k(node: Node, x: Any, k: np.ndarray | None = None) -> tuple[jax.Array, jax.Array]:
    keys = rows = jnp.moveaxis(x, node["axis"], -1)
    if node["largest"] == 0:  # Negation would not reverse the order of all integers.
        keys = ~rows if jnp.issubdtype(x.dtype, jnp.integer) else -rows
    _, indices = jax.lax.top_k(keys, node["k"] if k is None else k.item())
    values = jnp.moveaxis(jnp.take_along_axis(rows, indices, -1), -1, node["axis"])
    return values, jnp.moveaxis(indices, -1, node["axis"]).astype(np.int64)


@operator("ReverseSequence")
def reverse_sequence(node: Node, x: Any, lengths: Any) -> Any:
    axes = node["batch_axis"], node["time_axis"]
    xp = namespace(x, lengths)
    sequences = xp.moveaxis(x, axes, (0, 1))
    batch, time = np.indices(sequences.shape[:2], np.int32, sparse=True)
    lengths = checked_lengths(node, lengths.reshape(batch.shape), time.size)
    source = xp.where(time < lengths, lengths - 1 - time, time)
    return xp.moveaxis(_read(sequences, (batch, source)), (0, 1), axes)


def _checked(node: Node, indices: Any, length: int) -> Any:
    problem = f"the index {{value}} is out of range for a length of {length}"
    return in_range(node, indices, -length, length, problem)


def _element_coordinates(node: Node, x: Any, indices: Any) -> Coordinates:
    if indices.ndim != x.ndim:
        raise node.invalid(f"its indices have rank {indices.ndim}, but its data has rank {x.ndim}")
    coordinates = list(np.indices(indices.shape, np.int32, sparse=True))
    coordinates[node["axis"]] = indices
    return tuple(_checked(node, *pair) for pair in zip(coordinates, x.shape, strict=True))


def _slice_coordinates(node: Node, x: Any, indices: Any) -> Coordinates:
    batch = np.indices(indices.shape[:-1], np.int32, sparse=True)[: node["batch_dims"] or 0]
    coordinates = (*batch, *(indices[..., i] for i in range(indices.shape[-1])))
    if not indices.shape[-1]:
        raise node.unsupported("indices whose last axis is empty")
    return tuple(_checked(node, index, x.shape[axis]) for axis, index in enumerate(coordinates))


def _read(x: Any, coordinates: Coordinates) -> Any:
    if namespace(x, *coordinates) is np:
        return x[coordinates]
    return jnp.asarray(x).at[coordinates].get(mode="fill")


def _write(node: Node, x: Any, coordinates: Coordinates, updates: Any) -> jax.Array:
    x, reduction = jnp.asarray(x), node["reduction"] or "none"
    shape = np.broadcast_shapes(*(c.shape for c in coordinates)) + x.shape[len(coordinates) :]
    if updates.shape != shape:
        raise node.invalid(f"its updates have the shape {updates.shape}, where {shape} is needed")
    if reduction == "mul" and jnp.issubdtype(x.dtype, jnp.floating) and updates.size:
        return _multiply_at(x, coordinates, updates)
    if reduction == "mean":
        return _average_at(x, coordinates, updates).astype(x.dtype)
    at = x.at[coordinates]
    methods = {"none": at.set, "add": at.add, "mul": at.multiply, "max": at.max, "min": at.min}
    if x.dtype == bool:
        methods |= {"add": at.max, "mul": at.min}
    if reduction not in methods:
        raise node.unsupported(f"the reduction {reduction!r}")
    return methods[reduction](updates, mode="drop")


def _average_at(x: jax.Array, coordinates: Coordinates, updates: Any) -> jax.Array:
    """Averages `updates` into `x` at `coordinates`, dividing before adding to avoid overflow."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    dtype = x.dtype if x.dtype.itemsize >= 4 else np.float32 if is_float else np.int32
    counts = jnp.ones(x.shape, dtype).at[coordinates].add(1, mode="drop")

    def total(part: Callable[[Any, Any], jax.Array]) -> jax.Array:
        parts = part(updates.astype(dtype), counts[coordinates])
        return part(x.astype(dtype), counts).at[coordinates].add(parts, mode="drop")

    return total(jnp.divide) if is_float else total(jnp.floor_divide) + total(jnp.mod) // counts


def _multiply_at(x: jax.Array, coordinates: Coordinates, updates: Any) -> jax.Array:
    """Multiplies `x` by `updates` at `coordinates`, with gradients even for repeated indices."""
    leading = x.shape[: len(coordinates)]
    count = math.prod(leading)
    targets = jnp.arange(count).reshape(leading).at[coordinates].get(mode="fill", fill_value=count)
    order = jnp.argsort(targets.ravel())
    targets, factors = targets.ravel()[order], jnp.asarray(updates).reshape(order.size, -1)[order]

    def combine(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        return right[0], jnp.where(left[0] == right[0], left[1] * right[1], right[1])

    _, products = jax.lax.associative_scan(combine, (targets[:, None], factors))
    is_last = jnp.diff(targets, append=count) != 0
    targets = jnp.where(is_last, targets, count + jnp.arange(order.size))
    rows = x.reshape(count, -1).at[targets].multiply(products, mode="drop", unique_indices=True)
    return rows.reshape(x.shape)
