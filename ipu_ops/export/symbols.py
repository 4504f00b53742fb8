"""Learns from traces with symbolic sizes what a model requires of its axes, and does with them."""

import bisect
import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from ipu_ops.export.axes import BATCH, Features, axes_in
from ipu_ops.lowering.bodies import Body, inner_bodies, walk
from ipu_ops.lowering.primitives import check_p

_LIMITS = [2**exponent for exponent in range(25)]
_UNBOUNDED = {"min": 1, "max": None}
_TRUSTED = ("jax.", "ipu_ops.")  # Their comparisons only choose among ways to get one result.
_watching = threading.RLock()


def settled(features: Features, trace: Callable[[Any], object]) -> Features:
    """Decides what a declaration left open: which `None`s are one axis, and each axis's bounds.

    Raises:
        Exception: Whatever the model raises if it cannot be traced with symbolic sizes.
    """
    apart = features.apart()
    if len(apart.axes) > len(features.axes):
        with contextlib.suppress(Exception):  # Then the model needs some of them to be equal.
            unequal = {k: apart.sample[k] + i for i, k in enumerate(apart.axes)}
            trace(apart.at(apart.sample | {k: unequal[k] for k in unequal.keys() - features.axes}))
            return _with_limits(apart, trace)
    return _with_limits(features, trace)


def _with_limits(features: Features, trace: Callable[[Any], object]) -> Features:
    """Narrows each axis to the sizes that the model takes, where the declaration set no bound."""

    def error_at(types: Any) -> Exception | None:
        try:
            trace(types)
        except Exception as error:  # Model code can raise anything.
            return error
        return None

    def error_in(bounded: Features) -> Exception | None:
        return error_at(bounded.at(bounded.symbols(batch=features.batch)))

    def widened(known: Features, name: str, side: str) -> Features:
        """Moves one bound as far from the sample's size as the symbolic trace allows."""

        def works(bound: int) -> bool:
            return not error_in(known.bounded(name, **{side: bound}))

        unbounded = known.bounded(name, **{side: _UNBOUNDED[side]})
        if not (error := error_in(unbounded)):
            return unbounded
        size, step = sample[name], features.axes[name].multiple_of
        if side == "max":
            bound = _largest(works, size)
            beyond = features.axes[name].nearest(bound + 1)
        else:
            bound = bisect.bisect_left(range(size), True, lo=1, key=works)
            beyond = (bound - 1) // step * step
        if bound == _LIMITS[-1] or not error_at(features.at(sample | {name: beyond})):
            raise error  # The model takes more than that, and only the symbol is in its way.
        return known.bounded(name, **{side: bound})

    if not error_in(features):
        return features
    known, sample = features, features.sample
    open_ends = [
        (name, side)
        for name, axis in features.axes.items()
        for side, default in _UNBOUNDED.items()
        if getattr(axis, side) == default
    ]
    for name, side in open_ends:
        known = known.bounded(name, **{side: sample[name]})
    if error := error_in(known):
        raise error
    for name, side in open_ends:
        known = widened(known, name, side)
    return known


def _largest(works: Callable[[int], bool], known: int) -> int:
    """Returns the largest number that `works`, in few trials if that is a power of two."""

    def last_of(numbers: Any) -> int:
        return bisect.bisect(numbers, False, key=lambda n: not works(n))

    powers = [n for n in _LIMITS if n > known]
    low = [known, *powers][last_of(powers)]
    if low == _LIMITS[-1] or not works(low + 1):
        return low
    return low + 1 + last_of(range(low + 2, 2 * low))


@contextlib.contextmanager
def comparisons() -> Iterator[set[str]]:
    """Yields a set that gains `a - b` whenever model code tests symbolic sizes for `a == b`.

    JAX answers such a test with "unequal", where a real size may well be equal. It has no hook for
    this, so the class of symbolic sizes is patched for the duration.
    """
    (symbol,) = jax.export.symbolic_shape("n")
    kind, found = type(symbol), set[str]()

    def watched(compare: Callable[..., bool]) -> Callable[..., bool]:
        def method(size: Any, other: Any = 0) -> bool:
            caller = inspect.currentframe().f_back.f_globals.get("__name__", "")  # type: ignore[union-attr]
            if not caller.startswith(_TRUSTED):
                with contextlib.suppress(TypeError, ValueError):  # `other` is not a size.
                    if isinstance(other, kind) or other == int(other):
                        found.add(str(size - (other if isinstance(other, kind) else int(other))))
            return compare(size, other)

        return method

    with _watching:
        originals = {name: vars(kind).get(name) for name in ("__eq__", "__ne__", "__bool__")}
        for name, original in originals.items():
            setattr(kind, name, watched(original or (lambda *_: True)))
        try:
            yield found
        finally:
            for name, original in originals.items():
                setattr(kind, name, original) if original else delattr(kind, name)


def keeps_the_batch(body: Body) -> bool:
    """Returns whether each result of a trace with a symbolic batch has a part for each example.

    This must hold for intermediate values too, so it is false after any sum, maximum or product
    over the examples, even one that would change the results only for rare inputs.
    """

    def batch_sizes(atom: Any) -> list[Any]:
        return [size for size in getattr(atom.aval, "shape", ()) if BATCH in axes_in(size)]

    def is_by_example(atom: Any) -> bool:
        match batch_sizes(atom):
            case [size]:
                return size % jax.export.symbolic_shape(BATCH, scope=size.scope)[0] == 0
        return False

    def keeps(eqn: JaxprEqn) -> bool:
        if eqn.primitive is check_p or not any(map(batch_sizes, eqn.invars)):
            return True
        is_call = any(batch_sizes(var) for inner in inner_bodies(eqn) for var in inner.invars)
        return is_call or all(map(is_by_example, eqn.outvars))

    leads = all(str(x.aval.shape[:1]) == f"({BATCH},)" and is_by_example(x) for x in body.outvars)
    return leads and all(map(keeps, walk(body.eqns)))
