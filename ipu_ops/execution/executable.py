"""A whole program that is ready to run, and the cache through which equal traces share it."""

import dataclasses
import functools
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout
from ipu_ops.execution.loading import load
from ipu_ops.execution.plan import Plan
from ipu_ops.execution.run import STATE_LOCK, Distribution, Run, Stored
from ipu_ops.execution.target import Target
from ipu_ops.lowering.bodies import Body, nbytes
from ipu_ops.lowering.fingerprint import fingerprint
from ipu_ops.lowering.placement import ShardPlacement, pipeline_shards, tagged_shards
from ipu_ops.lowering.sharded import ShardedValues
from ipu_ops.lowering.variation import Variation

_logger = logging.getLogger("ipu_ops")

_WORTH_A_WARNING = 2**20  # The bytes of a cell that was meant to be sharded and is not.
_INDIVISIBLE = (
    "The %s is not sharded, because %d devices cannot divide any axis of its shape %s. Round one "
    "axis up to a multiple of %d."
)
_PER_REPLICA = (
    "The %s is not sharded, because each replica has its own value. Put the CrossReplicaOptimizer "
    "outside the gradient accumulation, or directly inside it."
)


@dataclasses.dataclass(frozen=True, eq=False)
class ProgramGraph:
    """A traced program: a jaxpr from (*cells read, *arguments) to (*cells written, *results).

    A cell holds a variable or other state. Cells and feeds appear only as indices, so two traces of
    one computation compare equal.

    Attributes:
        sharded: The cells to divide among the replicas' devices, each with a label for messages.
    """

    body: Body
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    sharded: Mapping[int, str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _key(self) -> Hashable:
        return fingerprint(self.body), self.reads, self.writes, frozenset(self.sharded)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProgramGraph) and self._key == other._key

    def infer_variation(
        self, replicas: int, varying: frozenset[int]
    ) -> tuple[Variation, frozenset[int]]:
        """Returns the jaxpr variables and the cells that may differ between replicas.

        `varying` has the cells that differ now. A cell that would come to differ in a later run is
        included too, or that run would see new types and compile again.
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
    """A traced program, split into compiled parts for one placement of replicas on devices.

    Args:
        varying: The indices of the cells (variables) that have a separate value for each replica.
        pool: The JAX devices over which the shards (IPUs) of a replica may be distributed.
        runs_once: Whether compile time matters more than run time, as for initial values.
    """

    is_logged = False

    def __init__(
        self,
        graph: ProgramGraph,
        layout: Layout,
        varying: frozenset[int],
        pool: Sequence[jax.Device],
        runs_once: bool = False,
    ) -> None:
        self._graph = graph
        variation, _ = graph.infer_variation(layout.replicas, varying)
        cell_vars = dict(zip(graph.reads, graph.body.invars, strict=False))
        shards = _spread(graph.body, layout.replicas, pool)
        layout = shards[min(shards)] if shards else layout
        cells = {var: cell for cell, var in cell_vars.items()}
        sharded = ShardedValues(graph.body, cells, graph.sharded, variation, len(layout.devices))
        placement = ShardPlacement(graph.body) if shards else None
        self._target = target = Target(layout, variation, sharded, shards, placement, runs_once)
        # Where each cell is read.
        self._targets = [target.on(placement.home(var)) if placement else target for var in cells]
        _warn_of_whole_cells(graph, target)
        self._written = frozenset(graph.writes)
        self._plan = Plan(graph.body, self._target, self._written, owned=cell_vars)
        self._shardings = [
            None if var in variation else target.sharding(var)
            for var, target in zip(cell_vars.values(), self._targets, strict=True)
        ]
        self._distributions = list(map(self._target.distribution, graph.body.outvars))

    def compile(self) -> list[jax.stages.Compiled]:
        return [kernel.executable for kernel in self._plan.kernels]

    def load(self, run: Run, cells: Mapping[int, Stored]) -> None:
        """Puts some variables on the devices, given by their positions among those it reads."""
        for i, stored in cells.items():
            cell, var = self._graph.reads[i], self._graph.body.invars[i]
            if stored.distribution is self._target.distribution(var):
                load(run, cell, stored, var, self._targets[i], cell in self._written)

    def __call__(self, run: Run, cells: Sequence[Stored], args: Sequence[Any]) -> list[Stored]:
        """Runs the program on its variables' values, stores new ones and returns the results."""
        graph, target = self._graph, self._target
        if target.layout.spans_hosts:
            self.compile()
            hosts.barrier()  # A kernel's first collective waits only 30 seconds for the others.
            run = run.in_step(target.layout.replicas)
        reads, invars = graph.reads, graph.body.invars
        inputs = [
            # Most often a cell is the same in all replicas, and is already on the right devices.
            stored.array
            if stored.distribution is Distribution.REPLICATED
            and getattr(stored.array, "sharding", 0) is self._shardings[i]
            else load(run, reads[i], stored, invars[i], self._targets[i], reads[i] in self._written)
            for i, stored in enumerate(cells)
        ]
        values = self._plan(run, [*inputs, *args])
        results = list(map(Stored, values, self._distributions))
        with STATE_LOCK:
            for cell, stored in zip(graph.writes, results, strict=False):
                run.commit(cell, stored)
        return results[len(graph.writes) :]


def _spread(body: Body, replicas: int, pool: Sequence[jax.Device]) -> dict[int, Layout]:
    """Returns devices for each shard of the body or, if they are too few, for its pipelines'."""
    if len(pool) < 2:
        return {}
    stages = pipeline_shards(body)
    shards = sorted({*stages, *tagged_shards(body)})
    return Layout.spread(replicas, shards, pool) or Layout.spread(replicas, stages, pool)


def _warn_of_whole_cells(graph: ProgramGraph, target: Target) -> None:
    """Names each large cell that could be sharded if the user changed the program."""
    devices, inputs = len(target.layout.devices), graph.body.invars[: len(graph.reads)]
    shared_shapes = {var.aval.shape for var in inputs if var not in target.variation}
    for cell, var in zip(graph.reads, inputs, strict=True):
        if devices == 1 or cell not in graph.sharded or nbytes([var]) < _WORTH_A_WARNING:
            continue
        label, shape = graph.sharded[cell], var.aval.shape
        if var not in target.variation and target.sharded.axis(var) is None:
            _logger.warning(_INDIVISIBLE, label, devices, shape, devices)
        elif var in target.variation and shape in shared_shapes:  # It is a weight's accumulator.
            _logger.warning(_PER_REPLICA, label)


def executable_for(
    graph: ProgramGraph,
    layout: Layout,
    varying: frozenset[int],
    pool: Sequence[jax.Device] = (),
    *,
    name: str = "",
    runs_once: bool = False,
) -> Executable:
    """Returns the executable for a graph. Equal graphs share one, so they compile only once.

    If a `name` is given, the first request for each executable logs "Compiling <name>".
    """
    _, varying = graph.infer_variation(layout.replicas, varying)
    executable = _cached_executable(graph, layout, varying, pool, runs_once)
    if name and not executable.is_logged:
        replicas = f" for {layout.replicas} replicas" if layout.replicas > 1 else ""
        _logger.info("Compiling %s%s.", name, replicas)
        executable.is_logged = True
    return executable


_cached_executable = functools.lru_cache(maxsize=256)(Executable)
