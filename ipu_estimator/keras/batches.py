"""Divides each of Keras' batches among the replicas, and reads batches ahead of the device."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.extend import BlockSource, ElementSpec, Prefetcher


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shares:
    """A nest of arrays, each cut into one share for each replica along a new first axis.

    Padding makes the shares equally long. `whole` removes it, so no model ever sees it.

    >>> shares = Shares.of({"x": np.arange(1, 6)}, replicas=2)
    >>> print(shares.arrays[0].tolist(), shares.whole())
    [[1, 2, 3], [4, 5, 0]] {'x': array([1, 2, 3, 4, 5])}
    """

    arrays: list[Any]
    tree: Any = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, nest: Any, replicas: int) -> Self:
        leaves, tree = jax.tree.flatten(nest)
        return cls([_split(x, replicas) for x in leaves], tree, tuple(x.shape for x in leaves))

    def whole(self) -> Any:
        return self.tree.unflatten(map(_joined, self.arrays, self.shapes))


def _split(array: Any, replicas: int) -> Any:
    xp = np if isinstance(array, np.ndarray) else jnp
    rows = xp.atleast_1d(array)
    share = math.ceil(len(rows) / replicas)
    padding = xp.zeros((share * replicas - len(rows), *rows.shape[1:]), rows.dtype)
    # This copies even without padding, as it must: a generator may fill one array repeatedly.
    return xp.concatenate([rows, padding]).reshape(replicas, share, *rows.shape[1:])


def _joined(shares: Any, shape: tuple[int, ...]) -> Any:
    rows = shares.reshape(math.prod(shares.shape[:2]), *shares.shape[2:])
    return rows[: shape[0]] if shape else rows[0]


class Batches:
    """One pass over the input. Each batch is as many elements of `reader` as there are replicas."""

    def __init__(self, batches: Iterable[Any], replicas: int) -> None:
        self.replicas = replicas
        self.reader = Prefetcher(_ShareSource(batches, replicas))

    def allow(self, count: int | None) -> None:
        """Reads no further ahead than the next `count` batches."""
        self.reader.limit_read_ahead(count and count * self.replicas)

    @property
    def position(self) -> int:
        return self.reader.position // self.replicas

    def next_spec(self) -> ElementSpec | None:
        """Waits for the next batch, and returns the type of a share of it, or `None` at the end."""
        return self.reader.spec_at(0)

    def count_alike(self, most: int, spec: ElementSpec) -> int:
        """Waits for up to `most` batches, and counts those before the first of another shape."""
        with contextlib.suppress(Exception):  # It is raised again after the batches before it.
            self.reader.spec_at(most * self.replicas - 1)
        return self.reader.arrived(most * self.replicas, spec) // self.replicas

    def close(self) -> None:
        self.reader.close()


class Execution(NamedTuple):
    """Asks for steps on the next `steps` batches, in loops compiled for at most `bound` steps."""

    batches: Batches
    steps: int
    bound: int


class _ShareSource(BlockSource):
    is_live = True

    def __init__(self, batches: Iterable[Any], replicas: int) -> None:
        self._batches, self._replicas = batches, replicas

    def blocks(self, consumed: Callable[[], int]) -> Iterator[Shares]:
        for batch in self._batches:
            yield Shares.of(jax.tree.map_with_path(_as_numbers, batch), self._replicas)

    def stand_in(self) -> Any:
        return np.zeros(())


def _as_numbers(path: Any, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind in "OSUTMm":
        raise TypeError(
            f"A device takes dense arrays of numbers, but `batch{jax.tree_util.keystr(path)}` is "
            f"{type(value).__name__} of {array.dtype}. Convert it in the input pipeline."
        )
    if array.dtype.kind == "f":  # As plain Keras does. An integer is narrowed only if it fits.
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    return array
