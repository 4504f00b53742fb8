"""A whole program, ready to run, and the cache that lets equal traces share one."""

import dataclasses
import functools
import logging
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout
from ipu_ops.execution.plan import Plan
from ipu_ops.execution.run import STATE_LOCK, Run, Stored
from ipu_ops.execution.target import Target
from ipu_ops.lowering.bodies import Atom, Body
from ipu_ops.lowering.fingerprint import fingerprint
from ipu_ops.lowering.placement import ShardPlacement, pipeline_shards
from ipu_ops.lowering.variation import Variation

_logger = logging.getLogger("ipu_ops")


@dataclasses.dataclass(frozen=True, eq=False)
class ProgramGraph:
    """A body from (*cells read, *arguments) to (*cells written, *results).

    It names cells and feeds only by index, and equals any other trace of the same computation.
    """

    body: Body
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()

    @functools.cached_property
    def _key(self) -> Hashable:
        return fingerprint(self.body), self.reads, self.writes

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProgramGraph) and self._key == other._key

    def settle(self, replicas: int, varying: frozenset[int]) -> tuple[Variation, frozenset[int]]:
        """Widens the cells that differ between replicas to those that will after any run.

        Without this, a program's second run would meet new types and compile again.
        """
        variation = Variation(replicas)
        arguments = [False] * (len(self.body.invars) - len(self.reads))
        while True:
            flags = variation.visit(self.body, [cell in varying for cell in self.reads] + arguments)
            written = {cell for cell, flag in zip(self.writes, flags, strict=False) if flag}
            widened = varying | written.intersection(self.reads)
            if widened == varying:
                return variation, varying
            varying = widened


class Executable:
    """A graph on a layout.

    Args:
        varying: The cells that it reads with a copy for each replica.
        pool: The JAX devices over which a pipeline may be spread.
        runs_once: Whether compiling it quickly matters more than running it quickly.
    """

    is_announced = False

    def __init__(
        self,
        graph: ProgramGraph,
        layout: Layout,
        varying: frozenset[int],
        pool: Sequence[jax.Device],
        runs_once: bool = False,
    ) -> None:
        self._graph = graph
        variation, _ = graph.settle(layout.replicas, varying)
        self._target = Target(layout, variation, runs_once=runs_once)
        self._homes = [self._target] * len(graph.reads)
        holders = dict(zip(graph.reads, graph.body.invars, strict=False))
        if shards := Layout.spread(layout.replicas, pipeline_shards(graph.body), pool):
            placement = ShardPlacement(graph.body)
            self._target = Target(shards[min(shards)], variation, shards, placement)
            self._homes = [self._target.on(placement.home(var)) for var in holders.values()]
        self._written = frozenset(graph.writes)
        self.plan = Plan(graph.body, self._target, self._written, owned=holders)
        self._places = [
            None if var in variation else home.layout.sharding(None)
            for var, home in zip(holders.values(), self._homes, strict=True)
        ]
        self._result_varies = variation.flags(graph.body.outvars)

    def compile(self) -> list[jax.stages.Compiled]:
        return [kernel.executable for kernel in self.plan.kernels()]

    def __call__(self, run: Run, cells: Sequence[Stored], args: Sequence[Any]) -> list[Stored]:
        """Runs the graph on the cells that it reads, stores those it writes, and gives the rest."""
        graph, target = self._graph, self._target
        if target.layout.spans_hosts:
            self.compile()
            hosts.meet()  # A kernel's first collective waits only 30 seconds for the others.
            run = run.in_step()
        reads, invars = graph.reads, graph.body.invars
        inputs = [
            # Most often a cell is uniform, and still where the last run left it.
            stored.array
            if not stored.per_replica and getattr(stored.array, "sharding", 0) is self._places[i]
            else _load(run, reads[i], stored, invars[i], self._homes[i], reads[i] in self._written)
            for i, stored in enumerate(cells)
        ]
        values = self.plan(run, [*inputs, *args])
        results = list(map(Stored, values, self._result_varies))
        with STATE_LOCK:
            for cell, stored in zip(graph.writes, results, strict=False):
                run.commit(cell, stored)
        return results[len(graph.writes) :]


def _load(run: Run, cell: int, stored: Stored, var: Atom, home: Target, is_written: bool) -> Any:
    """Brings a cell's value to the devices that use it. If its form suits them, it stays there."""
    axis = home.axis(var)
    if stored.copies != (None if axis is None else home.layout.replicas):
        value = stored.merged if axis is None else home.spread(stored.merged)
    else:
        value = stored.array
    is_same_form = value is stored.array
    if isinstance(value, jax.Array):
        value = home.put(value, var)
    elif is_written and not var.aval.shape:  # A counter is quickest sent with the kernel's call.
        return home.put(np.array(value), var)
    else:  # The device may adopt the memory that it is given, and later write to it.
        value = hosts.put(np.array(value), home.layout.sharding(axis))
    if is_same_form and value is not stored.array and run.is_alone():
        # What is written may be donated, and so no longer stands for its origin.
        run.commit(cell, Stored(value, stored.per_replica, None if is_written else stored.origin))
    return value


def executable_for(
    graph: ProgramGraph,
    layout: Layout,
    varying: frozenset[int],
    pool: Sequence[jax.Device] = (),
    *,
    name: str = "",
    runs_once: bool = False,
) -> Executable:
    """Returns the executable of an equal graph if there is one, so that nothing is compiled.

    A new one that has a `name`, as a user's program does, is announced in the log.
    """
    executable = _shared(graph, layout, graph.settle(layout.replicas, varying)[1], pool, runs_once)
    if name and not executable.is_announced:
        replicas = f" for {layout.replicas} replicas" if layout.replicas > 1 else ""
        _logger.info("Compiling %s%s.", name, replicas)
        executable.is_announced = True
    return executable


_shared = functools.lru_cache(maxsize=256)(Executable)
