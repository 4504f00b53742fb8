"""A whole program that is ready to run, and the cache through which equal traces share it."""

import dataclasses
import functools
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout
from ipu_ops.execution.direct import DirectCall
from ipu_ops.execution.loading import Use, load
from ipu_ops.execution.plan import Plan
from ipu_ops.execution.run import STATE_LOCK, Holder, Run, Stored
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
        is_sparse: Whether some gradients have only a few rows, and so update only those.
    """

    body: Body
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    sharded: Mapping[int, str] = dataclasses.field(default_factory=dict)
    is_sparse: bool = False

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
        written = frozenset(graph.writes)
        write = Use.UPDATE_ROWS if graph.is_sparse else Use.WRITE
        self._uses = [write if cell in written else Use.READ for cell in graph.reads]
        self._spans_hosts = layout.spans_hosts
        self._forms = list(map(Target.form, self._targets, cells))
        self._plan = Plan(graph.body, target, written, cell_vars, placed=() if shards else cells)
        outputs = [(i, target.distribution(var)) for i, var in enumerate(graph.body.outvars)]
        self._results = outputs[len(graph.writes) :]
        self._commits = [  # The kernels store the other cells themselves.
            (cell, i, distribution)
            for cell, (i, distribution) in zip(graph.writes, outputs, strict=False)
            if self._plan.stored.get(cell) is not graph.body.outvars[i]
        ]

    def compile(self) -> list[jax.stages.Compiled]:
        return [kernel.executable for kernel in self._plan.kernels]

    def load(self, run: Run, cells: Mapping[int, Stored]) -> None:
        """Puts some variables on the devices, given by their positions among those it reads."""
        for i, stored in cells.items():
            if stored.distribution is self._target.distribution(self._graph.body.invars[i]):
                self._load(run, i, stored)

    def __call__(self, run: Run, cells: Sequence[Stored], args: Sequence[Any]) -> list[Stored]:
        """Runs the program on its variables' values, stores new ones and returns the results."""
        if self._spans_hosts:
            self.compile()
            hosts.barrier()  # A kernel's first collective waits only 30 seconds for the others.
            run = run.in_step(self._target.layout.replicas)
        inputs = [
            stored.array if stored.form == self._forms[i] else self._load(run, i, stored)
            for i, stored in enumerate(cells)
        ]
        values = self._plan(run, [*inputs, *args])
        if self._commits:
            with STATE_LOCK:
                for cell, i, distribution in self._commits:
                    run.cells[cell].stored = Stored(values[i], distribution)
        return [Stored(values[i], distribution) for i, distribution in self._results]

    def bind(self, cells: Sequence[Holder], constants: Sequence[Any]) -> DirectCall | None:
        """Returns a direct call on a program's cells and constants, if the plan allows one."""
        kernel, target = self._plan.sole_kernel, self._target
        if not (kernel and kernel.is_plain) or self._commits or target.shards or self._spans_hosts:
            return None
        body, reads = self._graph.body, self._graph.reads
        results = body.outvars[len(self._graph.writes) :]
        read = dict(zip(body.invars, reads, strict=False))
        return DirectCall(
            kernel, target, cells, read, body.invars[len(reads) :], constants, results
        )

    def _load(self, run: Run, i: int, stored: Stored) -> Any:
        cell, var = self._graph.reads[i], self._graph.body.invars[i]
        return load(run, cell, stored, var, self._targets[i], use=self._uses[i])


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
