"""Traces a body (a program, a loop's step or a branch) to a pure function.

The cells (mutable arrays) and constants that the body uses become its inputs and outputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var, primitives

from ipu_ops.devices.layout import Layout
from ipu_ops.devices.system import jax_devices
from ipu_ops.execution.draws import draw_on_host
from ipu_ops.execution.executable import ProgramGraph, executable_for
from ipu_ops.execution.initial import InitialValue
from ipu_ops.execution.run import Run
from ipu_ops.lowering.bodies import Atom, Body, contains, free_variables, inner_bodies, variables
from ipu_ops.lowering.gradients import GradientResolver
from ipu_ops.lowering.primitives import (
    borrowed_key_p,
    branch_p,
    dequeue_p,
    gradients_p,
    loop_p,
    read_p,
    replica_index_p,
)
from ipu_ops.lowering.tags import Tag
from ipu_ops.lowering.widths import is_wide
from ipu_ops.precision import x64_if
from ipu_ops.tracing.cells import Cell
from ipu_ops.tracing.concrete import muted_dry_run
from ipu_ops.tracing.frames import Deferred, Frame, Tracing, current_frame
from ipu_ops.tracing.host import on_host

T = TypeVar("T")

_KNOWN_ONLY_AT_RUN_TIME = (dequeue_p, gradients_p, replica_index_p)
_NO_PYTHON_CONTROL = (
    "Python's `if`, `while` and `range` cannot use a device value, which every numeric argument "
    "is. Use `ipu_ops.cond`, `while_loop` or `repeat`. To debug a `model_fn`, set "
    "`RunConfig(run_eagerly=True)`."
)
_WIDE_OPERANDS = (
    "Data that 32 bits would destroy, such as large ids and timestamps, is 64-bit on the device. "
    "Compute with it inside `with jax.enable_x64():`, or cast it or what it meets with `astype`."
)
_ADVICE = {  # Keyed by text in the error, since importing Flax's error classes is slow.
    "TracerBoolConversionError": _NO_PYTHON_CONTROL,
    "TracerIntegerConversionError": _NO_PYTHON_CONTROL,
    "CallCompactUnboundModuleError": (
        "To keep a Linen module's weights in variables, call `ipu_ops.layers.Flax(module)`."
    ),
    "int64": _WIDE_OPERANDS,
    "float64": _WIDE_OPERANDS,
    "OverflowError": _WIDE_OPERANDS,
    "__jax_array__": "Unlike `jnp`, `jax.lax` takes no variable. Pass `jnp.asarray(variable)`.",
}


@dataclasses.dataclass(frozen=True)
class Traced(Generic[T]):
    """The jaxpr of a program, loop or branch, with the cells and constants that it uses.

    Attributes:
        body: The equations, whose `invars` and `outvars` are only the arguments and the results.
        reads: The jaxpr variable that stands for each cell (mutable array) when the body starts.
        writes: Each assigned cell's last value.
        captures: Each closed-over value, keyed by its jaxpr variable.
        windows: The gradient accumulation counts of the optimizers in the body.
        extra: The second result of the traced function, which is not traced.
    """

    body: Body
    reads: dict[Cell, Atom]
    writes: dict[Cell, Atom]
    captures: dict[Atom, Any]
    windows: set[int]
    extra: T

    def arranged(self, invars: Sequence[Atom], outvars: Sequence[Atom]) -> Body:
        """Returns a `Body` with the same equations, and these inputs and outputs."""
        return Body(invars, self.body.eqns, outvars)


def trace_body(
    fn: Callable[..., tuple[Sequence[Any], T]], types: Sequence[Any], frame: Frame
) -> Traced[T]:
    """Traces `fn`, which takes arrays of the given types and returns `(arrays, extra)`."""
    seen: dict[str, Any] = {}

    def record(*args: Any) -> list[Any]:
        with frame.entered():
            results, seen["extra"] = fn(*args)
            seen["kept"] = len(frame.written) + len(results)
            written = [frame.read(cell) for cell in frame.written]
            return [*written, *results, *(x for item in frame.deferred for x in item.tracers)]

    try:
        body = Body.trace(record, types)
    except Exception as error:
        if frame.parent is None:
            for advice in {text: 0 for word, text in _ADVICE.items() if word in repr(error)}:
                error.add_note(advice)
        raise
    _resolve_deferred(frame, body, body.outvars[seen["kept"] :])
    body = body.replace(outvars=body.outvars[: seen["kept"]]).prune()
    _check_borrowed_keys(body, repeated=False)
    if frame.shards:
        body = body.replace(eqns=[_with_shard(eqn, frame.shards) for eqn in body.eqns])
    if any(eqn.primitive is gradients_p for eqn in body.eqns):
        body = _resolve_gradients(body, frame).prune()

    cells = list(frame.tracing.cells)
    reads = {cells[e.params["cell"]]: e.outvars[0] for e in body.eqns if e.primitive is read_p}
    eqns = [eqn for eqn in body.eqns if eqn.primitive is not read_p]
    writes = dict(zip(frame.written, body.outvars, strict=False))
    closed = Body(body.invars, eqns, body.outvars[len(writes) :])
    return Traced(closed, reads, writes, dict(body.consts), frame.windows, seen["extra"])


def _with_shard(eqn: JaxprEqn, shards: Mapping[Var, int]) -> JaxprEqn:
    shard = shards.get(eqn.outvars[0]) if eqn.outvars else None
    return eqn if shard is None else Tag.SHARD.around(eqn, shard)


def _check_borrowed_keys(body: Body, *, repeated: bool) -> None:
    for eqn in body.eqns:
        if repeated and eqn.primitive is borrowed_key_p:
            raise ValueError(
                "A random key is drawn inside `jax.lax.scan` or `while_loop`, by `next_rng_key` or "
                "by a layer, so every iteration would get the same numbers. Use `ipu_ops.repeat`, "
                "or draw a key outside and split it."
            )
        if eqn.primitive not in (loop_p, branch_p) and contains([eqn], [borrowed_key_p]):
            is_loop = eqn.primitive in (primitives.scan_p, primitives.while_p)
            for inner in inner_bodies(eqn):
                _check_borrowed_keys(inner.prune(), repeated=repeated or is_loop)


def _resolve_gradients(body: Body, frame: Frame) -> Body:
    def resolve(*args: Any) -> list[Any]:
        # Custom derivative rules run now, and may read variables or call collectives.
        with frame.entered():
            cells = list(frame.tracing.cells)
            resolver = GradientResolver(body, lambda i, value: frame.expose(cells[i], value))
            resolver.rules[read_p] = lambda eqn: frame.entry_value(cells[eqn.params["cell"]])
            return resolver.resolve(args)

    return Body.trace(resolve, [var.aval for var in body.invars])


def defer(
    values: Sequence[Any], frame: Frame | None = None, *, lazily: bool = False
) -> Callable[[], list[Any]]:
    """Returns a function that computes `values` on the host, once the program has been traced.

    In device code even `jnp.zeros(3)` is a tracer, but a variable needs a concrete initial value.
    With `lazily`, a large value may come back as a `LazyArray`.
    """
    frame = frame or current_frame()
    owned: dict[Frame, list[int]] = {}
    for position, value in enumerate(values):
        if isinstance(value, jax.core.Tracer):
            owner = frame.owner_of(value) if frame else None
            if owner is None:
                raise ValueError(
                    "An initial value was computed inside one of JAX's own transformations. Pass "
                    "a NumPy array or an initializer function instead."
                )
            owned.setdefault(owner, []).append(position)
    known = [None if isinstance(value, jax.core.Tracer) else value for value in values]
    parts = [(Deferred([values[i] for i in positions]), positions) for positions in owned.values()]
    for owner, (deferred, _) in zip(owned, parts, strict=True):
        owner.deferred.append(deferred)

    def compute() -> list[Any]:
        found = {i: x for item, at in parts for i, x in zip(at, item.compute(), strict=True)}
        if not lazily:
            found |= {i: np.asarray(x) for i, x in found.items() if isinstance(x, InitialValue)}
        return [found.get(position, value) for position, value in enumerate(known)]

    return compute


def dry_run(
    fn: Callable[[], tuple[Sequence[Any], T]], *, lazily: bool = False
) -> tuple[list[Any], Callable[[], Any], T]:
    """Traces `fn`, which returns `(arrays, aux)`, without adding its effects to the program.

    Returns:
        The arrays' types, a function that computes the arrays on the host, and `aux`.
    """

    def record() -> tuple[list[Any], Any]:
        with muted_dry_run():
            arrays, extra = fn()
        return [], ([jax.typeof(array) for array in arrays], defer(arrays, lazily=lazily), extra)

    return trace_body(record, [], Frame(Tracing(), current_frame())).extra


def _resolve_deferred(frame: Frame, body: Body, outvars: Sequence[Atom]) -> None:
    remaining, cells = iter(outvars), list(frame.tracing.cells)
    for deferred in frame.deferred:
        wanted = [next(remaining) for _ in deferred.tracers]
        part = body.slice(wanted)
        used = {*free_variables(part.eqns), *variables(wanted)}
        if not used.isdisjoint(body.invars) or contains(part.eqns, _KNOWN_ONLY_AT_RUN_TIME):
            raise ValueError(
                "A variable's initial value depends on the program's inputs, a loop's state, a "
                "gradient, the replica or `next_rng_key`, but it is needed before the program "
                "runs. Give `get_variable` an initializer function, or start from a constant such "
                "as `jnp.zeros(x.shape)` and `assign` to it."
            )
        lazy = {i: x for i, atom in enumerate(wanted) if (x := InitialValue.body_of(part, atom))}
        wanted = [atom for i, atom in enumerate(wanted) if i not in lazy]
        part = part.slice(wanted) if lazy else part
        reads = {e.outvars[0]: cells[e.params["cell"]] for e in part.eqns if e.primitive is read_p}
        eqns = [eqn for eqn in part.eqns if eqn.primitive is not read_p]
        rest = Body([*reads, *part.consts], eqns, wanted)
        constants = defer(list(part.consts.values()), frame.parent)
        deferred.compute = functools.partial(_evaluate, rest, [*reads.values()], constants, lazy)
        deferred.tracers = []


def _evaluate(
    body: Body,
    cells: list[Cell],
    constants: Callable[[], list[Any]],
    lazy: dict[int, Body],
) -> list[Any]:
    """Returns the body's results, with a lazy array inserted at each position in `lazy`."""
    values = []
    if body.outvars:
        with on_host():
            args = [*(cell.read() for cell in cells), *constants()]
            with x64_if(is_wide(body)):
                body, args = draw_on_host(body, args)
                layout = Layout.fit(1, jax_devices())
                executable = executable_for(ProgramGraph(body), layout, frozenset(), runs_once=True)
                values = [result.array for result in executable(Run({}), [], args)]
    for position, part in lazy.items():
        values.insert(position, InitialValue(part))
    return values
