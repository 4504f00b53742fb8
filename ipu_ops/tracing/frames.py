"""The state of a trace in progress: a `Tracing` for the program, and a `Frame` for each body.

A body is a program, a loop's step or a branch. A cell is the mutable array behind a variable.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, Self

import jax
from jax.extend import core

from ipu_ops.devices.system import active_config
from ipu_ops.execution.run import Sink, Source
from ipu_ops.lowering.introspection import trace_of
from ipu_ops.lowering.primitives import assign_p, read_p
from ipu_ops.tracing.cells import Category, Cell
from ipu_ops.tracing.checks import trap
from ipu_ops.tracing.concrete import values_of
from ipu_ops.tracing.host import active_frame, cache_generation, current_trace
from ipu_ops.tracing.windows import UnevenWindow

_generations = itertools.count(1)

TRAINING_STATE = (Category.OPTIMIZER_STATE, Category.ACCUMULATORS)
_SHARDED_BY_OPTION = {
    None: (),
    "optimizer_state": TRAINING_STATE,
    "weights": (*TRAINING_STATE, Category.WEIGHTS),
}


def _configured_sharding() -> set[Category | Cell]:
    return set(_SHARDED_BY_OPTION[active_config().shard_across_replicas])


@dataclasses.dataclass
class Tracing:
    """The options of a program that is being traced, and the resources that it has used so far.

    Attributes:
        frozen: Whether optimizers do nothing, as in evaluation.
        single_replica: Whether the program runs on one replica, however many IPUs the device has.
        replicas: The number of replicas, or `None` to derive it from the number of IPUs.
        cells: The index of each cell that the program uses.
        feeds: The `Feed` of each queue that the program uses, in the order of their indices.
        groups: The sizes of the groups of replicas that its collectives name.
        shards: The number of shards, which is the highest shard index plus 1.
        sharded: The cells, and categories of cells, of which each JAX device holds only a part.
        least_sharded: For some of those, the fewest elements that are worth dividing.
        averaged: The cells of which only the mean over replicas matters to the program.
        window_rows: For each accumulating optimizer, the kinds of gradient that its calls had.
    """

    frozen: bool = False
    single_replica: bool = False
    replicas: int | None = None
    cells: dict[Cell, int] = dataclasses.field(default_factory=dict)
    feeds: dict[object, "Feed"] = dataclasses.field(default_factory=dict)
    groups: set[int] = dataclasses.field(default_factory=set)
    shards: int = 1
    sharded: set[Category | Cell] = dataclasses.field(default_factory=_configured_sharding)
    least_sharded: dict[Category | Cell, int] = dataclasses.field(default_factory=dict)
    averaged: set[Cell] = dataclasses.field(default_factory=set)
    window_rows: dict[Hashable, set[Hashable]] = dataclasses.field(default_factory=dict)

    def cell_index(self, cell: Cell) -> int:
        return self.cells.setdefault(cell, len(self.cells))

    def sharded_cells(self) -> dict[int, str]:
        """Returns the label of each cell that is to be sharded, by the cell's index."""
        least_bytes = active_config().optimizations.minimum_remote_tensor_size

        def is_sharded(cell: Cell) -> bool:
            default = least_bytes / cell.aval.dtype.itemsize
            keys = self.sharded & {cell, cell.category}
            return any(cell.aval.size >= self.least_sharded.get(key, default) for key in keys)

        return {index: cell.label for cell, index in self.cells.items() if is_sharded(cell)}

    def feed_index(self, queue: object, feed: "Feed") -> int:
        self.feeds.setdefault(queue, feed)
        return list(self.feeds).index(queue)


class Feed(Protocol):
    """The connection between a program and an infeed or outfeed queue."""

    def connect(self, replicas: int) -> Source | Sink:
        """Returns the object that a run reads or writes, if the queue suits this many replicas."""


class Deferred:
    """Tracers that initialise variables. `compute` gives their values after tracing has ended.

    Only a step that runs eagerly can have the values sooner.
    """

    def __init__(self, tracers: list[Any]) -> None:
        self.tracers = tracers
        self.compute: Callable[[], list[Any]] = functools.partial(values_of, tracers)


class Frame:
    """One body being traced: a program, a loop's body or a side of a branch.

    The first read of a cell (the mutable array behind a variable) adds a `read` equation, which
    later becomes an input of the body. The last value assigned to a cell becomes an output.

    Attributes:
        history: Every value that each cell has had in this body, oldest first.
        written: The cells that were assigned, in order.
        windows: The gradient accumulation counts of the optimizers in this body.
        deferred: Values that are needed on the host, to initialise variables.
        touched: The cells that were read or assigned since a caller last cleared this set.
        shards: The shard that automatic sharding chose for each equation, by its output.
        index: The iteration of the innermost loop, if there is one.
        uneven: This step's place among the steps of one update, if their batches differ in size.
    """

    def __init__(self, tracing: Tracing, parent: "Frame | None") -> None:
        self.tracing = tracing
        self.parent = parent
        self.trace: Any = None
        self.history: dict[Cell, list[Any]] = {}
        self.written: dict[Cell, None] = {}
        self.windows: set[int] = set()
        self.deferred: list[Deferred] = []
        self.touched: set[Cell] = set()
        self.shards: dict[core.Var, int] = {}
        self.index: Any = parent.index if parent else None
        self.uneven: UnevenWindow | None = parent.uneven if parent else None
        self._entry_values: dict[Cell, Any] = {}
        self._captured: set[Cell] = set()
        self._contexts = contextlib.ExitStack()

    @contextlib.contextmanager
    def entered(self) -> Iterator[Self]:
        """Makes this the current frame, attached to the current JAX trace."""
        self.trace = current_trace()
        self.history, self._entry_values = {}, {}
        with self._contexts:
            self._contexts.callback(active_frame.reset, active_frame.set(self))
            self._invalidate_jax_caches()
            yield self

    @property
    def is_innermost(self) -> bool:
        """Whether the caller is traced directly by this frame, not by a nested `jit` or `scan`."""
        return current_trace() is self.trace

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which JAX traces into this frame, even inside a nested `jit`."""
        return core.set_current_trace(self.trace)

    def require_innermost(self, action: str) -> None:
        if not self.is_innermost:
            raise ValueError(
                f"Cannot {action} inside one of JAX's own transformations (`jit`, `lax.scan`, "
                "`lax.cond`, `checkpoint`, `vmap`, `grad`), which would lose or repeat it. Use "
                "`ipu_ops.repeat`, `while_loop` or `cond` for control flow, or return the value "
                "and do this outside."
            )

    def entry_value(self, cell: Cell) -> Any:
        if cell not in self._entry_values:
            index = self.tracing.cell_index(cell)
            with self.resumed():
                self._entry_values[cell] = read_p.bind(cell=index, aval=cell.aval)
        return self._entry_values[cell]

    def read(self, cell: Cell) -> Any:
        self.touched.add(cell)
        if cell not in self.history:
            self.history[cell] = [self.entry_value(cell)]
        if not self.is_innermost:
            self._captured.add(cell)
        return self.history[cell][-1]

    def write(self, cell: Cell, value: Any) -> None:
        trap([value], cell.label)
        self.rebind(cell, assign_p.bind(value, cell=self.tracing.cell_index(cell)))

    def rebind(self, cell: Cell, value: Any) -> None:
        """Records `value` as assigned to `cell`, without adding an `assign` equation."""
        self.written[cell] = None
        self.touched.add(cell)
        self.expose(cell, value)

    def expose(self, cell: Cell, value: Any) -> None:
        """Makes later reads of `cell` return `value`, without making it an output of the body."""
        self.history.setdefault(cell, []).append(value)
        if cell in self._captured:
            self._invalidate_jax_caches()

    def revert(self, cell: Cell) -> None:
        """Makes assignments to `cell`, a variable's storage, last only until this body ends."""
        del self.written[cell]

    def owner_of(self, value: Any) -> "Frame | None":
        """Returns the frame, this one or an enclosing one, whose body computed the tracer."""
        if isinstance(value, jax.core.Tracer) and trace_of(value) is self.trace:
            return self
        return self.parent.owner_of(value) if self.parent else None

    def _invalidate_jax_caches(self) -> None:
        self._captured.clear()
        self._contexts.enter_context(cache_generation(next(_generations)))


def current_frame() -> Frame | None:
    """Returns the frame of the body being traced, or `None` on the host."""
    return active_frame.get()


def require_frame(what: str) -> Frame:
    if frame := active_frame.get():
        return frame
    raise RuntimeError(
        f"{what} works only in device code. Call it in a function that is run by "
        "`ipu_ops.compile`, `ipu_ops.function` or `strategy.run`, or in a `model_fn`."
    )
