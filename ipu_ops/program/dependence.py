"""Which variables a value of the body being traced is computed from."""

from collections.abc import Sequence
from typing import Any

from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.primitives import read_p
from ipu_ops.program.autodiff import probe
from ipu_ops.program.frames import require_frame
from ipu_ops.program.store import current_store
from ipu_ops.program.variables import Variable


def variables_behind(values: Sequence[Any]) -> set[Variable]:
    """The store's variables on which some values depend, with or without a gradient."""
    frame = require_frame("A step")
    eqns, atoms = probe(frame, values)
    cells = list(frame.tracing.cells)
    reads = (eqn for eqn in Body([], eqns, []).slice(atoms).eqns if eqn.primitive is read_p)
    used = {cells[eqn.params["cell"]] for eqn in reads}
    return {variable for variable in current_store().variables.values() if variable._cell in used}
