"""Runs a pipeline whose stages have devices of their own.

One XLA program cannot span unlike devices, so each task is a program. The host dispatches them in
the order of the schedule's table, without waiting for their results.
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from ipu_ops import errors
from ipu_ops.execution import traffic
from ipu_ops.execution.kernel import Kernel
from ipu_ops.execution.run import Run, Stored
from ipu_ops.execution.steps import Piece
from ipu_ops.execution.target import Target
from ipu_ops.execution.traffic import Traffic
from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.interpreter import Env, lookup
from ipu_ops.lowering.stages import Task, split_stages

# How many ticks the host may dispatch ahead. It bounds the memory that waiting tasks hold.
_LOOKAHEAD = 2


class SpreadPipeline:
    """The step for a pipeline's loop.

    Args:
        make_plan: Makes what runs one task's body.
    """

    def __init__(
        self, piece: Piece, target: Target, *, make_plan: Callable[[Body, Target], Any]
    ) -> None:
        (self._eqn,) = piece.eqns
        self._written, self.target = piece.written, target
        self.body, self.form = self._eqn.params["body"], self._eqn.params["form"]
        self.tasks = split_stages(self.body, self.form)
        self.targets = [target.on(task.shard, whole=True) for task in self.tasks]
        self.plans = list(map(make_plan, (task.body for task in self.tasks), self.targets))
        self.readers: dict[Var, list[int]] = defaultdict(list)
        for number, task in enumerate(self.tasks):
            for var in task.body.invars:
                self.readers[var].append(number)
        self._once = Traffic.of(self.body.eqns)
        _check_feeds_have_one_task(self.tasks)

    def __call__(self, run: Run, env: Env) -> None:
        eqn, target = self._eqn, self.target
        operands = target.convert_all(lookup(env, eqn.invars), eqn.invars, self.body.invars)
        stop, constants, carry = self.form.split(operands)
        start, stop = 0, int(stop)
        while count := self._available(run, stop - start):
            carry = _Flight(self, run, constants, carry, range(start, start + count)).fly()
            start += count
        env.update(zip(eqn.outvars, carry, strict=True))
        for cell, var in self._written.items():
            run.commit(cell, Stored(env[var], var in target.variation))

    def kernels(self) -> Iterator[Kernel]:
        for plan in self.plans:
            yield from plan.kernels()

    def _available(self, run: Run, wanted: int) -> int:
        """How many micro-batches to send through before the pipeline next empties."""
        if not (wanted and self._once.dequeues and self._once.exact):
            return wanted
        replicas = self.target.layout.replicas
        feed, uses = next(iter(self._once.dequeues.items()))
        ahead = min(wanted, max(1, int(traffic.BUDGET // self._once.nbytes(replicas))))
        each, source = uses * replicas, run.feeds[feed]
        found, _ = source.peek(ahead * each, each)
        if self.form.drain:
            return found // each
        if found < ahead * each and not source.stalled(found):
            source.require(found, needed=wanted * each, consumed=0)
        return wanted


class _Flight:
    """Some micro-batches on their way through the tasks.

    A value is sent to the tasks that read it as soon as it is dispatched, and waits in each one's
    inbox. So it lives on their devices alone, and only until they have run.
    """

    def __init__(
        self,
        pipeline: SpreadPipeline,
        run: Run,
        constants: Sequence[Any],
        carry: Sequence[Any],
        micro_batches: range,
    ) -> None:
        self._pipeline, self._run, self._micro_batches = pipeline, run, micro_batches
        self._index, constant_vars, self._carry_vars = pipeline.form.split(pipeline.body.invars)
        self._inboxes: list[dict[int | None, Env]] = [defaultdict(dict) for _ in pipeline.tasks]
        self._next = [micro_batches.start] * len(pipeline.tasks)
        self._carry = list(carry)
        self._slots: dict[Var, list[int]] = defaultdict(list)
        for slot, var in enumerate(pipeline.body.outvars):
            self._slots[var].append(slot)
        for var, value in zip(constant_vars, constants, strict=True):
            self._send(var, value, None)
        for var, value in zip(self._carry_vars, carry, strict=True):
            self._send(var, value, micro_batches.start)

    def fly(self) -> list[Any]:
        """Follows the table to its end, and returns the last carry."""
        tasks, first = self._pipeline.tasks, self._micro_batches.start
        allowed = {(task.stage, task.backward): first for task in tasks}
        dispatched: deque[Run] = deque()
        try:
            for slots in self._pipeline.form.pipeline.table(len(self._micro_batches)):
                allowed |= {(stage, backward): first + m + 1 for stage, backward, m in slots}
                dispatched.append(tick := dataclasses.replace(self._run, postponed=[]))
                # A task is late only if it reads a variable that a later stage assigns.
                while any([self._try(tick, number, allowed) for number in range(len(tasks))]):  # noqa: C419
                    pass
                if len(dispatched) > _LOOKAHEAD:
                    dispatched.popleft().finish()
        finally:
            for tick in dispatched:
                tick.finish()
        return self._carry

    def _try(self, run: Run, number: int, allowed: dict[tuple[int, bool], int]) -> bool:
        """Dispatches a task's next micro-batch, if the table allows it and its inputs are there."""
        task, micro_batch = self._pipeline.tasks[number], self._next[number]
        if micro_batch >= allowed[task.stage, task.backward]:
            return False
        inbox = self._inboxes[number]
        inputs = {self._index: np.int32(micro_batch), **inbox[None], **inbox[micro_batch]}
        if not all(var in inputs for var in task.body.invars):
            return False
        del inbox[micro_batch]
        self._next[number] += 1
        outvars = task.body.outvars
        outputs = self._pipeline.plans[number](run, lookup(inputs, task.body.invars), outvars)
        for var, value in zip(outvars, outputs, strict=True):
            self._send(var, value, micro_batch)
            for slot in self._slots.get(var, ()):
                carried = self._carry_vars[slot]
                self._carry[slot] = self._pipeline.target.convert(value, var, carried)
                self._send(carried, self._carry[slot], micro_batch + 1)
        # The smallest result tells when the task is done, and holds the least memory until then.
        if outputs:
            run.later(jax.block_until_ready, min(outputs, key=lambda output: output.size))
        return True

    def _send(self, var: Var, value: Any, micro_batch: int | None) -> None:
        """Delivers a value for one micro-batch, or with `None` for all."""
        for number in self._pipeline.readers.get(var, ()):
            self._inboxes[number][micro_batch][var] = self._pipeline.targets[number].put(value, var)


def _check_feeds_have_one_task(tasks: Sequence[Task]) -> None:
    feeds = [port.feed for task in tasks for port in Traffic.of(task.body.eqns).uses]
    if len(feeds) != len(set(feeds)):
        raise errors.UnimplementedError(
            "Two stages of a pipeline read one infeed, so which element each gets would depend on "
            "the schedule. Read it in the first of them and pass the values on, or use two queues."
        )
