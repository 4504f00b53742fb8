"""Runs replicas whose programs differ, as they do when their batches have different shapes.

One XLA program cannot hold different shapes. So each replica runs its own program, on one device,
until its next collective. The host then computes the collective, and the replicas continue.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from ipu_ops import errors
from ipu_ops.arrays import aligned_array
from ipu_ops.devices.layout import Layout
from ipu_ops.execution.executable import Executable, ProgramGraph, executable_for
from ipu_ops.execution.run import Run
from ipu_ops.lowering import primitives as markers
from ipu_ops.lowering.bodies import (
    CALLS,
    Atom,
    Body,
    contains,
    free_variables,
    inner_bodies,
    variables,
    walk,
)
from ipu_ops.lowering.interpreter import Env, abstract, lookup
from ipu_ops.precision import wide_dtype

_ON_HOST = (*markers.COLLECTIVES, markers.divisor_p, markers.replica_index_p)
_CONTROL_FLOW = (*CALLS, markers.branch_p, markers.loop_p, primitives.cond_p)
_ELEMENTS_AT_ONCE = 2**18  # Sums are in 64 bits, so a large table is summed in parts.
_REMEDY = "Give every step a full batch of one shape for each replica, as `repeat().batch(n)` does."

RunningReplica: TypeAlias = Generator[tuple[JaxprEqn, Any], Any, list[Any]]
"""A running replica. It yields each collective with its operand, and is sent the result."""


@dataclasses.dataclass(frozen=True)
class LockstepReplica:
    """The state of one replica while it runs in lockstep with the others.

    `divide_by` is called for each weighted loss in turn. It takes this replica's number of nonzero
    weights, and returns the number by which to divide the loss.
    """

    index: int
    run: Run
    divide_by: Callable[[Any], Any]


class LockstepBody:
    """Runs a jaxpr for one replica, as a generator that pauses at each collective.

    If the jaxpr has to be compiled, `name` is logged.
    """

    def __init__(self, body: Body, layout: Layout, name: str = "") -> None:
        self._body = body
        # The replica's index has no operands. Computing it first avoids splitting a compiled part.
        eqns = sorted(body.eqns, key=lambda eqn: eqn.primitive is not markers.replica_index_p)
        last_use = {var: i for i, eqn in enumerate(eqns) for var in variables(eqn.invars)}
        last_use |= dict.fromkeys(variables(body.outvars), len(eqns))
        self._parts: list[tuple[Body, Executable] | _HostPart] = []
        end = 0
        for needs_host, run in itertools.groupby(eqns, lambda eqn: contains([eqn], _ON_HOST)):
            end += len(group := list(run))
            if needs_host:
                self._parts += (_HostPart(eqn, layout) for eqn in group)
            else:
                live = [var for eqn in group for var in eqn.outvars if last_use.get(var, 0) >= end]
                part = Body(free_variables(group), group, live)
                executable = executable_for(ProgramGraph(part), layout, frozenset(), name=name)
                self._parts.append((part, executable))
                name = ""

    def __call__(self, replica: LockstepReplica, args: Sequence[Any]) -> RunningReplica:
        env = self._body.environment(args)
        for part in self._parts:
            if isinstance(part, _HostPart):
                results = yield from part(replica, _values(env, part.eqn.invars))
                env.update(zip(part.eqn.outvars, results, strict=True))
            else:
                body, executable = part
                stored = executable(replica.run, [], lookup(env, body.invars))
                env.update(zip(body.outvars, (result.array for result in stored), strict=True))
        return _values(env, self._body.outvars)


class _HostPart:
    """An equation that the host evaluates, such as a collective or a loop that contains one."""

    def __init__(self, eqn: JaxprEqn, layout: Layout) -> None:
        if eqn.primitive not in (*_ON_HOST, *_CONTROL_FLOW):
            raise errors.UnimplementedError(
                f"The model has a collective or a weighted loss inside JAX's `{eqn.primitive}`, "
                f"so it cannot train on batches of different shapes. {_REMEDY}"
            )
        self.eqn = eqn
        self._bodies = [LockstepBody(body, layout) for body in inner_bodies(eqn)]

    def __call__(self, replica: LockstepReplica, operands: list[Any]) -> RunningReplica:
        primitive = self.eqn.primitive
        if primitive in markers.COLLECTIVES:
            return [(yield self.eqn, operands[0])]
        if primitive is markers.replica_index_p:
            return [np.asarray(replica.index, np.int32)]
        if primitive is markers.divisor_p:
            return [np.asarray(replica.divide_by(float(operands[0])), np.float32)]
        if primitive is markers.loop_p:
            return (yield from self._loop(replica, operands))
        side = 0 if primitive in CALLS else int(operands.pop(0))
        return (yield from self._bodies[side](replica, operands))

    def _loop(self, replica: LockstepReplica, operands: list[Any]) -> RunningReplica:
        form, (body,) = self.eqn.params["form"], self._bodies
        stop, constants, carry = form.split(operands)
        for index in range(int(stop)):
            if form.conditional and not carry[0]:
                break
            carry = yield from body(replica, [np.asarray(index, np.int32), *constants, *carry])
        return list(carry)


def check_collectives_match(bodies: Sequence[Body]) -> None:
    """Raises `InvalidArgumentError` unless the replicas' jaxprs have matching collectives."""
    found = [[e for e in walk(body.eqns) if e.primitive in markers.COLLECTIVES] for body in bodies]
    if len({tuple(map(_signature, eqns)) for eqns in found}) > 1:
        raise _mismatch()
    for eqn in found[0]:
        needs_all = eqn.primitive in (markers.all_gather_p, markers.all_to_all_p)
        if needs_all and len(bodies) % eqn.params["group"]:
            raise errors.InvalidArgumentError(
                f"The model gathers from {eqn.params['group']} replicas, but the data ends with a "
                f"step that has batches for only {len(bodies)}. {_REMEDY}"
            )


def run_in_lockstep(replicas: Sequence[RunningReplica], examples: Sequence[float]) -> None:
    """Runs the replicas to their end. `examples` weights each cross-replica mean."""
    replies: list[Any] = [None] * len(replicas)
    while True:
        waiting = []
        for replica, reply in zip(replicas, replies, strict=True):
            with contextlib.suppress(StopIteration):
                waiting.append(replica.send(reply))
        if not waiting:
            return
        eqns, operands = zip(*waiting, strict=True)
        if len(waiting) < len(replicas) or len(set(map(_signature, eqns))) > 1:
            raise _mismatch()
        size, replies = eqns[0].params["group"] or len(replicas), []
        for start in range(0, len(replicas), size):
            group = slice(start, start + size)
            replies += collective_results(eqns[0], operands[group], examples[group])


def collective_results(
    eqn: JaxprEqn, operands: Sequence[Any], examples: Sequence[float]
) -> list[Any]:
    """Returns a collective's result for each member of one group."""
    if eqn.primitive is markers.all_gather_p:
        return [np.stack(operands)] * len(operands)
    if eqn.primitive is markers.all_to_all_p:
        return list(np.stack(operands, axis=1))
    total = _total(operands, examples if eqn.params.get("mean") else None)
    is_scattered = eqn.primitive is markers.reduce_scatter_p
    return [total[member, ...] if is_scattered else total for member in range(len(operands))]


def _total(operands: Sequence[Any], weights: Sequence[float] | None) -> np.ndarray:
    """Returns the sum of the arrays, or with `weights` their weighted mean."""
    flat = [np.asarray(x).ravel() for x in operands]
    total = aligned_array(flat[0].shape, flat[0].dtype, np.empty)
    for start in range(0, len(total), _ELEMENTS_AT_ONCE):
        part = slice(start, start + _ELEMENTS_AT_ONCE)
        terms = np.stack([x[part] for x in flat])
        if jnp.issubdtype(terms.dtype, jnp.inexact):
            terms = terms.astype(wide_dtype(terms))
        with np.errstate(all="ignore"):  # An overflow gives infinity, as it does on a device.
            total[part] = terms.sum(0) if weights is None else np.average(terms, 0, weights)
    return total.reshape(np.shape(operands[0]))


def _values(env: Env, atoms: Sequence[Atom]) -> list[Any]:
    return [
        np.asarray(x.val, abstract(x).dtype) if isinstance(x, Literal) else env[x] for x in atoms
    ]


def _signature(eqn: JaxprEqn) -> Hashable:
    (operand,) = map(abstract, eqn.invars)
    return eqn.primitive, *eqn.params.values(), operand.shape, operand.dtype


def _mismatch() -> errors.InvalidArgumentError:
    return errors.InvalidArgumentError(
        "The batches of one step differ in shape, and the model's collectives depend on the shape "
        f"or on a condition that differs between replicas, so they do not match. {_REMEDY}"
    )
