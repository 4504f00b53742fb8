"""Works out once where each value of a pipeline goes: to which tasks, and to which devices."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from ipu_ops.execution.target import Target
from ipu_ops.lowering.bodies import Atom, Body, variables
from ipu_ops.lowering.primitives import LoopForm
from ipu_ops.lowering.stages import Task


class Route(NamedTuple):
    """Leads a value to one input of a task.

    Attributes:
        delay: 1 if the task takes the value with the next micro-batch, and otherwise 0.
        move: Puts the value on the task's devices. It is `None` if the value is sure to be there.
    """

    task: int
    position: int
    delay: int
    move: Callable[[Any], Any] | None


class Router:
    """Finds the routes between the tasks into which the `body` of a pipeline's loop was split.

    Attributes:
        targets: The devices of each task.
    """

    def __init__(self, body: Body, form: LoopForm, tasks: Sequence[Task], target: Target) -> None:
        self._body, self._carried, self.tasks = body, form.split(body.invars)[2], tasks
        self.targets = [target.on(task.shard, whole=True) for task in tasks]
        self._readers: dict[Atom, list[tuple[int, int]]] = defaultdict(list)
        for number, task in enumerate(tasks):
            for position, var in enumerate(task.body.invars):
                self._readers[var].append((number, position))
        self._slots: dict[Atom, list[int]] = defaultdict(list)
        for slot, result in enumerate(body.outvars):
            for var in variables([result]):
                self._slots[var].append(slot)

    def entries(self) -> list[list[Route]]:
        """Returns the routes of each input of the loop's body."""
        return [self._routes(var, var, home=None) for var in self._body.invars]

    def exits(self, task: int) -> list[tuple[list[Route], list[int]]]:
        """Returns the routes of each of a task's outputs, and its places in the loop's carry."""
        exits, home = [], self.targets[task]
        for var in self.tasks[task].body.outvars:
            routes = self._routes(var, var, home=home)
            for slot in self._slots[var]:
                routes += self._routes(var, self._carried[slot], home=home, delay=1)
            exits.append((routes, self._slots[var]))
        return exits

    def private(self, task: int) -> dict[Any, Any]:
        """Maps the old to the new value of each gradient sum, or other carry, of one task alone."""
        found, target = {}, self.targets[task]
        for new in self.tasks[task].body.outvars:
            if len(self._slots[new]) == 1 and not self._readers[new]:
                old = self._carried[self._slots[new][0]]
                is_private = [reader for reader, _ in self._readers[old]] == [task]
                if is_private and not self._slots[old] and target.axis(old) == target.axis(new):
                    found[old] = new
        return found

    def _routes(self, var: Atom, to: Atom, *, home: Target | None, delay: int = 0) -> list[Route]:
        """Returns the routes from `var`, which is on `home` if known, to the readers of `to`."""
        return [
            Route(task, position, delay, _mover(var, to, home, self.targets[task]))
            for task, position in self._readers[to]
        ]


def _mover(var: Atom, to: Atom, home: Target | None, place: Target) -> Callable[[Any], Any] | None:
    if place.axis(var) != place.axis(to):
        return lambda value: place.put(place.convert(value, var, to), to)
    if home is not None and home.sharding(var) == place.sharding(to):
        return None
    if home is not None and len(place.layout.devices) == 1:  # JAX takes longer over a sharding.
        return functools.partial(jax.device_put, device=place.layout.devices[0])
    return functools.partial(place.put, atom=to)
