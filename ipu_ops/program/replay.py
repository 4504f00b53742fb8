"""Runs a program's steps again, unseen, and finds where a NaN or an infinity in them came from."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import numpy as np

from ipu_ops import errors
from ipu_ops.arrays import is_key
from ipu_ops.execution import lockstep
from ipu_ops.execution.executable import executable_for
from ipu_ops.execution.origins import Element, Value, ancestry, is_alike
from ipu_ops.execution.run import Run, Stored
from ipu_ops.execution.stepping import Constant, Stepper, Stepping
from ipu_ops.lowering.bodies import walk
from ipu_ops.lowering.locations import Location
from ipu_ops.lowering.primitives import dequeue_p
from ipu_ops.lowering.silencing import silenced
from ipu_ops.precision import explicit_dtypes, x64_if
from ipu_ops.program.program import Program
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.cells import Cell


@dataclasses.dataclass(frozen=True)
class Fed:
    """The origin of an array of a batch. `leaf` is its position among the batch's arrays."""

    leaf: int
    replica: int
    step: int


@dataclasses.dataclass(frozen=True)
class Held:
    """The origin of a value that a cell held when a step began."""

    cell: Cell
    replica: int
    step: int = 0

    @classmethod
    def each_copy(cls, variable: Variable) -> list[Self]:
        """Returns one for each replica that has its own value of a variable, or else just one."""
        cell = cell_of(variable)
        return [cls(cell, replica) for replica in range(cell.stored.copies or 1)]

    def now(self) -> np.ndarray:
        """Returns the replica's current value of the cell, flattened."""
        stored = self.cell.stored
        return np.array(value_on(stored, self.replica, stored.copies or 1)).ravel()


class Rerun:
    """Runs a compiled program with one infeed on given batches, with no prints or outfeeds."""

    def __init__(self, program: Program[Any]) -> None:
        _check_infeeds(program, most=1)
        self._program = program
        self._graph = dataclasses.replace(program.graph, body=silenced(program.graph.body))
        self._executable = functools.cache(
            lambda varying: executable_for(self._graph, program.layout, varying, program.devices)
        )

    def __call__(self, args: Sequence[Any], batches: Sequence[np.ndarray], queue: object) -> Any:
        """Updates the variables, and returns the first array of the entries meant for `queue`."""
        program = self._program
        feeds = {index: _Feed(list(batches)) for index in range(len(program.queues))}
        state = [cell.stored for cell in program.cells_read]
        executable = self._executable(program.varying_cells(state))
        with Run(feeds, program.cells) as run, x64_if(program.is_wide):
            executable(run, state, [*program.constants, *args])
        entries = feeds[program.queues.index(queue)].received
        return np.concatenate([leaves[0] for leaves in entries])


@dataclasses.dataclass
class _Feed:
    """An infeed of stacked batches, or an outfeed."""

    leaves: list[np.ndarray]
    received: list[list[np.ndarray]] = dataclasses.field(default_factory=list)

    def peek(self, count: int, at_least: int) -> tuple[int, list[np.ndarray]]:
        return min(count, len(self.leaves[0])), [leaf[:count] for leaf in self.leaves]

    def advance(self, count: int) -> None:
        self.leaves = [leaf[count:] for leaf in self.leaves]

    def stalled(self, offset: int) -> bool:
        return False

    def require(self, offset: int, *, needed: int, consumed: int) -> None:
        raise errors.OutOfRangeError("The program read more batches than it did before.")

    def receive(self, leaves: list[np.ndarray]) -> None:
        self.received.append(leaves)


class Inspection:
    """Runs steps an operation at a time, and then explains their NaNs and infinities.

    The steps print nothing, and send nothing to an outfeed.

    Args:
        selects: Whether a NaN or an infinity times a boolean mask's 0 is 0. XLA often makes it so.
    """

    def __init__(self, *, selects: bool) -> None:
        self._stepper = functools.partial(Stepper, selects=selects)
        self._exchanged: dict[int, dict[int, Value]] = {}
        self._sent: dict[tuple[object, int, int], list[Value]] = {}
        self._written: list[dict[Cell, dict[int, Value]]] = []  # For each call of a program.
        self._calls = collections.Counter[int]()  # For each replica.
        self._is_wide = False

    def run(self, program: Program[Any], args: Sequence[Any], batches: Sequence[Any]) -> None:
        """Runs a program on all replicas, given its infeed's stacked batches. It stores nothing."""
        _check_infeeds(program, most=1)
        count, body = program.layout.replicas, silenced(program.graph.body)
        state = [cell.stored for cell in program.cells_read]

        def start(index: int) -> Stepping:
            def dequeue(step: int) -> list[Value]:
                return _fed([leaf[step * count + index, ...] for leaf in batches], index, step)

            replica = lockstep.LockstepReplica(index, Run({}), divide_by=lambda _count: None)
            arrays = [*(value_on(x, index, count) for x in state), *program.constants, *args]
            stepper = self._stepper(replica, dequeue, self._exchanged)
            return self._run(program, body, stepper, index, arrays, batch=0)

        with self._precision(program.is_wide):
            lockstep.run_in_lockstep(list(map(start, range(count))), [1] * count)

    def stepwise(self, program: Any) -> Any:
        """Returns a copy of a program from `UnevenSteps.trace` that this inspection runs."""
        _check_infeeds(program, most=0)
        body = silenced(program.graph.body)
        self._is_wide |= program.is_wide

        def routine(replica: lockstep.LockstepReplica, arrays: Sequence[Any]) -> Any:
            index = replica.index
            stepper = self._stepper(replica, lambda _step: [], self._exchanged, self._calls[index])
            values = yield from self._run(
                program, body, stepper, index, arrays, batch=program.batch_arrays
            )
            return [value.array for value in values]

        return program.run_by(routine)

    def sent(self, queues: Collection[object]) -> dict[tuple[int, int], Element]:
        """Returns the first number of each entry meant for `queues`, by step and replica."""
        return {key[1:]: Element(x[0], 0) for key, x in self._sent.items() if key[0] in queues}

    def written(self, held: Held, position: int, like: Any) -> Element | None:
        """Returns an element of a cell's last value, if it is NaN or infinite as `like` is."""
        return self._assigned(dataclasses.replace(held, step=len(self._written)), position, like)

    def explain(self, element: Element | None) -> list[Element]:
        """Returns `ancestry(element)`, continued through the cells that earlier steps assigned."""
        chain: list[Element] = []
        with self._precision(self._is_wide):
            while element is not None:
                chain += ancestry(element)
                last, origin = chain[-1], chain[-1].value.origin
                is_held = isinstance(origin, Held)
                element = self._assigned(origin, last.position, last.number) if is_held else None
        return chain

    def _assigned(self, held: Held, position: int, like: Any) -> Element | None:
        earlier = (step[held.cell] for step in self._written[: held.step] if held.cell in step)
        copies = next(reversed(list(earlier)), {})
        # Uneven steps average an accumulator over the replicas, so another's copy may be the cause.
        for replica in sorted(copies, key=lambda replica: replica != held.replica):
            if is_alike((element := Element(copies[replica], position)).number, like):
                return element
        return None

    def _run(
        self,
        program: Program[Any],
        body: Any,
        stepper: Stepper,
        replica: int,
        arrays: Sequence[Any],
        *,
        batch: int,
    ) -> Stepping:
        """Runs one replica on `arrays`, the last `batch` of which are its batch."""
        call, graph, end = self._calls[replica], program.graph, len(arrays) - batch
        self._calls[replica] += 1
        self._written += [{} for _ in range(len(self._written), call + 1)]
        cells = program.cells_read
        arrays = [x if is_key(x) else np.asarray(x) for x in arrays]
        inputs = [
            Value.of(x, Held(cell, replica, call), is_shared=not cell.stored.per_replica)
            for cell, x in zip(cells, arrays, strict=False)
        ]
        inputs += [Value.of(x, Constant(Location())) for x in arrays[len(cells) : end]]
        inputs += _fed(arrays[end:], replica, call)
        outputs = yield from stepper.run(body, inputs, Location())
        for (feed, step), entry in stepper.sent.items():
            self._sent[program.queues[feed], step, replica] = entry
        for index, value in zip(graph.writes, outputs, strict=False):
            copies = self._written[call].setdefault(program.cells[index], {})
            if value.origin is not None:
                copies[replica] = value
        return outputs

    @contextlib.contextmanager
    def _precision(self, is_wide: bool) -> Iterator[None]:
        self._is_wide |= is_wide
        with x64_if(is_wide), explicit_dtypes(), np.errstate(all="ignore"):
            yield


def _fed(arrays: Sequence[Any], replica: int, step: int) -> list[Value]:
    return [Value.of(x, Fed(i, replica, step), is_shared=False) for i, x in enumerate(arrays)]


def value_on(stored: Stored, replica: int, replicas: int) -> Any:
    """Returns a cell's value as one of a program's `replicas` replicas would read it."""
    return np.asarray(stored.array)[replica, ...] if stored.copies == replicas else stored.merged


def _check_infeeds(program: Program[Any], *, most: int) -> None:
    eqns = walk(program.graph.body.eqns)
    if len({eqn.params["feed"] for eqn in eqns if eqn.primitive is dequeue_p}) > most:
        raise errors.UnimplementedError("The step reads an infeed of its own, which has moved on.")
