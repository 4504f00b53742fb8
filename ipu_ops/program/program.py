"""`Program`: a Python function that is traced once and run many times.

Constructing a program traces the function into a `ProgramGraph`, a jaxpr whose inputs and outputs
include the cells (variables and other state) that the function reads and writes. Calling the
program passes the cells' current values to an `Executable`, which lowers the graph to XLA on its
first run, and stores the new values back in the cells.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax

from ipu_ops import errors
from ipu_ops.callables import name_of
from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout, count_replicas
from ipu_ops.devices.system import System, ipu_count, jax_devices
from ipu_ops.execution.direct import DirectCall
from ipu_ops.execution.executable import Executable, ProgramGraph, executable_for
from ipu_ops.execution.loading import is_large_on_host
from ipu_ops.execution.observers import enabled_observers
from ipu_ops.execution.run import STATE_LOCK, Run, Stored
from ipu_ops.execution.stopwatch import Part, record_run, running_stopwatches, timed
from ipu_ops.lowering.bodies import contains, refs
from ipu_ops.lowering.fingerprint import contents
from ipu_ops.lowering.primitives import COLLECTIVES, dequeue_p, divisor_p
from ipu_ops.lowering.sparse.markers import few_rows_p
from ipu_ops.lowering.sparse.rewrite import keep_rows
from ipu_ops.lowering.widths import is_wide
from ipu_ops.precision import x64_if
from ipu_ops.state.names import Namespace, naming
from ipu_ops.state.store import VariableStore, current_store, registry_of
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.bodies import Traced, trace_body
from ipu_ops.tracing.cells import Cell
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.tracing.frames import Frame, Tracing
from ipu_ops.tracing.host import active_frame, current_trace, is_on_host, is_prefetching, on_host
from ipu_ops.tracing.running import Using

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
        cells_read: Those whose values are the graph's first inputs, in that order.
        queues: The infeeds and outfeeds, by their indices in the graph.
        created_cells: The cells of the variables that `fn` declared.
        constants: The arrays that `fn` closes over, on the device.
        is_wide: Whether the program has 64-bit values, and so runs in JAX's 64-bit mode.
        direct: A quicker way to repeat the last run while `is_unobserved()`, if there is one.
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
        new_tracing = functools.partial(Tracing, frozen, single_replica, replicas)
        traced, tracing, namespace = _trace(fn, types, owner, new_tracing)
        self.replicas = tracing.replicas or count_replicas(ipus=ipus, shards=tracing.shards)
        if tracing.shards > 1 and max(tracing.groups, default=1) > self.replicas:
            # `replica_count` may have answered before the trace had reached its last shard.
            new_tracing = functools.partial(new_tracing, shards=tracing.shards)
            traced, tracing, namespace = _trace(fn, types, owner, new_tracing)
        self.extra: T = traced.extra

        self.shards, self.devices = tracing.shards, jax_devices()
        self.layout = Layout.fit(1 if single_replica else self.replicas, self.devices)
        _check_trace(traced, tracing, self.layout.replicas)

        with on_host(), timed(Part.COMPILE):
            replicas = self.layout.replicas if self._replicas_are_alike else None
            self.graph = _graph_of(traced, tracing, replicas)
        self.is_wide, self._has_effects = is_wide(self.graph.body), self.graph.body.has_effects
        with x64_if(self.is_wide):
            everywhere = self.layout.sharding(None)
            self.constants = [hosts.put(value, everywhere) for value in traced.captures.values()]
        self._executables: dict[frozenset[int], tuple[Executable, DirectCall | None]] = {}
        self.direct: DirectCall | None = None

        self.store, self.cells = current_store(), list(tracing.cells)
        known = registry_of(self.store).cells
        self.created_cells = [known[name] for name in namespace.declared if name in known]
        self._read_set = frozenset(traced.reads)
        self.cells_read = [self.cells[index] for index in self.graph.reads]
        self._unread = [cell for cell in self.created_cells if cell not in self._read_set]
        self._averaged = frozenset(map(tracing.cell_index, tracing.averaged))

        self._feeds, self.queues = tracing.feeds, list(tracing.feeds)
        self._has_infeed = bool(self._feeds) and contains(self.graph.body.eqns, [dequeue_p])
        for cell in traced.writes:
            cell.changes_while_fed |= self._has_infeed
        self.connect_feeds()  # Raises now if a queue does not suit the number of replicas.

    def __call__(self, *args: Any) -> list[Stored]:
        """Runs the program, updates the cells that it writes, and returns its results.

        A result may share its buffer with a cell, which a later run may donate. Copy a result
        before you give it to user code.
        """
        if not is_unobserved():
            return self._run_observed(args)
        if (direct := self.direct) and (outputs := direct.run(args)) is not None:
            return [Stored(outputs[i], distribution) for i, distribution in direct.results]
        return self._run(args)

    def load(self) -> None:
        """Puts the large variables that the program reads on its devices, as a run would."""
        with on_host(), timed(Part.COMPUTE), x64_if(self.is_wide), Run({}, self.cells) as run:
            state = self._state()
            if large := {i: x for i, x in enumerate(state) if is_large_on_host(x.array)}:
                executable = self._executable_for(state)
                sent = [(self.cells_read[i].label, x.array) for i, x in large.items()]
                for observer in enabled_observers():
                    observer.before_load(self, executable, sent)
                executable.load(run, large)

    def compile(self) -> list[jax.stages.Compiled]:
        """Compiles the program without running it, and returns its XLA executables."""
        with on_host():
            executable = self._executable_for([cell.stored for cell in self.cells_read])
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

    @property
    def has_weighted_losses(self) -> bool:
        """Whether the program has a loss that is divided by its number of nonzero weights."""
        return contains(self.graph.body.eqns, [divisor_p])

    def reads(self, variable: Variable) -> bool:
        """Returns whether the program uses the value that `variable` has before a run."""
        return cell_of(variable) in self._read_set

    def varying_among(self, variables: Iterable[Variable]) -> list[Variable]:
        """Returns the variables to which a run may assign a different value on each replica."""
        variation, _ = self.graph.infer_variation(self.layout.replicas, frozenset())
        flags = variation.flags(self.graph.body.outvars)
        cells = {self.cells[index] for index in itertools.compress(self.graph.writes, flags)}
        return [variable for variable in variables if cell_of(variable) in cells]

    def varying_cells(self, state: Sequence[Stored]) -> frozenset[int]:
        """Returns the indices of the cells whose values in `state` differ by replica."""
        pairs, replicas = zip(self.graph.reads, state, strict=True), self.layout.replicas
        varying = frozenset([i for i, c in pairs if c.per_replica and c.copies == replicas])
        return varying - self._averaged  # Loading takes the mean of their copies.

    def foreign_cells(self, store: VariableStore) -> list[tuple[Cell, bool]]:
        """Returns (cell, is_written) for each cell that the program uses from outside `store`."""
        registry = registry_of(store)
        own = {registry.draws_cell, registry.seed_cell, *registry.cells.values()}
        used = sorted({*self.graph.reads, *self.graph.writes})
        return [(self.cells[i], i in self.graph.writes) for i in used if self.cells[i] not in own]

    def _run_observed(self, args: Sequence[Any]) -> list[Stored]:
        observers = enabled_observers()
        if is_prefetching() and not self._has_infeed:
            for index in self.graph.writes:
                self.cells[index].check_for_race()
        with on_host(), timed(Part.COMPUTE):
            executable = self._executable_for(self._state())
            for observer in observers:
                observer.before_run(self, executable, self._sent_from_host(args))
            results = self._run(args)
            record_run(executable, self)
        for observer in observers:
            observer.after_run(self, executable, [result.array for result in results])
        return results

    def _run(self, args: Sequence[Any]) -> list[Stored]:
        with Run(self.connect_feeds(), self.cells) as run, Using(self._feeds):
            state = self._state()
            executable = self._executable_for(state)
            with x64_if(self.is_wide):
                results = executable(run, state, [*self.constants, *args])
        if self._has_effects:
            jax.effects_barrier()
        return results

    def _state(self) -> list[Stored]:
        with STATE_LOCK:
            for cell in self._unread:
                cell.initialize()  # Its initializer may read a variable that a run changes.
            return [cell.initialize() for cell in self.cells_read]

    def _executable_for(self, state: Sequence[Stored]) -> Executable:
        varying = self.varying_cells(state) if self.layout.replicas > 1 else frozenset()
        if varying not in self._executables:
            with timed(Part.COMPILE):
                executable = executable_for(
                    self.graph, self.layout, varying, self.devices, name=self.name
                )
            is_plain = not (self._has_effects or self.is_wide or self._unread)
            direct = executable.bind(self.cells, self.constants) if is_plain else None
            self._executables[varying] = executable, direct
        executable, self.direct = self._executables[varying]
        return executable

    def _sent_from_host(self, args: Sequence[Any]) -> list[Any]:
        arrays = ((cell.label, cell.stored.array) for cell in self.cells_read)
        sent = [(label, array) for label, array in arrays if not isinstance(array, jax.Array)]
        return [*sent, *((f"argument {i}", arg) for i, arg in enumerate(args))]


OBSERVATION = System.current, active_frame.get, current_trace, running_stopwatches, is_prefetching
"""Functions whose results, if they stay the same, show that `is_unobserved()` does too."""


def is_unobserved() -> bool:
    """Returns whether nothing watches runs, and this thread is neither tracing nor prefetching."""
    return is_on_host() and not (enabled_observers() or running_stopwatches() or is_prefetching())


def _trace(
    fn: Callable[..., Any], types: Sequence[Any], owner: Hashable, new: Callable[..., Tracing]
) -> tuple[Traced[Any], Tracing, Namespace]:
    """Traces `fn`, and again if an optimizer's later call does not fit its accumulation buffers."""
    window_rows: dict[Hashable, set[Hashable]] = {}
    for _ in range(2):
        tracing = new(window_rows=window_rows)
        with on_host(), timed(Part.COMPILE), naming(owner) as namespace:
            traced = trace_body(fn, types, Frame(tracing, parent=None))
        if all(len(calls) == 1 for calls in window_rows.values()):
            break
    return traced, tracing, namespace


def _graph_of(traced: Traced[Any], tracing: Tracing, replicas: int | None) -> ProgramGraph:
    body = traced.arranged(
        [*traced.reads.values(), *traced.captures, *traced.body.invars],
        [*traced.writes.values(), *traced.body.outvars],
    )
    reads, writes = (tuple(map(tracing.cell_index, c)) for c in (traced.reads, traced.writes))
    sharded, is_sparse = tracing.sharded_cells(), contains(body.eqns, [few_rows_p])
    return ProgramGraph(keep_rows(body, replicas), reads, writes, sharded, is_sparse)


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
