"""Runs a program that is a single kernel, without going through its plan.

XLA runs a tiny step in microseconds, which is less than Python needs to pass the values down from a
`Program` to its `Kernel` and back. Where each value goes is the same in every run, so a
`DirectCall` works that out once. It does nothing else: it declines a run that needs anything more.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipu_ops.execution.kernel import Kernel
from ipu_ops.execution.run import RUNS_IN_FLIGHT, STATE_LOCK, Holder, Stored
from ipu_ops.execution.target import Target
from ipu_ops.lowering.bodies import Atom


class DirectCall:
    """A plain kernel, bound to the cells (variables) and the constants of one program.

    Args:
        cells: All the program's cells, by index.
        reads: The index of the cell behind each jaxpr variable that holds a cell's old value.
        others: The jaxpr variables of the constants, followed by those of the arguments.
        results: The jaxpr variables of the program's results.

    Attributes:
        results: For each result, its position among the outputs, and its `Distribution`.
    """

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        cells: Sequence[Holder],
        reads: Mapping[Atom, int],
        others: Sequence[Atom],
        constants: Sequence[Any],
        results: Sequence[Atom],
    ) -> None:
        self._kernel, self._target = kernel, target
        known = {var: target.put(x, var) for var, x in zip(others, constants, strict=False)}
        numbers = {var: number for number, var in enumerate(others[len(constants) :])}
        # A plain kernel has no infeeds, and no record of checks.
        self._inputs: list[Any] = [*map(known.get, kernel.inputs), {}, None]
        self._arguments, self._reads = list[Any](), list[Any]()
        for position, var in enumerate(kernel.inputs):
            if var in numbers:
                self._arguments.append((position, numbers[var], var, target.sharding(var)))
            elif var in reads:
                self._reads.append((position, cells[reads[var]], target.form(var)))
        self._writes: list[Any] = [(cells[cell], *rest) for cell, *rest in kernel.commits]
        places = {var: position for position, var in enumerate(kernel.outputs)}
        self.results = [(places[var], target.distribution(var)) for var in results]

    def run(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """Runs the kernel, stores the cells that it assigns, and returns all its outputs.

        Returns `None` and does nothing if a cell has to be loaded first, or if another run is in
        progress and so may be using a buffer that this one would donate.
        """
        executable, inputs = self._kernel.executable, self._inputs.copy()
        for position, number, var, sharding in self._arguments:
            value = args[number]
            is_placed = type(value) is np.ndarray or getattr(value, "sharding", 0) is sharding
            inputs[position] = value if is_placed else self._target.put(value, var)
        with STATE_LOCK:
            if RUNS_IN_FLIGHT:
                return None
            for position, cell, form in self._reads:
                stored = cell.initialize()
                if stored.form != form:
                    return None
                inputs[position] = stored.array
            # `executable(...)` and `Stored(...)` would each add 3% to the time of a tiny step.
            outputs = executable.__call__(*inputs)[0]
            for cell, position, distribution, form in self._writes:
                cell.stored = tuple.__new__(Stored, (outputs[position], distribution, None, form))
        return outputs
