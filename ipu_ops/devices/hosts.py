"""Agreement between the processes of a `jax.distributed` job, and arrays that span them.

Every process must make the same calls in the same order. With one process they cost nothing.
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
    """The number of processes. Outside a job, asking starts no backend."""
    return len(_connect()) if jax.distributed.is_initialized() else 1


def is_chief() -> bool:
    """Whether this is the one process that writes files."""
    return count() == 1 or jax.process_index() == 0


def highest(*numbers: int) -> list[int]:
    """The highest value that any process has for each number."""
    if count() == 1:
        return list(numbers)
    return _exchange(np.array(numbers, np.int32)).max(axis=0).tolist()


def entropy() -> int:
    """A random number. In a job it is one that all processes share, so it waits for none."""
    return secrets.randbits(63) if count() == 1 else int(_connect()[0, 0])


def meet() -> None:
    """Waits for every process to get here."""
    highest(0)


def from_chief(value: T) -> T:
    """The chief's value, which must be one that JSON can hold."""
    if count() == 1:
        return value
    data: Any = np.frombuffer(json.dumps(value if is_chief() else None).encode(), np.uint8)
    (size,) = highest(len(data))
    rows = _exchange(np.pad(data, (0, size - len(data))))
    return json.loads(rows[0].tobytes().rstrip(b"\0"))


def devices_of_each(devices: Sequence[jax.Device]) -> list[list[jax.Device]]:
    """Sorts devices by the process that has them."""
    if count() == 1:
        return [list(devices)]
    return [[device for device in devices if device.process_index == i] for i in range(count())]


def is_spread(value: Any) -> bool:
    """Whether a value is an array that is partly on the devices of other processes."""
    is_job = jax.distributed.is_initialized()  # It is far quicker to ask than the array is.
    return is_job and isinstance(value, jax.Array) and not value.is_fully_addressable


def own_part(value: Any) -> Any:
    """What this process's first device holds of a spread array. It waits for no other process."""
    return value.addressable_data(0) if is_spread(value) else value


def gather(value: Any) -> Any:
    """Brings the whole of an array to this process."""
    if not is_spread(value):
        return value
    if not value.is_fully_replicated:
        value = _replicate(value.sharding.mesh)(value)
    return own_part(value)


def put(value: Any, sharding: Sharding) -> jax.Array:
    """Like `jax.device_put`, but each process supplies only what its own devices hold."""
    if sharding.is_fully_addressable:
        return jax.device_put(gather(value), sharding)
    places = sharding.addressable_devices_indices_map(np.shape(value))
    held = value.addressable_shards if is_spread(value) else ()
    if [shard.index for shard in held] == list(places.values()):  # As from stage to stage.
        parts = [shard.data for shard in held]
    else:
        whole = gather(value) if isinstance(value, jax.Array) else np.asarray(value)
        parts = [whole[index] for index in places.values()]
    parts = jax.device_put(parts, list(places))
    return jax.make_array_from_single_device_arrays(np.shape(value), sharding, parts)


@functools.cache
def _connect() -> np.ndarray:
    """A random number from each process."""
    # Gloo allows 30 seconds to connect, but half an hour for each later wait. So connect before
    # anything, such as a slow input, can hold one process back.
    return _exchange(np.array([secrets.randbits(31)], np.int32))


def _exchange(row: Any) -> np.ndarray:
    """Stacks each process's row, at once even while a program is being traced."""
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
