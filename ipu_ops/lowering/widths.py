"""The 64-bit values in a body."""

import jax
import numpy as np

from ipu_ops.lowering.bodies import Body, walk
from ipu_ops.precision import NARROW


def is_wide(body: Body) -> bool:
    """Whether a body holds a 64-bit value, at any depth."""
    inner = (atom for eqn in walk(body.eqns) for atom in (*eqn.invars, *eqn.outvars))
    atoms = (*body.invars, *body.outvars, *inner)
    return any(getattr(atom.aval, "dtype", None) in NARROW for atom in atoms)


def with_cast_result(body: Body, position: int, dtype: np.dtype) -> Body:
    """The same body, with one of its results converted to `dtype`."""
    outvars = list(body.outvars)
    with jax.enable_x64(True):
        (cast,) = jax.make_jaxpr(lambda x: x.astype(dtype))(outvars[position].aval).eqns
    cast, outvars[position] = cast.replace(invars=[outvars[position]]), cast.outvars[0]
    return body.replace(eqns=[*body.eqns, cast], outvars=outvars)
