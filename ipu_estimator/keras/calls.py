"""The call of a Keras model that is running on a device, and how many steps it runs at a time."""

import contextlib
import contextvars
import dataclasses
import time

from ipu_estimator.keras.batches import Batches, Execution
from ipu_ops.extend import hosts

_MOST_STEPS = 100
_MOST_BYTES = 8 * 2**20  # Of input in one execution. About as much again is read ahead.
_SECONDS = 0.2  # A progress bar moves only between executions.


@dataclasses.dataclass
class Call:
    """A call of a method such as `fit`. It runs its steps in executions, each one device loop.

    Attributes:
        steps_per_execution: A fixed number of steps, or `None` if nothing can tell the difference.
        is_watched: Whether a callback runs between batches, and so may change the next one.
        exits: Closes the input when the call ends.
        has_function: Whether Keras has made the function that runs executions.
    """

    replicas: int
    steps_per_execution: int | None
    is_watched: bool
    exits: contextlib.ExitStack
    has_function: bool = False
    _last_steps: int = 0
    _last_began: float = 0.0

    def next_execution(self, batches: Batches, *, left: int | None) -> Execution:
        """Plans the next steps. `left` is the most that the epoch still has, if that is known."""
        if fixed := self.steps_per_execution:
            steps = min(fixed, left or fixed)
            batches.allow(steps if self.is_watched else left)
            return Execution(batches, steps, fixed)
        batches.allow(left)
        if (spec := batches.next_spec()) is None:
            return Execution(batches, 1, 1)
        nbytes = batches.replicas * sum(x.size * x.dtype.itemsize for x in spec.leaves)
        bound = max(1, min(_MOST_STEPS, _MOST_BYTES // nbytes))
        steps = batches.count_alike(min(self._paced(bound), left or bound), spec)
        self._last_steps = steps
        return Execution(batches, steps, bound)

    def _paced(self, bound: int) -> int:
        """Returns the steps that would take `_SECONDS`, judging by the last execution."""
        if hosts.count() > 1:  # The processes must all decide alike.
            return bound
        seconds, self._last_began = time.perf_counter() - self._last_began, time.perf_counter()
        return max(1, min(bound, int(self._last_steps * _SECONDS / max(seconds, 1e-6))))


current_call = contextvars.ContextVar[Call | None]("keras_call", default=None)
