"""Implements infeeds, outfeeds and prints inside a compiled kernel. Each of them is a channel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ipu_ops.lowering.bodies import walk
from ipu_ops.lowering.failures import Failure
from ipu_ops.lowering.primitives import Keep, dequeue_p, enqueue_p, print_p
from ipu_ops.lowering.printing import print_in_order
from ipu_ops.lowering.replicas import Replicas

CONSOLE = -1  # The channel of prints. Feeds are numbered from zero.


def channels_of(eqns: Iterable[JaxprEqn]) -> set[int]:
    """Returns the ids of the feeds that the equations use, and `CONSOLE` if they print."""
    uses = (eqn for eqn in walk(eqns) if eqn.primitive in (dequeue_p, enqueue_p, print_p))
    return {eqn.params.get("feed", CONSOLE) for eqn in uses}


class Channels:
    """The infeed and outfeed buffers, and their read or write positions (cursors), in a trace.

    A buffer is `[capacity, replicas of this device, ...]`. It stays outside the `vmap` over those
    replicas, because `vmap` would turn each access into a gather or a scatter.

    Attributes:
        counts: How often each feed has been used, which is its cursor, and the number of prints.
        outfeeds: The buffers of each outfeed, one for each array of an entry.
        failure: The first check that has failed, if any.
    """

    def __init__(
        self,
        replicas: Replicas,
        infeeds: Mapping[int, Sequence[Any]],
        outfeeds: Mapping[int, Sequence[Any]],
        failure: Failure,
    ) -> None:
        self._replicas = replicas
        self._infeeds = infeeds
        self.outfeeds = dict(outfeeds)
        self.failure = failure
        self.counts = {channel: jnp.int32(0) for channel in (CONSOLE, *infeeds, *outfeeds)}

    def save(self, used: set[int]) -> Any:
        """Returns the state of the `used` channels, as a pytree to carry through control flow."""
        return (
            {channel: self.counts[channel] for channel in used},
            {channel: self.outfeeds[channel] for channel in used & self.outfeeds.keys()},
            self.failure.shared(),
        )

    def restore(self, state: Any) -> None:
        counts, outfeeds, record = state
        self.counts.update(counts)
        self.outfeeds.update(outfeeds)
        self.failure.restore(record)

    def roll_back(self, flag: Any, state: Any) -> None:
        """If `flag` is true, discards the outfeed entries enqueued since `state` was saved."""
        counts, outfeeds, _ = state
        for feed, buffers in outfeeds.items():
            self.counts[feed] = jnp.where(flag, counts[feed], self.counts[feed])
            # In a longer buffer, the new entries now lie past the count.
            self.outfeeds[feed] = [
                jnp.where(flag, old, new) if len(new) == 1 else new
                for old, new in zip(buffers, self.outfeeds[feed], strict=True)
            ]

    def run_branches(self, feeds: set[int], *sides: Callable[[], Any]) -> list[Any]:
        """Runs each branch from the same feed cursors, then keeps each feed's furthest cursor."""
        start = {feed: self.counts[feed] for feed in feeds}
        end, results = start, []
        for side in sides:
            self.counts.update(start)
            results.append(side())
            end = {feed: jnp.maximum(count, self.counts[feed]) for feed, count in end.items()}
        self.counts.update(end)
        return results

    def infeed_cursors(self) -> dict[int, Any]:
        return {feed: self.counts[feed] for feed in self._infeeds}

    def dequeue(self, feed: int) -> list[Any]:
        return self.element(feed, self._count(feed))

    def element(self, feed: int, cursor: Any) -> list[Any]:
        """Returns the arrays of the infeed element at `cursor`, without consuming it."""
        return [self._replicas.unstack_fold(_row(buffer, cursor)) for buffer in self._infeeds[feed]]

    def enqueue(self, values: Sequence[Any], active: Any, *, feed: int, keep: Keep) -> list[Any]:
        cursor = self._count(feed)
        index = cursor if keep is Keep.ALL else 0

        def write(buffer: Any, value: Any) -> Any:
            row = self._replicas.stack_fold(value)
            if keep is Keep.SUM:
                row = row + _row(buffer, index)
            if active is not None:
                mask = self._replicas.stack_fold(jnp.broadcast_to(active, jnp.shape(value)))
                row = jnp.where(mask, row, _row(buffer, index))
            return lax.dynamic_update_index_in_dim(
                buffer, row, index, 0, allow_negative_indices=False
            )

        self.outfeeds[feed] = list(map(write, self.outfeeds[feed], values))
        return []

    def print(self, value: Any, active: Any, **style: Any) -> list[Any]:
        token = self.counts[CONSOLE]
        self.counts[CONSOLE] = print_in_order(self._replicas, token, value, active, **style)
        return []

    def _count(self, channel: int) -> Any:
        before = self.counts[channel]
        self.counts[channel] = before + 1
        return before


def _row(buffer: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(buffer, index, keepdims=False, allow_negative_indices=False)
