"""Operations that compute each row of their result from the same row of their operands."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core import primitives as p

from ipu_ops.lowering.interpreter import abstract


def _same(x: Any) -> Any:
    return x


# For each elementwise primitive, NumPy's function for the same operation on single numbers.
_ELEMENTWISE: Mapping[Primitive, Callable[..., Any]] = {
    **dict.fromkeys((p.convert_element_type_p, p.copy_p, p.stop_gradient_p), _same),
    **dict.fromkeys((p.add_p, p.add_jaxvals_p), np.add),
    p.abs_p: np.abs,
    p.and_p: np.bitwise_and,
    p.clamp_p: lambda low, x, high: np.clip(x, low, high),
    p.div_p: np.divide,
    p.eq_p: np.equal,
    p.ge_p: np.greater_equal,
    p.gt_p: np.greater,
    p.is_finite_p: np.isfinite,
    p.le_p: np.less_equal,
    p.lt_p: np.less,
    p.max_p: np.maximum,
    p.min_p: np.minimum,
    p.mul_p: np.multiply,
    p.ne_p: np.not_equal,
    p.neg_p: np.negative,
    p.not_p: np.invert,
    p.or_p: np.bitwise_or,
    p.pow_p: np.power,
    p.rsqrt_p: lambda x: 1 / np.sqrt(x),
    p.select_n_p: lambda which, *cases: cases[int(which)],
    p.sign_p: np.sign,
    p.sqrt_p: np.sqrt,
    p.square_p: np.square,
    p.sub_p: np.subtract,
    p.tanh_p: np.tanh,
}
# Reducing copies of one number gives that number. For a sum, that holds only for zero.
REDUCTIONS = (p.reduce_sum_p, p.reduce_max_p, p.reduce_min_p, p.reduce_and_p, p.reduce_or_p)
_SHAPE_PARAMETER = {p.broadcast_in_dim_p: "shape", p.reshape_p: "new_sizes"}
_BARRIER = lax.optimization_barrier_p
PRIMITIVES = (*_ELEMENTWISE, *REDUCTIONS, *_SHAPE_PARAMETER, p.integer_pow_p, _BARRIER)


class Operand(NamedTuple):
    """Says that a result equals the operand at this position."""

    position: int


def is_rowwise(eqn: JaxprEqn) -> bool:
    """Returns whether one of `PRIMITIVES` keeps the rows apart, given its parameters."""
    operand, result = abstract(eqn.invars[0]), abstract(eqn.outvars[0])
    if eqn.primitive in REDUCTIONS:
        return 0 not in eqn.params["axes"]
    if eqn.primitive is p.reshape_p:
        return operand.shape[:1] == result.shape[:1] and eqn.params["dimensions"] is None
    return len(eqn.outvars) == 1


def has_rows(eqn: JaxprEqn) -> list[bool]:
    """Returns which operands have a row for each row of the result. The others are broadcast."""
    if eqn.primitive is p.broadcast_in_dim_p and 0 not in eqn.params["broadcast_dimensions"]:
        return [False]
    return [abstract(atom).shape[:1] == abstract(eqn.outvars[0]).shape[:1] for atom in eqn.invars]


def for_rows(eqn: JaxprEqn, count: int) -> JaxprEqn:
    """Returns `eqn` with the parameters that it needs to compute only `count` rows."""
    if name := _SHAPE_PARAMETER.get(eqn.primitive):
        return eqn.replace(params=eqn.params | {name: (count, *eqn.params[name][1:])})
    return eqn


def folded(eqn: JaxprEqn, fills: Sequence[Any]) -> Any:
    """Returns the number that fills the result if the numbers `fills` fill the operands.

    `None` stands for an unknown number, in `fills` and as the result.
    """
    dtype = abstract(eqn.outvars[0]).dtype
    if any(x is None for x in fills) or (eqn.primitive is p.reduce_sum_p and fills[0] != 0):
        return None
    with np.errstate(all="ignore"):
        if eqn.primitive is p.integer_pow_p:
            return dtype.type(np.float_power(fills[0], eqn.params["y"]))
        return np.asarray(_ELEMENTWISE.get(eqn.primitive, _same)(*fills)).astype(dtype)[()]


def elsewhere(eqn: JaxprEqn, fills: Sequence[Any]) -> Any:
    """Like `folded`, but also uses identities such as `x + 0 = x`, and may return an `Operand`.

    It takes `0 * x` and `0 / x` to be 0, so a factor that is not finite spoils only the used rows.
    """
    if (fill := folded(eqn, fills)) is not None:
        return fill
    zeros, primitive = [x is not None and x == 0 for x in fills], eqn.primitive
    if (primitive is p.mul_p and any(zeros)) or (primitive is p.div_p and zeros[0]):
        return abstract(eqn.outvars[0]).dtype.type(0)
    if primitive in (p.add_p, p.add_jaxvals_p, p.sub_p) and zeros[1]:
        return Operand(0)
    if primitive in (p.add_p, p.add_jaxvals_p) and zeros[0]:
        return Operand(1)
    if primitive is p.select_n_p and fills[0] is not None:
        chosen = 1 + int(fills[0])
        return Operand(chosen) if fills[chosen] is None else fills[chosen]
    if primitive is p.select_n_p and all(zeros[1:]):
        return fills[1]
    return None
