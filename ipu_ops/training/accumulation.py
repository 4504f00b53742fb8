"""Gradient accumulation: one weight update from the gradients of several mini-batches."""

import dataclasses
import enum
import weakref
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import arguments, errors
from ipu_ops.arrays import as_dtype, as_float
from ipu_ops.lowering.tags import Tag
from ipu_ops.program.loops import cond
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.cells import Category, Cell
from ipu_ops.tracing.collectives import cross_replica_mean
from ipu_ops.tracing.frames import TRAINING_STATE, Frame, current_frame, require_frame
from ipu_ops.training.optimizer import GradsAndVars, Optimizer, merged, reduces_first
from ipu_ops.training.wrappers import CrossReplicaOptimizer, Wrapper

_applied = weakref.WeakKeyDictionary[Frame, dict[Variable, set[frozenset[Variable]]]]()
"""By frame and mini-batch counter, the sets of variables already passed in this mini-batch."""


class GradientAccumulationReductionMethod(enum.Enum):
    """How the gradients of n accumulated mini-batches are combined.

    `SUM` adds each gradient `g`, and `MEAN` adds `g / n`. `RUNNING_MEAN` holds the mean so far,
    which keeps a float16 buffer in range. A method's name, in upper or lower case, also works.
    """

    SUM = 0
    MEAN = 1
    RUNNING_MEAN = 2

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(
            f"`reduction_method` must be one of {', '.join(cls.__members__)}, got {value!r}."
        )


@dataclasses.dataclass
class GradientBuffers:
    """Accumulates the gradients of a window: the mini-batches that make one weight update.

    Attributes:
        count: The number of mini-batches in a window.
        dtype: The dtype of the buffers, in any form that `buffer_dtype` accepts.
        allocate: Takes a variable and a dtype, and returns a buffer of zeros for its gradient.
        optimizer: The optimizer that receives the totals, if it is known.
    """

    count: Any
    method: GradientAccumulationReductionMethod
    dtype: Any
    allocate: Callable[[Variable, Any], Cell]
    optimizer: Optimizer | None = None
    _buffers: list[tuple[Cell | None, Variable]] = dataclasses.field(default_factory=list)

    def add(self, pairs: GradsAndVars, index: Any, *, clear_if: Any = None) -> GradsAndVars:
        """Adds the gradients of mini-batch number `index`, and returns the new totals.

        If the traced flag `clear_if` is true, the buffers are then reset to zero.
        """
        totals: GradsAndVars = []
        tracing = require_frame("Accumulation").tracing
        # Replicas can share one sharded buffer if the optimizer would combine their buffers anyway.
        is_shared = Category.ACCUMULATORS in tracing.sharded and _combines_replicas(self.optimizer)
        for grad, var in pairs:
            buffer = total = None
            if grad is not None:
                buffer = self.allocate(var, buffer_dtype(self.dtype, var))
                if is_shared:
                    grad = cross_replica_mean(as_float(grad))
                    tracing.averaged.add(buffer)
                total = self._combine(buffer.read(), grad, index)
                buffer.write(total if clear_if is None else jnp.where(clear_if, 0, total))
            self._buffers.append((buffer, var))
            totals.append((total, var))
        return totals

    def read(self) -> GradsAndVars:
        """Returns the buffers' current contents as (gradient, variable) pairs."""
        return [(buffer and buffer.read(), var) for buffer, var in self._buffers]

    def _combine(self, total: Any, grad: Any, index: Any) -> jax.Array:
        dtype = total.dtype
        wide = jnp.promote_types(dtype, grad.dtype)
        total, grad = total.astype(wide), grad.astype(wide)
        if uneven := require_frame("Accumulation").uneven:
            # The replicas' batch sizes differ from step to step, so average them in each step.
            grad = cross_replica_mean(grad)
            if self.method is not GradientAccumulationReductionMethod.SUM:
                grad = grad * uneven.share(self.count)
        elif self.method is GradientAccumulationReductionMethod.MEAN:
            grad = grad / self.count
        elif self.method is GradientAccumulationReductionMethod.RUNNING_MEAN:
            total, grad = total * (index / (index + 1)), grad / (index + 1)
        return (total + grad).astype(dtype)


def _combines_replicas(optimizer: Optimizer | None) -> bool:
    if optimizer is None:
        return False
    return type(optimizer) is CrossReplicaOptimizer or reduces_first(optimizer)


def buffer_dtype(dtype: Any, like: Any) -> Any:
    """Returns the dtype in which to accumulate values such as `like`.

    `dtype` is a dtype, a function from `like` to a dtype, or `None`. `None` means the dtype of
    `like`, widened to at least 32 bits so that the sum neither loses small terms nor overflows.
    """
    if callable(dtype) and not isinstance(dtype, type):
        dtype = dtype(like)
    if dtype is not None:
        return as_dtype(dtype)
    if like.dtype.itemsize >= 4:
        return like.dtype
    return np.dtype(np.float32 if jnp.issubdtype(like.dtype, jnp.inexact) else np.int32)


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
        updated = frozenset(var for grad, var in pairs if grad is not None)
        index = self._count_mini_batch(frame, updated, is_cut_short)
        is_last = (index + 1 >= self._count) | is_cut_short
        buffers = GradientBuffers(self._count, self._method, self._dtype, self._buffer, self._opt)
        totals = buffers.add(pairs, index, clear_if=is_last)

        def update() -> None:
            require_frame("An update").uneven = uneven and uneven.grouped(self._count)
            apply(totals)

        # A wrapper inside this one counts updates, so its window is a multiple of this one.
        others, frame.windows = frame.windows, set()
        with Tag.PERIOD.scope(self._count):
            cond(is_last, update, lambda: None)
        own = {self._count * inner for inner in frame.windows or {1}}
        frame.windows = others | own if self._verify_usage else others

    def _buffer(self, var: Variable, dtype: Any) -> Cell:
        return cell_of(self._slot(var, "total", dtype=dtype))

    def _count_mini_batch(
        self, frame: Frame, variables: frozenset[Variable], is_cut_short: Any
    ) -> jax.Array:
        """Advances the mini-batch counter, and returns this mini-batch's index in the window.

        A step may call `apply_gradients` several times with different variables. Those calls count
        as one mini-batch, so that all of them update their variables at the end of the window.
        """
        counter = self._counter("mini_batch")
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
