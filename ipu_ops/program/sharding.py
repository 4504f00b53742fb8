"""Splitting a model into shards, one for each IPU of a replica, by hand or automatically."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ipu_ops.lowering.bodies import Atom, Body, nbytes, variables
from ipu_ops.lowering.primitives import read_p
from ipu_ops.lowering.tags import Tag
from ipu_ops.partitions import balanced_cuts
from ipu_ops.program.autodiff import probe
from ipu_ops.tracing.frames import current_frame, require_frame

EdgeFilter = Callable[[tuple[str, str]], bool]


@contextlib.contextmanager
def ipu_shard(index: int) -> Iterator[None]:
    """Places the enclosed operations on IPU `index` of each replica. The innermost scope wins.

    Gradients follow their forward operation, and other operations follow their inputs. A program
    with S shards gives each replica S IPUs, rounded up to a power of two. Shards affect results
    only by changing the number of replicas that fit on the device.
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
    chain, costs = _costs(forward, atoms[: len(inputs)], activations=not frozen_inference)
    cuts = balanced_cuts(costs, _cut_points(chain, forward, edge_filter), num_shards)
    for shard, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(chain)])):
        frame.shards |= {var: shard for eqn in chain[start:stop] for var in eqn.outvars}


def _device_values(name: str, given: Any) -> list[Any]:
    values = jax.tree.leaves(given)
    if not values or not all(isinstance(value, jax.core.Tracer) for value in values):
        raise ValueError(
            f"`{name}` must hold values of the program, such as its inputs, an infeed's element or "
            f"the loss, got {given!r:.80}."
        )
    return values


def _costs(
    forward: Sequence[JaxprEqn], inputs: Sequence[Atom], *, activations: bool
) -> tuple[list[JaxprEqn], list[int]]:
    """Returns the equations to shard, and the bytes of outputs and weights that each one adds."""
    is_limited = any(Tag.AUTOSHARD.of(eqn) is not None for eqn in forward)
    downstream, uncharged = set(variables(inputs)), dict[Var, int]()
    chain, costs = [], []
    for eqn in forward:
        weights = sum(uncharged.pop(var, 0) for var in variables(eqn.invars))
        if downstream.isdisjoint(variables(eqn.invars)):
            weights += nbytes(eqn.outvars) if eqn.primitive is read_p else 0
            uncharged |= dict.fromkeys(eqn.outvars[:1], weights)
            continue
        downstream.update(eqn.outvars)
        if not is_limited or Tag.AUTOSHARD.of(eqn) is not None:
            chain.append(eqn)
            costs.append(weights + activations * nbytes(eqn.outvars))
    return chain, costs


def _cut_points(
    chain: Sequence[JaxprEqn], forward: Sequence[JaxprEqn], edge_filter: EdgeFilter | None
) -> list[int]:
    """Returns the indices in `chain` at which a new shard may start.

    All uses of a weight stay on one shard, as do two operations for which `edge_filter` is true.
    """
    weights = _source_weights(forward, chain)
    is_kept = edge_filter or (lambda _: False)
    may_cut = np.ones(len(chain), bool)
    first_seen: dict[Var, int] = {}
    for position, eqn in enumerate(chain):
        for var in variables(eqn.invars):
            if var in weights:
                first = min(first_seen.setdefault(weight, position) for weight in weights[var])
                may_cut[first + 1 : position + 1] = False
            elif var in first_seen and is_kept((_name(chain[first_seen[var]]), _name(eqn))):
                may_cut[first_seen[var] + 1 : position + 1] = False
        first_seen |= dict.fromkeys(eqn.outvars, position)
    return [position for position in range(1, len(chain)) if may_cut[position]]


def _source_weights(forward: Sequence[JaxprEqn], chain: Sequence[JaxprEqn]) -> dict[Var, set[Var]]:
    """Maps each value computed outside `chain`, such as a cast weight, to the weights it reads."""
    on_chain, weights = set(map(id, chain)), dict[Var, set[Var]]()
    for eqn in forward:
        found = {w for var in variables(eqn.invars) for w in weights.get(var, ())}
        # Integers are counters and the random stream, which every shard may use.
        if eqn.primitive is read_p and jnp.issubdtype(eqn.params["aval"].dtype, jnp.inexact):
            found = set(eqn.outvars)
        if found and id(eqn) not in on_chain:
            weights |= dict.fromkeys(eqn.outvars, found)
    return weights


def _name(eqn: JaxprEqn) -> str:
    return f"{eqn.source_info.name_stack}/{eqn.primitive.name}".lstrip("/")
