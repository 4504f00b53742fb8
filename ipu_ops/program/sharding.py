"""Splitting a model among the IPUs of a replica, and its state among the replicas."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipu_ops.lowering.bodies import Body, nbytes, variables
from ipu_ops.lowering.primitives import read_p, stack_replicas_p
from ipu_ops.lowering.tags import Tag
from ipu_ops.program.cutting import EdgeFilter, Node, choose_shards
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.cells import Category
from ipu_ops.tracing.frames import current_frame, require_frame
from ipu_ops.tracing.probing import probe


@contextlib.contextmanager
def ipu_shard(index: int) -> Iterator[None]:
    """Places the enclosed operations on IPU `index` of each replica. The innermost scope wins.

    Gradients follow their forward operation, and other operations follow their inputs. A program
    with S shards gives each replica S IPUs, rounded up to a power of two. Shards affect results
    only by changing the number of replicas that fit on the device.

    If there is a JAX device for each shard, each shard's work and variables are on its own.
    """
    index = operator.index(index)
    if index < 0:
        raise ValueError(f"A shard's index must not be negative, got {index}.")
    if frame := current_frame():
        frame.tracing.shards = max(frame.tracing.shards, index + 1)
    with Tag.SHARD.scope(index):
        yield


def ipu_autoshard() -> contextlib.AbstractContextManager[Any]:
    """Returns a scope that limits `automatic_sharding` to the operations inside it."""
    return Tag.AUTOSHARD.scope(0)


def automatic_sharding(
    num_shards: int,
    input_ts: Any,
    loss_ts: Any,
    edge_filter: EdgeFilter | None = None,
    frozen_inference: bool = False,
) -> None:
    """Splits the operations from `input_ts` to `loss_ts` into shards of about equal memory.

    Call it in device code, once the loss is computed. Memory counts the weights and the
    activations that the backward pass needs. If there are too few places to cut, shards stay empty.

    Args:
        input_ts: Where the model starts: a device value, or a nest of them.
        loss_ts: Where it ends, in the same form.
        edge_filter: Gets the names of two operations, and returns true to keep the value that goes
            from the first to the second on one shard. A name is `<named scopes>/<primitive>`.
        frozen_inference: Count only the weights, since there is no backward pass.
    """
    frame = require_frame("`automatic_sharding`")
    if operator.index(num_shards) < 1:
        raise ValueError(f"`num_shards` must be at least 1, got {num_shards}.")
    frame.tracing.shards = max(frame.tracing.shards, num_shards)
    inputs = _device_values("input_ts", input_ts)
    eqns, atoms = probe(frame, [*inputs, *_device_values("loss_ts", loss_ts)])
    forward = Body([], eqns, atoms[len(inputs) :]).prune(keep_effects=False).eqns
    nodes, sources = list(map(_node, forward)), variables(atoms[: len(inputs)])
    chosen = choose_shards(
        nodes, sources, num_shards, edge_filter, activations=not frozen_inference
    )
    frame.shards |= {var: shard for node, shard in chosen.items() for var in node.outputs}


def shard_across_replicas(state: Variable | Category, *, min_elements: int = 0) -> None:
    """Makes the program being traced divide `state` among the JAX devices of its replicas.

    Args:
        state: A variable, or a category for all the variables and buffers of that kind.
        min_elements: A smaller array stays whole.
    """
    tracing = require_frame("`shard_across_replicas`").tracing
    key = state if isinstance(state, Category) else cell_of(state)
    tracing.sharded.add(key)
    tracing.least_sharded[key] = min_elements


def stack_replicas(x: jax.Array, replicas: int) -> jax.Array:
    """Returns the `x` of all `replicas` along a new first axis, without moving any of them.

    Code that uses the result is written once for all the replicas' data, and XLA divides its work
    among their devices. It has no derivative, so it is for a step's input.
    """
    require_frame("`stack_replicas`").tracing.groups.add(replicas)
    return x[None] if replicas == 1 else stack_replicas_p.bind(x, group=replicas)


def _device_values(name: str, given: Any) -> list[Any]:
    values = jax.tree.leaves(given)
    if not values or not all(isinstance(value, jax.core.Tracer) for value in values):
        raise ValueError(
            f"`{name}` must hold values of the program, such as its inputs, an infeed's element or "
            f"the loss, got {given!r:.80}."
        )
    return values


def _node(eqn: JaxprEqn) -> Node:
    is_variable = eqn.primitive is read_p
    return Node(
        name=f"{eqn.source_info.name_stack}/{eqn.primitive.name}".lstrip("/"),
        inputs=list(variables(eqn.invars)),
        outputs=eqn.outvars,
        nbytes=nbytes(eqn.outvars),
        is_variable=is_variable,
        # Integers are counters and the random stream, which every shard may use.
        is_weight=is_variable and jnp.issubdtype(eqn.params["aval"].dtype, jnp.inexact),
        is_chosen=Tag.AUTOSHARD.of(eqn) is not None,
    )
