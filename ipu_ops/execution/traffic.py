"""Counts the infeed and outfeed elements that equations use, to size a kernel's buffers."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

from jax.extend.core import JaxprEqn

from ipu_ops.lowering.primitives import Keep, branch_p, dequeue_p, enqueue_p, loop_p, print_p

BUDGET = 16 * 2**20
"""The bytes of feed buffers that one kernel call may use, unless a single iteration needs more."""

_ELEMENT_OVERHEAD = 2048  # The host's cost of holding an element, however small it is.


@dataclasses.dataclass(frozen=True)
class Port:
    """One infeed or outfeed, with the types of its elements. `keep` is `None` for an infeed."""

    feed: int
    avals: tuple[Any, ...]
    keep: Keep | None

    @property
    def is_buffered(self) -> bool:
        """Whether the feed buffers every element, as opposed to only their sum or the last one."""
        return self.keep in (None, Keep.ALL)

    @property
    def nbytes(self) -> int:
        return max(_ELEMENT_OVERHEAD, sum(aval.size * aval.dtype.itemsize for aval in self.avals))


@dataclasses.dataclass(frozen=True)
class Traffic:
    """An upper bound on how often some equations dequeue from and enqueue to each feed.

    Attributes:
        uses: The bound for each feed, in one replica. It is infinite for an unbounded loop.
        exact: Whether the number of dequeues always equals the bound.
        fixed: Whether no feed is used in a loop or a branch, so that every bound is reached.
        prints: Whether the equations may print.
    """

    uses: Counter[Port]
    exact: bool = True
    fixed: bool = True
    prints: bool = False

    @classmethod
    def of(cls, eqns: Iterable[JaxprEqn]) -> Self:
        parts = [part for eqn in eqns if (part := cls._of_one(eqn))]
        uses = sum((part.uses for part in parts), Counter())
        exact, fixed = all(part.exact for part in parts), all(part.fixed for part in parts)
        return cls(uses, exact, fixed, any(part.prints for part in parts))

    @classmethod
    def _of_one(cls, eqn: JaxprEqn) -> Self | None:
        if eqn.primitive in (dequeue_p, enqueue_p):
            avals = tuple(atom.aval for atom in (*eqn.invars, *eqn.outvars))
            return cls(Counter([Port(eqn.params["feed"], avals, eqn.params.get("keep"))]))
        if eqn.primitive is print_p:
            return cls(Counter(), prints=True)
        if eqn.primitive is branch_p:
            false, true = (cls.of(body.eqns) for body in eqn.params["branches"])
            same = false.exact and true.exact and false.dequeues == true.dequeues
            uses = false.uses | true.uses
            return cls(uses, same, not uses, false.prints or true.prints)
        if eqn.primitive is loop_p and not eqn.params["form"].looks_ahead:
            form, once = eqn.params["form"], cls.of(eqn.params["body"].eqns)
            # The body of a loop of no iterations is still compiled, and needs its buffers.
            total = once.times(math.inf if form.bound is None else max(form.bound, 1))
            may_stop_short = form.conditional or form.bound == 0
            exact = once.exact and not (may_stop_short and once.dequeues)
            return dataclasses.replace(total, exact=exact, fixed=not once.uses)
        return None

    def times(self, factor: Any) -> Self:
        """Returns the traffic of running the equations `factor` times."""
        uses = Counter({port: count * factor for port, count in self.uses.items()})
        return dataclasses.replace(self, uses=uses)

    @functools.cached_property
    def dequeues(self) -> dict[int, int]:
        """The upper bound on the dequeues from each infeed, by the feed's index."""
        return {port.feed: count for port, count in self.uses.items() if port.keep is None}

    def nbytes(self, replicas: int) -> float:
        """Returns the bytes that all replicas need for the feeds that buffer every element."""
        ports = (port for port in self.uses if port.is_buffered)
        return replicas * sum(port.nbytes * self.uses[port] for port in ports)
