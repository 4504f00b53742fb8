"""Finds what some values of the step being traced are computed from."""

from collections.abc import Sequence
from typing import Any

from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.interpreter import abstract
from ipu_ops.lowering.primitives import all_reduce_p, read_p
from ipu_ops.program.autodiff import probe
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.frames import require_frame


class Dependencies:
    """The equations that some values depend on, whether or not a gradient flows through them."""

    def __init__(self, values: Sequence[Any]) -> None:
        frame = require_frame("A step")
        eqns, atoms = probe(frame, values)
        self._body, self._cells = Body([], eqns, []).slice(atoms), list(frame.tracing.cells)

    def variables(self) -> set[Variable]:
        """Returns the variables that the values are computed from."""
        return self._variables_in(self._body)

    def has_count_of_all_replicas(self) -> bool:
        """Returns whether the values use a count over all replicas, such as one of tokens.

        A count is a scalar that is summed or averaged over replicas, and that depends on no
        trainable variable.
        """
        sums = (eqn for eqn in self._body.eqns if eqn.primitive is all_reduce_p)
        scalars = (
            self._body.slice(eqn.outvars) for eqn in sums if not abstract(eqn.outvars[0]).shape
        )
        return any(not any(v.trainable for v in self._variables_in(part)) for part in scalars)

    def _variables_in(self, body: Body) -> set[Variable]:
        read = {self._cells[eqn.params["cell"]] for eqn in body.eqns if eqn.primitive is read_p}
        return {
            variable for variable in current_store().variables.values() if cell_of(variable) in read
        }
