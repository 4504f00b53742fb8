"""Builds the loop of training or evaluation steps, with or without accumulation or a pipeline.

`pipeline`, the estimators and PopART's sessions each write one step as a function of a
`StepContext`. `StepLoop` traces that function once and builds the loops around it.
"""

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.core import Tracer

from ipu_ops.arrays import as_arrays
from ipu_ops.contexts import setting
from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.interpreter import abstract
from ipu_ops.lowering.primitives import all_reduce_p, read_p
from ipu_ops.program.divisors import run_steps, with_terms
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing import control
from ipu_ops.tracing.frames import require_frame
from ipu_ops.tracing.probing import probe
from ipu_ops.training.micro_batch import MicroBatch
from ipu_ops.training.pipeline_options import PipelineOptions

T = TypeVar("T")

_current = contextvars.ContextVar["StepContext"]("step")


class Dependencies:
    """The equations that some values depend on, whether or not a gradient flows through them."""

    def __init__(self, values: Sequence[Any]) -> None:
        frame = require_frame("A step")
        eqns, atoms = probe(frame, values)
        self._body, self._cells = Body([], eqns, []).slice(atoms), list(frame.tracing.cells)

    def variables(self) -> set[Variable]:
        """Returns the variables that the values are computed from."""
        return self._variables_in(self._body)

    def has_count_of_all_replicas(self) -> bool:
        """Returns whether the values depend on a count over all replicas, such as a token count.

        A count is a scalar that is summed or averaged over replicas, and that depends on no
        trainable variable.
        """
        sums = (eqn.outvars[0] for eqn in self._body.eqns if eqn.primitive is all_reduce_p)
        scalars = (self._body.slice([var]) for var in sums if not abstract(var).shape)
        return any(not any(v.trainable for v in self._variables_in(part)) for part in scalars)

    def _variables_in(self, body: Body) -> set[Variable]:
        read = {self._cells[eqn.params["cell"]] for eqn in body.eqns if eqn.primitive is read_p}
        return {v for v in current_store().variables.values() if cell_of(v) in read}


class StepContext:
    """Gives a step function access to the state of its own trace.

    Attributes:
        index: The number of the step within the innermost loop, as a device scalar.
        micro_batch: The step's pass through a pipeline, once `pipeline` has been called.
    """

    def __init__(self) -> None:
        self._frame = require_frame("A step")
        self.index = self._frame.index
        self.micro_batch: MicroBatch | None = None

    @staticmethod
    def current() -> "StepContext":
        """Returns the context of the innermost step that is being traced."""
        return _current.get()

    def trace(self, step: Callable[..., T], *args: Any) -> T:
        """Calls `step(self, *args)`, with this as the current context."""
        with setting(_current, self):
            return step(self, *args)

    def pipeline(self, options: PipelineOptions) -> MicroBatch:
        """Makes this step one micro-batch of a pipeline.

        Call `run_stages` on the result, then `optimize` if the step trains, and then `enqueue` if
        the options have an outfeed queue.
        """
        self.micro_batch = MicroBatch(options)
        return self.micro_batch

    def after_update(self, action: Callable[[], Any]) -> None:
        """Traces `action` now, or in a training pipeline after its accumulated weight update."""
        if self.micro_batch and self.micro_batch.trains:
            self.micro_batch.after_window.append(action)
        else:
            action()

    def computed(self, value: Any) -> bool:
        """Returns whether the step computed `value` itself, outside any inner loop or branch."""
        return self._frame.owner_of(value) is self._frame

    def assigns(self, variable: Variable) -> bool:
        """Returns whether the step, or its pipeline's weight update, assigns `variable`."""
        in_update = self.micro_batch is not None and self.micro_batch.updates(variable)
        return in_update or cell_of(variable) in self._frame.written

    def discard_assignments(self) -> None:
        """Undoes the step's assignments, so that the next step starts from the same values."""
        for variable in current_store().variables.values():
            if cell_of(variable) in self._frame.written:
                self._frame.revert(cell_of(variable))

    def dependencies(self, values: Sequence[Any]) -> Dependencies:
        """Finds the variables and collectives from which the step computed `values`."""
        return Dependencies(values)


class StepLoop:
    """Traces a step once, for a loop that `add_steps` or `add_windows` then adds to the program.

    A window is the run of steps whose gradients make one weight update. Make a `StepLoop` inside
    the function that a `Program` traces.

    Args:
        step: Traces one step. It returns nothing, unless `send_terms` is given.
        send_terms: For evaluation, where `step` returns the arrays that make up its loss. If the
            step has weighted losses, this function gets each one's number of nonzero weights, of
            shape `[losses]`, and its contribution to each array, of shape `[arrays, losses]`.
    """

    def __init__(
        self,
        step: Callable[[StepContext], Sequence[Any] | None],
        *,
        send_terms: Callable[[Any, Any], None] | None = None,
    ) -> None:
        def body() -> tuple[Sequence[Any], MicroBatch | None]:
            context = StepContext()
            return context.trace(step) or [], context.micro_batch

        traced = control.trace_loop(body, [])
        self._traced = with_terms(traced, send_terms) if send_terms else traced
        self._batch = traced.extra

    @property
    def window(self) -> int:
        """The number of steps per weight update. It is 1 unless gradients accumulate."""
        if self._batch and self._batch.trains:
            return int(self._batch.options.window)
        return math.lcm(*self._traced.windows)

    def add_steps(self, count: Any, *, bound: int, drain: bool = False) -> None:
        """Adds a loop of `count` steps to the program.

        Args:
            count: An int32 scalar. It is limited to `bound`, and rounded down to whole windows.
            bound: The largest number of steps.
            drain: If the infeed runs out, end the loop after the last whole window, with no error.
        """
        most = min(bound, control.MAX_ITERATIONS)
        limited = jnp.minimum(count, most) if isinstance(count, Tracer) else min(count, most)
        count = control.INDEX.type(self.window) * (limited // self.window)
        if self._batch is None:
            run_steps(self._traced, count, [], bound=bound, drain=drain)
        elif self._batch.trains:
            self.add_windows(count // self.window, bound=bound // self.window, drain=drain)
        else:  # There is no update to wait for, so the pipeline stays full for the whole loop.
            self._batch.run_window(self._traced, count, bound=bound, drain=drain)

    def add_windows(self, count: Any, *, bound: int | None, drain: bool = False) -> None:
        """Adds a loop that runs a pipeline for `count` windows (weight updates)."""
        batch = self._batch
        assert batch is not None
        window = batch.options.window
        size = window if isinstance(window, int) else None
        if size is None:  # An empty window has no gradients, and must not update.
            count, bound = jnp.where(window > 0, count, 0), None

        def body() -> tuple[list[Any], None]:
            batch.run_window(self._traced, as_arrays(window), bound=size, drain=False)
            return [], None

        control.run_loop(control.trace_loop(body, []), count, [], bound=bound, drain=int(drain))
