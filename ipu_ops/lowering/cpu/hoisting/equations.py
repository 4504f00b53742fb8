"""The kinds of equations that may leave a loop."""

import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var
from jax.extend.core import primitives as p

from ipu_ops.lowering.bodies import Atom, Body, computation
from ipu_ops.lowering.interpreter import abstract

ADDITIONS = {p.add_p, p.add_jaxvals_p}
VIEWS = {p.transpose_p, p.reshape_p, p.squeeze_p, p.copy_p}
EXPANSIONS = {p.broadcast_in_dim_p, p.iota_p}
LINEAR = {
    *ADDITIONS, *VIEWS, p.sub_p, p.neg_p, p.broadcast_in_dim_p, p.concatenate_p, p.pad_p, p.rev_p,
    p.slice_p, lax.split_p,
}  # fmt: skip
COMPARISONS = {p.eq_p, p.ne_p, p.lt_p, p.le_p, p.gt_p, p.ge_p}
# JAX 0.12 has a primitive for `1 - x**2`, which it uses in the derivative of `tanh`.
ONE_MINUS_SQUARE = {lax.one_minus_square_p} if hasattr(lax, "one_minus_square_p") else set()
CHEAP = {
    *ADDITIONS, *VIEWS, p.broadcast_in_dim_p, p.sub_p, p.mul_p, p.neg_p, p.square_p,
    p.integer_pow_p, p.tanh_p, p.logistic_p, *ONE_MINUS_SQUARE,
}  # fmt: skip
"""Continuous operations that take less time than storing and loading their result."""

MOVABLE = {
    *LINEAR, *EXPANSIONS, *COMPARISONS, *CHEAP, p.abs_p, p.and_p, p.clamp_p,
    p.convert_element_type_p, p.div_p, p.dot_general_p, p.dynamic_slice_p, p.erf_p, p.exp_p,
    p.expm1_p, p.gather_p, p.log1p_p, p.log_p, p.max_p, p.min_p, p.not_p, p.or_p, p.pow_p,
    p.reduce_max_p, p.reduce_min_p, p.reduce_sum_p, p.rsqrt_p, p.select_n_p, p.sign_p, p.sqrt_p,
    p.stop_gradient_p,
}  # fmt: skip
"""Operations that give the same result wherever they run, and under `vmap` too."""


def is_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive is p.dot_general_p


def compares_floats(eqn: JaxprEqn) -> bool:
    if eqn.primitive not in COMPARISONS:
        return False
    return jnp.issubdtype(abstract(eqn.invars[0]).dtype, jnp.inexact)


def multiplications(eqn: JaxprEqn) -> int:
    """Returns the number of multiplications in a matrix product, and 0 for any other equation."""
    if not is_product(eqn):
        return 0
    (summed, _), _ = eqn.params["dimension_numbers"]
    shape = abstract(eqn.invars[0]).shape
    return int(abstract(eqn.outvars[0]).size * math.prod(shape[axis] for axis in summed))


def without_repeats(body: Body, same: dict[Var, Var]) -> Body:
    """Drops each equation that repeats an earlier one, given the inputs that are the `same`."""
    same, eqns, seen = dict(same), [], dict[Hashable, JaxprEqn]()

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else same.get(atom, atom) for atom in atoms]

    for eqn in body.prune().eqns:
        eqn = eqn.replace(invars=renamed(eqn.invars))
        first = (
            seen.setdefault(computation(eqn, eqn.invars), eqn) if eqn.primitive in MOVABLE else eqn
        )
        if first is eqn:
            eqns.append(eqn)
        else:
            same.update(zip(eqn.outvars, first.outvars, strict=True))
    return body.replace(eqns=eqns, outvars=renamed(body.outvars))
