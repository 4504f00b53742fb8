"""Removes the prints and callbacks from a body, so that running it again shows nothing twice."""

from typing import Any

from jax.extend.core import JaxprEqn

from ipu_ops import errors
from ipu_ops.lowering.bodies import Body, map_jaxprs, walk
from ipu_ops.lowering.interpreter import Interpreter, abstract
from ipu_ops.lowering.primitives import branch_p, loop_p, print_p

_CALLBACKS = frozenset({print_p.name, "debug_callback", "debug_print", "io_callback"})


def silenced(body: Body) -> Body:
    """Returns `body` without its prints and callbacks, or `body` itself if it has none."""
    if not any(eqn.primitive.name in _CALLBACKS for eqn in walk(body.eqns)):
        return body
    return Body.trace(lambda *args: _Silencer().run(body, args), map(abstract, body.invars))


class _Silencer(Interpreter):
    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        if eqn.primitive.name in _CALLBACKS:
            if eqn.outvars:
                raise errors.UnimplementedError(
                    "The step uses the result of an `io_callback`, which must not run twice."
                )
            return []
        if eqn.primitive in (loop_p, branch_p):
            eqn = eqn.replace(params={k: map_jaxprs(silenced, x) for k, x in eqn.params.items()})
        elif any(inner.primitive.name in _CALLBACKS for inner in walk([eqn])):
            eqn = self.retrace(eqn)
        return super().default(eqn, *args)
