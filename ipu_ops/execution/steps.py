"""The steps that call a kernel: a straight run of equations, and a loop cut into chunks."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ipu_ops.devices import hosts
from ipu_ops.execution import traffic
from ipu_ops.execution.kernel import Kernel, Supply
from ipu_ops.execution.run import STATE_LOCK, Run, Stored
from ipu_ops.execution.target import Target
from ipu_ops.execution.traffic import Traffic
from ipu_ops.lowering.bodies import Body, free_variables, variables
from ipu_ops.lowering.failures import Checks
from ipu_ops.lowering.interpreter import Env, lookup
from ipu_ops.lowering.lower import Lowering

_OPEN_ENDED_CHUNK = 64  # How many iterations a loop of unknown length reads ahead.


@dataclasses.dataclass(frozen=True)
class Piece:
    """Consecutive equations of a body, and how they stand to the rest of it.

    Attributes:
        live: Those of their results that are used after them.
        written: The variable that holds each cell's new value.
        spent: The variable that held each written cell's old value, where nothing else needs it.
        cells: All the cells whose new values the plan stores along the way.
    """

    eqns: Sequence[JaxprEqn]
    live: Collection[Var]
    written: Mapping[int, Var]
    spent: Mapping[int, Var]
    cells: Collection[int] = ()


class Segment:
    """Runs equations in one kernel call.

    If a check fails, the kernel gives back the old value of each cell whose buffer it took over.
    The other cells are stored only once the checks are known to have passed.
    """

    def __init__(self, piece: Piece, target: Target) -> None:
        self._replicas = target.layout.replicas
        self._traffic = Traffic.of(piece.eqns)
        wanted = {*piece.live, *piece.written.values()}
        outputs = [var for eqn in piece.eqns for var in eqn.outvars if var in wanted]
        self._body = body = Body(free_variables(piece.eqns), piece.eqns, outputs)
        input_of, output_of = ({v: i for i, v in enumerate(vs)} for vs in (body.invars, outputs))
        commits = {cell: output_of[var] for cell, var in piece.written.items()}
        donated = {
            cell: input_of[old]
            for cell, old in piece.spent.items()
            if old in input_of and target.axis(old) == target.axis(piece.written[cell])
        }
        checks = Checks.of(piece.eqns)
        self._held_back = {
            cell: (var, var in target.variation)
            for cell, var in piece.written.items()
            if checks and cell not in donated
        }

        def run_once(lowering: Lowering, *args: Any) -> list[Any]:
            return lowering.step(body, args, {commits[c]: args[i] for c, i in donated.items()})

        self.kernel = Kernel(
            run_once,
            body.invars,
            outputs,
            target=target,
            traffic=self._traffic,
            checks=checks,
            donated=set(donated.values()),
            commits={cell: i for cell, i in commits.items() if cell not in self._held_back},
        )

    def __call__(self, run: Run, env: Env) -> None:
        dequeues, exact = self._traffic.dequeues, self._traffic.exact
        supplies, is_short = {}, False
        for feed, uses in dequeues.items():
            needed = uses * self._replicas
            supplies[feed] = supply = Supply(*run.feeds[feed].peek(needed, needed))
            is_short |= supply.elements < needed
            if exact and supply.elements < needed:
                run.feeds[feed].require(supply.elements, needed=needed, consumed=0)
        args = [env[var] for var in self._body.invars]
        results = self.kernel(
            run, args, supplies, dequeues=dequeues if exact else None, may_starve=is_short
        )
        env.update(zip(self._body.outvars, results, strict=True))
        for cell, (var, varies) in self._held_back.items():
            with STATE_LOCK:
                run.commit(cell, Stored(env[var], varies))

    def kernels(self) -> Iterator[Kernel]:
        yield self.kernel


class ChunkedLoop:
    """Runs a loop with feeds, as many iterations in each kernel call as the budget allows.

    The kernel takes its range of iterations as arguments, so one compilation serves every chunk.
    """

    def __init__(self, piece: Piece, target: Target) -> None:
        (eqn,) = piece.eqns
        self._eqn, self._target = eqn, target
        self._body, self._form = body, form = eqn.params["body"], eqn.params["form"]
        self._once = Traffic.of(body.eqns)
        self._dequeues = self._once.dequeues
        self._unit = form.drain or 1
        affordable = int(traffic.BUDGET // self._once.nbytes(target.layout.replicas))
        units = (form.bound or _OPEN_ENDED_CHUNK) // self._unit
        self._chunk = _chunk_length(units, affordable // self._unit) * self._unit

        def run_chunk(lowering: Lowering, start: Any, *operands: Any) -> list[Any]:
            index, carry = lowering.loop(eqn, start, *operands)
            return [index, *carry]

        index = body.invars[0]
        inputs, outputs = [index, *body.invars], [index, *eqn.outvars]
        input_of, output_of = (form.by_cell(range(len(side))) for side in (inputs, outputs))
        operands = form.by_cell(eqn.invars)
        uses = Counter(variables(eqn.invars))
        self.kernel = Kernel(
            run_chunk,
            inputs,
            outputs,
            target=target,
            traffic=self._once.times(self._chunk),
            checks=Checks.of(body.eqns),
            donated=[
                input_of[cell]
                for cell, old in piece.spent.items()
                if operands[cell] is old and uses[old] == 1
            ],
            commits={cell: output_of[cell] for cell in piece.written},
        )

    def __call__(self, run: Run, env: Env) -> None:
        eqn, form = self._eqn, self._form
        operands = self._target.convert_all(lookup(env, eqn.invars), eqn.invars, self._body.invars)
        stop, constants, carry = form.split(operands)
        index, stop = 0, int(stop)
        # A chunk's results are collected once the next is on its way, so the device never waits.
        undelivered: list[Run] = []
        try:
            while index < stop and (not form.conditional or _any(carry[0])):
                if undelivered and self._may_wait(run, stop - index):
                    run.later(undelivered.pop().finish)  # The source may need those results.
                supplies, count = self._gather(run, index, stop)
                if not count and form.drain:
                    break
                undelivered.append(dataclasses.replace(run, postponed=[]))
                index, carry = self._run_chunk(
                    undelivered[-1], index, count, [*constants, *carry], supplies
                )
                if len(undelivered) > 1:
                    run.later(undelivered.pop(0).finish)
        finally:
            for chunk in undelivered:
                run.later(chunk.finish)
        if not index:  # The results are still the operands' buffers, which may be donated later.
            carry = list(map(jnp.copy, carry))
        env.update(zip(eqn.outvars, carry, strict=True))

    def kernels(self) -> Iterator[Kernel]:
        yield self.kernel

    def _run_chunk(
        self, run: Run, index: int, count: int, operands: list[Any], supplies: Mapping[int, Supply]
    ) -> tuple[int, list[Any]]:
        """With a `count` of 0 it tries one iteration, which may not need the missing data."""
        is_starving, count = not count, count or 1
        is_known = self._once.exact and not self._form.conditional
        reached, *carry = self.kernel(
            run,
            [np.int32(index), np.int32(index + count), *operands],
            supplies,
            dequeues={f: n * count for f, n in self._dequeues.items()} if is_known else None,
            may_starve=is_starving,
        )
        return int(reached) if self._form.conditional else index + count, carry

    def _may_wait(self, run: Run, remaining: int) -> bool:
        """Whether some of the next chunk's data has yet to arrive."""
        steps = min(self._chunk, remaining) * self._target.layout.replicas
        return any(run.feeds[f].stalled(steps * uses - 1) for f, uses in self._dequeues.items())

    def _gather(self, run: Run, index: int, stop: int) -> tuple[dict[int, Supply], int]:
        """Peeks at the next chunk's data, and says how many iterations it is sure to feed."""
        count, supplies = min(self._chunk, stop - index), {}
        for position, (feed, uses) in enumerate(self._dequeues.items()):
            source, each = run.feeds[feed], uses * self._target.layout.replicas
            wanted = max(count, 1) * each  # An iteration may do without an earlier, empty infeed.
            supplies[feed] = supply = Supply(*source.peek(wanted, min(wanted, self._unit * each)))
            if supply.elements == wanted:
                continue
            count = supply.elements // (self._unit * each) * self._unit
            may_end = self._form.drain and position == 0
            may_stop_first = self._form.conditional and count > 0
            is_fatal = self._once.exact and not may_end and not may_stop_first
            if is_fatal and not source.stalled(supply.elements):
                needed = (index + 1 if self._form.conditional else stop) * each
                source.require(supply.elements, needed=needed, consumed=index * each)
        return supplies, count


class LookAhead(ChunkedLoop):
    """Runs a loop over the next elements of its infeeds, and leaves them there."""

    def __call__(self, run: Run, env: Env) -> None:
        super().__call__(run.looking_ahead(self._dequeues), env)


def _any(flags: Any) -> bool:
    return bool(np.asarray(hosts.gather(flags)).any())


def _chunk_length(total: int, affordable: int) -> int:
    """A loop that is too long for one chunk gets small ones, since several are alive at once.

    A length that divides the loop is preferred, as a short last chunk must be copied to pad it.

    >>> _chunk_length(100, 160), _chunk_length(1000, 180), _chunk_length(1009, 180)
    (100, 40, 45)
    """
    if total <= affordable:
        return max(1, total)
    most = max(1, affordable // 4)
    return next((length for length in range(most, most // 2, -1) if total % length == 0), most)
