"""Sums and means of a program's results over replicas, on the host or in device code.

A value that comes from a collective already represents all replicas, so it counts once. Any other
value counts once for each replica, even if it is equal on all of them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ipu_ops.arrays import as_array, is_key
from ipu_ops.devices import hosts
from ipu_ops.execution.regions import is_large
from ipu_ops.execution.run import Stored
from ipu_ops.lowering.bodies import Body, contains
from ipu_ops.lowering.primitives import COLLECTIVES, SCATTERS, dequeue_p, replica_index_p
from ipu_ops.program.program import Program
from ipu_ops.tracing.collectives import cross_replica_mean, cross_replica_sum
from ipu_ops.tracing.frames import Frame, current_frame
from ipu_ops.tracing.probing import probe
from ipu_ops.tracing.values import HostArray, to_host


class _ReplicatedResult(HostArray):
    """Replica 0's result, with all replicas' in `rows`. Arrays computed from it have no `rows`."""

    rows: np.ndarray | None = None


def copies_of_results(program: Program[Any]) -> list[int]:
    """Returns, for each result, 1 if it depends on a collective, else the number of replicas."""
    body, replicas = program.graph.body, program.layout.replicas
    outvars = body.outvars[len(program.graph.writes) :]
    return [1 if contains(body.slice([x]).eqns, COLLECTIVES) else replicas for x in outvars]


def has_simple_results(program: Program[Any]) -> bool:
    """Returns whether `np.array` is all that it takes to copy each result to the host."""
    avals = [x.aval for x in program.graph.body.outvars[len(program.graph.writes) :]]
    return program.layout.replicas == 1 and not any(is_key(x) or is_large(x) for x in avals)


def to_host_with_replicas(result: Stored, copies: int) -> Any:
    """Returns replica 0's result on the host, with the others attached for `over_replicas`."""
    if (copies == 1 and not result.per_replica) or is_key(result.array):
        return to_host(result)
    array = np.array(hosts.gather(result.array))
    first = (array[0, ...] if result.per_replica else array).view(_ReplicatedResult)
    first.rows = array if result.per_replica else np.broadcast_to(array, (copies, *array.shape))
    return first


def over_replicas(value: Any, *, mean: bool, axis: int | Sequence[int] | None) -> Any:
    """Sums or averages a traced value, or a `function`'s result, over replicas and `axis`."""
    if frame := current_frame():
        array = as_array(value)
        if not _is_combined(array, frame):
            array = cross_replica_mean(array) if mean else cross_replica_sum(array)
        return array if axis is None else (jnp.mean if mean else jnp.sum)(array, axis)
    if not isinstance(value, _ReplicatedResult):
        return value if axis is None else _reduce(np.asarray(as_array(value))[None], mean, axis)
    if value.rows is None:
        raise ValueError(
            "This value was computed on the host from replica 0's result alone. Call `reduce` on "
            "the result itself, and then compute with what it returns."
        )
    return _reduce(value.rows, mean, () if axis is None else axis)


def _reduce(rows: np.ndarray, mean: bool, axis: int | Sequence[int]) -> HostArray:
    """Reduces axis 0 and `axis` in 64 bits. Floats keep their dtype; integer means are float32."""
    is_integer, reduction = rows.dtype.kind in "biu", np.mean if mean else np.sum
    axes = (0, *(i + 1 for i in normalize_axis_tuple(axis, rows.ndim - 1)))
    total = reduction(rows if is_integer else rows.astype(np.result_type(rows, np.float64)), axes)
    dtype = rows.dtype if not is_integer else np.float32 if mean else None
    return np.asarray(total, dtype).view(HostArray)


def _is_combined(value: Any, frame: Frame) -> bool:
    """Returns whether `value` comes from a collective, with no per-replica data mixed in later."""
    if not (isinstance(value, jax.core.Tracer) and (owner := frame.owner_of(value))):
        return False
    eqns, atoms = probe(owner, [value])
    whole = Body([], eqns, []).slice(atoms)
    combining = set(COLLECTIVES) - set(SCATTERS)
    without_collectives = [eqn for eqn in whole.eqns if eqn.primitive not in combining]
    since_collectives = Body([], without_collectives, []).slice(atoms)
    differs = contains(since_collectives.eqns, [dequeue_p, replica_index_p, *SCATTERS])
    return contains(whole.eqns, COLLECTIVES) and not differs
