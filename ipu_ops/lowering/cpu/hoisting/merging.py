"""Joins the products that stay in a loop, such as one for each gate, into as few as possible.

`x @ a` and `x @ b` become the halves of `x @ [a, b]`, and `x @ a + y @ b` becomes
`[x, y] @ [a; b]`. The joined weights are stored before the loop, as row-major `[k, n]`.
"""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, primitives

from ipu_ops.lowering.bodies import Atom, nbytes, variables
from ipu_ops.lowering.cpu.hoisting.equations import ADDITIONS
from ipu_ops.lowering.cpu.hoisting.loop import Loop, apply_p
from ipu_ops.lowering.interpreter import abstract


class Group(NamedTuple):
    """Products that become one.

    Attributes:
        total: The addition that gives their sum, or `None` if they share their left operand.
        others: The other terms of that sum.
    """

    products: Sequence[JaxprEqn]
    total: JaxprEqn | None = None
    others: Sequence[Atom] = ()


def merge(loop: Loop) -> Loop:
    """Returns the loop with one product for each of its `groups`."""
    replaced: dict[int, list[JaxprEqn]] = {}
    for group in groups(loop):
        joined = _summed(loop, group) if group.total else _side_by_side(loop, group)
        replaced |= {id(eqn): [] for eqn in group.products}
        replaced[id(group.total or group.products[0])] = [joined]
    return loop.replace(eqns=[new for eqn in loop.eqns for new in replaced.get(id(eqn), [eqn])])


def groups(loop: Loop) -> list[Group]:
    """Returns the products to join. A group of one is a product whose weights are transposed."""
    products = {eqn.outvars[0]: eqn for eqn in loop.eqns if _has_matrix(loop, eqn)}
    found = []
    for eqn in loop.eqns:
        if eqn.primitive in ADDITIONS and not _is_partial_sum(loop, eqn):
            terms = _terms(loop, eqn)
            own = [products[x] for x in variables(terms) if x in products and _used_once(loop, x)]
            alike = [x for x in own if _form(x) == _form(own[0]) and _rows(x) == _rows(own[0])]
            if len(alike) > 1:
                joined = {id(products.pop(x.outvars[0]).outvars[0]) for x in alike}
                found.append(Group(alike, eqn, [x for x in terms if id(x) not in joined]))
    siblings = collections.defaultdict[tuple[Atom, Hashable], list[JaxprEqn]](list)
    for eqn in products.values():
        siblings[eqn.invars[0], _form(eqn)].append(eqn)
    found += [Group(x) for x in siblings.values() if len(x) > 1 or _summed_axes(x[0])[1]]
    copied = [eqn.invars[1] for group in found for eqn in group.products]
    return found if nbytes(copied) <= loop.room else []


def _has_matrix(loop: Loop, eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` multiplies a value by a constant matrix on its right."""
    if not loop.applies_weights(eqn) or loop.varies(eqn.invars[1]):
        return False
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    return len(summed) == 1 and not batch and abstract(eqn.invars[1]).ndim == 2


def _summed_axes(eqn: JaxprEqn) -> tuple[int, int]:
    ((left,), (right,)), _ = eqn.params["dimension_numbers"]
    return left, right


def _form(eqn: JaxprEqn) -> Hashable:
    """Returns what products must have in common to be joined."""
    types = ((x.dtype, x.weak_type) for x in map(abstract, (*eqn.invars, *eqn.outvars)))
    return _summed_axes(eqn)[0], eqn.params["precision"], *types


def _rows(eqn: JaxprEqn) -> tuple[int, ...]:
    return abstract(eqn.outvars[0]).shape


def _used_once(loop: Loop, atom: Atom) -> bool:
    return len(loop.users[atom]) == 1


def _is_partial_sum(loop: Loop, eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` is an addition that only another addition reads."""
    if eqn.primitive not in ADDITIONS or not _used_once(loop, eqn.outvars[0]):
        return False
    (user,) = loop.users[eqn.outvars[0]]
    return user is not None and user.primitive in ADDITIONS


def _terms(loop: Loop, addition: JaxprEqn) -> list[Atom]:
    terms, waiting = [], list[Atom](addition.invars)
    while waiting:
        atom = waiting.pop()
        source = loop.producers.get(atom) if loop.varies(atom) else None
        if source and _is_partial_sum(loop, source):
            waiting += source.invars
        else:
            terms.append(atom)
    return terms[::-1]


def _weights(loop: Loop, group: Group, axis: int) -> Any:
    matrices = loop.evaluate([eqn.invars[1] for eqn in group.products], {})
    pairs = zip(group.products, matrices, strict=True)
    return lax.concatenate([x.T if _summed_axes(eqn)[1] else x for eqn, x in pairs], axis)


def _multiply(like: JaxprEqn, x: Any, weights: Any) -> Any:
    numbers = ((_summed_axes(like)[0],), (0,)), ((), ())
    return primitives.dot_general_p.bind(x, weights, **like.params | {"dimension_numbers": numbers})


def _side_by_side(loop: Loop, group: Group) -> JaxprEqn:
    first, weights = group.products[0], _weights(loop, group, axis=1)
    results = [eqn.outvars[0] for eqn in group.products]

    def fn(x: Any) -> Sequence[Any]:
        product, widths = _multiply(first, x, weights), [abstract(x).shape[-1] for x in results]
        return lax.split(product, widths, x.ndim - 1) if len(widths) > 1 else [product]

    return first.replace(
        primitive=apply_p, invars=first.invars[:1], outvars=results, params={"fn": fn}
    )


def _summed(loop: Loop, group: Group) -> JaxprEqn:
    assert group.total
    first, count, weights = group.products[0], len(group.products), _weights(loop, group, axis=0)

    def fn(*operands: Any) -> Sequence[Any]:
        joined = lax.concatenate(operands[:count], _summed_axes(first)[0])
        return [functools.reduce(lax.add, operands[count:], _multiply(first, joined, weights))]

    operands = [*(eqn.invars[0] for eqn in group.products), *group.others]
    return group.total.replace(primitive=apply_p, invars=operands, params={"fn": fn})
