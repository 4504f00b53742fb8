"""Training steps whose replicas have batches of different shapes, or too few batches."""

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout
from ipu_ops.execution import lockstep
from ipu_ops.execution.executable import ProgramGraph
from ipu_ops.execution.run import STATE_LOCK, Distribution, Run, Stored
from ipu_ops.execution.stopwatch import Part, timed
from ipu_ops.lowering.variation import Variation
from ipu_ops.precision import x64_if
from ipu_ops.program.divisors import count_divisors, counting_part
from ipu_ops.program.program import Program
from ipu_ops.state.store import VariableStore
from ipu_ops.tracing.cells import Category, Cell
from ipu_ops.tracing.frames import require_frame
from ipu_ops.tracing.host import on_host
from ipu_ops.tracing.windows import UnevenWindow
from ipu_ops.training.steps import StepContext

_State: TypeAlias = dict[Cell, Stored]
_DivideBy: TypeAlias = Callable[[float], float]
_Routine: TypeAlias = Callable[[lockstep.LockstepReplica, Sequence[Any]], lockstep.RunningReplica]


class ReplicaProgram(Program[Any]):
    """One replica's training step for one shape of batch. `UnevenSteps.trace` makes it."""

    buffers: dict[Hashable, Any]  # A pipeline's gradient buffers, which all shapes share.
    batch_arrays: int  # How many of the last arguments are the batch.
    _replicas_are_alike = False

    def foreign_cells(self, store: VariableStore) -> list[tuple[Cell, bool]]:
        shared = self.buffers.values()
        return [pair for pair in super().foreign_cells(store) if pair[0] not in shared]

    def run_by(self, routine: _Routine) -> Self:
        """Returns a copy in which `routine` runs the step, in place of the compiled code."""
        other = copy.copy(self)
        other.whole = _CompiledStep(self, self.graph, routine)
        return other

    @functools.cached_property
    def whole(self) -> "_CompiledStep":
        return _CompiledStep(self, self.graph)

    @functools.cached_property
    def counting(self) -> "_CompiledStep":
        """The part of the step that counts the nonzero weights of each weighted loss."""
        body, reads, writes = self.graph.body, self.graph.reads, self.graph.writes
        inputs = dict(zip(reads, body.invars, strict=False))
        outputs = dict(zip(writes, body.outvars, strict=True))
        eqns, carried = counting_part(body, {inputs[i]: outputs[i] for i in writes if i in inputs})
        kept = tuple(i for i in writes if inputs.get(i) in carried)
        part = body.replace(eqns=eqns, outvars=[outputs[i] for i in kept])
        return _CompiledStep(self, ProgramGraph(part, reads, kept))


class Batch(NamedTuple):
    """One replica's batch in a step, with the program for its shape and its number of examples."""

    program: ReplicaProgram
    arrays: Sequence[np.ndarray]
    examples: float


class UnevenSteps:
    """Runs one weight update's steps when batches differ in shape or a replica has no batch.

    One XLA program has fixed shapes. So one replica's step is traced for each shape of batch,
    and the host runs the replicas in turn and completes their collectives.

    Args:
        window: The number of steps over which gradients accumulate.
    """

    def __init__(self, *, window: int, replicas: int) -> None:
        self._window, self._replicas = window, replicas
        self._buffers: dict[Hashable, Any] = {}

    def trace(
        self, step: Callable[..., None], shared: Sequence[Any], batch: Sequence[Any], **naming: Any
    ) -> ReplicaProgram:
        """Traces the step for one shape of batch.

        Args:
            step: Takes a `StepContext`, then the shared arrays, and then those of the batch.
            shared: The types of the arrays that are the same for all replicas.
            batch: The types of one replica's batch.
            **naming: The `owner` and `name` of the `Program`.
        """

        def in_window(examples: Any, number: Any, *args: Any) -> tuple[list[Any], None]:
            frame = require_frame("A step")
            frame.uneven = UnevenWindow(examples, number, self._buffers)
            StepContext().trace(step, *args)
            frame.windows.clear()  # They need no loop, since `run` completes them.
            return [], None

        examples = jax.ShapeDtypeStruct((self._window,), np.float32)
        types = [examples, jax.ShapeDtypeStruct((), np.int32), *shared, *batch]
        program = ReplicaProgram(in_window, types, replicas=self._replicas, **naming)
        program.buffers, program.batch_arrays = self._buffers, len(batch)
        return program

    def check(self, programs: Sequence[ReplicaProgram]) -> None:
        """Raises `InvalidArgumentError` unless the replicas' programs have matching collectives."""
        lockstep.check_collectives_match([program.whole.body for program in programs])

    def run(
        self,
        batches: Sequence[Sequence[tuple[ReplicaProgram, Sequence[np.ndarray], float]]],
        shared: Sequence[Any],
        retrace: Callable[[int], Sequence[ReplicaProgram]] | None = None,
    ) -> Iterator[None]:
        """Runs the steps of one weight update, at most `window` of them, and yields after each.

        Every example has the same weight in a cross-replica mean, and a replica without a batch
        takes no part in a step.

        Args:
            batches: For each step and replica, the tuple (program, arrays, number of examples).
            retrace: Called with each step's number just before it runs. It returns the programs
                to run, and those in `batches` then only count the weights of losses.
        """
        steps = [[Batch(*batch) for batch in step] for step in batches]
        examples = np.zeros(self._window, np.float32)
        examples[: len(steps)] = [sum(batch.examples for batch in step) for step in steps]
        args = [[examples, np.asarray(number, np.int32), *shared] for number in range(len(steps))]
        rates = [total / examples.sum(dtype=float) for total in _total_counts(steps, args)]

        def divide_by(batch: Batch) -> _DivideBy:
            remaining = iter(rates)
            return lambda _count: next(remaining) * batch.examples

        for number, (step, step_args) in enumerate(zip(steps, args, strict=True)):
            programs = retrace(number) if retrace else [batch.program for batch in step]
            parts = [(b, p.whole, divide_by(b)) for b, p in zip(step, programs, strict=True)]
            written = _run_step(parts, step_args, {})
            with STATE_LOCK:
                for cell, stored in written.items():
                    cell.stored = stored
            yield


def _total_counts(steps: Sequence[Sequence[Batch]], args: Sequence[Sequence[Any]]) -> list[float]:
    """Returns each weighted loss's number of nonzero weights in all steps, changing no variable."""
    totals = collections.defaultdict[int, float](float)

    def recorder() -> _DivideBy:
        losses = itertools.count()

        def record(count: float) -> float:
            totals[next(losses)] += count
            return count

        return record

    state: _State = {}
    if count_divisors(steps[0][0].program.whole.body):
        for step, step_args in zip(steps, args, strict=True):
            parts = [(batch, batch.program.counting, recorder()) for batch in step]
            state |= _run_step(parts, step_args, state)
    return list(totals.values())


def _run_step(
    parts: Sequence[tuple[Batch, "_CompiledStep", _DivideBy]], args: Sequence[Any], state: _State
) -> _State:
    """Runs one step and returns the variables' new values. `state` overrides their old values."""
    batches, steps, _ = zip(*parts, strict=True)
    replicas = batches[0].program.replicas
    with on_host(), timed(Part.COMPUTE):
        cells = dict.fromkeys(cell for step in steps for cell in step.cells)
        before = {cell: _loaded(cell, state.get(cell) or cell.stored, replicas) for cell in cells}
        varying = set().union(*(step.varying_writes(before) for step in set(steps)))
        written: _State = {}

        def run(index: int, batch: Batch, step: "_CompiledStep", divide_by: _DivideBy) -> Any:
            """Keeps just one replica's copy of the variables that are the same in all."""
            values = yield from step.start(index, divide_by, before, [*args, *batch.arrays])
            for cell, value in zip(step.writes, jax.block_until_ready(values), strict=True):
                if cell not in varying:
                    written.setdefault(cell, Stored(value))
                    continue
                if cell not in written:  # A replica without a batch keeps its old value.
                    old = before[cell]
                    rows = old.array if old.per_replica else [old.array] * replicas
                    written[cell] = Stored(np.array(rows), Distribution.PER_REPLICA)
                written[cell].array[index] = value

        running = [run(index, *part) for index, part in enumerate(parts)]
        with x64_if(any(batch.program.is_wide for batch in batches)):
            lockstep.run_in_lockstep(running, [batch.examples for batch in batches])
    return written


def _loaded(cell: Cell, stored: Stored, replicas: int) -> Stored:
    """Copies a variable's value to the host, averaging a gradient buffer over the replicas.

    The update thus includes the earlier gradients of a replica that has no batch in the last step.
    """
    if stored.copies != replicas or cell.category is Category.ACCUMULATORS:
        return Stored(stored.merged)
    return Stored(np.asarray(hosts.gather(stored.array)), Distribution.PER_REPLICA)


class _CompiledStep:
    """All or part of a `ReplicaProgram`, compiled for one replica."""

    def __init__(
        self, program: ReplicaProgram, graph: ProgramGraph, routine: _Routine | None = None
    ) -> None:
        self._program, self.body = program, graph.body
        self._reads = [program.cells[index] for index in graph.reads]
        self.writes = [program.cells[index] for index in graph.writes]
        self.cells = [*program.created_cells, *self._reads, *self.writes]
        with timed(Part.COMPILE):
            layout = Layout.fit(1, program.devices)
            self._routine = routine or lockstep.LockstepBody(graph.body, layout, program.name)
        self._varying: dict[tuple[bool, ...], set[Cell]] = {}

    def start(
        self, index: int, divide_by: _DivideBy, state: Mapping[Cell, Stored], args: Sequence[Any]
    ) -> lockstep.RunningReplica:
        held = (state[cell] for cell in self._reads)
        values = [x.array[index, ...] if x.per_replica else x.array for x in held]
        run = Run(self._program.connect_feeds())
        replica = lockstep.LockstepReplica(index, run, divide_by)
        return self._routine(replica, [*values, *self._program.constants, *args])

    def varying_writes(self, state: Mapping[Cell, Stored]) -> set[Cell]:
        """Returns the cells (variables) to which the replicas may give different values."""
        cells = tuple(state[cell].per_replica for cell in self._reads)
        if cells not in self._varying:
            arrays = self._program.batch_arrays
            shared = len(self.body.invars) - len(cells) - arrays
            inputs = [*cells, *[False] * shared, *[True] * arrays]
            flags = Variation(self._program.replicas).visit(self.body, inputs)
            self._varying[cells] = set(itertools.compress(self.writes, flags))
        return self._varying[cells]
