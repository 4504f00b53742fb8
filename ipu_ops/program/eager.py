"""Computes the value of a tracer in a step that is still being traced, from the step's batches."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from ipu_ops.devices.layout import Layout
from ipu_ops.devices.system import jax_devices
from ipu_ops.execution.lockstep import LockstepBody, LockstepReplica, run_in_lockstep
from ipu_ops.execution.run import Run
from ipu_ops.lowering import primitives as markers
from ipu_ops.lowering.bodies import Atom, Body, contains, free_variables, walk
from ipu_ops.lowering.gradients import with_gradients
from ipu_ops.lowering.interpreter import abstract
from ipu_ops.lowering.introspection import captures_so_far, trace_of
from ipu_ops.lowering.silencing import silenced
from ipu_ops.lowering.sparse.rewrite import keep_rows
from ipu_ops.lowering.widths import is_wide
from ipu_ops.precision import x64_if
from ipu_ops.program.replay import value_on
from ipu_ops.state.registry import current_registry
from ipu_ops.tracing.concrete import NoValueError, showing
from ipu_ops.tracing.frames import Frame, current_frame, require_frame
from ipu_ops.tracing.host import on_host
from ipu_ops.tracing.probing import probe

_Place: TypeAlias = tuple[int, int]  # A step of the update, and a replica.

_INSIDE = (
    "It has no single value, as it depends on the arguments of a function that is traced apart, "
    "such as a loop's body or a `jax.checkpoint`. Return it from there, or use `print_tensor`."
)
_OTHER_SHAPES = (
    "Its value depends on the update's other batches, which differ from this one in shape. Leave "
    "out short batches with `drop_remainder=True`."
)
_COUNTS_AHEAD = (
    "Its value depends on the weights of the losses of later steps in this update, and those "
    "depend on variables or random numbers."
)


@dataclasses.dataclass(frozen=True)
class EagerStep:
    """One replica's step of a weight update, whose Python code is to see real values.

    Attributes:
        batches: For each step of the update and each replica, the arrays of its batch.
        replicas: How many replicas there are. The last step may have batches for fewer.
        examples: The number of examples in each step, if `UnevenSteps` runs the update.
        mutes_dry_runs: Whether the calls that find initial values print nothing.
    """

    batches: Sequence[Sequence[Sequence[np.ndarray]]]
    step: int = 0
    replica: int = 0
    replicas: int = 1
    examples: Any = None
    mutes_dry_runs: bool = True

    @contextlib.contextmanager
    def showing(self, element: Any) -> Iterator[None]:
        """Gives values to the tracers of the current step, whose traced batch is `element`."""
        frame = require_frame("A step")
        for cell in current_registry().cells.values():
            frame.entry_value(cell)  # Or a print on one replica would reorder its trace's inputs.
        evaluator = _Evaluator(self, frame, jax.tree.leaves(element))
        with showing(evaluator.value_of, mutes_dry_runs=self.mutes_dry_runs):
            yield


class _Evaluator:
    def __init__(self, step: EagerStep, frame: Frame, batch: Sequence[Any]) -> None:
        self._step, self._frame, self._kind = step, frame, type(batch[0])
        given: list[tuple[Any, Any]] = [] if frame.index is None else [(frame.index, 0)]
        if frame.uneven:
            given += [(frame.uneven.examples, step.examples), (frame.uneven.step, step.step)]
        _, atoms = probe(frame, [*batch, *(tracer for tracer, _ in given)])
        self._batch = {atom: leaf for leaf, atom in enumerate(atoms[: len(batch)])}
        self._given = dict(zip(atoms[len(batch) :], (value for _, value in given), strict=True))
        self._known: dict[tuple[Var, _Place], Any] = {}

    def value_of(self, tracer: Any) -> Any:
        return self._value(tracer, (self._step.step, self._step.replica))

    def _value(self, tracer: Any, place: _Place) -> Any:
        if not isinstance(tracer, self._kind):
            raise NoValueError(_INSIDE)
        if (frame := (current_frame() or self._frame).owner_of(tracer)) is None:
            frame = Frame(self._frame.tracing, None)  # JAX has started this trace by itself.
            frame.trace = trace_of(tracer)
        eqns, (atom,) = probe(frame, [tracer])
        if isinstance(atom, Literal):
            return np.asarray(atom.val, abstract(atom).dtype)
        if (atom, place) not in self._known:
            self._known[atom, place] = self._compute(frame, Body([], eqns, []).slice([atom]), place)
        return self._known[atom, place]

    def _compute(self, frame: Frame, body: Body, place: _Place) -> Any:
        divisors = [eqn for eqn in body.eqns if contains([eqn], [markers.divisor_p])]
        means = None
        if divisors and not frame.tracing.frozen:
            counting = body.slice([var for eqn in divisors for var in eqn.outvars])
            means = self._mean_counts(frame, counting)
        return self._run(frame, body, place, lambda: _replying(means))[0]

    def _mean_counts(self, frame: Frame, body: Body) -> np.ndarray:
        """Returns each weighted loss's number of nonzero weights, averaged over the update."""
        batches, counts = self._step.batches, dict[_Place, list[float]]()
        if len(batches) > 1 and contains(body.eqns, [markers.read_p]):
            raise NoValueError(_COUNTS_AHEAD)
        for place in ((t, r) for t, step in enumerate(batches) for r in range(len(step))):
            recorders = iter([_recording(counts.setdefault(place, []))])
            self._run(frame, body, place, lambda own=recorders: next(own, float))
        return np.mean(list(counts.values()), axis=0)

    def _run(self, frame: Frame, body: Body, place: _Place, make_divide_by: Any) -> list[Any]:
        """Runs `body` at `place`, and also on the other replicas if it has a collective."""
        step, own = place
        others = range(len(self._step.batches[step]))
        replicas = [own, *(r for r in others if r != own)]
        replicas = replicas if contains(body.eqns, markers.COLLECTIVES) else [own]
        reads = {e.outvars[0]: e.params["cell"] for e in body.eqns if e.primitive is markers.read_p}
        eqns = [e for e in body.eqns if not any(v in reads or v in self._batch for v in e.outvars)]
        if contains(eqns, [markers.dequeue_p]):
            raise NoValueError("Its value comes from an infeed that the step reads itself.")
        if any(map(_names_an_axis, walk(eqns))):
            raise NoValueError("Its value comes from one of JAX's collectives, over a named axis.")
        defined = {var for eqn in eqns for var in eqn.outvars}
        inputs = list(dict.fromkeys([*free_variables(eqns), *set(body.outvars) - defined]))
        args = {r: [self._input(frame, x, reads, (step, r)) for x in inputs] for r in replicas}
        results: dict[int, list[Any]] = {}

        def run(routine: LockstepBody, replica: LockstepReplica) -> Any:
            results[replica.index] = yield from routine(replica, args[replica.index])

        with on_host(), jax.disable_jit(False):
            body = silenced(keep_rows(with_gradients(Body(inputs, eqns, body.outvars)), None))
            routine = LockstepBody(body, Layout.fit(1, jax_devices()))
            nowhere = Run(collections.defaultdict(_Discard))
            running = {r: run(routine, LockstepReplica(r, nowhere, make_divide_by())) for r in args}
            with x64_if(is_wide(body)):
                run_in_lockstep([running[r] for r in sorted(running)], [1] * len(running))
        return results[own]

    def _input(self, frame: Frame, var: Atom, reads: dict[Var, int], place: _Place) -> Any:
        if var in self._batch:
            array = self._step.batches[place[0]][place[1]][self._batch[var]]
            if (array.shape, array.dtype) != (var.aval.shape, var.aval.dtype):
                raise NoValueError(_OTHER_SHAPES)
            return array
        if var in self._given:
            return np.asarray(self._given[var], var.aval.dtype)
        if var in reads:
            return self._read(frame, list(frame.tracing.cells)[reads[var]], place)
        if (value := captures_so_far(frame.trace).get(var)) is None:
            raise NoValueError(_INSIDE)
        is_traced = isinstance(value, jax.core.Tracer)
        return self._value(value, place) if is_traced else value

    def _read(self, frame: Frame, cell: Any, place: _Place) -> Any:
        """Returns the value that a cell has where the body `frame` starts."""
        while frame is not self._frame:
            if (parent := frame.parent) is None or frame.index is not parent.index:
                raise NoValueError(_INSIDE)
            if cell in parent.history:
                return self._value(parent.history[cell][-1], place)
            frame = parent
        with on_host(), jax.disable_jit(False):
            return value_on(cell.stored, place[1], self._step.replicas)


class _Discard:
    def receive(self, leaves: list[np.ndarray]) -> None:
        pass


def _names_an_axis(eqn: JaxprEqn) -> bool:
    axes = eqn.params.get("axes") or ()
    return "axis_name" in eqn.params or any(isinstance(axis, str) for axis in axes)


def _replying(means: np.ndarray | None) -> Any:
    """Returns a `divide_by` that gives each mean in turn, or else a loss's own count."""
    remaining = iter(() if means is None else means)
    return lambda count: next(remaining, count)


def _recording(counts: list[float]) -> Any:
    def record(count: float) -> float:
        counts.append(count)
        return count

    return record
