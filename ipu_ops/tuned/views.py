"""The primitives that only rearrange their operand, as functions of its view."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from ipu_ops.tuned.atoms import shape_of
from ipu_ops.tuned.walks import View


def rearrange(eqn: JaxprEqn, view: View) -> list[View]:
    """Returns the views that `eqn` makes of its one operand, or none if it must copy."""
    views = RULES[eqn.primitive.name](view, shape_of(eqn.outvars[0]), **eqn.params)
    return views if all(views) else []


def _reshape(view: View, shape: Sequence[int], dimensions: Any = None, **_: Any) -> list[Any]:
    return [(view if dimensions is None else view.transpose(dimensions)).reshape(shape)]


def _slice(
    view: Any, shape: Sequence[int], start_indices: Any, strides: Any, **_: Any
) -> list[Any]:
    spans = zip(start_indices, shape, strides or [1] * len(shape), strict=True)
    for axis, span in enumerate(spans):
        view = view and view.slice(axis, *map(int, span))
    return [view]


def _reverse(view: Any, shape: Sequence[int], dimensions: Sequence[int]) -> list[Any]:
    for axis in dimensions:
        view = view and view.slice(axis, shape[axis] - 1, shape[axis], -1)
    return [view]


def _split(view: View, _: Sequence[int], sizes: Sequence[int], axis: int) -> list[Any]:
    starts = itertools.accumulate(map(int, sizes), initial=0)
    return [view.slice(axis, start, int(n)) for start, n in zip(starts, sizes, strict=False)]


RULES: Mapping[str, Callable[..., list[Any]]] = {
    "broadcast_in_dim": lambda view, s, **params: [
        view.broadcast(s, params["broadcast_dimensions"])
    ],
    "transpose": lambda view, _, permutation: [view.transpose(permutation)],
    "reshape": _reshape,
    "squeeze": lambda view, shape, **_: [view.reshape(shape)],
    "slice": _slice,
    "rev": _reverse,
    "split": _split,
    **dict.fromkeys(("copy", "stop_gradient"), lambda view, _: [view]),
}
