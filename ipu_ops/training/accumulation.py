"""Gradient accumulation: one weight update from the gradients of several mini-batches."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops import arguments, errors
from ipu_ops.lowering.tags import Tag
from ipu_ops.program.loops import cond
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.cells import Category, Cell
from ipu_ops.tracing.frames import TRAINING_STATE, Frame, current_frame, require_frame
from ipu_ops.training.buffers import GradientAccumulationReductionMethod, GradientBuffers
from ipu_ops.training.optimizer import GradsAndVars, merged, updated
from ipu_ops.training.wrappers import CrossReplicaOptimizer, Wrapper

_applied = weakref.WeakKeyDictionary[Frame, dict[Variable, set[frozenset[Variable]]]]()
"""By frame and mini-batch counter, the sets of variables already passed in this mini-batch."""


def check_state_sharding(offload: bool | None, sharding: bool | None) -> None:
    if sharding and offload is False:
        raise ValueError(
            "`replicated_optimizer_state_sharding` needs `offload_weight_update_variables`, which "
            "is False. Set it to True or leave it out."
        )


class GradientAccumulationOptimizerV2(Wrapper):
    """Accumulates gradients for `num_mini_batches` steps, then updates the weights once.

    Those steps are called a window. The optimizer must run in `repeat` or an estimator, for a whole
    number of windows. It does not combine the gradients of different replicas.

    Args:
        offload_weight_update_variables: Has no effect.
        replicated_optimizer_state_sharding: Divides the program's optimizer state among the
            replicas' JAX devices, as `IPUConfig.shard_across_replicas = "optimizer_state"` does.
        dtype: The dtype of the accumulated gradients, or a function from a variable to that dtype.
            By default it is each variable's dtype, but at least float32.
        reduction_method: A `GradientAccumulationReductionMethod`. The default is the sum.
    """

    _verify_usage = True
    _category = Category.ACCUMULATORS

    def __init__(
        self,
        opt: Any,
        num_mini_batches: int,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool = False,
        dtype: Any = None,
        reduction_method: Any = GradientAccumulationReductionMethod.SUM,
        name: str = "GradientAccumulation",
    ) -> None:
        self._count = arguments.integer("num_mini_batches", num_mini_batches, minimum=1)
        check_state_sharding(offload_weight_update_variables, replicated_optimizer_state_sharding)
        self._dtype, self._shards_state = dtype, replicated_optimizer_state_sharding
        self._method = GradientAccumulationReductionMethod.parse(reduction_method)
        super().__init__(self._inner(opt), name)

    @staticmethod
    def _inner(opt: Any) -> Any:
        return opt

    def _process_gradients(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> None:
        frame = current_frame()
        if frame is None:
            raise errors.FailedPreconditionError(
                f"An optimizer that accumulates {self._count} mini-batches was applied 1 time, on "
                "the host. Put the training step in `ipu_ops.repeat` or an estimator."
            )
        if self._shards_state:
            frame.tracing.sharded.update(TRAINING_STATE)
        pairs = merged(pairs)
        # Without `verify_usage`, a window is independent of the loop and outlasts the data's end.
        uneven = frame.uneven if self._verify_usage else None
        is_cut_short = uneven.is_last if uneven else False
        variables = frozenset(updated(pairs))
        index = self._count_mini_batch(frame, variables, is_cut_short)
        is_last = (index + 1 >= self._count) | is_cut_short
        buffers = GradientBuffers(self._count, self._method, self._dtype, self._buffer, self._opt)
        buffers.add(pairs, index, self._listed(frame, variables, buffers, pairs), clear_if=is_last)

        def update() -> None:
            require_frame("An update").uneven = uneven and uneven.grouped(self._count)
            buffers.pass_to(apply)

        # A wrapper inside this one counts updates, so its window is a multiple of this one.
        others, frame.windows = frame.windows, set()
        with Tag.PERIOD.scope(self._count):
            cond(is_last, update, lambda: None)
        own = {self._count * inner for inner in frame.windows or {1}}
        frame.windows = others | own if self._verify_usage else others

    def _listed(
        self, frame: Frame, variables: Hashable, buffers: GradientBuffers, pairs: GradsAndVars
    ) -> dict[Variable, int]:
        """Returns the gradients to keep as lists of rows, with their capacities.

        A list has one place for each step of the window, so all the calls that share the window
        must be alike. If they are not, `Program` sees that in `window_rows` and traces again.
        """
        rows = buffers.capacities(pairs) if self._verify_usage else {}
        calls = frame.tracing.window_rows.setdefault(self._counter("mini_batch"), set())
        calls.add((variables, frozenset(rows.items())) if rows else None)
        return rows if len(calls) == 1 else {}

    def _buffer(self, var: Variable, name: str, shape: tuple[int, ...], dtype: Any) -> Cell:
        buffer = cell_of(self._slot(var, name, dtype=dtype, shape=shape))
        buffer.is_optional = self._verify_usage  # A checkpoint is then between two windows.
        return buffer

    def _count_mini_batch(
        self, frame: Frame, variables: frozenset[Variable], is_cut_short: Any
    ) -> jax.Array:
        """Advances the mini-batch counter, and returns this mini-batch's index in the window.

        A step may call `apply_gradients` several times with different variables. Those calls count
        as one mini-batch, so that all of them update their variables at the end of the window.
        """
        counter = self._counter("mini_batch")
        cell_of(counter).is_optional = self._verify_usage
        index = jnp.asarray(counter)
        applied = _applied.setdefault(frame, {})
        if counter in applied and variables not in applied[counter]:
            applied[counter].add(variables)
            return (index - 1) % self._count
        applied[counter] = {variables}
        counter.assign(jnp.where((index + 1 >= self._count) | is_cut_short, 0, index + 1))
        return index


class CrossReplicaGradientAccumulationOptimizerV2(GradientAccumulationOptimizerV2):
    """Accumulates gradients on each replica, then updates with their mean over replicas."""

    _inner = staticmethod(CrossReplicaOptimizer)


class GradientAccumulationOptimizer(GradientAccumulationOptimizerV2):
    """Like `GradientAccumulationOptimizerV2`, but always sums the gradients.

    Args:
        verify_usage: If false, a loop's length need not be a multiple of `num_mini_batches`, and
            accumulation continues in the next loop or call.
    """

    def __init__(
        self,
        opt: Any,
        num_mini_batches: int,
        verify_usage: bool = True,
        name: str = "GradientAccumulation",
    ) -> None:
        super().__init__(opt, num_mini_batches, name=name)
        self._verify_usage = verify_usage


class CrossReplicaGradientAccumulationOptimizer(GradientAccumulationOptimizer):
    """Sums mini-batch gradients on each replica, then updates with their mean over replicas."""

    _inner = staticmethod(CrossReplicaOptimizer)
