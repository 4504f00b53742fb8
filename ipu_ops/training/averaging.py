"""A moving average of the weights, which evaluation and exports use in their place."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_ops.arrays import as_float
from ipu_ops.state.snapshots import Snapshot, average_names
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.training.instructions import instructing
from ipu_ops.training.optimizer import GradsAndVars, filled
from ipu_ops.training.wrappers import Wrapper, has_optimizer


class MovingAverageOptimizer(Wrapper):
    """Keeps an exponential moving average of each weight that `opt` updates.

    An estimator's `evaluate`, `predict` and exports use the averages. Elsewhere, use `averaged`.

    >>> from ipu_ops import VariableStore, repeat
    >>> from ipu_ops.optimizers import SGD
    >>> with VariableStore():
    ...     w, optimizer = Variable(0.0), MovingAverageOptimizer(SGD(3.0), decay=0.5)
    ...     _ = repeat(2, lambda: optimizer.minimize(-w))
    ...     with optimizer.averaged():
    ...         print(f"{w:.3f}")  # (0.5 * 3 + 6) / (0.5 + 1)
    ...     print(f"{w:.3f}")
    5.000
    6.000

    Args:
        decay: The weights from `n` updates ago count `decay**n` times as much as the newest. The
            initial weights do not count, so a short run needs no smaller `decay`.
    """

    def __init__(self, opt: Any, decay: float = 0.999, name: str = "MovingAverage") -> None:
        if not (isinstance(decay, numbers.Real) and 0 < decay < 1):
            raise ValueError(f"`decay` must be between 0 and 1, such as 0.999, got {decay!r}.")
        self._decay: float = float(decay)
        self._averaged: dict[str, Variable] = {}
        super().__init__(opt, name)
        if has_optimizer(self._opt, MovingAverageOptimizer):
            raise ValueError("The optimizer already has a MovingAverageOptimizer. Use only one.")

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the weights their averages for the length of a `with` block on the host."""
        trained = Snapshot.of(self._averaged | self._state)
        trained.averaged().restore(self._averaged)
        try:
            yield
        finally:
            trained.restore(self._averaged)

    def _process_gradients(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> None:
        # An inner wrapper may put the update off or skip it, and the averages must follow suit.
        with instructing(after_update=self._update_average):
            apply(pairs)

    def _update_average(self, var: Variable) -> None:
        self._averaged[var.name] = var
        dtype = jnp.promote_types(var.dtype, jnp.float32)
        starts = filled(var.shape, 0, dtype), filled((), 0, np.int32)
        average, count = map(self._declare, average_names(var.name), starts)
        cell_of(average).is_optional = cell_of(count).is_optional = True
        count.assign_add(1)
        # The newest weights' share of the total: 1 at the first update, and 1 - decay in the end.
        share = (self._decay - 1) / jnp.expm1(jnp.asarray(count) * np.log(self._decay))
        old, weights = jnp.asarray(average), as_float(var)
        average.assign(jnp.where(count == 1, weights, old + share * (weights - old)))
