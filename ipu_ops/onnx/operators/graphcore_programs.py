"""Graphcore's operators that concern the program: calls, replicas, updates and printing."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipu_ops.lowering.primitives import print_p
from ipu_ops.lowering.printing import show
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.registry import GRAPHCORE, operator
from ipu_ops.tracing.collectives import cross_replica_sum, replication_index
from ipu_ops.tracing.frames import current_frame

_ALL, _CONSECUTIVE, _ORTHOGONAL, _UNGROUPED = range(4)


@operator("Call", domain=GRAPHCORE, folds=False)
def call(node: Node, *inputs: Any) -> tuple[Any, ...]:
    callee = node["callee"]
    parameters = callee.parameters
    if (len(inputs), node.outputs) != (len(parameters), len(callee.outputs)):
        raise node.invalid(
            f"it has {len(inputs)} inputs and {node.outputs} outputs, but the graph that it calls "
            f"has {len(parameters)} and {len(callee.outputs)}"
        )
    given = callee.initializers | dict(zip(parameters, inputs, strict=True))
    return tuple(node.run(callee, [given[name] for name in callee.inputs]))


@operator("CopyVarUpdate", domain=GRAPHCORE, folds=False)
def copy_var_update(node: Node, variable: Array, x: Array) -> Array:
    """Returns `x` as the new value of `variable`. The code that runs the graph must store it."""
    if (x.dtype, x.shape) != (variable.dtype, variable.shape):
        raise node.invalid(
            f"a {variable.dtype}{list(variable.shape)} cannot store a {x.dtype}{list(x.shape)}"
        )
    return x


@operator("ReplicatedAllReduce", domain=GRAPHCORE, folds=False)
def replicated_all_reduce(node: Node, x: Array) -> Array:
    kind, size = node.get("__collectiveCommGroup", (_ALL, 0))
    sizes = {_ALL: None, _CONSECUTIVE: size, _UNGROUPED: 1}
    total = cross_replica_sum(x, sizes[kind]) if kind in sizes else _strided_sum(node, x, size)
    return total.astype(x.dtype)


def _strided_sum(node: Node, x: Array, size: int) -> Array:
    """Sums `x` over this replica's group, which is `size` replicas with evenly spaced indices."""
    frame = current_frame()
    if frame is None or frame.tracing.single_replica:
        return jnp.asarray(x)
    if frame.tracing.replicas is None:
        raise node.unsupported("orthogonal groups outside a PopART session")
    if size < 1 or frame.tracing.replicas % size:
        raise node.invalid(f"{frame.tracing.replicas} replicas do not form groups of {size}")
    groups = frame.tracing.replicas // size
    mine = replication_index() % groups
    return cross_replica_sum(jnp.zeros((groups, *x.shape), x.dtype).at[mine].set(x))[mine]


@operator("PrintTensor", domain=GRAPHCORE, folds=False)
def print_tensor(node: Node, x: Array) -> Array:
    title = node["title"] or node.name
    _print(x, title)
    if node.get("print_gradient", 1) and jnp.issubdtype(x.dtype, jnp.floating):
        return _printing_gradient(jnp.asarray(x), f"{title}_gradient")
    return x


def _print(x: Array, label: str) -> None:
    if current_frame():
        print_p.bind(lax.stop_gradient(x), True, label=label, stderr=True)
    else:
        jax.debug.callback(functools.partial(show, label=label, stderr=True), x)


@functools.partial(jax.custom_vjp, nondiff_argnums=[1])
def _printing_gradient(x: Array, label: str) -> Array:
    return x


def _print_gradient(label: str, _: None, gradient: Array) -> tuple[Array]:
    _print(gradient, label)
    return (gradient,)


_printing_gradient.defvjp(lambda x, label: (x, None), _print_gradient)
