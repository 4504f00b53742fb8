"""Replaces each `gradients` marker (a placeholder equation) with a `jax.vjp` of its loss."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipu_ops.lowering.bodies import Atom, Body, contains, refs, variables
from ipu_ops.lowering.interpreter import Env, Interpreter, abstract, lookup
from ipu_ops.lowering.native import Native
from ipu_ops.lowering.primitives import assign_p, detach_p, gradients_p, loop_p


class GradientPath(NamedTuple):
    """The equations and variables through which a gradient flows from a loss to its inputs."""

    eqns: list[JaxprEqn]
    variables: set[Var]


def find_path(eqns: Sequence[JaxprEqn], xs: Iterable[Atom], loss: Atom) -> GradientPath:
    """Finds the equations that depend differentiably on `xs`, and on which `loss` depends."""
    tracked = set(_differentiable(xs))
    for eqn in eqns:
        if not tracked.isdisjoint(variables(eqn.invars)):
            tracked.update(_differentiable_results(eqn), refs(eqn.invars))  # It may write to them.

    needed = tracked.intersection(variables([loss]))
    between = []
    for eqn in reversed(eqns):
        sources = tracked.intersection(variables(eqn.invars))
        if sources and not needed.isdisjoint(_differentiable_results(eqn)):
            between.append(eqn)
            needed |= sources
    return GradientPath(between[::-1], needed)


def _differentiable(atoms: Iterable[Atom]) -> Iterable[Var]:
    return variables(atom for atom in atoms if jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _differentiable_results(eqn: JaxprEqn) -> Iterable[Var]:
    """Returns the outputs that a gradient can flow back from. Variable assignments block it."""
    if eqn.primitive in (assign_p, primitives.stop_gradient_p):
        return ()
    assigned = len(eqn.params["form"].cells) if eqn.primitive is loop_p else 0
    return _differentiable(eqn.outvars[: len(eqn.outvars) - assigned])


class GradientResolver(Interpreter):
    """Evaluates one body, putting a backward pass in place of each `gradients` marker.

    The equations since the previous marker run under `jax.vjp`, so the forward pass runs once and
    effects keep their order. If a gradient also flows through earlier equations, they are traced
    again, because an earlier `jax.vjp` has used up their custom derivative rules. XLA merges the
    copies. At each assignment to a variable, `on_assign` is called with the variable's index and
    new value, so that custom derivative rules that read the variable see that value.
    """

    def __init__(self, body: Body, on_assign: Callable[[int, Any], None]) -> None:
        super().__init__()
        self._body, self._on_assign = body, on_assign
        self.rules = dict.fromkeys((assign_p, loop_p), self._assign)

    def resolve(self, args: Sequence[Any]) -> list[Any]:
        env = self._body.environment(args)
        pending: list[JaxprEqn] = []
        for eqn in self._body.eqns:
            if eqn.primitive is gradients_p:
                self._differentiate(eqn, pending, env)
                pending = []
            else:
                pending.append(eqn)
        self.execute(pending, env)
        return lookup(env, self._body.outvars)

    def _differentiate(self, marker: JaxprEqn, pending: Sequence[JaxprEqn], env: Env) -> None:
        """Runs the `pending` equations under `jax.vjp`, storing results and gradients in `env`."""
        operands: Sequence[Atom] = marker.invars
        loss, *xs = operands
        path = find_path(self._body.eqns, xs, loss)
        _check_no_ref_is_written(self._body.eqns, path)
        on_path, fresh = set(map(id, path.eqns)), set(map(id, pending))
        eqns = [*(eqn for eqn in path.eqns if id(eqn) not in fresh), *pending]
        defined = {var for eqn in eqns for var in eqn.outvars}
        wanted = [var for eqn in pending for var in eqn.outvars]
        perturbed = {*xs, *(var for eqn in path.eqns for var in eqn.outvars)}

        def forward(seeds: list[Any]) -> tuple[Any, list[Any]]:
            seed_of = dict(zip(xs, seeds, strict=True))
            local = ChainMap({x: seed for x, seed in seed_of.items() if x not in defined}, env)
            for eqn in eqns:
                if eqn.primitive is gradients_p:
                    self._differentiate(eqn, [], local)
                elif id(eqn) in on_path:
                    _check_differentiable(eqn)
                    Native(silent=id(eqn) not in fresh).execute([eqn], local)
                else:
                    self._execute_detached(eqn, perturbed, local)
                # For an intermediate value, add a zero to it and differentiate by that.
                for var in seed_of.keys() & eqn.outvars:
                    local[var] = local[var] + seed_of[var]
            return local[loss], lookup(local, wanted)

        seeds = [jnp.zeros(x.aval.shape, x.aval.dtype) if x in defined else env[x] for x in xs]
        total, pull_back, results = jax.vjp(forward, seeds, has_aux=True)
        (gradients,) = pull_back(jnp.ones_like(total))
        env.update(zip([*wanted, *marker.outvars], [*results, *gradients], strict=True))

    def _assign(self, eqn: JaxprEqn, *args: Any) -> Any:
        results = self.default(eqn, *args)
        if eqn.primitive is assign_p:
            self._on_assign(eqn.params["cell"], results)
        else:
            for cell, value in eqn.params["form"].by_cell(results).items():
                self._on_assign(cell, value)
        return results

    def _execute_detached(self, eqn: JaxprEqn, perturbed: set[Var], env: Env) -> None:
        """Evaluates an equation that no gradient flows through, without differentiating it."""
        tracked = (var for var in _differentiable(eqn.invars) if var in perturbed)
        results: dict[Var, Any] = {}
        detached = {var: detach_p.bind(env[var]) for var in tracked}
        self.execute([eqn], ChainMap(results, detached, env))
        env.update(results)


def with_gradients(body: Body) -> Body:
    """Returns a slice of an unfinished trace with a backward pass in place of each marker."""
    if not contains(body.eqns, [gradients_p]):
        return body
    resolver = GradientResolver(body, on_assign=lambda _cell, _value: None)
    return Body.trace(lambda *args: resolver.resolve(args), map(abstract, body.invars)).prune()


def _check_no_ref_is_written(eqns: Sequence[JaxprEqn], path: GradientPath) -> None:
    writers = (eqn for eqn in eqns if eqn.primitive is not primitives.get_p)
    if any(ref in path.variables for eqn in writers for ref in refs(eqn.invars)):
        raise ValueError(
            "The gradient flows through a `jax.Ref`, whose writes it would miss. Make and use the "
            "Ref inside one `jax.jit` helper."
        )


def _check_differentiable(eqn: JaxprEqn) -> None:
    if eqn.primitive is loop_p and eqn.params["form"].bound is None:
        raise ValueError(
            "The gradient flows through a loop whose length is not known in advance. Give "
            "`while_loop` a `maximum_iterations`, or `repeat` a Python integer."
        )
