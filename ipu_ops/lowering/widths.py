"""Finds 64-bit values in a jaxpr."""

from ipu_ops.lowering.bodies import Body, walk
from ipu_ops.precision import NARROW


def is_wide(body: Body) -> bool:
    """Returns whether a body or any of its inner jaxprs has a 64-bit value."""
    inner = (atom for eqn in walk(body.eqns) for atom in (*eqn.invars, *eqn.outvars))
    atoms = (*body.invars, *body.outvars, *inner)
    return any(getattr(atom.aval, "dtype", None) in NARROW for atom in atoms)
