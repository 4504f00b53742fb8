"""Rewrites equations that the kernels lack in terms of those that they have."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from ipu_ops.tuned import products
from ipu_ops.tuned.graph import SMALL, is_supported, shape_of

_Function = Callable[..., Any]
_HALVES = jnp.bfloat16, jnp.float16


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
        and mode is lax.GatherScatterMode.FILL_OR_DROP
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


_RULES: Mapping[Primitive, Callable[[JaxprEqn], _Function | None]] = {
    primitives.conv_general_dilated_p: _in_single_precision,
    primitives.dot_general_p: _in_single_precision,
    primitives.integer_pow_p: _integer_power,
    primitives.not_p: _negation,
    primitives.gather_p: _gather,
    primitives.scatter_add_p: _scatter_add,
}
