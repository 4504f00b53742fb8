"""`Rows`, the compact form of an array in which most rows are the same."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # Multiplying by it spreads nearby ids over all 32 bits.
_ROWS_PER_LOOKUP = 4  # With fewer, updating the whole table is faster than finding repeated ids.


def pays_off(capacity: int, length: int) -> bool:
    """Returns whether `capacity` rows are few enough among `length` to be handled on their own."""
    return 0 < capacity * _ROWS_PER_LOOKUP <= length < 2**31


@dataclasses.dataclass(frozen=True)
class Rows:
    """An array of `length` rows that has `values` at `ids`, and the number `fill` everywhere else.

    No id occurs twice, except that `length` pads the list. The values there mean nothing.
    """

    ids: Any
    values: Any
    length: int
    fill: Any = 0

    @classmethod
    def summing(cls, ids: Any, values: Any, length: int) -> Self:
        """Returns zeros plus `values` at `ids`, which may repeat, and lie in `[0, length]`."""
        first = _first_occurrences(ids)
        sums = jnp.zeros_like(values).at[first].add(values, mode="promise_in_bounds")
        return cls(jnp.where(first == _positions(ids), ids, length), sums, length)

    @classmethod
    def found_in(cls, array: Any, capacity: int) -> Self:
        """Searches a whole array for its first `capacity` rows that are not zero."""
        length, is_used = len(array), (array != 0).any(range(1, array.ndim))
        ids = jnp.flatnonzero(is_used, size=capacity, fill_value=length).astype(np.int32)
        return cls(ids, take(array, ids), length)

    @property
    def capacity(self) -> int:
        return len(self.ids)

    def padded(self, capacity: int) -> tuple[Any, Any]:
        """Returns `capacity` ids and rows, in which each unused row holds `fill`."""
        extra, fill = capacity - self.capacity, jnp.asarray(self.fill, self.values.dtype)
        is_used = lax.broadcast_in_dim(self.ids < self.length, self.values.shape, [0])
        ids = lax.pad(self.ids, np.int32(self.length), [(0, extra, 0)])
        widths = [(0, extra, 0), *[(0, 0, 0)] * (self.values.ndim - 1)]
        return ids, lax.pad(jnp.where(is_used, self.values, fill), fill, widths)

    def written_to(self, array: Any) -> Any:
        return array.at[self.ids].set(self.values, mode="drop", wrap_negative_indices=False)

    def dense(self) -> Any:
        shape = (self.length, *self.values.shape[1:])
        return self.written_to(jnp.full(shape, self.fill, self.values.dtype))


def take(array: Any, ids: Any) -> Any:
    return array.at[ids].get(mode="clip", wrap_negative_indices=False)


def _positions(ids: Any) -> jax.Array:
    return lax.iota(np.int32, len(ids))


def _first_occurrences(ids: Any) -> jax.Array:
    """Returns, for each id, the position at which it first occurs.

    The ids compete for the slots of a hash table, and the earliest in each slot settles all that
    equal it. The rest try again with another hash. On a CPU this is ten times as fast as sorting.
    """
    count, bits = len(ids), (4 * len(ids)).bit_length()

    def compete(state: tuple[Any, Any]) -> tuple[Any, Any]:
        hashes, first = state
        hashes = (hashes ^ (hashes >> 15)) * _GOLDEN_RATIO
        slots, is_open = (hashes >> (32 - bits)).astype(np.int32), first == count
        table = jnp.full(1 << bits, count, np.int32)
        table = table.at[slots].min(
            jnp.where(is_open, _positions(ids), count), mode="promise_in_bounds"
        )
        winners = take(table, slots)
        return hashes, jnp.where(is_open & (take(ids, winners) == ids), winners, first)

    start = ids.astype(np.uint32), jnp.full(count, count, np.int32)
    return lax.while_loop(lambda state: (state[1] == count).any(), compete, start)[1]
