"""Runs equations as kernels (compiled functions): `Segment` once, `ChunkedLoop` in a loop."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ipu_ops.devices import hosts
from ipu_ops.execution import traffic
from ipu_ops.execution.kernel import InfeedData, Kernel
from ipu_ops.execution.positions import Positions
from ipu_ops.execution.run import STATE_LOCK, Run, Stored, check_end
from ipu_ops.execution.target import Target
from ipu_ops.execution.traffic import Traffic
from ipu_ops.lowering.bodies import Body, free_variables, variables
from ipu_ops.lowering.failures import Checks
from ipu_ops.lowering.lower import Lowering

CellVars = Mapping[int, Var]  # A jaxpr variable for each cell's index.

_OPEN_ENDED_CHUNK = 64  # How many iterations a loop of unknown length reads ahead.


@dataclasses.dataclass(frozen=True)
class BodySlice:
    """A slice of a body's equations, with the values that it reads and writes.

    Attributes:
        live: The results that later equations, or the body's caller, use.
        written: For each cell (model variable) that is assigned, the jaxpr variable of its value.
        donatable: For each such cell, the jaxpr variable of its old value, if unused afterwards.
        cells: All the cells whose new values the enclosing `Plan` stores.
        placed: The inputs that are sure to be on the slice's devices already.
        spare: The inputs that are in no cell, and that nothing uses afterwards.
        heirs: For some of those, the result that may take its buffer.
    """

    eqns: Sequence[JaxprEqn]
    live: Collection[Var]
    written: CellVars
    donatable: CellVars
    cells: Collection[int] = ()
    placed: Collection[Var] = ()
    spare: Collection[Var] = ()
    heirs: Mapping[Var, Var] = dataclasses.field(default_factory=dict)


class Segment:
    """Runs a slice of equations in one kernel call.

    A failed runtime check leaves every variable unchanged: the kernel returns the old value of each
    variable whose buffer was donated, and the others are stored only after the checks have passed.
    """

    def __init__(self, part: BodySlice, target: Target) -> None:
        self._replicas = target.layout.replicas
        self._traffic = Traffic.of(part.eqns)
        self._dequeues = self._traffic.dequeues
        wanted = {*part.live, *part.written.values()}
        outputs = [var for eqn in part.eqns for var in eqn.outvars if var in wanted]
        body = Body(free_variables(part.eqns), part.eqns, outputs)
        input_of, output_of = ({v: i for i, v in enumerate(vs)} for vs in (body.invars, outputs))
        commits = {cell: output_of[var] for cell, var in part.written.items()}
        donated = {
            cell: input_of[old]
            for cell, old in part.donatable.items()
            if old in input_of and target.axis(old) == target.axis(part.written[cell])
        }
        pairs = ((input_of.get(old), output_of.get(new)) for old, new in part.heirs.items())
        reused = {old: new for old, new in pairs if old is not None and new is not None}
        checks = Checks.of(part.eqns)
        deferred = {
            cell: var for cell, var in part.written.items() if checks and cell not in donated
        }

        def run_once(lowering: Lowering, *args: Any) -> list[Any]:
            return lowering.step(body, args, {commits[c]: args[i] for c, i in donated.items()})

        self._kernel = Kernel(
            run_once,
            body.invars,
            outputs,
            target=target,
            traffic=self._traffic,
            checks=checks,
            donated={position: commits[cell] for cell, position in donated.items()} | reused,
            commits={cell: i for cell, i in commits.items() if cell not in deferred},
            placed=part.placed,
        )
        self.kernels, self.inputs, self.outputs = [self._kernel], body.invars, self._kernel.outputs
        self._deferred = [
            (cell, self.outputs.index(var), target.distribution(var), target.form(var))
            for cell, var in deferred.items()
        ]

    def __call__(self, run: Run, operands: Sequence[Any]) -> Sequence[Any]:
        results = (self._with_infeeds if self._dequeues else self._kernel)(run, operands)
        for cell, i, distribution, form in self._deferred:
            with STATE_LOCK:
                run.cells[cell].stored = Stored(results[i], distribution, None, form)
        return results

    def _with_infeeds(self, run: Run, operands: Sequence[Any]) -> list[Any]:
        peeked, is_short, exact = {}, False, self._traffic.exact
        for feed, uses in self._dequeues.items():
            needed = uses * self._replicas
            peeked[feed] = data = InfeedData(*run.feeds[feed].peek(needed, needed))
            is_short |= data.elements < needed
            if exact and data.elements < needed:
                run.feeds[feed].require(data.elements, needed=needed, consumed=0)
        return self._kernel(run, operands, peeked, self._dequeues if exact else None, is_short)


class ChunkedLoop:
    """Runs a loop with feeds in chunks: as many iterations per kernel call as the buffers hold.

    The range of iterations is an argument of the kernel, so one compilation serves every chunk.
    """

    def __init__(self, part: BodySlice, target: Target) -> None:
        (eqn,) = part.eqns
        self.inputs, self.outputs, self._target = eqn.invars, eqn.outvars, target
        self._body, self._form = body, form = eqn.params["body"], eqn.params["form"]
        self._per_iteration = Traffic.of(body.eqns)
        self._dequeues = self._per_iteration.dequeues
        self._group = form.drain or 1  # Iterations that run together or not at all.
        within_budget = int(traffic.BUDGET // self._per_iteration.nbytes(target.layout.replicas))
        groups = (form.bound or _OPEN_ENDED_CHUNK) // self._group
        self._chunk = _chunk_length(groups, within_budget // self._group) * self._group

        def run_chunk(lowering: Lowering, start: Any, *operands: Any) -> list[Any]:
            index, carry = lowering.loop(eqn, start, *operands)
            return [index, *carry]

        index = body.invars[0]
        inputs, outputs = [index, *body.invars], [index, *eqn.outvars]
        input_of, output_of = (form.by_cell(range(len(side))) for side in (inputs, outputs))
        operands = form.by_cell(eqn.invars)
        uses = Counter(variables(eqn.invars))
        self._kernel = Kernel(
            run_chunk,
            inputs,
            outputs,
            target=target,
            traffic=dataclasses.replace(self._per_iteration.times(self._chunk), fixed=False),
            checks=Checks.of(body.eqns),
            donated={
                input_of[cell]: output_of[cell]
                for cell, old in part.donatable.items()
                if operands[cell] is old and uses[old] == 1
            },
            commits={cell: output_of[cell] for cell in part.written},
        )
        self.kernels = [self._kernel]
        self._in_order = Positions(self._kernel.outputs).picker(outputs)

    def __call__(self, run: Run, operands: Sequence[Any]) -> Sequence[Any]:
        form = self._form
        operands = self._target.convert_all(operands, self.inputs, self._body.invars)
        stop, constants, carry = form.split(operands)
        index, stop = 0, int(stop)
        # A chunk's results are fetched after the next chunk is dispatched, so the two overlap.
        undelivered: list[Run] = []
        try:
            while index < stop and (not form.conditional or _any_replica(carry[0])):
                if undelivered and self._may_wait(run, stop - index):
                    run.later(undelivered.pop().finish)  # The infeed may be waiting for them.
                peeked, count = self._peek_chunk(run, index, stop)
                if not count and form.drain:
                    break
                undelivered.append(dataclasses.replace(run, postponed=[]))
                index, carry = self._run_chunk(
                    undelivered[-1], index, count, [*constants, *carry], peeked
                )
                if len(undelivered) > 1:
                    run.later(undelivered.pop(0).finish)
        finally:
            for chunk in undelivered:
                run.later(chunk.finish)
        # After no iterations, the results are the operands' buffers, which may be donated later.
        return carry if index else list(map(jnp.copy, carry))

    def _run_chunk(
        self, run: Run, index: int, count: int, operands: list[Any], peeked: dict[int, InfeedData]
    ) -> tuple[int, list[Any]]:
        """Runs `count` iterations from `index`, and returns the next index and the loop's carry.

        A `count` of 0 means an infeed ran out. One iteration is still tried: it may not dequeue.
        """
        may_run_out, count = not count, count or 1
        is_known = self._per_iteration.exact and not self._form.conditional
        dequeues = {feed: n * count for feed, n in self._dequeues.items()} if is_known else None
        args = [np.int32(index), np.int32(index + count), *operands]
        reached, *carry = self._in_order(self._kernel(run, args, peeked, dequeues, may_run_out))
        return int(reached) if self._form.conditional else index + count, carry

    def _may_wait(self, run: Run, remaining: int) -> bool:
        steps = min(self._chunk, remaining) * self._target.layout.replicas
        return any(run.feeds[f].stalled(steps * uses - 1) for f, uses in self._dequeues.items())

    def _peek_chunk(self, run: Run, index: int, stop: int) -> tuple[dict[int, InfeedData], int]:
        """Returns the next chunk's data, unconsumed, and how many iterations the data covers."""
        count, peeked = min(self._chunk, stop - index), {}
        for position, (feed, uses) in enumerate(self._dequeues.items()):
            source, per_iteration = run.feeds[feed], uses * self._target.layout.replicas
            wanted = max(count, 1) * per_iteration  # A step may skip an earlier, empty infeed.
            per_group = self._group * per_iteration
            peeked[feed] = data = InfeedData(*source.peek(wanted, min(wanted, per_group)))
            if data.elements == wanted:
                continue
            count = data.elements // per_group * self._group
            may_end = self._form.drain and position == 0
            if may_end and self._form.checks_end and not count:
                check_end(source, data.elements)
            may_stop_first = self._form.conditional and count > 0
            is_fatal = self._per_iteration.exact and not may_end and not may_stop_first
            if is_fatal and not source.stalled(data.elements):
                needed = (index + 1 if self._form.conditional else stop) * per_iteration
                source.require(data.elements, needed=needed, consumed=index * per_iteration)
        return peeked, count


class LookAhead(ChunkedLoop):
    """Runs a loop over the next elements of its infeeds without consuming those elements."""

    def __call__(self, run: Run, operands: Sequence[Any]) -> Sequence[Any]:
        return super().__call__(run.looking_ahead(self._dequeues), operands)


def _any_replica(flags: Any) -> bool:
    return bool(np.asarray(hosts.gather(flags)).any())


def _chunk_length(total: int, within_budget: int) -> int:
    """Returns how many of `total` iterations to run per chunk, if `within_budget` fit in memory.

    A loop that does not fit gets smaller chunks, because several are in memory at a time. A length
    that divides `total` is preferred, because a short last chunk must be copied to pad it.

    >>> _chunk_length(100, 160), _chunk_length(1000, 180), _chunk_length(1009, 180)
    (100, 40, 45)
    """
    if total <= within_budget:
        return max(1, total)
    most = max(1, within_budget // 4)
    return next((length for length in range(most, most // 2, -1) if total % length == 0), most)
