"""The loss that belongs to an update's gradients, for the update rules that ask for it.

Wrappers combine it over replicas and steps just as they combine the gradients. So an update rule
always gets a value, a function and gradients that agree.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_array, as_float
from ipu_ops.program.reevaluation import reevaluate
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.calls import as_list
from ipu_ops.tracing.collectives import cross_replica_mean
from ipu_ops.tracing.frames import Frame, current_frame, require_frame

_losses = weakref.WeakKeyDictionary[Frame, dict[Variable, list[Any]]]()
"""By frame and variable, the losses whose gradients have been computed but not yet applied."""


def _refuse_earlier_batches(_: Mapping[Variable, Any]) -> NoReturn:
    raise ValueError(
        "This optimizer evaluates the loss at other weights (optax's `value_fn`), but under "
        "gradient accumulation or in a pipeline the earlier batches of an update are gone by then. "
        "Give it the whole batch in one step, or leave out its line search, as in "
        "`optax.lbfgs(1e-2, linesearch=None)`."
    )


@dataclasses.dataclass(frozen=True)
class Objective:
    """A scalar loss, as a value and as a function of the weights.

    Attributes:
        value: `None` if the gradients do not come from the `compute_gradients` of one loss.
    """

    value: jax.Array | None = None
    at: Callable[[Mapping[Variable, Any]], jax.Array] = _refuse_earlier_batches

    @staticmethod
    def record(loss: Any, variables: Iterable[Variable]) -> None:
        """Notes that `variables` have gradients of `loss`, for `take` to find."""
        waiting = _losses.setdefault(require_frame("A gradient"), {})
        for var in variables:
            waiting.setdefault(var, []).append(loss)

    @classmethod
    def take(cls, variables: list[Variable]) -> Self:
        """Returns the objective that was recorded for `variables`, and forgets it."""
        frame, found = current_frame(), dict[int, Any]()
        while frame and not found:
            waiting = _losses.get(frame, {})
            found = {id(loss): loss for var in variables for loss in waiting.pop(var, [])}
            frame = frame.parent
        if len(found) != 1:
            return cls()
        parts = [jnp.asarray(as_array(part)) for part in as_list(*found.values())]
        return cls(_total(parts), functools.partial(_total_at, parts))

    def over_replicas(self, combine: Callable[[Any], jax.Array]) -> Self:
        """Returns the sum or mean of the replicas' objectives, as `combine` computes it."""

        def at(weights: Mapping[Variable, Any]) -> jax.Array:
            # This mean changes no weight, but its gradient is the mean of the replicas' gradients.
            return combine(self.at({var: cross_replica_mean(x) for var, x in weights.items()}))

        return self if self.value is None else type(self)(combine(self.value), at)


def _total(parts: Iterable[Any]) -> jax.Array:
    return functools.reduce(jnp.add, (jnp.sum(as_float(part)) for part in parts))


def _total_at(parts: list[Any], weights: Mapping[Variable, Any]) -> jax.Array:
    return _total(reevaluate(part, weights) for part in parts)
