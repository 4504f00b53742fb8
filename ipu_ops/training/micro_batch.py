"""Traces one micro-batch through a pipeline, and builds the loops that repeat it.

A window is the micro-batches that make one weight update. A pipeline is a loop over windows, each
an inner loop that accumulates gradients and then the update. On one JAX device both are ordinary
loops. The inner loop's `PipelineForm` lets the runtime spread the stages over several devices.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from ipu_ops.arrays import as_arrays
from ipu_ops.lowering.bodies import Body, contains
from ipu_ops.lowering.primitives import dequeue_p
from ipu_ops.program.divisors import over_window
from ipu_ops.state.registry import current_registry
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing import control
from ipu_ops.tracing.bodies import Traced
from ipu_ops.tracing.calls import as_list
from ipu_ops.tracing.cells import Category, Cell
from ipu_ops.tracing.frames import require_frame
from ipu_ops.tracing.probing import probe
from ipu_ops.tracing.values import is_op
from ipu_ops.training.buffers import (
    GradientAccumulationReductionMethod,
    GradientBuffers,
    buffer_dtype,
)
from ipu_ops.training.optimizer import GradsAndVars, Optimizer, checked, given
from ipu_ops.training.pipeline_options import (
    OptimizerFunctionOutput,
    PipelineOptions,
    accumulates_twice,
)
from ipu_ops.training.pipeline_stages import Part, Stages

_WITHOUT_LABELS = "If this mode has no labels, give that argument a default, as in `labels=None`."
_FOR_NNX = "If they are methods of one NNX module, give each stage a `Flax` layer of its own part."


class MicroBatch:
    """One micro-batch's pass through a pipeline, traced as the body of the inner loop.

    A front end that differentiates by itself calls neither `run_stages` nor `optimize`. It traces
    each function and its gradients in the scope of its `Part`, and then calls `accumulate`.

    Attributes:
        after_window: Functions to trace at the end of each window, after the weight update.
        stage_windows: The counts of the accumulations that a stage may run for a variable of its
            own, as a host embedding does.
    """

    def __init__(self, options: PipelineOptions) -> None:
        self.options = options
        self._frame = frame = require_frame("A pipeline")
        highest = max(shard for shards in options.shards for shard in shards)
        frame.tracing.shards = max(frame.tracing.shards, highest + 1)
        frame.tracing.sharded |= options.sharded
        self._stages = Stages(options)
        self._uneven = frame.uneven
        self._index = self._uneven.step if self._uneven else frame.index
        self._scratch: list[Cell] = []
        self._updates: list[Traced[Any]] = []
        self._last_values: dict[Any, Cell] = {}
        self.stage_windows: set[int] = set()
        self.after_window: list[Callable[[], Any]] = []

    @property
    def trains(self) -> bool:
        """Whether `accumulate` has added a weight update."""
        return bool(self._updates)

    def run_stages(self, element: tuple[Any, ...]) -> Any:
        """Traces all the stages, and returns the last one's outputs as a dict or a list.

        Args:
            element: A tuple that holds the infeed's element, or is empty if there is no infeed.
        """
        inputs = [as_arrays(x) for x in as_list(self.options.inputs)]
        values = jax.tree.map(self.at_window_start, inputs)
        advice = _WITHOUT_LABELS if self._frame.tracing.frozen else ""
        return self._stages.run(values, element, self._run_part, advice)

    def optimize(self, outputs: Any) -> Any:
        """Traces `optimizer_function`, the gradients and the update, and returns the loss."""
        with self._stages.last.scope():
            task = self._stages.call_optimizer_function(outputs, OptimizerFunctionOutput)
        chosen = given(var_list=task.variables) | dict(task.compute_gradients_kwargs or {})
        pairs = task.opt.compute_gradients(task.loss, *task.compute_gradients_args or (), **chosen)
        args, keywords = task.apply_gradients_args or (), task.apply_gradients_kwargs or {}
        dtype = self.options.gradient_accumulation_dtype
        self.accumulate(
            pairs, lambda x: task.opt.apply_gradients(x, *args, **keywords), dtype, task.opt
        )
        return task.loss

    def accumulate(
        self,
        pairs: GradsAndVars,
        apply: Callable[[GradsAndVars], Any],
        dtype: Any,
        optimizer: Optimizer | None = None,
        method: GradientAccumulationReductionMethod | None = None,
    ) -> None:
        """Adds this micro-batch's gradients to the window's, which `apply` gets at its end.

        Any other value of the step that `apply` uses is that of the window's last micro-batch.
        The updates of several calls run in the order of the calls.

        Args:
            dtype: The dtype of the sums, in any form that `gradient_accumulation_dtype` takes.
            optimizer: The optimizer that `apply` starts by calling, if it does.
            method: Replaces the pipeline's `reduction_method`.
        """
        options, pairs = self.options, checked(pairs)
        buffers = GradientBuffers(
            options.window, method or options.method, dtype, self._new_buffer, optimizer
        )
        buffers.add(pairs, self._index, buffers.capacities(pairs))

        def update() -> tuple[list[Any], None]:
            buffers.pass_to(apply)
            return [], None

        # It is traced here, where the optimizer's values exist, but it runs after the window.
        self._updates.append(traced := control.trace_branch(update))
        if self._uneven:
            self._end_window_if(self._uneven.is_last, traced)
            return
        for var, value in traced.captures.items():
            if self._frame.owner_of(value) is self._frame:
                self._last_values[var] = self._new_scratch(value)
                self._last_values[var].write(value)

    def enqueue(self, outputs: Any, loss: Any) -> None:
        """Enqueues `loss` if the option `outfeed_loss` is set, and otherwise `outputs`."""
        if (entry := self._stages.outfeed_entry(outputs, loss, trains=self.trains)) is not None:
            self.send(entry)

    def send(self, entry: Any) -> None:
        """Enqueues `entry`, or with `accumulate_outfeed` its sum at the window's end."""
        queue = self.options.outfeed_queue
        assert queue is not None
        with self._stages.last.scope():
            if not self.options.accumulate_outfeed:
                queue.enqueue(entry)
                return
            sums = jax.tree.map(self._summed, as_arrays(entry))
        self.after_window.append(lambda: queue.enqueue(jax.tree.map(Cell.read, sums)))

    def updates(self, variable: Variable) -> bool:
        """Returns whether the weight update assigns `variable`."""
        return any(cell_of(variable) in update.writes for update in self._updates)

    def run_window(
        self, traced: Traced[Any], count: Any, *, bound: int | None, drain: bool
    ) -> None:
        """Adds a loop of `count` micro-batches, then the update, to the body being traced."""
        if traced.windows - self.stage_windows or any(update.windows for update in self._updates):
            raise accumulates_twice()
        frame = require_frame("A pipeline")
        for cell in self._scratch:
            frame.expose(cell, jnp.zeros(cell.aval.shape, cell.aval.dtype))
        form = self.options.form(training=self.trains)
        if self.trains:
            traced = over_window(traced, count, [], bound=bound)
        control.run_loop(traced, count, [], bound=bound, drain=int(drain), pipeline=form)
        last = {var: cell.read() for var, cell in self._last_values.items()}
        for update in self._updates:
            control.run_inline(update, update.captures | last)
        for action in self.after_window:
            action()
        for cell in self._scratch:
            frame.revert(cell)

    def _end_window_if(self, is_last: Any, update: Traced[Any]) -> None:
        """Updates the weights and clears the buffers if this step is the last of its window.

        It is used in place of `run_window` when the batches of a window differ in shape.
        """
        control.run_branch(is_last, update, control.trace_branch(lambda: ([], None)))
        for cell in self._scratch:
            cell.write(jnp.where(is_last, jnp.zeros((), cell.aval.dtype), cell.read()))

    def _run_part(
        self, part: Part, fn: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        self._frame.touched.clear()
        with part.scope():
            outputs = _call_stage(part.stage, fn, args, keywords)
        for cell in self._frame.touched:
            is_counter = not cell.aval.shape and jnp.issubdtype(cell.aval.dtype, jnp.integer)
            if not is_counter and cell is not current_registry().seed_cell:
                self._stages.record_use(part, cell, cell.label, _FOR_NNX)
        return outputs

    def at_window_start(self, value: Any) -> Any:
        """Returns the value that an input, such as the global step, had at the window's start."""
        if self._index is None or self._frame.owner_of(value) is not self._frame:
            return value  # It is the same throughout. An export's micro-batch has no loop at all.
        eqns, atoms = probe(self._frame, [value])
        if contains(Body([], eqns, atoms).prune(keep_effects=False).eqns, [dequeue_p]):
            return value  # It is this micro-batch's data.
        cell = self._new_scratch(value)
        cell.write(jnp.where(self._index == 0, lax.stop_gradient(value), cell.read()))
        return cell.read()

    def _new_buffer(self, var: Variable, _name: str, shape: tuple[int, ...], dtype: Any) -> Cell:
        buffer = self._new_scratch(ShapedArray(shape, dtype))
        buffer.label, buffer.category = f"{var.name}/gradient buffer", Category.ACCUMULATORS
        return buffer

    def _summed(self, value: Any) -> Cell:
        total = self._new_scratch(value, buffer_dtype(self.options.accumulate_outfeed_dtype, value))
        total.write(total.read() + jnp.asarray(value, total.aval.dtype))
        return total

    def _new_scratch(self, like: Any, dtype: Any = None) -> Cell:
        """Makes a buffer that is zero at the start of each window, and is dropped at its end."""
        aval = ShapedArray(like.shape, like.dtype if dtype is None else dtype)
        cell = Cell(aval, lambda: np.zeros(aval.shape, aval.dtype), "a pipeline's buffer")
        if self._uneven:
            cell = self._uneven.buffers.setdefault((len(self._scratch), aval), cell)
        self._scratch.append(cell)
        return cell


def _call_stage(
    number: int, fn: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    try:
        return _outputs_of(fn(*args, **keywords))
    except Exception as error:  # The traceback shows neither the stage nor what reached it.
        given = [*map(_types, args), *(f"{key}={_types(x)}" for key, x in keywords.items())]
        error.add_note(f"Stage {number} of the pipeline was given ({', '.join(given):.400}).")
        raise


def _types(nest: Any) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", nest)).replace("'", "")


def _outputs_of(returned: Any) -> Any:
    """Returns a stage's results without any `Op`, and with each variable read as an array.

    A `None` before a value stays, so that the value reaches the argument that it is meant for.
    """
    if isinstance(returned, dict):
        return as_arrays(returned)
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    while items and is_op(items[-1]):
        items.pop()
    return [as_arrays(item) for item in items if item is None or not is_op(item)]
