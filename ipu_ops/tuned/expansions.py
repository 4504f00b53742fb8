"""Rewrites equations that the kernels lack in terms of those that they have."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, primitives

from ipu_ops.lowering.cpu.hoisting.equations import ONE_MINUS_SQUARE
from ipu_ops.lowering.cpu.pooling import REDUCTIONS
from ipu_ops.tuned import pooling, products
from ipu_ops.tuned.atoms import dtype_of, is_float, is_large, shape_of

Expanded: TypeAlias = Callable[..., Any] | None
"""A function of an equation's operands, or `None` to keep the equation."""

_WIDENED = np.float32, jnp.bfloat16, jnp.float16
_FILL, _PROMISE = lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


def expansion(eqn: JaxprEqn) -> Expanded:
    rule = _RULES.get(eqn.primitive)
    return rule(eqn) if rule else None


def _in_single_precision(eqn: JaxprEqn) -> Expanded:
    """XLA too computes a product of half-precision arrays in single precision."""
    atoms = *eqn.invars, *eqn.outvars
    if all(map(is_float, atoms)) or not all(dtype_of(atom) in _WIDENED for atom in atoms):
        return None
    if eqn.primitive is primitives.dot_general_p and not products.is_worthwhile(eqn):
        return None

    def product(*operands: jax.Array) -> jax.Array:
        params = eqn.params | {"preferred_element_type": None}
        result = eqn.primitive.bind(*(x.astype(np.float32) for x in operands), **params)
        return result.astype(dtype_of(eqn.outvars[0]))

    return product


def _integer_power(eqn: JaxprEqn) -> Expanded:
    def power(x: jax.Array, n: int) -> jax.Array:
        if n < 0:
            return 1 / power(x, -n)
        if n == 1:
            return x
        return power(x, n - 1) * x if n % 2 else lax.square(power(x, n // 2))

    n = eqn.params["y"]
    return functools.partial(power, n=n) if n and is_float(eqn.invars[0]) else None


def _division(eqn: JaxprEqn) -> Expanded:
    """XLA too multiplies by the reciprocal of a constant."""
    x, divisor = eqn.invars
    if not (is_float(x) and is_large(x) and isinstance(divisor, Literal)) or shape_of(divisor):
        return None
    is_moderate = 1e-30 < abs(number := np.float32(divisor.val)) < 1e30
    return (lambda x, _: x * (1 / number)) if is_moderate else None


def _negation(eqn: JaxprEqn) -> Expanded:
    return (lambda x: x ^ True) if is_large(eqn.invars[0]) else None


def _picks_from_rows(eqn: JaxprEqn) -> bool:
    """Returns whether a gather or scatter has one index into each row, as a loss's labels are."""
    array, indices = eqn.invars[:2]
    if not (is_float(array) and is_large(array) and eqn.params["mode"] in (_FILL, _PROMISE)):
        return False
    *rows, columns = shape_of(array)
    leading, last = tuple(range(len(rows))), (len(rows),)
    return (
        columns < 2**24  # The indices are compared as floats.
        and shape_of(indices) == (*rows, 1, 1)
        and tuple(eqn.params["dimension_numbers"]) == ((), last, last, leading, leading)
    )


def _is_picked(array: jax.Array, index: jax.Array) -> jax.Array:
    columns = jnp.arange(array.shape[-1], dtype=np.float32)
    return lax.broadcast_to_rank(columns, array.ndim) == index


def _gather(eqn: JaxprEqn) -> Expanded:
    def pick(x: jax.Array, indices: jax.Array) -> jax.Array:
        index, fill = indices[..., 0].astype(np.float32), eqn.params["fill_value"]
        clamped = lax.clamp(np.float32(0), index, np.float32(x.shape[-1] - 1))
        picked = jnp.where(_is_picked(x, clamped), x, 0).sum(-1, keepdims=True)
        if eqn.params["mode"] is _PROMISE:
            return picked
        return jnp.where(index == clamped, picked, np.float32(np.nan if fill is None else fill))

    return pick if _picks_from_rows(eqn) else None


def _scatter_add(eqn: JaxprEqn) -> Expanded:
    def add(x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        return x + jnp.where(_is_picked(x, indices[..., 0].astype(np.float32)), updates, 0)

    return add if _picks_from_rows(eqn) else None


_RULES: Mapping[Primitive, Callable[[JaxprEqn], Expanded]] = {
    primitives.conv_general_dilated_p: _in_single_precision,
    primitives.dot_general_p: _in_single_precision,
    primitives.integer_pow_p: _integer_power,
    primitives.div_p: _division,
    primitives.not_p: _negation,
    **dict.fromkeys(ONE_MINUS_SQUARE, lambda _: lambda x: (1 + x) * (1 - x)),
    **dict.fromkeys(REDUCTIONS, pooling.pool),
    primitives.select_and_scatter_add_p: pooling.unpool,
    primitives.gather_p: _gather,
    primitives.scatter_add_p: _scatter_add,
}
