"""Runs a pipeline whose stages are on different devices.

The forward or backward pass of one stage is a task, and each task is its own XLA program. The host
dispatches the tasks in the order of the schedule, without waiting for their results.
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from ipu_ops import errors
from ipu_ops.execution import traffic
from ipu_ops.execution.run import Run, Stored
from ipu_ops.execution.steps import BodySlice
from ipu_ops.execution.target import Target
from ipu_ops.execution.traffic import Traffic
from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.interpreter import Env, lookup
from ipu_ops.lowering.stages import split_stages

# How many ticks the host may dispatch ahead. It bounds the memory that waiting tasks hold.
_LOOKAHEAD = 2


class MultiDevicePipeline:
    """Runs a pipeline's loop from Python. `make_plan` builds the `Plan` that runs one task."""

    def __init__(
        self, part: BodySlice, target: Target, *, make_plan: Callable[[Body, Target], Any]
    ) -> None:
        (self._eqn,) = part.eqns
        self.inputs, self.outputs = self._eqn.invars, self._eqn.outvars
        self._written, self.target = part.written, target
        self.body, self.form = self._eqn.params["body"], self._eqn.params["form"]
        self.tasks = split_stages(self.body, self.form)
        self.targets = [target.on(task.shard, whole=True) for task in self.tasks]
        self.plans = list(map(make_plan, (task.body for task in self.tasks), self.targets))
        self.kernels = [kernel for plan in self.plans for kernel in plan.kernels]
        self.readers: dict[Var, list[int]] = defaultdict(list)
        for number, task in enumerate(self.tasks):
            for var in task.body.invars:
                self.readers[var].append(number)
        self._per_iteration = Traffic.of(self.body.eqns)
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
        start, stop = 0, int(stop)
        while count := self._next_count(run, stop - start):
            micro_batches = range(start, start + count)
            carry = _Dispatcher(self, run, constants, carry, micro_batches).run_schedule()
            start += count
        results = dict(zip(self.outputs, carry, strict=True))
        for cell, var in self._written.items():
            run.cells[cell].stored = Stored(results[var], self.target.distribution(var))
        return carry

    def _next_count(self, run: Run, wanted: int) -> int:
        if not (wanted and self._per_iteration.dequeues and self._per_iteration.exact):
            return wanted
        replicas = self.target.layout.replicas
        feed, uses = next(iter(self._per_iteration.dequeues.items()))
        ahead = min(wanted, max(1, int(traffic.BUDGET // self._per_iteration.nbytes(replicas))))
        per_iteration, source = uses * replicas, run.feeds[feed]
        found, _ = source.peek(ahead * per_iteration, per_iteration)
        if self.form.drain:
            return found // per_iteration
        if found < ahead * per_iteration and not source.stalled(found):
            source.require(found, needed=wanted * per_iteration, consumed=0)
        return wanted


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
        self._index, constant_vars, self._carry_vars = pipeline.form.split(pipeline.body.invars)
        self._inboxes: list[dict[int | None, Env]] = [defaultdict(dict) for _ in pipeline.tasks]
        self._next_micro_batch = [micro_batches.start] * len(pipeline.tasks)
        self._carry = list(carry)
        self._slots: dict[Var, list[int]] = defaultdict(list)
        for slot, var in enumerate(pipeline.body.outvars):
            self._slots[var].append(slot)
        for var, value in zip(constant_vars, constants, strict=True):
            self._send(var, value, None)
        for var, value in zip(self._carry_vars, carry, strict=True):
            self._send(var, value, micro_batches.start)

    def run_schedule(self) -> list[Any]:
        """Dispatches all the tasks in the schedule's order, and returns the loop's final carry."""
        tasks, first = self._pipeline.tasks, self._micro_batches.start
        allowed = {(task.stage, task.backward): first for task in tasks}
        dispatched: deque[Run] = deque()
        try:
            for slots in self._pipeline.form.pipeline.table(len(self._micro_batches)):
                allowed |= {(stage, backward): first + m + 1 for stage, backward, m in slots}
                dispatched.append(tick := dataclasses.replace(self._run, postponed=[]))
                # A task is late only if it reads a variable that a later stage assigns.
                while sum(self._try_dispatch(tick, task, allowed) for task in range(len(tasks))):
                    pass
                if len(dispatched) > _LOOKAHEAD:
                    dispatched.popleft().finish()
        finally:
            for tick in dispatched:
                tick.finish()
        return self._carry

    def _try_dispatch(self, run: Run, number: int, allowed: dict[tuple[int, bool], int]) -> bool:
        task, micro_batch = self._pipeline.tasks[number], self._next_micro_batch[number]
        if micro_batch >= allowed[task.stage, task.backward]:
            return False
        inbox = self._inboxes[number]
        inputs = {self._index: np.int32(micro_batch), **inbox[None], **inbox[micro_batch]}
        if not all(var in inputs for var in task.body.invars):
            return False
        del inbox[micro_batch]
        self._next_micro_batch[number] += 1
        outvars = task.body.outvars
        outputs = self._pipeline.plans[number](run, lookup(inputs, task.body.invars), outvars)
        for var, value in zip(outvars, outputs, strict=True):
            self._send(var, value, micro_batch)
            for slot in self._slots.get(var, ()):
                carried = self._carry_vars[slot]
                self._carry[slot] = self._pipeline.target.convert(value, var, carried)
                self._send(carried, self._carry[slot], micro_batch + 1)
        # Waiting on the smallest output keeps the least memory alive.
        if outputs:
            run.later(jax.block_until_ready, min(outputs, key=lambda output: output.size))
        return True

    def _send(self, var: Var, value: Any, micro_batch: int | None) -> None:
        """Sends a value to the tasks that read it. A `micro_batch` of `None` means every one."""
        for number in self._pipeline.readers.get(var, ()):
            self._inboxes[number][micro_batch][var] = self._pipeline.targets[number].put(value, var)
