"""Agreement between the processes of a `jax.distributed` job.

Every process must make the same calls in the same order. With one process they cost nothing.
"""

import json
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def count() -> int:
    return jax.process_count()


def is_chief() -> bool:
    """Whether this is the one process that writes files."""
    return jax.process_index() == 0


def highest(*numbers: int) -> list[int]:
    """The highest value that any process has for each number."""
    if count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def from_chief(value: T) -> T:
    """The chief's value, which must be one that JSON can hold."""
    if count() == 1:
        return value
    data: Any = np.frombuffer(json.dumps(value if is_chief() else None).encode(), np.uint8)
    (size,) = highest(len(data))
    rows = multihost_utils.process_allgather(np.pad(data, (0, size - len(data))))
    return json.loads(rows[0].tobytes().rstrip(b"\0"))
