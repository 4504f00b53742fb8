"""Training steps whose replicas have batches of different shapes, or too few batches."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout
from ipu_ops.execution.executable import ProgramGraph
from ipu_ops.execution.lockstep import Progress, Replica, Routine, check_can_meet, run_in_lockstep
from ipu_ops.execution.run import STATE_LOCK, Run, Stored
from ipu_ops.execution.stopwatch import Part, timed
from ipu_ops.lowering.divisors import count_divisors, counting_part
from ipu_ops.lowering.variation import Variation
from ipu_ops.precision import x64_if
from ipu_ops.program.program import Program
from ipu_ops.state.store import VariableStore
from ipu_ops.tracing.categories import Category
from ipu_ops.tracing.cells import Cell
from ipu_ops.tracing.frames import Tracing, on_host, require_frame
from ipu_ops.tracing.windows import UnevenWindow

_State: TypeAlias = dict[Cell, Stored]
_DivideBy: TypeAlias = Callable[[float], float]


class ReplicaProgram(Program[Any]):
    """One replica's step for one shape of batch, which `run_uneven` runs beside the others'.

    Args:
        step: Takes arrays of the types `shared`, which all replicas get, and then of `batch`.
        window: The steps over which gradients accumulate.
        buffers: The same dict for the programs of all shapes.
    """

    def __init__(
        self,
        step: Callable[..., None],
        shared: Sequence[Any],
        batch: Sequence[Any],
        *,
        window: int,
        buffers: dict[Hashable, Any],
        replicas: int,
        **naming: Any,
    ) -> None:
        def in_window(examples: Any, number: Any, *args: Any) -> tuple[list[Any], None]:
            frame = require_frame("A step")
            frame.uneven = UnevenWindow(examples, number, buffers)
            step(*args)
            frame.windows.clear()  # They need no loop, since `run_uneven` sees them to their end.
            return [], None

        self.window, self._buffers, self._batch_arrays = window, buffers, len(batch)
        place = jax.ShapeDtypeStruct((window,), np.float32), jax.ShapeDtypeStruct((), np.int32)
        types = [*place, *shared, *batch]
        super().__init__(in_window, types, tracing=Tracing(replicas=replicas), **naming)

    def foreign_cells(self, store: VariableStore) -> list[tuple[Cell, bool]]:
        shared = self._buffers.values()
        return [pair for pair in super().foreign_cells(store) if pair[0] not in shared]

    @functools.cached_property
    def whole(self) -> "_Step":
        return _Step(self, self._graph)

    @functools.cached_property
    def counting(self) -> "_Step":
        """The part that computes the counts of weighted losses."""
        body, reads, writes = self._graph.body, self._graph.reads, self._graph.writes
        inputs = dict(zip(reads, body.invars, strict=False))
        outputs = dict(zip(writes, body.outvars, strict=True))
        eqns, carried = counting_part(body, {inputs[i]: outputs[i] for i in writes if i in inputs})
        kept = tuple(i for i in writes if inputs.get(i) in carried)
        part = body.replace(eqns=eqns, outvars=[outputs[i] for i in kept])
        return _Step(self, ProgramGraph(part, reads, kept))


class Batch(NamedTuple):
    """One replica's part of a step."""

    program: ReplicaProgram
    arrays: Sequence[np.ndarray]
    examples: float


def check_uneven(programs: Sequence[ReplicaProgram]) -> None:
    """Raises unless the programs, one for each replica that has a batch, can make a step."""
    check_can_meet([program.whole.body for program in programs])


def run_uneven(steps: Sequence[Sequence[Batch]], shared: Sequence[Any]) -> Iterator[None]:
    """Runs the steps of one update, which may be fewer than a window, and yields after each.

    Every example has the same weight in a cross-replica mean, and a replica without a batch takes
    no part in a step.
    """
    examples = np.zeros(steps[0][0].program.window, np.float32)
    examples[: len(steps)] = [sum(batch.examples for batch in step) for step in steps]
    args = [[examples, np.asarray(number, np.int32), *shared] for number in range(len(steps))]
    rates = [total / examples.sum(dtype=float) for total in _total_counts(steps, args)]

    def divide_by(batch: Batch) -> _DivideBy:
        remaining = iter(rates)
        return lambda _count: next(remaining) * batch.examples

    for step, step_args in zip(steps, args, strict=True):
        parts = [(batch, batch.program.whole, divide_by(batch)) for batch in step]
        written = _run_step(parts, step_args, {})
        with STATE_LOCK:
            for cell, stored in written.items():
                cell.stored = stored
        yield


def _total_counts(steps: Sequence[Sequence[Batch]], args: Sequence[Sequence[Any]]) -> list[float]:
    """Each weighted loss's count in all the steps. No variable changes."""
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
    parts: Sequence[tuple[Batch, "_Step", _DivideBy]], args: Sequence[Any], state: _State
) -> _State:
    """Returns the new values of cells, which start from `state` or else from their own."""
    batches, steps, _ = zip(*parts, strict=True)
    replicas = batches[0].program.replicas
    with on_host(), timed(Part.COMPUTE):
        cells = dict.fromkeys(cell for step in steps for cell in step.cells)
        before = {cell: _loaded(cell, state.get(cell) or cell.stored, replicas) for cell in cells}
        running = [
            step.start(index, divide_by, before, [*args, *batch.arrays])
            for index, (batch, step, divide_by) in enumerate(parts)
        ]
        with x64_if(any(batch.program._is_wide for batch in batches)):
            results = run_in_lockstep(running, [batch.examples for batch in batches])
    varying = set().union(*(step.varying_writes(before) for step in set(steps)))
    written: _State = {}
    for index, (step, values) in enumerate(zip(steps, results, strict=True)):
        for cell, value in zip(step.writes, values, strict=True):
            if cell not in written:
                is_own = cell in varying
                written[cell] = _copy_each(before[cell], replicas) if is_own else Stored(value)
            if cell in varying:
                written[cell].array[index] = value
    return written


def _loaded(cell: Cell, stored: Stored, replicas: int) -> Stored:
    """Gradient buffers are merged, or an update would miss those of a replica without a batch."""
    if stored.copies != replicas or cell.category is Category.ACCUMULATORS:
        return Stored(stored.merged)
    return Stored(np.asarray(hosts.gather(stored.array)), per_replica=True)


def _copy_each(stored: Stored, replicas: int) -> Stored:
    rows = stored.array if stored.per_replica else [stored.array] * replicas
    return Stored(np.array(rows), per_replica=True)


class _Step:
    """A graph of a program, ready for one replica to run."""

    def __init__(self, program: ReplicaProgram, graph: ProgramGraph) -> None:
        self._program, self.body = program, graph.body
        self._reads = [program._cells[index] for index in graph.reads]
        self.writes = [program._cells[index] for index in graph.writes]
        self.cells = [*program._made, *self._reads, *self.writes]
        with timed(Part.COMPILE):
            self._routine = Routine(graph.body, Layout.fit(1, program._pool), program.name)
        self._varying: dict[tuple[bool, ...], set[Cell]] = {}

    def start(
        self, index: int, divide_by: _DivideBy, state: Mapping[Cell, Stored], args: Sequence[Any]
    ) -> Progress:
        held = (state[cell] for cell in self._reads)
        values = [
            stored.array[index, ...] if stored.per_replica else stored.array for stored in held
        ]
        replica = Replica(index, Run(self._program._connect(), lambda *_: None), divide_by)
        return self._routine(replica, [*values, *self._program._constants, *args])

    def varying_writes(self, state: Mapping[Cell, Stored]) -> set[Cell]:
        """The cells to which the replicas may give different values."""
        cells = tuple(state[cell].per_replica for cell in self._reads)
        if cells not in self._varying:
            arrays = self._program._batch_arrays
            shared = len(self.body.invars) - len(cells) - arrays
            inputs = [*cells, *[False] * shared, *[True] * arrays]
            flags = Variation(self._program.replicas).visit(self.body, inputs)
            self._varying[cells] = set(itertools.compress(self.writes, flags))
        return self._varying[cells]
