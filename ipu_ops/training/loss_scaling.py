"""Loss scaling, which keeps small float16 gradients from underflowing to zero."""

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.arrays import as_float
from ipu_ops.program.autodiff import scale_loss
from ipu_ops.program.loops import cond
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.collectives import cross_replica_sum
from ipu_ops.tracing.frames import current_frame
from ipu_ops.training.instructions import Differentiate, current_instructions, instructing
from ipu_ops.training.optimizer import GradsAndVars, filled
from ipu_ops.training.wrappers import Wrapper, has_optimizer

_FLOAT32 = np.finfo(np.float32)


class LossScaleOptimizer(Wrapper):
    """Scales the loss before differentiating, and skips updates with non-finite gradients.

    Gradients are divided by the scale again at once, in float32, so other wrappers and your own
    clipping see true values. A skipped update changes no weight, slot or step count on any replica.

    >>> from ipu_ops import VariableStore, compile
    >>> from ipu_ops.optimizers import SGD
    >>> with VariableStore():
    ...     w, optimizer = Variable(1.0), LossScaleOptimizer(SGD(0.5), initial_scale=2**16)
    ...     for x in (jnp.inf, 1.0):
    ...         compile(lambda: optimizer.minimize(w * x))
    ...         print(float(w), float(optimizer.loss_scale))
    1.0 32768.0
    0.5 32768.0

    Args:
        loss_scale: A fixed number, or `"dynamic"`. A dynamic scale halves at each skipped update,
            though not below 1, and doubles after `growth_interval` updates in a row.
        initial_scale: The first value of a dynamic scale.
    """

    def __init__(
        self,
        opt: Any,
        loss_scale: float | str = "dynamic",
        *,
        initial_scale: float = 2.0**15,
        growth_interval: int = 2000,
        name: str = "LossScale",
    ) -> None:
        self._is_dynamic = isinstance(loss_scale, str) and loss_scale == "dynamic"
        if self._is_dynamic:
            self._initial_scale = _checked_scale("`initial_scale` must be", initial_scale)
        else:
            self._initial_scale = _checked_scale("`loss_scale` must be 'dynamic' or", loss_scale)
        if not (isinstance(growth_interval, int | np.integer) and 1 <= growth_interval < 2**31):
            raise ValueError(
                f"`growth_interval` must be a positive 32-bit integer, got {growth_interval!r}."
            )
        self._growth_interval = int(growth_interval)
        super().__init__(opt, name)
        if has_optimizer(self._opt, LossScaleOptimizer):
            raise ValueError("The optimizer already has a LossScaleOptimizer in it. Use only one.")

    @property
    def loss_scale(self) -> Variable:
        """The current loss scale, as the float32 variable `<name>/loss_scale`."""
        start = filled((), self._initial_scale, np.float32)
        return self._declare(f"{self._state_name}/loss_scale", start)

    def compute_gradients(
        self, loss: Any, var_list: Iterable[Variable] | None = None, **options: Any
    ) -> GradsAndVars:
        outer = current_instructions().differentiate
        with instructing(differentiate=functools.partial(self._differentiate, outer)):
            return super().compute_gradients(loss, var_list, **options)

    def _process_gradients(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> None:
        # Only the innermost update is skipped, so that accumulation still counts this mini-batch.
        with instructing(guard=self._apply_if_finite):
            apply(pairs)

    def _differentiate(self, outer: Differentiate, loss: Any, xs: list[Variable]) -> list[Any]:
        wanted = self.loss_scale if self._is_dynamic else self._initial_scale
        scaled, scale = scale_loss(loss, wanted)
        return [None if grad is None else _unscaled(grad, scale) for grad in outer(scaled, xs)]

    def _apply_if_finite(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> None:
        def update() -> None:
            apply(pairs)

        finite = _finite_on_all_replicas([grad for grad, _ in pairs if grad is not None])
        if current_frame():
            cond(finite, update, lambda: None)
        elif finite:
            update()
        # A fixed scale is assigned too, since a checkpoint may have restored another value.
        self.loss_scale.assign(
            self._next_scale(finite) if self._is_dynamic else self._initial_scale
        )

    def _next_scale(self, finite: jax.Array) -> jax.Array:
        scale, counter = jnp.asarray(self.loss_scale), self._counter("finite_updates")
        streak = jnp.where(finite, counter + 1, 0)
        is_due = streak >= self._growth_interval
        counter.assign(jnp.where(is_due, 0, streak))
        grown = jnp.where(is_due & jnp.isfinite(2 * scale), 2 * scale, scale)
        return jnp.where(finite, grown, jnp.clip(1, scale / 2, scale))


def _unscaled(grad: jax.Array, scale: Any) -> jax.Array:
    # Overflow becomes NaN, which survives gradient clipping. An infinity would be clipped away.
    return jnp.where(jnp.isfinite(grad), as_float(grad) / scale, jnp.nan)


def _finite_on_all_replicas(grads: list[jax.Array]) -> jax.Array:
    overflows = jnp.asarray(sum(~jnp.isfinite(grad).all() for grad in grads))
    return cross_replica_sum(overflows) == 0


def _checked_scale(rule: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and float(_FLOAT32.tiny) <= float(value) <= float(_FLOAT32.max)):
        raise ValueError(f"{rule} a positive number that fits in float32, got {value!r}.")
    return float(value)
