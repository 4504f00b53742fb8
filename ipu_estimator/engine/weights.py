"""Looks at the weights of each checkpoint for signs that training has gone wrong."""

import logging

import jax.numpy as jnp
import numpy as np

from ipu_estimator.checkpoints.storage import array_checksum
from ipu_estimator.hooks import NanLossDuringTrainingError
from ipu_ops import VariableStore
from ipu_ops.runtime import Stored, StoreState

_logger = logging.getLogger("ipu_estimator")

_DRIFTED = (
    "The replicas hold different values of %r at step %d, and evaluation and exports use only "
    "replica 0's. Unless that is intended, wrap the optimizer in CrossReplicaOptimizer."
)
_STUCK = (
    "No trainable variable changed from step %d to step %d. Check that `model_fn` calls "
    "`optimizer.minimize(loss)`, that the learning rate and the gradients are not 0, and that a "
    "LossScaleOptimizer is not skipping every update, as it does if a fixed scale is too large."
)


class WeightCheck:
    """Serves one call of `train`, whose first checkpoint is from before any step."""

    def __init__(self, store: VariableStore) -> None:
        self._store = store
        self._non_finite_at_start: dict[str, int] | None = None
        self._previous: tuple[int, dict[str, set[int]]] | None = None
        self._warned: set[str] = set()

    def __call__(self, state: StoreState, step: int) -> None:
        weights = {
            name: state.variables[name]
            for name, variable in self._store.variables.items()
            if variable.trainable and jnp.issubdtype(variable.dtype, jnp.inexact)
        }
        self._check_finite(weights, step)
        checksums = {name: _checksums(stored) for name, stored in weights.items()}
        if self._previous and self._previous[0] < step:
            if checksums and checksums == self._previous[1]:
                self._warn_once(_STUCK, self._previous[0], step)
            if name := next((name for name in weights if len(checksums[name]) > 1), None):
                self._warn_once(_DRIFTED, name, step)
        self._previous = step, checksums

    def _check_finite(self, weights: dict[str, Stored], step: int) -> None:
        """A loss comes before its update, so nothing else checks a loop's last update."""
        counts = {name: int(np.count_nonzero(~np.isfinite(w.first))) for name, w in weights.items()}
        if self._non_finite_at_start is None:  # A weight may hold infinities on purpose.
            self._non_finite_at_start = counts
        for name, count in counts.items():
            if count > self._non_finite_at_start.get(name, 0):
                raise NanLossDuringTrainingError(
                    f"The variable {name!r} is not finite after step {step - 1}, so it was not "
                    "saved. Try a lower learning rate, or clip the gradients."
                )

    def _warn_once(self, message: str, *values: object) -> None:
        # Logged, since a warning that a filter turns into an error would cost the checkpoint.
        if message not in self._warned:
            self._warned.add(message)
            _logger.warning(message, *values)


def _checksums(stored: Stored) -> set[int]:
    """One for each different value that the replicas hold."""
    return set(map(array_checksum, stored.array if stored.per_replica else [stored.array]))
