"""Looks at a body while it is still being traced."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from ipu_ops.lowering.bodies import Atom
from ipu_ops.lowering.introspection import equations_so_far
from ipu_ops.lowering.primitives import gradients_p
from ipu_ops.tracing.frames import Frame


def probe(frame: Frame, values: Sequence[Any]) -> tuple[list[JaxprEqn], list[Atom]]:
    """Returns the equations of the unfinished trace `frame`, and the jaxpr atoms for `values`."""
    with frame.resumed():
        gradients_p.bind(*values)  # Its results go unused, so it is pruned.
    *eqns, marker = equations_so_far(frame.trace)
    return eqns, list(marker.invars)
