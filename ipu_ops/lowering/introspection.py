"""Reads the equations of a JAX trace that has not finished yet.

`gradients` needs them to tell at once which of its arguments the loss depends on. JAX has no public
function for this, so this module, and no other, reads undocumented attributes of its traces.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var


def trace_of(tracer: Any) -> Any:
    """Returns the JAX trace that a tracer belongs to."""
    return tracer._trace  # noqa: SLF001


def equations_so_far(trace: Any) -> Sequence[JaxprEqn]:
    """Returns the equations that an unfinished `make_jaxpr` trace has recorded."""
    return trace.frame.get_eqns()


def tracers_so_far(trace: Any) -> Mapping[Var, Any]:
    """Returns the tracer of each variable that an equation of an unfinished trace has used."""
    eqns = (x() if isinstance(x, weakref.ref) else x for x in trace.frame.tracing_eqns)
    tracers = (tracer for eqn in eqns for tracer in getattr(eqn, "in_tracers", ()))
    return {tracer.val: tracer for tracer in tracers if isinstance(tracer.val, Var)}


def captures_so_far(trace: Any) -> Mapping[Var, Any]:
    """Returns the values that an unfinished `make_jaxpr` trace closes over, by jaxpr variable."""
    return trace.frame.constvar_to_val


def wrapped_by(tracer: Any) -> tuple[Any, int | None]:
    """Returns the value inside a tracer of `grad`, `jvp` or `vmap`, and its mapped axis if any.

    For any other tracer, the value is `None`.
    """
    if hasattr(type(tracer), "batch_dim"):
        return tracer.val, tracer.batch_dim
    return (tracer.primal if hasattr(type(tracer), "primal") else None), None
