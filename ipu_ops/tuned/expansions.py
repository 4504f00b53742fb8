"""Rewrites equations that the kernels lack in terms of those that they have."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, primitives

from ipu_ops.lowering.cpu import pooling
from ipu_ops.lowering.cpu.hoisting.equations import ONE_MINUS_SQUARE
from ipu_ops.tuned import products
from ipu_ops.tuned.graph import SMALL, is_supported, shape_of

_Function = Callable[..., Any]
_HALVES = jnp.bfloat16, jnp.float16
_MOST_TAPS = 16  # In a window that is written out element by element.


def expansion(eqn: JaxprEqn) -> _Function | None:
    rule = _RULES.get(eqn.primitive)
    return rule(eqn) if rule else None


def _is_large(atom: Any) -> bool:
    return is_supported(atom) and atom.aval.size >= SMALL


def _in_single_precision(eqn: JaxprEqn) -> _Function | None:
    """XLA too computes a product of half-precision arrays in single precision."""
    dtypes = {atom.aval.dtype for atom in [*eqn.invars, *eqn.outvars]}  # type: ignore[attr-defined]
    if dtypes == {np.dtype(np.float32)} or not all(d in (np.float32, *_HALVES) for d in dtypes):
        return None
    if eqn.primitive is primitives.dot_general_p and not products.is_worthwhile(eqn):
        return None

    def product(*operands: jax.Array) -> jax.Array:
        params = eqn.params | {"preferred_element_type": None}
        result = eqn.primitive.bind(*(x.astype(np.float32) for x in operands), **params)
        return result.astype(eqn.outvars[0].aval.dtype)  # type: ignore[attr-defined]

    return product


def _integer_power(eqn: JaxprEqn) -> _Function | None:
    def power(x: jax.Array, n: int) -> jax.Array:
        if n < 0:
            return 1 / power(x, -n)
        if n == 1:
            return x
        return power(x, n - 1) * x if n % 2 else lax.square(power(x, n // 2))

    n = eqn.params["y"]
    return functools.partial(power, n=n) if n and is_supported(eqn.invars[0]) else None


def _division(eqn: JaxprEqn) -> _Function | None:
    """XLA too multiplies by the reciprocal of a constant."""
    x, divisor = eqn.invars
    if not (_is_large(x) and isinstance(divisor, Literal) and 1e-30 < abs(divisor.val) < 1e30):
        return None
    return lambda x, _: x * (1 / np.float32(divisor.val))


def _negation(eqn: JaxprEqn) -> _Function | None:
    return (lambda x: x ^ True) if _is_large(eqn.invars[0]) else None


def _picks_from_rows(array: Any, indices: Any, numbers: Any, mode: Any) -> bool:
    """Returns whether a gather or scatter has one index into each row, as a loss's labels are."""
    *rows, columns = shape_of(array) or (0,)
    window, collapsed, mapped, batching, index_batching = numbers
    leading, last = tuple(range(len(rows))), (len(rows),)
    return (
        _is_large(array)
        and array.aval.dtype == np.float32
        and columns < 2**24  # The indices are compared as floats.
        and mode in (lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
        and shape_of(indices) == (*rows, 1, 1)
        and (window, collapsed, mapped, batching, index_batching)
        == ((), last, last, leading, leading)
    )


def _is_picked(array: jax.Array, indices: jax.Array) -> jax.Array:
    columns = lax.broadcast_to_rank(jnp.arange(array.shape[-1], dtype=np.float32), array.ndim)
    return columns == indices[..., 0].astype(np.float32)


def _gather(eqn: JaxprEqn) -> _Function | None:
    def pick(x: jax.Array, indices: jax.Array) -> jax.Array:
        picked = jnp.where(_is_picked(x, indices), x, 0).sum(-1, keepdims=True)
        index, fill = indices[..., 0].astype(np.float32), eqn.params["fill_value"]
        is_inside = (index >= 0) & (index < x.shape[-1])
        return jnp.where(is_inside, picked, np.float32(np.nan if fill is None else fill))

    params = eqn.params["dimension_numbers"], eqn.params["mode"]
    return pick if _picks_from_rows(*eqn.invars, *params) else None  # type: ignore[call-arg]


def _scatter_add(eqn: JaxprEqn) -> _Function | None:
    def add(x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        return x + jnp.where(_is_picked(x, indices), updates, 0)

    params = eqn.params["dimension_numbers"], eqn.params["mode"]
    return add if _picks_from_rows(*eqn.invars[:2], *params) else None  # type: ignore[call-arg]


def _taps(x: jax.Array, window: Sequence[int], strides: Sequence[int]) -> list[jax.Array]:
    """Returns, for each place in a window, that element of every window."""
    reach = np.subtract(x.shape, window) + 1
    return [lax.slice(x, tap, (reach + tap).tolist(), strides) for tap in np.ndindex(*window)]


def _pool(eqn: JaxprEqn) -> _Function | None:
    combine, neutral = pooling.REDUCTIONS[eqn.primitive]
    window, padding = eqn.params["window_dimensions"], eqn.params["padding"]

    def pool(x: jax.Array) -> jax.Array:
        if np.any(padding):
            x = lax.pad(x, np.float32(neutral), [(*edges, 0) for edges in padding])
        return functools.reduce(combine, _taps(x, window, eqn.params["window_strides"]))

    is_plain = {*eqn.params["base_dilation"], *eqn.params["window_dilation"]} == {1}
    return pool if is_plain and _has_small_windows(eqn, eqn.outvars[0]) else None


def _unpool(eqn: JaxprEqn) -> _Function | None:
    """The gradient of max-pooling with windows that lie side by side."""
    window = eqn.params["window_dimensions"]

    def unpool(cotangent: jax.Array, x: jax.Array) -> jax.Array:
        taps = _taps(x, window, window)
        best, first = functools.reduce(lax.max, taps), np.float32(len(taps) - 1)
        for place in reversed(range(len(taps) - 1)):
            first = jnp.where(taps[place] == best, np.float32(place), first)
        # Each axis is split in two: the window, and the place in it.
        shape = [n for pair in zip(cotangent.shape, window, strict=True) for n in pair]
        outer, inner = range(0, len(shape), 2), range(1, len(shape), 2)
        places = jnp.arange(len(taps), dtype=np.float32).reshape(window)
        is_first = lax.broadcast_in_dim(first, shape, outer) == lax.broadcast_in_dim(
            places, shape, inner
        )
        spread = jnp.where(is_first, lax.broadcast_in_dim(cotangent, shape, outer), 0)
        covered = spread.reshape(np.multiply(cotangent.shape, window).tolist())
        margins = [(0, n - m, 0) for n, m in zip(x.shape, covered.shape, strict=True)]
        return lax.pad(covered, np.float32(0), margins) if np.any(margins) else covered

    is_tiled = tuple(window) == tuple(eqn.params["window_strides"]) and not np.any(
        eqn.params["padding"]
    )
    is_max = eqn.params["select_prim"] is lax.ge_p
    return unpool if is_tiled and is_max and _has_small_windows(eqn, eqn.invars[0]) else None


def _has_small_windows(eqn: JaxprEqn, pooled: Any) -> bool:
    is_small = 1 < math.prod(eqn.params["window_dimensions"]) <= _MOST_TAPS
    return is_small and _is_large(pooled) and pooled.aval.dtype == np.float32


_RULES: Mapping[Primitive, Callable[[JaxprEqn], _Function | None]] = {
    primitives.conv_general_dilated_p: _in_single_precision,
    primitives.dot_general_p: _in_single_precision,
    primitives.integer_pow_p: _integer_power,
    primitives.div_p: _division,
    primitives.not_p: _negation,
    **dict.fromkeys(ONE_MINUS_SQUARE, lambda _: lambda x: (1 + x) * (1 - x)),
    **dict.fromkeys(pooling.REDUCTIONS, _pool),
    primitives.select_and_scatter_add_p: _unpool,
    primitives.gather_p: _gather,
    primitives.scatter_add_p: _scatter_add,
}
