"""Checks the weights for signs that training has gone wrong."""

import logging
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_estimator.checkpoints.storage import array_checksum
from ipu_estimator.estimator.engine.model import TracedModel
from ipu_estimator.hooks import NanLossDuringTrainingError
from ipu_ops import VariableStore
from ipu_ops.extend import Snapshot, Stored, hosts, regions

_logger = logging.getLogger("ipu_estimator")

_SHARE_GRADIENTS = "Wrap the optimizer in CrossReplicaOptimizer."
_STUCK = (
    "No trainable variable changed from step %d to step %d. Check that `model_fn` calls "
    "`optimizer.minimize(loss)`, that the learning rate and the gradients are not 0, and that a "
    "LossScaleOptimizer is not skipping every update, as it does if a fixed scale is too large."
)


class ReplicaCheck:
    """Raises if the replicas' trainable variables differ after a loop.

    Variables that the program's jaxpr proves equal on all replicas (usually all) are skipped.
    """

    def __init__(self, model: TracedModel) -> None:
        program = model.main.program
        weights = (variable for variable in model.store.variables.values() if variable.trainable)
        self._may_differ = {v.name: v for v in program.varying_among(weights)}
        if self._may_differ and not program.has_collectives:
            name = next(iter(self._may_differ))
            raise ValueError(
                f"The model trains on {program.replicas} replicas with no cross-replica sum or "
                f"mean, so each would learn its own {name!r}. {_SHARE_GRADIENTS}"
            )

    def __call__(self, step: int) -> None:
        for name, variable in self._may_differ.items():
            stored = Snapshot.of({name: variable}).variables[name]
            if stored.per_replica and len(set(map(array_checksum, stored.array))) > 1:
                raise ValueError(
                    f"The replicas hold different values of {name!r} at step {step}, "
                    "since no cross-replica sum or mean comes before its update. "
                    f"{_SHARE_GRADIENTS} If the model averages its weights every n steps, make "
                    "`iterations_per_loop` a multiple of n. Nothing from this loop was saved."
                )


class WeightCheck:
    """Raises if a weight has become NaN or infinite, and warns if no weight is changing.

    Call it with each snapshot that one `train` call saves, starting before the first step.

    Attributes:
        spoilt: The name of the weight for which it has raised, if it has.
    """

    spoilt: str | None = None

    def __init__(self, store: VariableStore) -> None:
        self._store = store
        self._non_finite_at_start: dict[str, int] | None = None
        self._previous: tuple[int, dict[str, Any]] | None = None
        self._has_warned = False

    def __call__(self, state: Snapshot, step: int) -> None:
        summaries = {
            name: _summary(state.variables[name])
            for name, variable in self._store.variables.items()
            if variable.trainable and jnp.issubdtype(variable.dtype, jnp.inexact)
        }
        everywhere = hosts.exchange(summaries)
        counts = {n: sum(x[n][0] for x in everywhere if n in x) for n in summaries}
        self._check_finite(counts, step)
        checksums = {n: [x[n][1] for x in everywhere if n in x] for n in summaries}
        last_step, last = self._previous or (step, {})
        if last_step < step and checksums and checksums == last and not self._has_warned:
            # Logged, since a warning that a filter turns into an error would cost the checkpoint.
            _logger.warning(_STUCK, last_step, step)
            self._has_warned = True
        self._previous = step, checksums

    def _check_finite(self, counts: dict[str, int], step: int) -> None:
        """Raises if a weight has more NaN or infinite elements than at the start of training."""
        if self._non_finite_at_start is None:  # A weight may hold infinities on purpose.
            self._non_finite_at_start = counts
        for name, count in counts.items():
            if count > self._non_finite_at_start.get(name, 0):
                self.spoilt = name
                raise NanLossDuringTrainingError(
                    f"The variable {name!r} is not finite after step {step - 1}, so it was not "
                    "saved."
                )


def _summary(stored: Stored) -> tuple[int, list[int]]:
    """Returns the number of non-finite elements in this process's part, and that part's checksums.

    Each element is counted in one process, however the variable is laid out.
    """
    array = np.asarray(hosts.gather(stored.array)) if stored.per_replica else stored.array
    parts = list(array) if stored.per_replica else [*regions.local_parts(array).values()]
    counted = parts[:1] if stored.per_replica else parts
    is_counted = hosts.is_chief() or hosts.is_split(array)
    count = sum(map(_count_non_finite, counted)) if is_counted else 0
    return count, sorted(set(map(array_checksum, parts)))


def _count_non_finite(array: Any) -> int:
    slabs = regions.slabs(regions.whole(array.shape), array.dtype)
    return sum(int(np.count_nonzero(~np.isfinite(regions.read(array, slab)))) for slab in slabs)
