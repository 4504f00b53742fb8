"""Finds 64-bit values in a body, and casts a body's results."""

import jax
import numpy as np

from ipu_ops.lowering.bodies import Body, walk
from ipu_ops.precision import NARROW


def is_wide(body: Body) -> bool:
    """Returns whether a body or any of its inner jaxprs has a 64-bit value."""
    inner = (atom for eqn in walk(body.eqns) for atom in (*eqn.invars, *eqn.outvars))
    atoms = (*body.invars, *body.outvars, *inner)
    return any(getattr(atom.aval, "dtype", None) in NARROW for atom in atoms)


def with_cast_result(body: Body, position: int, dtype: np.dtype) -> Body:
    """Returns a copy of `body` whose result at `position` is cast to `dtype`."""
    outvars = list(body.outvars)
    with jax.enable_x64(True):
        (cast,) = jax.make_jaxpr(lambda x: x.astype(dtype))(outvars[position].aval).eqns
    cast, outvars[position] = cast.replace(invars=[outvars[position]]), cast.outvars[0]
    return body.replace(eqns=[*body.eqns, cast], outvars=outvars)
