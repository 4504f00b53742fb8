"""Follows one NaN or infinite element back through the operations that computed it.

An array may hold several, some of them harmless: a `where` may discard them, or a mask may be -inf
on purpose. So the search is by element, and needs no rule for each primitive. It runs an operation
again with some of its operands' non-finite elements made finite, and sees whether the result is.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ipu_ops.lowering.locations import Location

# Not every matrix of finite numbers has a finite result under these, so no stand-in is safe.
_FACTORIZATIONS = ("cholesky", "custom_linear_solve", "eig", "eigh", "lu", "triangular_solve")
_ELEMENTWISE = (
    *("add", "add_any", "sub", "mul", "div", "rem", "pow", "integer_pow", "square", "sqrt"),
    *("rsqrt", "exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh"),
    *("asin", "acos", "acosh", "atanh", "erf_inv", "lgamma", "digamma", "convert_element_type"),
)
_STAND_INS = (1.0, 0.5)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array on one replica.

    Attributes:
        is_shared: Whether all replicas compute it from the same values.
        origin: Where it came from, such as a `Computed`. It is kept only if the array has a
            non-finite element, so that all other intermediate values are freed.
        is_mask: Whether it is an array of booleans that was converted to numbers.
    """

    array: Any
    is_shared: bool = True
    origin: Any = None
    is_mask: bool = False

    @classmethod
    def of(cls, array: Any, origin: Any, *, is_shared: bool = True) -> "Value":
        is_float = jnp.issubdtype(array.dtype, jnp.inexact)
        is_spoilt = is_float and not np.isfinite(np.asarray(array)).all()
        return cls(array, is_shared, origin if is_spoilt else None)


@dataclasses.dataclass(frozen=True)
class Computed:
    """The origin of a value that `fn(*operands)` computed in a step, counted from a run's start."""

    fn: Callable[..., Any]
    operands: Sequence[Value]
    location: Location
    replica: int
    step: int

    def numbers_at(self, position: int) -> list[Any] | None:
        """Returns the numbers from which an elementwise operation computed one element."""
        if self.location.operation not in _ELEMENTWISE:
            return None
        arrays = np.broadcast_arrays(*(np.asarray(operand.array) for operand in self.operands))
        return [array.flat[position] for array in arrays]


class Element(NamedTuple):
    """One element of a value, by its index in the flattened array."""

    value: Value
    position: int

    @property
    def number(self) -> Any:
        return np.asarray(self.value.array).flat[self.position]


def ancestry(element: Element | None) -> Iterator[Element]:
    """Yields a non-finite element, the one that caused it, and so on.

    The last was computed from finite numbers, or was not computed at all.
    """
    while element is not None:
        yield element
        element = _cause(element) if isinstance(element.value.origin, Computed) else None


def is_alike(a: Any, b: Any) -> Any:
    """Returns where `a` and `b` are both NaN, both infinite or both finite."""
    return (np.isnan(a) == np.isnan(b)) & (np.isfinite(a) == np.isfinite(b))


def _cause(element: Element) -> Element | None:
    origin: Computed = element.value.origin
    suspects = _Suspects(origin.operands)
    if not len(suspects):
        return None
    if origin.location.operation in _FACTORIZATIONS:
        return suspects[0]
    for stand_in in _STAND_INS:

        def recurs(kept: int, stand_in: float = stand_in) -> bool:
            result = np.asarray(origin.fn(*suspects.operands_with(kept, stand_in)))
            return bool(is_alike(result.flat[element.position], element.number))

        if not recurs(0):
            return suspects[bisect.bisect_left(range(1, len(suspects)), True, key=recurs)]
    return None


class _Suspects:
    """The non-finite elements of an operation's operands. NaNs come before infinities."""

    def __init__(self, operands: Sequence[Value]) -> None:
        self._operands = operands
        distinct = [x for x in dict.fromkeys(operands) if x.origin is not None]
        nans = [(x, np.isnan(np.asarray(x.array))) for x in distinct]
        infinities = [(x, np.isinf(np.asarray(x.array)) & ~is_nan) for x, is_nan in nans]
        self._groups = [(x, np.flatnonzero(found)) for x, found in nans + infinities]
        self._starts = [0, *itertools.accumulate(len(found) for _, found in self._groups)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Element:
        group = bisect.bisect_right(self._starts, index) - 1
        value, positions = self._groups[group]
        return Element(value, int(positions[index - self._starts[group]]))

    def operands_with(self, kept: int, stand_in: float) -> list[Any]:
        """Returns the operands, with `stand_in` in place of all but the first `kept` suspects."""
        changed = {x: np.array(x.array, order="C") for x in dict(self._groups)}
        for (value, positions), start in zip(self._groups, self._starts, strict=False):
            changed[value].reshape(-1)[positions[max(0, kept - start) :]] = stand_in
        return [changed.get(x, x.array) for x in self._operands]
