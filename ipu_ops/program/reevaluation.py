"""Computes a value of the current step again, for other values of some variables."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipu_ops.lowering.bodies import Body, contains, free_variables, variables
from ipu_ops.lowering.gradients import with_gradients
from ipu_ops.lowering.introspection import tracers_so_far
from ipu_ops.lowering.native import Native
from ipu_ops.lowering.primitives import check_p
from ipu_ops.lowering.silencing import silenced
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.frames import require_frame
from ipu_ops.tracing.probing import probe


def reevaluate(value: Any, weights: Mapping[Variable, Any]) -> Any:
    """Returns what `value` would be if the variables held `weights`. JAX can transform this call.

    Only the equations between the variables and `value` run again. So the batch and the random
    numbers are the same, and nothing is assigned, printed or checked a second time.
    """
    frame = require_frame("An optimizer that evaluates the loss").owner_of(value)
    if frame is None:  # It is a constant.
        return value
    olds = [(old, var) for var in weights for old in frame.history.get(cell_of(var), [])]
    eqns, (result, *inputs) = probe(frame, [value, *(old for old, _ in olds)])

    changed, between = set(variables(inputs)), list[JaxprEqn]()
    for eqn in Body([], eqns, []).slice([result]).eqns:
        if not changed.isdisjoint(variables(eqn.invars)) and changed.isdisjoint(eqn.outvars):
            between.append(eqn)
            changed.update(eqn.outvars)
    if not between and result not in inputs:
        return value
    others = [var for var in free_variables(between) if var not in changed]
    # The value may hold gradients itself, as a gradient penalty does.
    body = silenced(with_gradients(Body([*inputs, *others], between, [result])))
    tracers = tracers_so_far(frame.trace)
    news = [jnp.asarray(weights[var], var.dtype) for _, var in olds]
    return _Unchecked().run(body, [*news, *(tracers[var] for var in others)])[0]


class _Unchecked(Native):
    """Drops the run-time checks, which the step's own weights and batch have passed."""

    def __init__(self) -> None:
        super().__init__()
        self.rules[check_p] = lambda eqn, *operands: eqn.params["check"].split(operands)[2]

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        return super().default(self.retrace(eqn) if contains([eqn], [check_p]) else eqn, *args)
