"""Recomputes in a backward loop the residuals that follow cheaply from other residuals.

The derivative of a loop stores both `s` and `s * (1 - s)` for each gate in each step. Writing such
a value and reading it back takes longer than computing it again.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var, primitives

from ipu_ops.lowering.bodies import Body, free_variables, variables, walk
from ipu_ops.lowering.cpu.hoisting.equations import CHEAP, VIEWS, compares_floats
from ipu_ops.lowering.cpu.hoisting.loop import Loop
from ipu_ops.lowering.interpreter import Interpreter, abstract
from ipu_ops.lowering.jax_control import scan_operands


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Stands for a stack that was not stored. Step `t` has `fn(*(x[t] for x in stacks))`."""

    fn: Callable[..., Any]
    stacks: Sequence[Any]


def of(body: Body) -> set[Var]:
    """Returns the results of scans that are read only as `xs` by scans in the other direction."""
    scans = [eqn for eqn in body.eqns if eqn.primitive is primitives.scan_p]
    if len(scans) < 2:
        return set()
    is_reversed = {var: eqn.params["reverse"] for eqn in scans for var in eqn.outvars}
    needed = set(variables(body.outvars))
    for eqn in body.eqns:
        if not _can_recompute(eqn):
            needed.update(variables(eqn.invars))
            continue
        constants, initial, xs = scan_operands(eqn, eqn.invars)
        needed.update(variables([*constants, *initial]))
        needed.update(x for x in variables(xs) if is_reversed.get(x) == eqn.params["reverse"])
    return is_reversed.keys() - needed


def _can_recompute(eqn: JaxprEqn) -> bool:
    """A recomputed float may differ in its last bit, which would matter to `x == max(x, y)`."""
    is_pure_scan = eqn.primitive is primitives.scan_p and not eqn.effects
    return is_pure_scan and not any(map(compares_floats, walk([eqn])))


def derived(loop: Loop, spare: Collection[int]) -> set[Var]:
    """Returns the `ys` to leave out, given the positions of the results that may be a `Recipe`."""
    ys = {*variables(loop.ys)}
    known = loop.following([*loop.invariant, *ys], CHEAP)
    cheap = (x for x in loop.eqns if x.primitive in CHEAP and known.issuperset(variables(x.invars)))
    found = {var for eqn in cheap for var in eqn.outvars}
    found |= loop.invariant | loop.following(loop.xs, VIEWS)
    read = (y for position, y in enumerate(loop.ys, len(loop.carries)) if position not in spare)
    return (found & ys).difference(variables(read))


def run(loop: Loop, spare: Collection[int], run_rest: Callable[[Loop], list[Any]]) -> list[Any]:
    """Returns what `run_rest(loop)` would, but with a `Recipe` for each `derived` result."""
    dropped, count = {id(var) for var in derived(loop, spare)}, len(loop.carries)
    kept = [y for y in loop.ys if id(y) not in dropped]
    results = run_rest(loop.replace(ys=kept))
    stored = dict(zip(map(id, kept), results[count:], strict=True))
    stacks = {**loop.xs, **{y: stored[id(y)] for y in variables(kept)}}

    def recipe(y: Var) -> Recipe:
        sources = [x for x in (y, *free_variables(loop.needed([y], stacks))) if x in stacks]

        def fn(*items: Any) -> Any:
            return loop.evaluate([y], dict(zip(sources, items, strict=True)))[0]

        return Recipe(fn, [stacks[x] for x in sources])

    return [*results[:count], *(recipe(y) if id(y) in dropped else stored[id(y)] for y in loop.ys)]


def loop_of(eqn: JaxprEqn, operands: Sequence[Any]) -> Loop:
    """Returns a `scan` as a loop whose steps start by computing the `xs` that are a `Recipe`."""
    body = Body.of(eqn.params["jaxpr"])
    if not any(isinstance(x, Recipe) for x in operands):
        return Loop.of(eqn, body, operands)
    constants, initial, xs = scan_operands(eqn, operands)
    recipes = [x if isinstance(x, Recipe) else Recipe(lambda item: item, [x]) for x in xs]
    stacks, count = [x for recipe in recipes for x in recipe.stacks], len(constants) + len(initial)

    def step(*args: Any) -> list[Any]:
        items = iter(args[count:])
        computed = [recipe.fn(*(next(items) for _ in recipe.stacks)) for recipe in recipes]
        return Interpreter().run(body, [*args[:count], *computed])

    items = (ShapedArray(x.shape[1:], x.dtype, x.weak_type) for x in map(jax.typeof, stacks))
    longer = Body.trace(step, [*map(abstract, body.invars[:count]), *items])
    return Loop.of(eqn, longer, [*constants, *initial, *stacks])
