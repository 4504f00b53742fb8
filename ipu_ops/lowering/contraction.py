"""Fuses a gradient's sum over a device's replicas into the matmul or convolution computing it.

Otherwise each of those replicas would materialise a whole gradient, only for them to be added up.
A product already contracts an axis, so the replicas' operands are concatenated along that axis.
"""

from collections import Counter
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from ipu_ops.lowering.bodies import Body, variables
from ipu_ops.lowering.primitives import all_reduce_p

# A key for the lowering's rules, which is only interpreted and never bound. Its `chain` is the
# product, and then the equations that rearrange its result.
joint_product_p = Primitive("ipu_joint_product")

_REARRANGEMENTS = (primitives.transpose_p, primitives.reshape_p, primitives.squeeze_p)


def contract_replicas(body: Body) -> Body:
    """Marks for fusion each matmul or convolution whose only use is a reduction over replicas."""
    reductions = [e for e in body.eqns if e.primitive is all_reduce_p and not e.params["group"]]
    if not reductions:
        return body
    producers = {var: eqn for eqn in body.eqns for var in eqn.outvars}
    uses = Counter(variables([*body.outvars, *(var for eqn in body.eqns for var in eqn.invars)]))

    def sole_sources(eqn: JaxprEqn) -> list[JaxprEqn]:
        sources = (producers.get(var) for var in variables(eqn.invars[:1]) if uses[var] == 1)
        if (source := next(sources, None)) is None:
            return []
        return [*sole_sources(source), source] if source.primitive in _REARRANGEMENTS else [source]

    replaced: dict[int, list[JaxprEqn]] = {}
    for reduction in reductions:
        if (chain := sole_sources(reduction)) and (axes := _summed_axes(chain[0])):
            params = {"chain": chain, "axes": axes, "mean": reduction.params["mean"]}
            joint = chain[0].replace(
                primitive=joint_product_p, outvars=reduction.outvars, params=params
            )
            replaced |= {id(eqn): [] for eqn in (*chain, reduction)} | {id(chain[0]): [joint]}
    return body.replace(eqns=[new for eqn in body.eqns for new in replaced.get(id(eqn), [eqn])])


def join(stacked: Any, axis: int) -> Any:
    """Merges the leading replica axis of `stacked` into axis `axis` of one replica's array."""
    return lax.collapse(jnp.moveaxis(stacked, 0, axis), axis, axis + 2)


def _summed_axes(eqn: JaxprEqn) -> tuple[int, int] | None:
    result: Any = eqn.outvars[0].aval
    if result.dtype not in (jnp.float32, jnp.float64):  # A narrower sum could overflow.
        return None
    if eqn.primitive is primitives.dot_general_p:
        (left, right), _ = eqn.params["dimension_numbers"]
        return (left[0], right[0]) if left else None
    is_convolution = eqn.primitive is primitives.conv_general_dilated_p
    if is_convolution and eqn.params["feature_group_count"] == 1:
        numbers = eqn.params["dimension_numbers"]
        return numbers.lhs_spec[1], numbers.rhs_spec[1]
    return None
