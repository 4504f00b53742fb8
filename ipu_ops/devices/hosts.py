"""Communication between the processes of a `jax.distributed` job, and arrays that span them.

Every process must call `from_chief`, `highest` and `barrier` in the same order. With a single
process, those functions return at once.
"""

import functools
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

T = TypeVar("T")


def count() -> int:
    """Returns the number of JAX processes: 1 outside a distributed job, without starting JAX."""
    return len(_connect()) if jax.distributed.is_initialized() else 1


def is_chief() -> bool:
    """Whether this is process 0, the only one that writes files."""
    return count() == 1 or jax.process_index() == 0


def highest(*numbers: int) -> list[int]:
    """Returns the maximum of each number over all processes. Every process must call it."""
    if count() == 1:
        return list(numbers)
    return _exchange(np.array(numbers, np.int32)).max(axis=0).tolist()


def entropy() -> int:
    """Returns a new random seed. In a distributed job, returns one that all processes share."""
    return secrets.randbits(63) if count() == 1 else int(_connect()[0, 0])


def barrier() -> None:
    """Blocks until every process has called this function."""
    highest(0)


def from_chief(value: T) -> T:
    """Broadcasts process 0's `value`, which must be JSON-serializable, and returns it."""
    if count() == 1:
        return value
    data: Any = np.frombuffer(json.dumps(value if is_chief() else None).encode(), np.uint8)
    (size,) = highest(len(data))
    rows = _exchange(np.pad(data, (0, size - len(data))))
    return json.loads(rows[0].tobytes().rstrip(b"\0"))


def devices_by_process(devices: Sequence[jax.Device]) -> list[list[jax.Device]]:
    """Groups devices by process: item `i` lists those of process `i`."""
    if count() == 1:
        return [list(devices)]
    return [[device for device in devices if device.process_index == i] for i in range(count())]


def spans_processes(value: Any) -> bool:
    """Whether a value is an array that is partly on the devices of other processes."""
    is_job = jax.distributed.is_initialized()  # Much faster than `is_fully_addressable`.
    return is_job and isinstance(value, jax.Array) and not value.is_fully_addressable


def local_shard(value: Any) -> Any:
    """Returns this process's first shard if `value` spans processes, and otherwise `value`."""
    return value.addressable_data(0) if spans_processes(value) else value


def gather(value: Any) -> Any:
    """Returns `value`, gathered whole if it spans processes. Every process must call this."""
    if not spans_processes(value):
        return value
    if not value.is_fully_replicated:
        value = _replicate(value.sharding.mesh)(value)
    return local_shard(value)


def put(value: Any, sharding: Sharding) -> jax.Array:
    """Like `jax.device_put`, but each process supplies only what its own devices hold."""
    if sharding.is_fully_addressable:
        return jax.device_put(gather(value), sharding)
    places = sharding.addressable_devices_indices_map(np.shape(value))
    held = value.addressable_shards if spans_processes(value) else ()
    if [shard.index for shard in held] == list(places.values()):  # As between pipeline stages.
        parts = [shard.data for shard in held]
    else:
        whole = gather(value) if isinstance(value, jax.Array) else np.asarray(value)
        parts = [whole[index] for index in places.values()]
    parts = jax.device_put(parts, list(places))
    return jax.make_array_from_single_device_arrays(np.shape(value), sharding, parts)


@functools.cache
def _connect() -> np.ndarray:
    """Connects the processes on the first call, and returns a random number from each."""
    # Gloo allows 30 seconds to connect, but half an hour for each later wait. So connect before
    # anything, such as a slow input, can hold one process back.
    return _exchange(np.array([secrets.randbits(31)], np.int32))


def _exchange(row: Any) -> np.ndarray:
    with jax.core.eval_context():
        rows = np.broadcast_to(row, (jax.process_count(), *row.shape))
        return np.asarray(gather(put(rows, _row_each())))


@functools.cache
def _row_each() -> NamedSharding:
    devices = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    return NamedSharding(Mesh(np.array(devices), ("process",)), PartitionSpec("process"))


@functools.cache
def _replicate(mesh: Mesh) -> Callable[[Any], Any]:
    return jax.jit(lambda value: value, out_shardings=NamedSharding(mesh, PartitionSpec()))
