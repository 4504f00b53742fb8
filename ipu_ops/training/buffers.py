"""The buffers in which gradients accumulate, for an optimizer wrapper or a pipeline."""

import collections
import dataclasses
import enum
import functools
import numbers
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.arrays import as_dtype, as_float
from ipu_ops.lowering.sparse.rows import pays_off
from ipu_ops.program.sparse import from_rows, row_capacities, to_rows
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.cells import Category, Cell
from ipu_ops.tracing.collectives import cross_replica_mean
from ipu_ops.tracing.frames import require_frame
from ipu_ops.training.instructions import instructing
from ipu_ops.training.objective import Objective
from ipu_ops.training.optimizer import (
    GradsAndVars,
    Optimizer,
    objective_of,
    reads_loss,
    reduces_first,
    updated,
)
from ipu_ops.training.wrappers import CrossReplicaOptimizer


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

    A dense gradient is added to a sum. The ids and rows of a sparse one are kept in a list.

    Attributes:
        count: The number of mini-batches in a window.
        dtype: The dtype of the buffers, in any form that `buffer_dtype` accepts.
        allocate: Takes a variable and a buffer's name, shape and dtype. Returns a cell of zeros.
        optimizer: The optimizer that receives the totals, if it is known.
    """

    count: Any
    method: GradientAccumulationReductionMethod
    dtype: Any
    allocate: Callable[[Variable, str, tuple[int, ...], Any], Cell]
    optimizer: Optimizer | None = None
    _totals: list[tuple[Callable[[], Any], Variable]] = dataclasses.field(default_factory=list)
    _loss: Callable[[], Any] = lambda: None

    def capacities(self, pairs: GradsAndVars) -> dict[Variable, int]:
        """Returns the rows in each gradient that is better kept in a list than in a sum."""
        if not isinstance(self.count, numbers.Integral):
            return {}
        found = zip(row_capacities([grad for grad, _ in pairs]), pairs, strict=True)
        count, uses = int(self.count), collections.Counter(var for _, var in pairs)
        sparse = ((var, n) for n, (_, var) in found if n and uses[var] == 1)
        return {var: n for var, n in sparse if pays_off(count * n, var.shape[0])}

    def add(
        self, pairs: GradsAndVars, index: Any, rows: dict[Variable, int], *, clear_if: Any = None
    ) -> None:
        """Adds the gradients of mini-batch number `index`.

        Args:
            rows: The result of `capacities`, or `{}` to keep only sums.
            clear_if: A traced flag that is true if `pass_to` runs in this step. The buffers then
                start again from zero.
        """
        for grad, var in pairs:
            if grad is None:
                self._totals.append((lambda: None, var))
            elif var in rows:
                self._totals.append((self._append(grad, var, index, rows[var], clear_if), var))
            else:
                buffer = self.allocate(var, "total", var.shape, buffer_dtype(self.dtype, var))
                self._totals.append((self._sum(grad, buffer, index, clear_if), var))
        loss = objective_of(pairs).value
        if loss is not None and self.optimizer and reads_loss(self.optimizer, pairs):
            buffer = self.allocate(updated(pairs)[0], "loss", (), loss.dtype)
            self._loss = self._sum(loss, buffer, index, clear_if)

    def pass_to(self, apply: Callable[[GradsAndVars], Any]) -> None:
        """Calls `apply` with the totals, as (gradient, variable) pairs."""
        with instructing(objective=Objective(self._loss())):
            apply([(total(), var) for total, var in self._totals])

    def _sum(self, grad: Any, buffer: Cell, index: Any, clear_if: Any) -> Callable[[], Any]:
        tracing = require_frame("Accumulation").tracing
        # Replicas can share one sharded buffer if the optimizer would combine their buffers anyway.
        if Category.ACCUMULATORS in tracing.sharded and _combines_replicas(self.optimizer):
            grad = cross_replica_mean(as_float(grad))
            tracing.averaged.add(buffer)
        total = self._combine(buffer.read(), grad, index)
        buffer.write(total if clear_if is None else jnp.where(clear_if, 0, total))
        return buffer.read if clear_if is None else lambda: total

    def _append(
        self, grad: Any, var: Variable, index: Any, capacity: int, clear_if: Any
    ) -> Callable[[], Any]:
        ids, rows = to_rows(grad, capacity)
        if self.method is not GradientAccumulationReductionMethod.SUM:
            rows = as_float(rows) / self.count

        def stored(name: str, x: jax.Array) -> Cell:
            buffer = self.allocate(var, f"{name}_{capacity}", (self.count, *x.shape), x.dtype)
            buffer.write(lax.dynamic_update_index_in_dim(buffer.read(), x, index, 0))
            return buffer

        lists = stored("ids", ids), stored("rows", rows.astype(buffer_dtype(self.dtype, var)))
        return functools.partial(_total_of, *lists, var.shape[0], clear=clear_if is not None)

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


def _total_of(ids: Cell, rows: Cell, length: int, *, clear: bool) -> jax.Array:
    total = from_rows(ids.read(), rows.read(), length)
    if clear:
        rows.write(jnp.zeros_like(rows.read()))
    return total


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
