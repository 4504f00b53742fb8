"""A whole program, ready to run, and the cache that lets equal traces share one."""

import dataclasses
import functools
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
from ipu_ops.lowering.placement import Placement, pipeline_shards
from ipu_ops.lowering.variation import Variation


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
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
        return isinstance(other, Graph) and self._key == other._key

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
    """

    def __init__(
        self, graph: Graph, layout: Layout, varying: frozenset[int], pool: Sequence[jax.Device]
    ) -> None:
        self._graph = graph
        variation, _ = graph.settle(layout.replicas, varying)
        self._target = Target(layout, variation)
        self._homes = [self._target] * len(graph.reads)
        holders = dict(zip(graph.reads, graph.body.invars, strict=False))
        if shards := Layout.spread(layout.replicas, pipeline_shards(graph.body), pool):
            placement = Placement(graph.body)
            self._target = Target(shards[min(shards)], variation, shards, placement)
            self._homes = [self._target.on(placement.home(var)) for var in holders.values()]
        self.plan = Plan(graph.body, self._target, graph.writes, owned=holders)

    def compile(self) -> list[jax.stages.Compiled]:
        return [kernel.executable for kernel in self.plan.kernels()]

    def __call__(self, run: Run, cells: Sequence[Stored], args: Sequence[Any]) -> list[Stored]:
        """Runs the graph on the cells that it reads, stores those it writes, and gives the rest."""
        graph, target = self._graph, self._target
        if target.layout.spans_hosts:
            self.compile()
            hosts.meet()  # A kernel's first collective waits only 30 seconds for the others.
            run = run.in_step()
        load = functools.partial(_load, run)
        inputs = [*map(load, graph.reads, cells, graph.body.invars, self._homes), *args]
        outvars = graph.body.outvars
        values = self.plan(run, inputs, outvars)
        results = list(map(Stored, values, target.variation.flags(outvars)))
        with STATE_LOCK:
            for cell, stored in zip(graph.writes, results, strict=False):
                run.commit(cell, stored)
        return results[len(graph.writes) :]


def _load(run: Run, cell: int, stored: Stored, var: Atom, home: Target) -> Any:
    """Brings a cell's value to the devices that use it. If its form suits them, it stays there."""
    axis = home.axis(var)
    if stored.copies != (None if axis is None else home.layout.replicas):
        value = stored.first if axis is None else home.spread(stored.first)
    else:
        value = stored.array
    is_same_form = value is stored.array
    if isinstance(value, jax.Array):
        value = home.put(value, var)
    else:  # The device may adopt the memory that it is given, and later write to it.
        value = hosts.put(np.array(value), home.layout.sharding(axis))
    if is_same_form and value is not stored.array and run.is_alone():
        run.commit(cell, stored._replace(array=value))
    return value


def executable_for(
    graph: Graph, layout: Layout, varying: frozenset[int], pool: Sequence[jax.Device] = ()
) -> Executable:
    """Returns the executable of an equal graph if there is one, so that nothing is compiled."""
    return _shared(graph, layout, graph.settle(layout.replicas, varying)[1], pool)


_shared = functools.lru_cache(maxsize=256)(Executable)
