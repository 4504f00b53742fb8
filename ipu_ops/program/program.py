"""A traced function that can be run many times."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax

from ipu_ops import errors
from ipu_ops.callables import name_of
from ipu_ops.devices import active_config, hosts, ipu_count, jax_devices
from ipu_ops.devices.layout import Layout, count_replicas
from ipu_ops.devices.system import is_watched
from ipu_ops.execution.executable import Executable, ProgramGraph, executable_for
from ipu_ops.execution.run import STATE_LOCK, Run, Stored
from ipu_ops.execution.stopwatch import Part, finished, timed
from ipu_ops.export.portable import Closure
from ipu_ops.export.programs import save_program
from ipu_ops.lowering.bodies import contains, refs
from ipu_ops.lowering.fingerprint import contents
from ipu_ops.lowering.placement import ShardPlacement
from ipu_ops.lowering.primitives import COLLECTIVES, dequeue_p
from ipu_ops.lowering.widths import is_wide
from ipu_ops.precision import x64_if
from ipu_ops.profiling.estimate import Estimate, Subject
from ipu_ops.profiling.machine import Machine
from ipu_ops.profiling.report import Report, make_report
from ipu_ops.profiling.watching import Watch
from ipu_ops.state.names import naming
from ipu_ops.state.store import VariableStore, current_store
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.bodies import trace_body
from ipu_ops.tracing.cells import Cell
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.tracing.frames import Frame, Tracing, on_host
from ipu_ops.tracing.running import using
from ipu_ops.tracing.source_threads import is_prefetching

T = TypeVar("T")


class Program(Generic[T]):
    """Traces a function now, for the current store and device, and compiles it when first run.

    Args:
        fn: Takes arrays of the given types, and returns (arrays, anything).
        owner: To whom the unnamed layers that it makes belong.
        tracing: Sets how it is traced, and afterwards tells what the trace found.
        name: Its module name in the event trace. By default, that of the owner's function.

    Attributes:
        extra: What `fn` returned beside its arrays.
        replicas: How many replicas the device holds. A lone program runs only one of them.
        has_own_device: Whether a front end, and not the configuration, limits its memory.
    """

    has_own_device = False

    def __init__(
        self,
        fn: Callable[..., tuple[Sequence[Any], T]],
        types: Sequence[Any],
        *,
        owner: Hashable,
        tracing: Tracing | None = None,
        name: str = "",
    ) -> None:
        self.name = name or name_of(owner)
        self.tracing = tracing = tracing or Tracing()
        ipus = ipu_count(current_ordinal())
        with on_host(), timed(Part.COMPILE), naming(owner) as namespace:
            traced = trace_body(fn, types, Frame(tracing, parent=None))
        self.extra = traced.extra
        self.replicas = tracing.replicas or count_replicas(ipus=ipus, shards=tracing.shards)
        self._pool = jax_devices()
        self.layout = Layout.fit(1 if tracing.single_replica else self.replicas, self._pool)
        _check_windows(traced.windows)
        _check_groups(tracing.groups, self.layout.replicas)
        check_captures(list(traced.captures.values()))
        if refs(traced.captures):
            raise ValueError(
                "The program uses a `jax.Ref` that was made outside it. Keep state in a Variable."
            )

        body = traced.arranged(
            [*traced.reads.values(), *traced.captures, *traced.body.invars],
            [*traced.writes.values(), *traced.body.outvars],
        )
        reads, writes = (tuple(map(tracing.cell_index, c)) for c in (traced.reads, traced.writes))
        self._graph = ProgramGraph(body, reads, writes)
        self._read = frozenset(traced.reads)
        self._has_effects, self._is_wide = body.has_effects, is_wide(body)
        self._cells = list(tracing.cells)
        self._is_fed = bool(tracing.feeds) and contains(body.eqns, [dequeue_p])
        for cell in traced.writes:
            cell.changes_while_fed |= self._is_fed
        self._store = current_store()
        known = self._store.variables
        self._made = [known[name]._cell for name in namespace.declared if name in known]
        with x64_if(self._is_wide):
            place = self.layout.sharding(None)
            self._constants = [hosts.put(value, place) for value in traced.captures.values()]
        self._executables: dict[frozenset[int], Executable] = {}
        self._saved_in = ""
        self._connect()

    def reads(self, variable: Variable) -> bool:
        """Whether the results depend on the value that the variable has before a run."""
        return variable._cell in self._read

    def varying_among(self, variables: Iterable[Variable]) -> list[Variable]:
        """Those to which a run may give another value on each replica."""
        variation, _ = self._graph.settle(self.layout.replicas, frozenset())
        flags = variation.flags(self._graph.body.outvars)
        cells = {self._cells[index] for index in itertools.compress(self._graph.writes, flags)}
        return [variable for variable in variables if variable._cell in cells]

    @functools.cached_property
    def has_collectives(self) -> bool:
        return contains(self._graph.body.eqns, COLLECTIVES)

    def fingerprint(self) -> Hashable:
        """Is equal for two traces that compute the same, with the same constants."""
        return self._graph, tuple(contents(hosts.own_part(value)) for value in self._constants)

    def shards_of(self, variables: Iterable[Variable]) -> dict[str, int]:
        """The shard that keeps each of the variables that the program reads, by name."""
        placement = ShardPlacement(self._graph.body)
        inputs = dict(zip(self._graph.reads, self._graph.body.invars, strict=False))
        used = ((v.name, inputs.get(self.tracing.cells.get(v._cell, -1))) for v in variables)
        return {name: placement.home(var) for name, var in used if var is not None}

    def foreign_cells(self, store: VariableStore) -> list[tuple[Cell, bool]]:
        """The cells that it uses but that belong to another store, and whether it writes each."""
        own = {store._draws, store._stream, *(v._cell for v in store.variables.values())}
        used = sorted({*self._graph.reads, *self._graph.writes})
        return [
            (self._cells[i], i in self._graph.writes) for i in used if self._cells[i] not in own
        ]

    def closure(self) -> Closure:
        """What computes replica 0's results from the arguments, with the cells as they are now."""
        body, cells = self._graph.body, [self._cells[index] for index in self._graph.reads]
        held = [(cell.label, cell.to_numpy()) for cell in cells]
        held += [("a constant", hosts.own_part(value)) for value in self._constants]
        return Closure(body.replace(outvars=body.outvars[len(self._graph.writes) :]), held)

    def report(self, name: str, machine: Machine | None = None) -> Report:
        """Estimates one run on a modelled IPU, with every loop at its full length."""
        names = {variable._cell: name for name, variable in self._store.variables.items()}
        subject = Subject(
            self._graph.body,
            [(names.get(cell, cell.label), cell.category) for cell in self._cells],
            self._graph.reads,
            len(self._constants),
            self.layout.replicas,
            self.tracing.shards,
        )
        return make_report(name, Estimate(subject, machine or Machine.of(active_config())))

    def compile(self) -> list[jax.stages.Compiled]:
        """Compiles now what a run would compile on its way."""
        with on_host():
            cells = [self._cells[index].stored for index in self._graph.reads]
            executable = self._executable(cells)
            with x64_if(self._is_wide):
                if is_watched():
                    Watch(self, executable, current_ordinal()).compile()
                return executable.compile()

    def __call__(self, *args: Any) -> list[Stored]:
        """Runs the program. A result may be a cell's own buffer, so copy what you hand on."""
        run = Run(self._connect(), self._commit)
        if is_prefetching() and not self._is_fed:
            for index in self._graph.writes:
                self._cells[index].check_for_race()
        queues = using(self.tracing.feeds) if run.feeds else contextlib.nullcontext()
        with on_host(), timed(Part.COMPUTE), run, queues:
            if (folder := active_config().serialization_output_folder) not in ("", self._saved_in):
                save_program(folder, self.closure(), self.layout.replicas)
                self._saved_in = folder
            with STATE_LOCK:
                for cell in self._made:
                    cell.initialize()  # It may start from a variable that this run changes.
                cells = [self._cells[index].initialize() for index in self._graph.reads]
            executable = self._executable(cells)
            with x64_if(self._is_wide):
                watch = self._watch(executable, cells, args) if is_watched() else None
                results = executable(run, cells, [*self._constants, *args])
            finished(executable, self)
        if self._has_effects:
            jax.effects_barrier()
        if watch:
            watch.after_run([result.array for result in results])
        return results

    def _watch(self, executable: Executable, cells: Sequence[Stored], args: Sequence[Any]) -> Watch:
        pairs = zip(self._graph.reads, cells, strict=True)
        held = ((self._cells[index].label, cell.array) for index, cell in pairs)
        sent = [(label, array) for label, array in held if not isinstance(array, jax.Array)]
        watch = Watch(self, executable, current_ordinal())
        with timed(Part.COMPILE):  # It estimates the program, the first time.
            watch.before_run([*sent, *((f"argument {i}", arg) for i, arg in enumerate(args))])
        return watch

    def _executable(self, cells: Sequence[Stored]) -> Executable:
        pairs, replicas = zip(self._graph.reads, cells, strict=True), self.layout.replicas
        varying = frozenset([i for i, c in pairs if c.per_replica and c.copies == replicas])
        if varying not in self._executables:
            with timed(Part.COMPILE):
                executable = executable_for(
                    self._graph, self.layout, varying, self._pool, name=self.name
                )
            self._executables[varying] = executable
        return self._executables[varying]

    def _connect(self) -> dict[int, Any]:
        return {i: f.connect(self.replicas) for i, f in enumerate(self.tracing.feeds.values())}

    def _commit(self, index: int, stored: Stored) -> None:
        self._cells[index].stored = stored


def _check_windows(windows: set[int]) -> None:
    if windows:
        raise errors.FailedPreconditionError(
            f"An optimizer accumulates {max(windows)} mini-batches, but the program runs it 1 "
            "time, outside any loop. Put the training step in `ipu_ops.repeat` or an estimator."
        )


def _check_groups(groups: set[int], replicas: int) -> None:
    for group in groups:
        if replicas % group:
            raise errors.InvalidArgumentError(
                f"A collective asks for groups of {group} replicas, but the program has "
                f"{replicas}. The group size must divide the number of replicas."
            )


def check_captures(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, jax.core.Tracer):
            raise ValueError(
                "The program uses a value that was traced elsewhere: in another program, or in a "
                "JAX transformation around this call. Keep state in a Variable, and call programs "
                "from the host."
            )
