"""Questions about a trace that is still open.

`gradients` must say at once which of its arguments reach the loss, which takes the equations
traced so far. JAX exports no function for that, so these read attributes of its tracers.
They are the only such place in the library.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var


def trace_of(tracer: Any) -> Any:
    """The trace that made a tracer."""
    return tracer._trace


def equations_so_far(trace: Any) -> Sequence[JaxprEqn]:
    """What a `make_jaxpr` trace has recorded."""
    return trace.frame.get_eqns()


def captures_so_far(trace: Any) -> Mapping[Var, Any]:
    """The values that a `make_jaxpr` trace has closed over, by the variables for them."""
    return trace.frame.constvar_to_val
