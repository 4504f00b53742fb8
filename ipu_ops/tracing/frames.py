"""The state of a trace in progress: one `Tracing` for the program, one `Frame` for each body."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import jax
from jax.extend import core

from ipu_ops.execution.run import Sink, Source
from ipu_ops.lowering.introspection import trace_of
from ipu_ops.lowering.primitives import assign_p, read_p
from ipu_ops.tracing.cells import Cell
from ipu_ops.tracing.host import active_frame, cache_generation, current_trace
from ipu_ops.tracing.host import on_host as on_host
from ipu_ops.tracing.host import require_plain_host as require_plain_host
from ipu_ops.tracing.traps import trap
from ipu_ops.tracing.windows import UnevenWindow

_generations = itertools.count(1)


@dataclasses.dataclass
class Tracing:
    """What is learned about a program while it is traced.

    Attributes:
        frozen: Optimizers do nothing, as in evaluation.
        single_replica: The program runs on one replica, whatever the device has.
        replicas: How many replicas it has, if the front end says so and its shards do not decide.
        cells: The index of each cell that the program uses.
        feeds: The program's end of each queue that it uses. Their order gives their indices.
        groups: The sizes of the groups of replicas that its collectives name.
        shards: One more than its highest shard.
    """

    frozen: bool = False
    single_replica: bool = False
    replicas: int | None = None
    cells: dict[Cell, int] = dataclasses.field(default_factory=dict)
    feeds: dict[object, "Feed"] = dataclasses.field(default_factory=dict)
    groups: set[int] = dataclasses.field(default_factory=set)
    shards: int = 1

    def cell_index(self, cell: Cell) -> int:
        return self.cells.setdefault(cell, len(self.cells))

    def feed_index(self, queue: object, feed: "Feed") -> int:
        self.feeds.setdefault(queue, feed)
        return list(self.feeds).index(queue)


class Feed(Protocol):
    """A program's end of a queue."""

    def connect(self, replicas: int) -> Source | Sink:
        """Checks that the queue suits a program with this many replicas, before each run."""


class Deferred:
    """A traced value that the host can compute once its body has been traced."""

    compute: Callable[[], list[Any]]

    def __init__(self, tracers: list[Any]) -> None:
        self.tracers = tracers


class Frame:
    """One body being traced: a program, a loop's body or a side of a branch.

    A cell's value on entry is a `read` marker, which later becomes an input of the body. An
    assignment rebinds the cell here, and its last value becomes an output.

    Attributes:
        history: Every value that each cell has had in this body, oldest first.
        written: The cells that were assigned, in order.
        windows: The numbers of steps over which optimizers in this body accumulate.
        deferred: Values that are needed on the host, to initialise variables.
        touched: The cells that were read or assigned since this was last cleared.
        shards: The shard that automatic sharding chose for the equation of each variable.
        index: The iteration of the innermost loop, if there is one.
        uneven: Set if the body is, or is a branch of, a step of an uneven window.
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
        """Attaches the frame to the current JAX trace, with no cell read yet."""
        self.trace = current_trace()
        self.history, self._entry_values = {}, {}
        with self._contexts:
            self._contexts.callback(active_frame.reset, active_frame.set(self))
            self._forget_helpers()
            yield self

    @property
    def is_innermost(self) -> bool:
        """Whether no transformation of JAX's own lies between this frame and the running code."""
        return current_trace() is self.trace

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        """Sends new equations to this body, from inside whatever it encloses."""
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
        """Takes a value that is already marked as the cell's, such as the result of a loop."""
        self.written[cell] = None
        self.touched.add(cell)
        self.expose(cell, value)

    def expose(self, cell: Cell, value: Any) -> None:
        """Makes later reads give `value`, without making it an output."""
        self.history.setdefault(cell, []).append(value)
        if cell in self._captured:
            self._forget_helpers()

    def revert(self, cell: Cell) -> None:
        """Keeps this body's assignments to a cell from outlasting it."""
        del self.written[cell]

    def owner_of(self, value: Any) -> "Frame | None":
        """The frame, this one or one around it, in whose body a traced value was computed."""
        if isinstance(value, jax.core.Tracer) and trace_of(value) is self.trace:
            return self
        return self.parent.owner_of(value) if self.parent else None

    def _forget_helpers(self) -> None:
        self._captured.clear()
        self._contexts.enter_context(cache_generation(next(_generations)))


def current_frame() -> Frame | None:
    """The body being traced, or `None` on the host."""
    return active_frame.get()


def require_frame(what: str) -> Frame:
    if frame := active_frame.get():
        return frame
    raise RuntimeError(
        f"{what} works only in device code. Call it in a function that is run by "
        "`ipu_ops.compile`, `ipu_ops.function` or `strategy.run`, or in a `model_fn`."
    )
