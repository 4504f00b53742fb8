"""What the values of the body being traced are computed from."""

from collections.abc import Sequence
from typing import Any

from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.interpreter import abstract
from ipu_ops.lowering.primitives import all_reduce_p, read_p
from ipu_ops.program.autodiff import probe
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.frames import require_frame


class Sources:
    """All that some values depend on, with or without a gradient."""

    def __init__(self, values: Sequence[Any]) -> None:
        frame = require_frame("A step")
        eqns, atoms = probe(frame, values)
        self._body, self._cells = Body([], eqns, []).slice(atoms), list(frame.tracing.cells)

    def variables(self) -> set[Variable]:
        return self._variables_in(self._body)

    def has_count_of_all_replicas(self) -> bool:
        """Whether they use a sum or mean over replicas of one number that no weight affects."""
        sums = (eqn for eqn in self._body.eqns if eqn.primitive is all_reduce_p)
        scalars = (
            self._body.slice(eqn.outvars) for eqn in sums if not abstract(eqn.outvars[0]).shape
        )
        return any(not any(v.trainable for v in self._variables_in(part)) for part in scalars)

    def _variables_in(self, body: Body) -> set[Variable]:
        read = {self._cells[eqn.params["cell"]] for eqn in body.eqns if eqn.primitive is read_p}
        return {
            variable for variable in current_store().variables.values() if variable._cell in read
        }
