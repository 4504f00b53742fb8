"""Cuts a body into the steps that the host drives.

Most of a program is one `Segment`. A loop with feeds is a `ChunkedLoop`, whose buffers stay within
the budget however long it is. Only when an inner loop's feeds are too much for one kernel does the
host enter the loop or the branch around it.

If a pipeline's shards have devices of their own, the host also enters whatever encloses the
`SpreadPipeline`, and the equations around it make a `Segment` for each shard.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from ipu_ops import errors
from ipu_ops.execution import traffic
from ipu_ops.execution.kernel import Kernel
from ipu_ops.execution.pipeline import SpreadPipeline
from ipu_ops.execution.run import Run
from ipu_ops.execution.steps import ChunkedLoop, LookAhead, Piece, Segment
from ipu_ops.execution.target import Target
from ipu_ops.execution.traffic import Traffic
from ipu_ops.lowering.bodies import Atom, Body, free_variables, inner_bodies, variables, walk
from ipu_ops.lowering.interpreter import Env, lookup
from ipu_ops.lowering.primitives import assign_p, branch_p, is_pipeline, loop_p


class HostStep(Protocol):
    """Runs a piece of a body, and adds its results to the environment."""

    def __call__(self, run: Run, env: Env) -> None: ...

    def kernels(self) -> Iterator[Kernel]:
        """All that it may call."""


HostStepType: TypeAlias = Callable[[Piece, Target], HostStep]


class Plan:
    """Runs a body.

    Args:
        cells: The cells whose new values are stored along the way.
        owned: The inputs that hold a cell's old value for the last time, and may be donated.
    """

    def __init__(
        self, body: Body, target: Target, cells: Collection[int], owned: Mapping[int, Var]
    ) -> None:
        self._body, self._target = body, target
        self.steps: list[HostStep] = []
        computed = {var for eqn in body.eqns for var in eqn.outvars}
        self._returns_inputs = any(
            isinstance(atom, Literal) or atom not in computed for atom in body.outvars
        )
        cuts = list(_cut(body.eqns, target))
        last_use = {var: i for i, (*_, eqns) in enumerate(cuts) for var in free_variables(eqns)}
        last_use |= dict.fromkeys(variables(body.outvars), len(cuts))
        holders = dict(owned)
        for i, (step_type, place, eqns) in enumerate(cuts):
            live = {var for eqn in eqns for var in eqn.outvars if last_use.get(var, i) > i}
            written = {cell: var for cell, var in _assignments(eqns) if cell in cells}
            spent = {c: holders[c] for c in written if c in holders}
            spent = {cell: old for cell, old in spent.items() if last_use.get(old, i) <= i}
            self.steps.append(step_type(Piece(eqns, live, written, spent, cells), place))
            if owned and step_type in (Segment, ChunkedLoop, LookAhead):
                holders |= written
            else:  # After a host-driven step, two variables may hold one buffer.
                holders = {}

    def __call__(self, run: Run, args: Sequence[Any], receivers: Sequence[Atom] = ()) -> list[Any]:
        """Returns the body's results, in the form that any `receivers` hold values."""
        env = dict(zip(self._body.invars, args, strict=True))
        for step in self.steps:
            step(run, env)
        outvars = self._body.outvars
        if receivers or self._returns_inputs:
            return self._target.convert_all(lookup(env, outvars), outvars, receivers or outvars)
        return [env[var] for var in outvars]

    def kernels(self) -> Iterator[Kernel]:
        for step in self.steps:
            yield from step.kernels()


class HostLoop:
    """Runs a plan for each iteration of a loop."""

    def __init__(self, piece: Piece, target: Target) -> None:
        (self._eqn,) = piece.eqns
        self._target = target
        self._body, self._form = self._eqn.params["body"], self._eqn.params["form"]
        if self._form.conditional:
            _require_uniform(self._eqn.outvars[0], target)
        self._dequeues = Traffic.of(self._body.eqns).dequeues
        self._plan = Plan(self._body, target, piece.written, owned={})

    def __call__(self, run: Run, env: Env) -> None:
        eqn, form = self._eqn, self._form
        operands = self._target.convert_all(lookup(env, eqn.invars), eqn.invars, self._body.invars)
        stop, constants, carry = form.split(operands)
        for index in range(int(stop)):
            if form.conditional and not carry[0]:
                break
            if form.drain and index % form.drain == 0 and not self._has_data(run):
                break
            carry = self._plan(run, [np.int32(index), *constants, *carry], eqn.outvars)
        env.update(zip(eqn.outvars, carry, strict=True))

    def kernels(self) -> Iterator[Kernel]:
        return self._plan.kernels()

    def _has_data(self, run: Run) -> bool:
        feed, uses = next(iter(self._dequeues.items()))
        needed = self._form.drain * uses * self._target.layout.replicas
        return run.feeds[feed].peek(needed, needed)[0] == needed


class HostBranch:
    """Reads a predicate, and runs the plan of one side."""

    def __init__(self, piece: Piece, target: Target) -> None:
        (self._eqn,) = piece.eqns
        self._target = target
        _require_uniform(self._eqn.invars[0], target)
        sides = self._eqn.params["branches"]
        self._plans = [Plan(body, target, piece.cells, owned={}) for body in sides]

    def __call__(self, run: Run, env: Env) -> None:
        eqn = self._eqn
        predicate, *operands = lookup(env, eqn.invars)
        side = bool(predicate)
        invars = eqn.params["branches"][side].invars
        args = self._target.convert_all(operands, eqn.invars[1:], invars)
        env.update(zip(eqn.outvars, self._plans[side](run, args, eqn.outvars), strict=True))

    def kernels(self) -> Iterator[Kernel]:
        for plan in self._plans:
            yield from plan.kernels()


def _cut(
    eqns: Sequence[JaxprEqn], target: Target
) -> Iterator[tuple[HostStepType, Target, list[JaxprEqn]]]:
    placement = target.placement
    for step_type, run in itertools.groupby(eqns, lambda eqn: _step_type(eqn, target)):
        for group in [list(run)] if step_type is Segment else ([eqn] for eqn in run):
            if placement is None:
                yield step_type, target, group
            else:
                yield from ((step_type, target.on(s), part) for s, part in placement.split(group))


def _pipeline(piece: Piece, target: Target) -> HostStep:
    return SpreadPipeline(
        piece, target, make_plan=lambda body, place: Plan(body, place, (), owned={})
    )


def _step_type(eqn: JaxprEqn, target: Target) -> HostStepType:
    if eqn.primitive not in (loop_p, branch_p):
        return Segment
    if eqn.primitive is loop_p and eqn.params["form"].looks_ahead:
        return LookAhead if Traffic.of(eqn.params["body"].eqns).dequeues else Segment
    if target.placement is not None:
        if is_pipeline(eqn):
            return _pipeline
        is_uniform_branch = eqn.primitive is branch_p and eqn.invars[0] not in target.variation
        is_scattered = is_uniform_branch and target.placement.is_scattered(eqn)
        if is_scattered or any(map(is_pipeline, walk([eqn]))):
            return HostLoop if eqn.primitive is loop_p else HostBranch
    replicas = target.layout.replicas
    inside = [inner for body in inner_bodies(eqn) for inner in body.eqns]
    is_divisible = any(
        inner.primitive is loop_p and Traffic.of([inner]).nbytes(replicas) for inner in walk(inside)
    )
    if is_divisible and Traffic.of(inside).nbytes(replicas) > traffic.BUDGET:
        return HostLoop if eqn.primitive is loop_p else HostBranch
    return (
        ChunkedLoop if eqn.primitive is loop_p and Traffic.of([eqn]).nbytes(replicas) else Segment
    )


def _assignments(eqns: Sequence[JaxprEqn]) -> Iterator[tuple[int, Var]]:
    for eqn in eqns:
        if eqn.primitive is assign_p:
            yield eqn.params["cell"], eqn.outvars[0]
        elif eqn.primitive is loop_p:
            yield from eqn.params["form"].by_cell(eqn.outvars).items()


def _require_uniform(predicate: Atom, target: Target) -> None:
    if predicate in target.variation:
        raise errors.UnimplementedError(
            "A condition that differs between replicas encloses a pipeline, or a loop whose feeds "
            f"have no bound or exceed {traffic.BUDGET >> 20} MiB. Make the condition the same on "
            "all replicas, for example with `cross_replica_sum`, or give the inner loop fewer "
            "iterations (`maximum_iterations` for a `while_loop`)."
        )
