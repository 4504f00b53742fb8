"""Passes over `divisor` markers, each of which is the total weight that a loss divides by."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from ipu_ops import errors
from ipu_ops.lowering.bodies import CALLS, Atom, Body, contains, free_variables, variables, walk
from ipu_ops.lowering.interpreter import Interpreter
from ipu_ops.lowering.primitives import dequeue_p, divisor_p, enqueue_p


def count_divisors(body: Body) -> int:
    return sum(eqn.primitive is divisor_p for eqn in walk(body.eqns))


class Divisors(Interpreter):
    """Replaces each `divisor` marker with `replace(this replica's count, the replicas' mean)`."""

    def __init__(self, replace: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.rules[divisor_p] = lambda _, *counts: replace(*counts)

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        if not contains([eqn], [divisor_p]):
            return super().default(eqn, *args)
        if eqn.primitive in CALLS:
            return self.inline(eqn, *args)
        raise errors.UnimplementedError(
            "A loss with `weights` is computed inside a loop or a branch of the step, where its "
            "weights cannot be counted over several batches. Return the logits or predictions "
            "from there, and call the loss outside."
        )


def counting_part(body: Body, state: Mapping[Var, Atom]) -> tuple[list[JaxprEqn], list[Var]]:
    """Returns the equations of a step that compute the divisors of its weighted losses.

    Args:
        state: Maps each loop-carried input of the step to the output that gives its next value.

    Returns:
        The equations, and the state that they must carry from step to step.
    """
    roots = [var for eqn in body.eqns if contains([eqn], [divisor_p]) for var in eqn.outvars]
    dequeues = [eqn for eqn in body.eqns if eqn.primitive is dequeue_p]
    while True:
        eqns = body.slice(roots).eqns
        used = {*free_variables(eqns), *variables(roots)}
        carried = [var for var in state if var in used]
        # An infeed that is read twice in a step must be read twice here, to stay in step.
        feeds = {eqn.params["feed"] for eqn in eqns if eqn.primitive is dequeue_p}
        read = [var for eqn in dequeues if eqn.params["feed"] in feeds for var in eqn.outvars]
        if not (missing := {*variables(state[var] for var in carried), *read}.difference(roots)):
            _check_no_inner_feeds(eqns)
            return list(eqns), carried
        roots += missing


def _check_no_inner_feeds(eqns: Sequence[JaxprEqn]) -> None:
    if contains((eqn for eqn in eqns if eqn.primitive is not dequeue_p), [dequeue_p, enqueue_p]):
        raise errors.UnimplementedError(
            "The `weights` of a loss come from a loop or a branch that uses a feed, so they cannot "
            "be counted ahead of the update. Use the feed outside that loop or branch."
        )
