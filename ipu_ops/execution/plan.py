"""Splits a jaxpr into host steps: the units that Python runs one after another.

A loop that uses an infeed or outfeed is a `ChunkedLoop`. Other equations form a `Segment`, which is
one call of a kernel (a compiled function). If an inner loop's feed data is too large for one call,
the enclosing loop or branch runs in Python, as a `HostLoop` or a `HostBranch`.

If the shards (a replica's IPUs) have their own devices, a loop or branch that holds a pipeline or
uses several shards also runs in Python, and the other equations form `Segment`s on their shards.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from ipu_ops import errors
from ipu_ops.execution import traffic
from ipu_ops.execution.kernel import Kernel
from ipu_ops.execution.ownership import branch_values, given_up, new_values, unshared
from ipu_ops.execution.pipeline import MultiDevicePipeline
from ipu_ops.execution.positions import Picker, Positions
from ipu_ops.execution.run import STATE_LOCK, Run, Stored, check_end
from ipu_ops.execution.steps import BodySlice, CellVars, ChunkedLoop, LookAhead, Segment
from ipu_ops.execution.target import Target
from ipu_ops.execution.traffic import Traffic
from ipu_ops.lowering.bodies import Atom, Body, free_variables, inner_bodies, variables, walk
from ipu_ops.lowering.failures import Checks, checks_first
from ipu_ops.lowering.primitives import branch_p, is_pipeline, loop_p


class HostStep(Protocol):
    """Runs some equations by calling `kernels`. It maps the values of `inputs` to `outputs`'."""

    kernels: list[Kernel]

    @property
    def inputs(self) -> Sequence[Atom]: ...

    @property
    def outputs(self) -> Sequence[Any]: ...

    def __call__(self, run: Run, operands: Sequence[Any]) -> Sequence[Any]: ...


HostStepType: TypeAlias = Callable[[BodySlice, Target], HostStep]

_KERNEL_STEPS = (Segment, ChunkedLoop, LookAhead)


class Plan:
    """Runs a body as a list of host steps.

    Args:
        cells: The indices of the cells (variables) to store after each step that assigns them.
        owned: For each cell, the input that holds its old value, if that buffer may be donated.
        placed: The inputs that are sure to be on the target's devices already.
        heirs: For each other input whose buffer may be donated, the output that may take it.

    Attributes:
        stored: For each cell that a kernel stores last, the jaxpr variable of that value.
        sole_kernel: The kernel that does all the work, if a run is nothing but one call of it.
    """

    def __init__(
        self,
        body: Body,
        target: Target,
        cells: Collection[int] = (),
        owned: CellVars | None = None,
        placed: Collection[Var] = (),
        heirs: Mapping[Var, Var] | None = None,
    ) -> None:
        self._body, self._target = body, target
        self.stored: dict[int, Var] = {}
        steps: list[HostStep] = []
        for step_type, place, part in _slices(
            body, target, cells, owned or {}, placed, heirs or {}
        ):
            step, is_kernel = step_type(part, place), step_type in _KERNEL_STEPS
            steps.append(step if is_kernel else _Unsharing(step, part))
            self.stored = {c: var for c, var in self.stored.items() if c not in part.written}
            self.stored |= part.written if is_kernel else {}
        self.kernels = [kernel for step in steps for kernel in step.kernels]

        # A run keeps its values in a list: the literals, the arguments and each step's results.
        used = [*(atom for step in steps for atom in step.inputs), *body.outvars]
        literals = [atom for atom in used if isinstance(atom, Literal)]
        self._literals = [literal.val for literal in literals]
        positions = Positions([*literals, *body.invars])
        self._steps: list[tuple[HostStep, Picker]] = []
        for step in steps:
            self._steps.append((step, positions.picker(step.inputs)))
            positions.add(step.outputs)
        self._results = positions.picker(body.outvars)
        computed = {id(var) for step in steps for var in step.outputs}
        self._returns_inputs = not computed.issuperset(map(id, body.outvars))
        is_one_call = [type(step) for step in steps] == [Segment] and not self._returns_inputs
        self.sole_kernel = self.kernels[0] if is_one_call else None

    def __call__(
        self, run: Run, args: Sequence[Any], outputs: Sequence[Atom] = ()
    ) -> Sequence[Any]:
        """Runs the body. Result i gets a replica axis if the jaxpr atom `outputs[i]` has one."""
        values = [*self._literals, *args]
        for step, operands in self._steps:
            values += step(run, operands(values))
        if outputs or self._returns_inputs:
            outvars = self._body.outvars
            return self._target.convert_all(self._results(values), outvars, outputs or outvars)
        return self._results(values)


class _Unsharing:
    """Runs a loop or a branch in Python, and then gives each of its results a buffer of its own."""

    def __init__(self, step: HostStep, part: BodySlice) -> None:
        self._step, self.kernels = step, step.kernels
        self.inputs, self.outputs = step.inputs, step.outputs
        position = {var: i for i, var in enumerate(step.outputs)}
        self._own = {position[part.written[cell]]: i for cell, i in given_up(part).items()}

    def __call__(self, run: Run, operands: Sequence[Any]) -> Sequence[Any]:
        own = {result: operands[operand] for result, operand in self._own.items()}
        return unshared(self._step(run, operands), operands, own)


class HostLoop:
    """Runs a loop in Python, calling the plan of the loop's body in each iteration."""

    def __init__(self, part: BodySlice, target: Target) -> None:
        (self._eqn,) = part.eqns
        self.inputs, self.outputs, self._target = self._eqn.invars, self._eqn.outvars, target
        self._body, self._form = self._eqn.params["body"], self._eqn.params["form"]
        _require_uniform(self._eqn, target)
        self._dequeues = Traffic.of(self._body.eqns).dequeues
        inputs = self._form.by_cell(range(len(self._body.invars)))
        owned = {
            cell: self._body.invars[i] for cell, i in given_up(part).items() if i == inputs[cell]
        }
        self._plan = Plan(self._body, target, part.written, owned)
        self._commits = [
            (cell, position, target.distribution(self._eqn.outvars[position]))
            for cell, position in self._form.by_cell(range(len(self._eqn.outvars))).items()
            if cell in part.written
        ]
        self.kernels = self._plan.kernels

    def __call__(self, run: Run, operands: Sequence[Any]) -> Sequence[Any]:
        eqn, form = self._eqn, self._form
        operands = self._target.convert_all(operands, eqn.invars, self._body.invars)
        stop, constants, carry = form.split(operands)
        for index in range(int(stop)):
            if form.conditional and not carry[0]:
                break
            if form.drain and index % form.drain == 0 and not self._has_data(run):
                break
            args = [np.int32(index), *constants, *carry]
            carry = unshared(self._plan(run, args, eqn.outvars), args, dict(enumerate(carry)))
            with STATE_LOCK:
                for cell, position, distribution in self._commits:
                    run.cells[cell].stored = Stored(carry[position], distribution)
        return carry

    def _has_data(self, run: Run) -> bool:
        if not self._dequeues:
            return True
        feed, uses = next(iter(self._dequeues.items()))
        needed = self._form.drain * uses * self._target.layout.replicas
        found, _ = run.feeds[feed].peek(needed, needed)
        if found < needed and self._form.checks_end:
            check_end(run.feeds[feed], found)
        return found == needed


class HostBranch:
    """Runs a branch in Python: reads the predicate, then calls the plan of the chosen side."""

    def __init__(self, part: BodySlice, target: Target) -> None:
        (self._eqn,) = part.eqns
        self.inputs, self.outputs, self._target = self._eqn.invars, self._eqn.outvars, target
        _require_uniform(self._eqn, target)
        owned = given_up(part).items()  # The first operand is the predicate, which no side takes.
        self._plans = [
            Plan(side, target, part.cells, {cell: side.invars[i - 1] for cell, i in owned if i})
            for side in inner_bodies(self._eqn)
        ]
        self.kernels = [kernel for plan in self._plans for kernel in plan.kernels]

    def __call__(self, run: Run, operands: Sequence[Any]) -> Sequence[Any]:
        eqn, side = self._eqn, bool(operands[0])
        invars = eqn.params["branches"][side].invars
        args = self._target.convert_all(operands[1:], eqn.invars[1:], invars)
        return self._plans[side](run, args, eqn.outvars)


def _slices(
    body: Body,
    target: Target,
    cells: Collection[int],
    owned: CellVars,
    placed: Collection[Var],
    heirs: Mapping[Var, Var],
) -> Iterator[tuple[HostStepType, Target, BodySlice]]:
    """Yields the type, the devices and the equations of each host step, in order."""
    checking, rest = _checks_apart(body, target)
    groups = list(_partition(checking, target))
    first_commit = len(groups)
    groups += _partition(rest, target)
    last_use = {var: i for i, (*_, eqns) in enumerate(groups) for var in free_variables(eqns)}
    last_use |= dict.fromkeys(variables(body.outvars), len(groups))
    cell_vars, own = dict(owned), set(heirs)  # `own` has values that no cell or caller holds.
    for i, (step_type, place, eqns) in enumerate(groups):
        live = {var for eqn in eqns for var in eqn.outvars if last_use.get(var, i) > i}
        stored = cells if i >= first_commit else ()
        values = branch_values(eqns[0], body) if step_type is HostBranch else new_values(eqns)
        written = {cell: var for cell, var in values.items() if cell in stored}
        old = {cell: cell_vars[cell] for cell in written if cell in cell_vars}
        donatable = {cell: var for cell, var in old.items() if last_use.get(var, i) <= i}
        spare = {var for var in own if last_use.get(var) == i}
        reusable = {old: new for old, new in heirs.items() if old in spare}
        yield (
            step_type,
            place,
            BodySlice(eqns, live, written, donatable, stored, placed, spare, reusable),
        )
        own |= live.difference(values.values())
        cell_vars |= written


def _checks_apart(body: Body, target: Target) -> tuple[Sequence[JaxprEqn], Sequence[JaxprEqn]]:
    """Splits off what must pass before any shard stores a variable: a step fails as a whole."""
    if target.placement is None or not Checks.of(body.eqns):
        return [], body.eqns
    checking, rest = checks_first(body)
    has_steps = any(eqn.primitive is loop_p and eqn.params["form"].cells for eqn in walk(checking))
    return ([], body.eqns) if has_steps else (checking, rest)


def _partition(
    eqns: Sequence[JaxprEqn], target: Target
) -> Iterator[tuple[HostStepType, Target, list[JaxprEqn]]]:
    placement = target.placement
    for step_type, run in itertools.groupby(eqns, lambda eqn: _step_type(eqn, target)):
        for group in [list(run)] if step_type is Segment else ([eqn] for eqn in run):
            if placement is None:
                yield step_type, target, group
            else:
                yield from ((step_type, target.on(s), some) for s, some in placement.split(group))


def _step_type(eqn: JaxprEqn, target: Target) -> HostStepType:
    if eqn.primitive not in (loop_p, branch_p):
        return Segment
    is_loop = eqn.primitive is loop_p
    in_python = HostLoop if is_loop else HostBranch
    if is_loop and eqn.params["form"].looks_ahead:
        return LookAhead if Traffic.of(eqn.params["body"].eqns).dequeues else Segment
    if target.placement is not None:
        if is_pipeline(eqn):
            return functools.partial(MultiDevicePipeline, make_plan=Plan)
        is_scattered = not _diverges(eqn, target) and target.placement.is_scattered(eqn)
        if is_scattered or any(map(is_pipeline, walk([eqn]))):
            return in_python
    replicas = target.layout.replicas
    inside = [inner for body in inner_bodies(eqn) for inner in body.eqns]
    has_feed_loop = any(
        inner.primitive is loop_p and Traffic.of([inner]).nbytes(replicas) for inner in walk(inside)
    )
    if has_feed_loop and Traffic.of(inside).nbytes(replicas) > traffic.BUDGET:
        return in_python
    return ChunkedLoop if is_loop and Traffic.of([eqn]).nbytes(replicas) else Segment


def _diverges(eqn: JaxprEqn, target: Target) -> bool:
    """Returns whether the condition of a loop or a branch may differ between replicas."""
    if eqn.primitive is branch_p:
        return eqn.invars[0] in target.variation
    return eqn.params["form"].conditional and eqn.outvars[0] in target.variation


def _require_uniform(eqn: JaxprEqn, target: Target) -> None:
    if _diverges(eqn, target):
        raise errors.UnimplementedError(
            "A condition that differs between replicas encloses a pipeline, or a loop whose feeds "
            f"have no bound or exceed {traffic.BUDGET >> 20} MiB. Make the condition the same on "
            "all replicas, for example with `cross_replica_sum`, or give the inner loop fewer "
            "iterations (`maximum_iterations` for a `while_loop`)."
        )
