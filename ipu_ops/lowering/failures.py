"""Returns the first failed runtime check from compiled code to the host, as a failure record.

A record is a vector of uint32. Its first word is zero, or else the number of the failed check,
counted from 1. The rest are the bits of that check's details.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ipu_ops.lowering.bodies import Body, walk
from ipu_ops.lowering.check import Check
from ipu_ops.lowering.primitives import check_p
from ipu_ops.lowering.replicas import Replicas

_WORD = np.dtype(np.uint32)


@dataclasses.dataclass(frozen=True)
class Checks:
    """The distinct checks in some equations, in the order that a failure record numbers them."""

    items: tuple[Check, ...] = ()

    @classmethod
    def of(cls, eqns: Iterable[JaxprEqn]) -> Self:
        found = (eqn.params["check"] for eqn in walk(eqns) if eqn.primitive is check_p)
        return cls(tuple(dict.fromkeys(found)))

    def __bool__(self) -> bool:
        return bool(self.items)

    def blank(self) -> np.ndarray | None:
        """Returns a failure record in which nothing failed, or `None` if there are no checks."""
        sizes = [sum(dtype.itemsize for _, dtype in check.details) for check in self.items]
        return np.zeros(1 + max(sizes) // _WORD.itemsize, _WORD) if sizes else None

    def error_in(self, record: Any) -> Exception | None:
        """Fetches a failure record from the device, and returns its exception or `None`."""
        words = np.asarray(record)
        if not words[0]:
            return None
        check, data, values = self.items[words[0] - 1], words[1:].tobytes(), []
        for _, dtype in check.details:
            values.append(np.frombuffer(data, dtype, count=1)[0])
            data = data[dtype.itemsize :]
        return check.exception(values)


class Failure:
    """Tracks one replica's failure record while a kernel is being traced."""

    def __init__(self, checks: Checks, replicas: Replicas, record: Any) -> None:
        self.checks, self.replicas = checks, replicas
        self.record = record
        self._is_shared = True

    def note(self, check: Check, ok: Any, details: Sequence[Any]) -> None:
        """Records that `check` failed, if `ok` has a false element and no check failed earlier."""
        flags = jnp.ravel(ok)
        first = jnp.argmin(flags)
        number = np.array([self.checks.items.index(check) + 1], _WORD)
        bits = [lax.bitcast_convert_type(_item(x, first), _WORD).ravel() for x in details]
        words = jnp.concatenate([number, *bits])
        words = jnp.pad(words, (0, len(self.record) - len(words)))
        self.adopt(words, unless=_item(flags, first))

    def adopt(self, record: Any, *, unless: Any) -> None:
        """Sets this replica's record to `record`, if `unless` is false and no check has failed."""
        self.record = jnp.where(unless | (self.record[0] != 0), self.record, record)
        self._is_shared = False

    def shared(self) -> Any:
        """Returns the failure record of the first replica that failed. This is a collective."""
        if not self._is_shared and self.replicas.count > 1:
            records = self.replicas.all_gather(self.record, group=self.replicas.count)
            first = jnp.argmax(records[:, 0] != 0)
            self.restore(lax.dynamic_index_in_dim(records, first, keepdims=False))
        return self.record

    def restore(self, shared: Any) -> None:
        """Sets the failure record to one that is known to be equal on all replicas."""
        self.record, self._is_shared = shared, True

    def happened(self) -> Any:
        """Returns a traced flag that is true if a check has failed on any replica."""
        return self.shared()[0] != 0


def checks_first(body: Body) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """Splits a body's equations into those needed to run its checks, and all the others.

    The first list includes every equation with a side effect that precedes the last check.
    """
    positions = [i for i, eqn in enumerate(body.eqns) if Checks.of([eqn])]
    results = [var for i in positions for var in body.eqns[i].outvars]
    first = Body(body.invars, body.eqns[: positions[-1] + 1], results).prune().eqns
    taken = set(map(id, first))
    return list(first), [eqn for eqn in body.eqns if id(eqn) not in taken]


def _item(array: Any, position: Any) -> Any:
    flat = jnp.ravel(array)
    return lax.dynamic_index_in_dim(flat, position, keepdims=False, allow_negative_indices=False)
