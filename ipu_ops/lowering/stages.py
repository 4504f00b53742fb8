"""Cuts the body of a pipeline's loop into a forward and a backward task for each stage function.

Tasks are numbered in the order in which one micro-batch meets them. With P functions, function p
has task p and, in training, task `2 * (P - 1) - p`. The last function has a single task for both
directions, since every schedule runs them back to back.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ipu_ops.lowering.bodies import Body, free_variables, variables
from ipu_ops.lowering.primitives import LoopForm, is_checkpoint
from ipu_ops.lowering.schedule import Recompute
from ipu_ops.lowering.tags import Tag


@dataclasses.dataclass(frozen=True)
class Task:
    """The forward or backward pass of one pipeline stage function on one micro-batch.

    Each input of `body` is an input of the pipeline's loop, or an output of an earlier task.
    """

    stage: int
    backward: bool
    shard: int
    body: Body


def split_stages(body: Body, form: LoopForm) -> list[Task]:
    """Splits a pipeline loop's body into its non-empty tasks, in execution order."""
    return _Splitter(body, form).tasks()


class _Splitter:
    def __init__(self, body: Body, form: LoopForm) -> None:
        assert form.pipeline is not None
        self._body, self._form = body, form.pipeline
        self._last = len(form.pipeline.parts) - 1
        self._producer = {var: eqn for eqn in body.eqns for var in eqn.outvars}
        self._part = {id(eqn): Tag.PART.of(eqn) for eqn in body.eqns}
        _, constants, carry = form.split(body.invars)
        self._invariant = self._computed_from(constants)
        # Equations with no task are computed again by each task that needs them.
        self._task: dict[int, int] = {}
        self._place_early(floating=self._counters(carry, constants))
        self._place_late()

    def tasks(self) -> list[Task]:
        numbers = range(2 * self._last + 1 if self._form.training else self._last + 1)
        results = set(variables(self._body.outvars))
        eqns = [self._equations(number, results) for number in numbers]
        inputs = list(map(free_variables, eqns))
        wanted = results.union(*inputs)
        tasks = []
        for number in numbers:
            own = (eqn for eqn in eqns[number] if self._task.get(id(eqn), 0) == number)
            outputs = [var for eqn in own for var in eqn.outvars if var in wanted]
            stage, shard = self._form.parts[min(number, self._mirror(number))]
            if eqns[number]:
                body = Body(inputs[number], eqns[number], outputs)
                tasks.append(Task(stage, number > self._last, shard, body))
        return tasks

    def _mirror(self, number: int) -> int:
        return 2 * self._last - number

    def _computed_from(self, sources: Iterable[Var]) -> set[int]:
        """Returns the ids of the equations that have no effect and depend only on `sources`."""
        known, found = set(sources), set()
        for eqn in self._body.eqns:
            if not eqn.effects and known.issuperset(variables(eqn.invars)):
                known.update(eqn.outvars)
                found.add(id(eqn))
        return found

    def _counters(self, carry: Sequence[Var], constants: Sequence[Var]) -> set[int]:
        """Returns the ids of the equations that advance a counter, such as the global step.

        These belong to no task, and each task that needs them recomputes them. Otherwise the first
        stage could not start a micro-batch until the last stage had finished the previous one.
        """
        found, fixed = set[int](), set(constants)
        for before, after in zip(carry, self._body.outvars, strict=True):
            if not after.aval.shape and jnp.issubdtype(after.aval.dtype, jnp.integer):
                update = self._body.slice([after]).eqns
                is_independent = set(free_variables(update)) - fixed <= {before}
                if is_independent and not any(eqn.effects for eqn in update):
                    found.update(map(id, update))
        return found

    def _place_early(self, floating: set[int]) -> None:
        """Puts each equation, except the `floating` ones, in a task where its inputs are ready.

        An equation goes in the earliest such task of its stage or, failing that, of any stage.
        """
        for eqn in self._body.eqns:
            sources = (self._producer.get(var) for var in variables(eqn.invars))
            after = [self._task[id(source)] for source in sources if id(source) in self._task]
            earliest, part = max(after, default=0), self._part[id(eqn)]
            if id(eqn) in floating or (part is None and not after and not eqn.effects):
                continue
            own = [] if part is None else [part, self._mirror(part)][: 1 + self._form.training]
            self._task[id(eqn)] = next((task for task in own if task >= earliest), earliest)

    def _place_late(self) -> None:
        """Moves forward equations to the backward task if only needed there, to save memory."""
        needed_by = dict.fromkeys(variables(self._body.outvars), 0)
        for eqn in reversed(self._body.eqns):
            if (task := self._task.get(id(eqn))) is None:
                continue
            deadline = min((needed_by[var] for var in eqn.outvars if var in needed_by), default=0)
            if task == self._part[id(eqn)] and deadline >= self._mirror(task) and not eqn.effects:
                task = self._task[id(eqn)] = self._mirror(task) if self._form.training else task
            for var in variables(eqn.invars):
                needed_by[var] = min(task, needed_by.get(var, task))

    def _equations(self, number: int, results: set[Var]) -> list[JaxprEqn]:
        """Returns a task's equations, including those that it recomputes instead of receiving."""

        def is_repeated(eqn: JaxprEqn) -> bool:
            if (task := self._task.get(id(eqn))) is None:
                return True
            if number <= self._last or task != self._mirror(number) or eqn.effects:
                return False
            if id(eqn) in self._invariant or self._form.recompute is Recompute.FROM_INPUTS:
                return True
            return self._form.recompute is Recompute.FROM_CHECKPOINTS and not is_checkpoint(eqn)

        needed = {var for var in results if id(self._producer.get(var)) not in self._task}
        needed = needed if number == 0 else set()
        chosen = []
        for eqn in reversed(self._body.eqns):
            is_own = self._task.get(id(eqn)) == number
            if is_own or (not needed.isdisjoint(eqn.outvars) and is_repeated(eqn)):
                chosen.append(eqn)
                needed.update(variables(eqn.invars))
        return chosen[::-1]
