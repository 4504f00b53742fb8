"""Pooling and its gradient as elementwise operations on views, which the kernels can fuse."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ipu_ops.lowering.bodies import Atom
from ipu_ops.lowering.cpu.pooling import REDUCTIONS
from ipu_ops.tuned.atoms import NARROW, is_float, is_large, shape_of

_MOST_TAPS = 16  # In a window that is written out element by element.
_MOST_OVERLAPS = 4  # Of the windows that hold one element, each of which is a term of its gradient.


def pool(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """Expands a maximum, minimum or sum over windows."""
    combine, neutral = REDUCTIONS[eqn.primitive]
    is_plain = {*eqn.params["base_dilation"], *eqn.params["window_dilation"]} == {1}
    if not (is_plain and _suits(eqn, eqn.outvars[0])):
        return None
    return lambda x: functools.reduce(combine, _taps(eqn, x, neutral))


def unpool(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """Expands the gradient of max-pooling, in which each window's first maximum takes it all."""
    if eqn.params["select_prim"] is not lax.ge_p or _spans(eqn).prod() > _MOST_OVERLAPS:
        return None
    return functools.partial(_unpool, eqn) if _suits(eqn, eqn.invars[0]) else None


def _spans(eqn: JaxprEqn) -> np.ndarray:
    """Returns how many strides a window reaches into, along each axis."""
    return -(-np.array(eqn.params["window_dimensions"]) // eqn.params["window_strides"])


def _suits(eqn: JaxprEqn, pooled: Atom) -> bool:
    taps = math.prod(eqn.params["window_dimensions"])
    is_wide = is_large(pooled) and shape_of(pooled)[-1] >= NARROW
    return 1 < taps <= _MOST_TAPS and is_float(pooled) and is_wide


def _taps(eqn: JaxprEqn, x: jax.Array, neutral: float) -> list[jax.Array]:
    """Returns, for each place in a window, that element of every window."""
    window, strides = eqn.params["window_dimensions"], eqn.params["window_strides"]
    x = _pad(x, neutral, eqn.params["padding"])
    reach = np.subtract(x.shape, window) + 1
    return [lax.slice(x, tap, (reach + tap).tolist(), strides) for tap in np.ndindex(*window)]


def _unpool(eqn: JaxprEqn, cotangent: jax.Array, x: jax.Array) -> jax.Array:
    taps = _taps(eqn, x, -np.inf)
    # It does not test for equality with the maximum, since XLA may compute `x` twice, and round
    # it differently.
    best, first = taps[0], jnp.zeros_like(cotangent)
    for place, tap in enumerate(taps[1:], 1):
        best, first = lax.max(best, tap), jnp.where(tap > best, np.float32(place), first)

    # The input is cut into cells of one stride. A window starts at a cell, and may cover several.
    window, strides = (np.array(eqn.params[key]) for key in ("window_dimensions", "window_strides"))
    spans = _spans(eqn)
    cells = cotangent.shape + spans - 1
    places = np.arange(len(taps), dtype=np.float32).reshape(window)
    places = np.pad(places, [(0, n) for n in spans * strides - window], constant_values=-1)
    first, cotangent = (_pad(y, 0, [(n - 1, n - 1) for n in spans]) for y in (first, cotangent))
    shape = np.stack([cells, strides], 1).ravel().tolist()  # Each axis is a cell and a place in it.

    def from_windows(behind: np.ndarray) -> jax.Array:
        """Returns what each cell gets from the window that starts so many cells before it."""
        chosen, given = (
            lax.broadcast_in_dim(_cut(y, spans - 1 - behind, cells), shape, range(0, len(shape), 2))
            for y in (first, cotangent)
        )
        own = lax.broadcast_in_dim(
            _cut(places, behind * strides, strides), shape, range(1, len(shape), 2)
        )
        return jnp.where(chosen == own, given, 0)

    terms = [from_windows(np.array(behind)) for behind in np.ndindex(*spans)]
    covered = functools.reduce(lax.add, terms).reshape((cells * strides).tolist())
    sizes = zip(x.shape, covered.shape, eqn.params["padding"], strict=True)
    return _pad(covered, 0, [(-before, n + before - m) for n, m, (before, _) in sizes])


def _cut(x: Any, starts: Any, sizes: Any) -> Any:
    return x[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]


def _pad(x: jax.Array, value: float, edges: Sequence[tuple[int, int]]) -> jax.Array:
    """Pads or crops. Only padding needs a copy."""
    if np.max(edges) > 0:
        return lax.pad(x, np.float32(value), [(int(low), int(high), 0) for low, high in edges])
    return _cut(x, -np.array(edges)[:, 0], x.shape + np.sum(edges, 1))
