"""`Program`: a Python function that is traced once and run many times.

Constructing a program traces the function into a `ProgramGraph`, a jaxpr whose inputs and outputs
include the cells (variables and other state) that the function reads and writes. Calling the
program passes the cells' current values to an `Executable`, which lowers the graph to XLA on its
first run, and stores the new values back in the cells.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax

from ipu_ops import errors
from ipu_ops.callables import name_of
from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout, count_replicas
from ipu_ops.devices.pages import use_huge_pages
from ipu_ops.devices.system import ipu_count, jax_devices
from ipu_ops.execution.executable import Executable, ProgramGraph, executable_for
from ipu_ops.execution.loading import is_large_on_host
from ipu_ops.execution.observers import enabled_observers
from ipu_ops.execution.run import STATE_LOCK, Run, Stored
from ipu_ops.execution.stopwatch import Part, record_run, timed
from ipu_ops.lowering.bodies import contains, refs
from ipu_ops.lowering.fingerprint import contents
from ipu_ops.lowering.primitives import COLLECTIVES, dequeue_p
from ipu_ops.lowering.sparse.markers import few_rows_p
from ipu_ops.lowering.sparse.rewrite import keep_rows
from ipu_ops.lowering.widths import is_wide
from ipu_ops.precision import x64_if
from ipu_ops.state.names import naming
from ipu_ops.state.store import VariableStore, current_store, registry_of
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.bodies import Traced, trace_body
from ipu_ops.tracing.cells import Cell
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.tracing.frames import Frame, Tracing
from ipu_ops.tracing.host import is_prefetching, on_host
from ipu_ops.tracing.running import using

T = TypeVar("T")


class Program(Generic[T]):
    """A function traced for the current variable store and device, and compiled on its first run.

    >>> double = Program(lambda x: ([2 * x], None), [jax.ShapeDtypeStruct((), "int32")], owner=None)
    >>> [int(result.array) for result in double(jax.numpy.int32(4))]
    [8]

    Args:
        fn: Takes one array for each of `types`. Returns a list of arrays, which are the results
            of a run, and any Python value, which is kept as `extra`.
        types: The shape and dtype of each argument.
        owner: Programs with the same owner share the unnamed layers that they create.
        name: The name in logs and reports. By default, the name of `owner`.
        replicas: The number of replicas. By default, as many as fit on the device.
        single_replica: Runs one replica only, however many the device has.
        frozen: Makes optimizers do nothing, as in evaluation.
        enforce_memory: Set it to False to ignore the option `ipu_model.enforce_memory`.

    Attributes:
        extra: The second value that `fn` returned.
        replicas: The number of replicas on the device. `layout.replicas` is the number that run.
        shards: The number of IPUs that one replica uses: its highest shard plus one.
        graph: The jaxpr from (*cells read, *constants, *arguments) to (*cells written, *results).
        cells: The state that the program uses. The graph refers to a cell by its index here.
        created_cells: The cells of the variables that `fn` declared.
        constants: The arrays that `fn` closes over, on the device.
        is_wide: Whether the program has 64-bit values, and so runs in JAX's 64-bit mode.
    """

    _replicas_are_alike = True  # Whether all replicas run this program, on batches of one shape.

    def __init__(
        self,
        fn: Callable[..., tuple[Sequence[Any], T]],
        types: Sequence[Any],
        *,
        owner: Hashable,
        name: str = "",
        replicas: int | None = None,
        single_replica: bool = False,
        frozen: bool = False,
        enforce_memory: bool = True,
    ) -> None:
        self.name, self.enforce_memory = name or name_of(owner), enforce_memory
        ipus = ipu_count(current_ordinal())
        window_rows: dict[Hashable, set[Any]] = {}
        for _ in range(2):  # Again if a later call showed that an earlier one chose wrong buffers.
            tracing = Tracing(frozen, single_replica, replicas, window_rows=window_rows)
            with on_host(), timed(Part.COMPILE), naming(owner) as namespace:
                traced = trace_body(fn, types, Frame(tracing, parent=None))
            if all(len(calls) == 1 for calls in window_rows.values()):
                break
        self.extra: T = traced.extra

        self.shards, self.devices = tracing.shards, jax_devices()
        self.replicas = tracing.replicas or count_replicas(ipus=ipus, shards=self.shards)
        self.layout = Layout.fit(1 if single_replica else self.replicas, self.devices)
        _check_trace(traced, tracing, self.layout.replicas)

        with on_host(), timed(Part.COMPILE):
            replicas = self.layout.replicas if self._replicas_are_alike else None
            self.graph = _graph_of(traced, tracing, replicas)
        self.is_wide, self._has_effects = is_wide(self.graph.body), self.graph.body.has_effects
        with x64_if(self.is_wide):
            everywhere = self.layout.sharding(None)
            self.constants = [hosts.put(value, everywhere) for value in traced.captures.values()]
        self._executables: dict[frozenset[int], Executable] = {}

        self.store, self.cells = current_store(), list(tracing.cells)
        known = registry_of(self.store).cells
        self.created_cells = [known[name] for name in namespace.declared if name in known]
        self._cells_read = frozenset(traced.reads)
        self._averaged = frozenset(map(tracing.cell_index, tracing.averaged))

        # The cells that the first run puts on the device, if it updates only some of their rows.
        self._just_placed = list(traced.writes) if contains(traced.body.eqns, [few_rows_p]) else []

        self._feeds = tracing.feeds
        self._has_infeed = bool(self._feeds) and contains(self.graph.body.eqns, [dequeue_p])
        for cell in traced.writes:
            cell.changes_while_fed |= self._has_infeed
        self.connect_feeds()  # Raises now if a queue does not suit the number of replicas.

    def __call__(self, *args: Any) -> list[Stored]:
        """Runs the program, updates the cells that it writes, and returns its results.

        A result may share its buffer with a cell, which a later run may donate. Copy a result
        before you give it to user code.
        """
        run, observers = Run(self.connect_feeds(), self._commit), enabled_observers()
        if is_prefetching() and not self._has_infeed:
            for index in self.graph.writes:
                self.cells[index].check_for_race()
        queues = using(self._feeds) if run.feeds else contextlib.nullcontext()
        with on_host(), timed(Part.COMPUTE), run, queues:
            state = self._state()
            executable = self._executable_for(state)
            for observer in observers:
                observer.before_run(self, executable, self._sent_from_host(state, args))
            with x64_if(self.is_wide):
                results = executable(run, state, [*self.constants, *args])
            record_run(executable, self)
        while self._just_placed:
            use_huge_pages(self._just_placed.pop().stored.array)
        if self._has_effects:
            jax.effects_barrier()
        for observer in observers:
            observer.after_run(self, executable, [result.array for result in results])
        return results

    def load(self) -> None:
        """Puts the large variables that the program reads on its devices, as a run would."""
        with on_host(), timed(Part.COMPUTE), x64_if(self.is_wide):
            state = self._state()
            if large := {i: x for i, x in enumerate(state) if is_large_on_host(x.array)}:
                executable, reads = self._executable_for(state), self.graph.reads
                sent = [(self.cells[reads[i]].label, x.array) for i, x in large.items()]
                for observer in enabled_observers():
                    observer.before_run(self, executable, sent)
                with (run := Run({}, self._commit)):
                    executable.load(run, large)

    def compile(self) -> list[jax.stages.Compiled]:
        """Compiles the program without running it, and returns its XLA executables."""
        with on_host():
            executable = self._executable_for([self.cells[i].stored for i in self.graph.reads])
            for observer in enabled_observers():
                observer.before_compile(self, executable)
            with x64_if(self.is_wide):
                return executable.compile()

    def wait(self) -> None:
        """Blocks until the device has computed the cells that the last run wrote."""
        jax.block_until_ready([self.cells[index].stored.array for index in self.graph.writes])

    def connect_feeds(self) -> dict[int, Any]:
        """Returns the source of each infeed and the sink of each outfeed, by index in the graph."""
        return {i: feed.connect(self.replicas) for i, feed in enumerate(self._feeds.values())}

    def fingerprint(self) -> Hashable:
        """Returns a key that is equal for programs with the same graph and the same constants."""
        return self.graph, tuple(contents(hosts.local_shard(value)) for value in self.constants)

    @functools.cached_property
    def has_collectives(self) -> bool:
        """Whether the program has a cross-replica operation, such as an all-reduce."""
        return contains(self.graph.body.eqns, COLLECTIVES)

    def reads(self, variable: Variable) -> bool:
        """Returns whether the program uses the value that `variable` has before a run."""
        return cell_of(variable) in self._cells_read

    def varying_among(self, variables: Iterable[Variable]) -> list[Variable]:
        """Returns the variables to which a run may assign a different value on each replica."""
        variation, _ = self.graph.infer_variation(self.layout.replicas, frozenset())
        flags = variation.flags(self.graph.body.outvars)
        cells = {self.cells[index] for index in itertools.compress(self.graph.writes, flags)}
        return [variable for variable in variables if cell_of(variable) in cells]

    def foreign_cells(self, store: VariableStore) -> list[tuple[Cell, bool]]:
        """Returns (cell, is_written) for each cell that the program uses from outside `store`."""
        registry = registry_of(store)
        own = {registry.draws_cell, registry.seed_cell, *registry.cells.values()}
        used = sorted({*self.graph.reads, *self.graph.writes})
        return [(self.cells[i], i in self.graph.writes) for i in used if self.cells[i] not in own]

    def _state(self) -> list[Stored]:
        with STATE_LOCK:
            for cell in self.created_cells:
                cell.initialize()  # Its initializer may read a variable that a run changes.
            return [self.cells[index].initialize() for index in self.graph.reads]

    def _executable_for(self, state: Sequence[Stored]) -> Executable:
        pairs, replicas = zip(self.graph.reads, state, strict=True), self.layout.replicas
        varying = frozenset([i for i, c in pairs if c.per_replica and c.copies == replicas])
        varying -= self._averaged  # Loading takes the mean of their copies.
        if varying not in self._executables:
            with timed(Part.COMPILE):
                self._executables[varying] = executable_for(
                    self.graph, self.layout, varying, self.devices, name=self.name
                )
        return self._executables[varying]

    def _sent_from_host(self, state: Sequence[Stored], args: Sequence[Any]) -> list[Any]:
        pairs = zip(self.graph.reads, state, strict=True)
        on_the_host = ((i, x.array) for i, x in pairs if not isinstance(x.array, jax.Array))
        sent = [(self.cells[i].label, array) for i, array in on_the_host]
        return [*sent, *((f"argument {i}", arg) for i, arg in enumerate(args))]

    def _commit(self, index: int, stored: Stored) -> None:
        self.cells[index].stored = stored


def _graph_of(traced: Traced[Any], tracing: Tracing, replicas: int | None) -> ProgramGraph:
    body = traced.arranged(
        [*traced.reads.values(), *traced.captures, *traced.body.invars],
        [*traced.writes.values(), *traced.body.outvars],
    )
    reads, writes = (tuple(map(tracing.cell_index, c)) for c in (traced.reads, traced.writes))
    return ProgramGraph(keep_rows(body, replicas), reads, writes, tracing.sharded_cells())


def _check_trace(traced: Traced[Any], tracing: Tracing, replicas: int) -> None:
    if traced.windows:
        raise errors.FailedPreconditionError(
            f"An optimizer accumulates {max(traced.windows)} mini-batches, but the program runs it "
            "1 time, outside any loop. Put the training step in `ipu_ops.repeat` or an estimator."
        )
    for group in tracing.groups:
        if replicas % group:
            raise errors.InvalidArgumentError(
                f"A collective asks for groups of {group} replicas, but the program has "
                f"{replicas}. The group size must divide the number of replicas."
            )
    check_captures(list(traced.captures.values()))
    if refs(traced.captures):
        raise ValueError(
            "The program uses a `jax.Ref` that was made outside it. Keep state in a Variable."
        )


def check_captures(values: Sequence[Any]) -> None:
    """Raises `ValueError` if any value is a tracer, which must have leaked from another trace."""
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise ValueError(
            "The program uses a value that was traced elsewhere: in another program, or in a "
            "JAX transformation around this call. Keep state in a Variable, and call programs "
            "from the host."
        )
