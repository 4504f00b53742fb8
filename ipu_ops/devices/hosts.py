"""Communication between the processes of a `jax.distributed` job, and arrays that span them.

Every process must call `exchange`, `from_chief`, `failing_together`, `highest` and `barrier` in the
same order. With a single process, those functions return at once.
"""

import contextlib
import contextvars
import functools
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ipu_ops.contexts import setting

T = TypeVar("T")

_alone = contextvars.ContextVar[str]("alone", default="")


def count() -> int:
    """Returns the number of JAX processes: 1 outside a distributed job, without starting JAX."""
    return len(_connect()) if jax.distributed.is_initialized() else 1


def is_chief() -> bool:
    """Whether this is process 0, which writes the files that a job has only one of."""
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


def exchange(value: T) -> list[T]:
    """Returns each process's `value`, which must be JSON-serializable."""
    if count() == 1:
        return [value]
    data: Any = np.frombuffer(json.dumps(value).encode(), np.uint8)
    (size,) = highest(len(data))
    rows = _exchange(np.pad(data, (0, (1 << size.bit_length()) - len(data))))  # Few shapes compile.
    return [json.loads(row.tobytes().rstrip(b"\0")) for row in rows]


def from_chief(value: T) -> T:
    """Broadcasts process 0's `value`, which must be JSON-serializable, and returns it."""
    return cast(T, exchange(value if is_chief() else None)[0])


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raises in every process if the block raises in any, so that none waits for one that left.

    The others get an `OSError` for an `OSError`, and else a `RuntimeError`. The block must not
    communicate.
    """
    try:
        yield
    except Exception as error:
        is_os_error = isinstance(error, OSError)
        exchange([f"{type(error).__name__}: {error}", is_os_error, getattr(error, "errno", None)])
        raise
    reports: list[Any] = exchange(None)
    for process, report in enumerate(reports):
        if report:
            text, is_os_error, number = report
            failure: Any = (OSError if is_os_error else RuntimeError)(f"Process {process}: {text}")
            failure.errno = number
            raise failure


def alone(who: str) -> contextlib.AbstractContextManager[None]:
    """Marks a block that the other processes do not run, so that waiting for them raises."""
    return setting(_alone, who)


def devices_by_process(devices: Sequence[jax.Device]) -> list[list[jax.Device]]:
    """Groups devices by process: item `i` lists those of process `i`."""
    if count() == 1:
        return [list(devices)]
    return [[device for device in devices if device.process_index == i] for i in range(count())]


def spans_processes(value: Any) -> bool:
    """Whether a value is an array that is partly on the devices of other processes."""
    is_job = jax.distributed.is_initialized()  # Much faster than `is_fully_addressable`.
    return is_job and isinstance(value, jax.Array) and not value.is_fully_addressable


def is_split(value: Any) -> bool:
    """Whether a value is an array of which this process lacks a part."""
    return spans_processes(value) and not value.is_fully_replicated


def local_shard(value: Any) -> Any:
    """Returns this process's first shard if `value` spans processes, and otherwise `value`."""
    return value.addressable_data(0) if spans_processes(value) else value


def gather(value: Any) -> Any:
    """Returns `value`, gathered whole if it spans processes. Every process must call this."""
    if not spans_processes(value):
        return value
    if not value.is_fully_replicated:
        if who := _alone.get():
            raise RuntimeError(
                f"{who} runs in one process, but needs data from the others, as when it reads a "
                "sharded variable. Make every process run it."
            )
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
