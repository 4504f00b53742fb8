"""Runs a pipeline whose stages are on different devices.

The forward or backward pass of one stage is a task, and each task is its own XLA program. The host
dispatches the tasks in the order of the schedule, without waiting for their results.
"""

import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from ipu_ops import errors
from ipu_ops.devices import hosts
from ipu_ops.execution import traffic
from ipu_ops.execution.routes import Route, Router
from ipu_ops.execution.run import Run, Stored
from ipu_ops.execution.steps import BodySlice
from ipu_ops.execution.target import Target
from ipu_ops.execution.traffic import Traffic
from ipu_ops.lowering.bodies import Body, nbytes, variables
from ipu_ops.lowering.stages import split_stages

# The host runs ahead of the devices by this many ticks, and by more while their results are small.
# On a CPU it takes a core from them whenever it wakes, so it should dispatch many ticks at a time.
_AHEAD_TICKS = 2
_AHEAD_BYTES = 16 * 2**20


class MultiDevicePipeline:
    """Runs a pipeline's loop from Python. `make_plan` builds the `Plan` that runs one task."""

    def __init__(self, part: BodySlice, target: Target, *, make_plan: Callable[..., Any]) -> None:
        (eqn,) = part.eqns
        self.inputs, self.outputs = eqn.invars, eqn.outvars
        self._written, self.target = part.written, target
        self.body, self.form = eqn.params["body"], eqn.params["form"]
        self.tasks = split_stages(self.body, self.form)
        router = Router(self.body, self.form, self.tasks, target)
        self.entries = router.entries()
        self.calls = [_TaskCall(number, router, make_plan) for number in range(len(self.tasks))]
        self.kernels = [kernel for call in self.calls for kernel in call.plan.kernels]
        self._copied = self._not_spare({x for call in self.calls for x in call.donated}, part.spare)
        self.per_iteration = Traffic.of(self.body.eqns)
        feeds = [port.feed for task in self.tasks for port in Traffic.of(task.body.eqns).uses]
        if len(feeds) != len(set(feeds)):
            raise errors.UnimplementedError(
                "Two stages of a pipeline read one infeed, so which element each gets would depend "
                "on the schedule. Read it in the first of them and pass the values on, or use two "
                "queues."
            )

    def __call__(self, run: Run, operands: Sequence[Any]) -> Sequence[Any]:
        operands = self.target.convert_all(operands, self.inputs, self.body.invars)
        stop, constants, carry = self.form.split(operands)
        for slot in self._copied:
            carry[slot] = jnp.copy(carry[slot])
        start, stop = 0, int(stop)
        while start < stop:
            fed, count = self._next_micro_batches(run, stop - start)
            if not count:
                break
            carry = _Dispatcher(self, fed, constants, carry, range(start, start + count)).run()
            start += count
        results = dict(zip(self.outputs, carry, strict=True))
        for cell, var in self._written.items():
            run.cells[cell].stored = Stored(results[var], self.target.distribution(var))
        return carry

    def _not_spare(self, donated: Collection[Var], spare: Collection[Var]) -> list[int]:
        """Returns the places in the carry whose first values must be copied to be donated."""
        uses = Counter(variables(self.inputs))
        own = {id(var) for var in spare if uses[var] == 1}
        pairs = zip(*(self.form.split(x)[2] for x in (self.body.invars, self.inputs)), strict=True)
        return [
            i for i, (var, first) in enumerate(pairs) if var in donated and id(first) not in own
        ]

    def _next_micro_batches(self, run: Run, wanted: int) -> tuple[Run, int]:
        """Looks at the first infeed, and returns a run that has seen it and how many to run."""
        if not (self.per_iteration.dequeues and self.per_iteration.exact):
            return run, wanted
        replicas = self.target.layout.replicas
        feed, uses = next(iter(self.per_iteration.dequeues.items()))
        ahead = min(wanted, max(1, int(traffic.BUDGET // self.per_iteration.nbytes(replicas))))
        per_iteration, source = uses * replicas, run.feeds[feed]
        found, leaves = source.peek(ahead * per_iteration, per_iteration)
        if self.form.drain:
            wanted = found // per_iteration
        elif found < ahead * per_iteration and not source.stalled(found):
            source.require(found, needed=wanted * per_iteration, consumed=0)
        return run.having_peeked(feed, found, leaves), wanted


class _TaskCall:
    """What is the same in every call of one task.

    Attributes:
        plan: Takes `seed` after the task's inputs, and returns a `_signal` after its outputs.
        exits: For each output, its routes and its places in the loop's carry.
        donated: The inputs whose buffers the outputs take.
        nbytes: The size of the other outputs.
    """

    def __init__(self, number: int, router: Router, make_plan: Callable[..., Any]) -> None:
        task, target, heirs = (
            router.tasks[number].body,
            router.targets[number],
            router.private(number),
        )
        self.seed = hosts.put(np.zeros((), np.int32), target.layout.sharding(None))
        signal = Body.trace(_signal, [self.seed])
        body = Body(
            [*task.invars, *signal.invars],
            [*task.eqns, *signal.eqns],
            [*task.outvars, *signal.outvars],
        )
        self.plan = make_plan(body, target, placed=set(body.invars), heirs=heirs)
        self.exits, self.donated = router.exits(number), heirs.keys()
        self.nbytes = nbytes(task.outvars) - nbytes(list(heirs))


def _signal(seed: jax.Array) -> jax.Array:
    """Computes a scalar on which the host can wait for a task, since nothing donates it.

    Its few thousand operations matter too. XLA's CPU client runs a program of under a thousand on
    the calling thread, and counts none for a native kernel, so the stages would take turns.
    """
    return lax.reduce_max(seed ^ lax.iota(np.int32, 4096), [0])


@dataclasses.dataclass
class _Tick:
    """The tasks of one tick, once they are dispatched.

    Attributes:
        run: Has their deliveries, such as outfeed entries and failed checks, in `postponed`.
        signals: For each, an array that is ready when it has run.
        nbytes: The memory that their outputs take.
    """

    run: Run
    signals: list[jax.Array] = dataclasses.field(default_factory=list)
    nbytes: int = 0

    def finish(self) -> None:
        self.run.finish()
        for signal in self.signals:
            signal.block_until_ready()


class _Dispatcher:
    """Dispatches a pipeline's tasks for a range of micro-batches.

    Each result is sent at once to the inbox of every task that reads it. The result therefore takes
    memory only on those tasks' devices, and only until they have run.
    """

    def __init__(
        self,
        pipeline: MultiDevicePipeline,
        run: Run,
        constants: Sequence[Any],
        carry: Sequence[Any],
        micro_batches: range,
    ) -> None:
        self._pipeline, self._run, self._micro_batches = pipeline, run, micro_batches
        self._next_micro_batch = [micro_batches.start] * len(pipeline.tasks)
        self._carry = list(carry)
        self._ticks, self._nbytes = deque[_Tick](), 0  # Those that the host has yet to wait for.
        # An inbox has a task's inputs by position, for each micro-batch and, at `None`, for all.
        self._inboxes = [defaultdict[int | None, dict[int, Any]](dict) for _ in pipeline.tasks]
        index_routes, constant_routes, carry_routes = pipeline.form.split(pipeline.entries)
        for micro_batch in micro_batches if index_routes else ():
            self._send(np.int32(micro_batch), index_routes, micro_batch)
        for routes, value in zip(constant_routes, constants, strict=True):
            self._send(value, routes, None)
        for routes, value in zip(carry_routes, carry, strict=True):
            self._send(value, routes, micro_batches.start)

    def run(self) -> list[Any]:
        """Dispatches all the tasks in the schedule's order, and returns the loop's final carry."""
        pipeline, first = self._pipeline, self._micro_batches.start
        allowed = {(task.stage, task.backward): first for task in pipeline.tasks}
        try:
            for slots in pipeline.form.pipeline.table(len(self._micro_batches)):
                allowed |= {(stage, backward): first + m + 1 for stage, backward, m in slots}
                self._catch_up()
                self._ticks.append(tick := _Tick(dataclasses.replace(self._run, postponed=[])))
                # A task is late only if it reads a variable that a later stage assigns.
                while sum(self._try_dispatch(tick, n, allowed) for n in range(len(pipeline.tasks))):
                    pass
                self._nbytes += tick.nbytes
        finally:
            for tick in self._ticks:  # The host can dispatch the update while the last tasks run.
                tick.run.finish()
        return pipeline.target.convert_all(self._carry, pipeline.body.outvars, pipeline.outputs)

    def _catch_up(self) -> None:
        """Waits for the older ticks if the host is too far ahead, or is about to wait for input."""
        most = _AHEAD_BYTES // 2 if self._nbytes > _AHEAD_BYTES else _AHEAD_BYTES
        ticks = self._ticks
        while (len(ticks) > _AHEAD_TICKS and self._nbytes > most) or (ticks and self._may_wait()):
            self._nbytes -= ticks[0].nbytes
            ticks.popleft().finish()

    def _may_wait(self) -> bool:
        """Returns whether an infeed has yet to produce the data of the next micro-batch.

        Its source may be waiting for the outfeed entries of earlier ones.
        """
        dequeues = self._pipeline.per_iteration.dequeues
        if not dequeues or self._next_micro_batch[0] == self._micro_batches.stop:
            return False
        replicas = self._pipeline.target.layout.replicas
        return any(self._run.feeds[f].stalled(uses * replicas - 1) for f, uses in dequeues.items())

    def _try_dispatch(
        self, tick: _Tick, number: int, allowed: Mapping[tuple[int, bool], int]
    ) -> bool:
        task, micro_batch = self._pipeline.tasks[number], self._next_micro_batch[number]
        if micro_batch >= allowed[task.stage, task.backward]:
            return False
        inbox, call = self._inboxes[number], self._pipeline.calls[number]
        inputs = inbox[None] | inbox[micro_batch]
        if len(inputs) < len(task.body.invars):
            return False
        del inbox[micro_batch]
        self._next_micro_batch[number] += 1
        args = [inputs[position] for position in range(len(inputs))]
        *outputs, signal = call.plan(tick.run, [*args, call.seed])
        for value, (routes, slots) in zip(outputs, call.exits, strict=True):
            self._send(value, routes, micro_batch)
            for slot in slots:
                self._carry[slot] = value
        tick.signals.append(signal)
        tick.nbytes += call.nbytes
        return True

    def _send(self, value: Any, routes: Sequence[Route], micro_batch: int | None) -> None:
        """Sends a value to the tasks that read it. A `micro_batch` of `None` means every one."""
        for task, position, delay, move in routes:
            due = None if micro_batch is None else micro_batch + delay
            self._inboxes[task][due][position] = move(value) if move else value
