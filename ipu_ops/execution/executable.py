"""A whole program, ready to run, and the cache that lets equal traces share one."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from ipu_ops.devices.layout import Layout
from ipu_ops.execution.kernel import Target
from ipu_ops.execution.plan import Plan
from ipu_ops.execution.run import STATE_LOCK, Run, Stored
from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.fingerprint import fingerprint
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
    """A graph on a layout. `varying` are the cells that it reads with a copy for each replica."""

    def __init__(self, graph: Graph, layout: Layout, varying: frozenset[int]) -> None:
        self._graph = graph
        variation, self._varying = graph.settle(layout.replicas, varying)
        self._target = Target(layout, variation)
        holders = dict(zip(graph.reads, graph.body.invars, strict=False))
        self.plan = Plan(graph.body, self._target, graph.writes, owned=holders)

    def __call__(self, run: Run, cells: Sequence[Stored], args: Sequence[Any]) -> list[Stored]:
        """Runs the graph on the cells that it reads, stores those it writes, and gives the rest."""
        graph, target = self._graph, self._target
        inputs = [*map(self._load, graph.reads, cells), *args]
        outvars = graph.body.outvars
        values = self.plan(run, inputs, outvars)
        results = list(map(Stored, values, target.variation.flags(outvars)))
        with STATE_LOCK:
            for cell, stored in zip(graph.writes, results, strict=False):
                run.commit(cell, stored)
        return results[len(graph.writes) :]

    def _load(self, cell: int, stored: Stored) -> Any:
        if cell not in self._varying:
            return stored.first
        if stored.copies == self._target.layout.replicas:
            return stored.array
        return self._target.spread(stored.first)


def executable_for(graph: Graph, layout: Layout, varying: frozenset[int]) -> Executable:
    """Returns the executable of an equal graph if there is one, so that nothing is compiled."""
    return _shared(graph, layout, graph.settle(layout.replicas, varying)[1])


_shared = functools.lru_cache(maxsize=256)(Executable)
