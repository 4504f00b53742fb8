"""Finds the values of a program that are divided among devices, and along which axis."""

from collections.abc import Collection, Mapping, Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from ipu_ops.lowering.bodies import Atom, Body, contains, inner_bodies
from ipu_ops.lowering.primitives import assign_p, branch_p, loop_p, stack_replicas_p
from ipu_ops.lowering.variation import Variation


def split_axis(shape: Sequence[int], devices: int) -> int | None:
    """Returns the first axis that `devices` can share equally, or `None`.

    >>> split_axis((50257, 768), 8), split_axis((10,), 8)
    (1, None)
    """
    fitting = (axis for axis, size in enumerate(shape) if size and size % devices == 0)
    return next(fitting, None) if devices > 1 else None


class ShardedValues:
    """The jaxpr variables that hold the values of cells, and the axis along which each is sharded.

    Only a value that is the same on all replicas can be sharded. XLA's partitioner chooses the
    layout of what is computed from these values.

    Args:
        cells: The index of the cell that each input of `body` holds, if it holds one.
        sharded: The indices of the cells to shard.

    Attributes:
        shapes: The shapes of the sharded values. It is empty if nothing is sharded.
        is_partitioned: Whether XLA partitions the program, for those values or `stack_replicas`.
    """

    def __init__(
        self,
        body: Body,
        cells: Mapping[Var, int],
        sharded: Collection[int],
        variation: Variation,
        devices: int,
    ) -> None:
        self._cells: dict[Atom, int] = dict(cells)
        is_stacked = devices > 1 and contains(body.eqns, [stack_replicas_p])
        if is_stacked or (sharded and devices > 1):
            self._visit(body)
        self._axes = {
            var: split_axis(var.aval.shape, devices) if cell in sharded else None
            for var, cell in self._cells.items()
            if var not in variation
        }
        self.shapes = frozenset(var.aval.shape for var in self._axes if self.axis(var) is not None)
        self.is_partitioned = is_stacked or bool(self.shapes)

    def __contains__(self, atom: Atom) -> bool:
        """Returns whether `atom` is a cell's value that all replicas share, sharded or whole."""
        return not isinstance(atom, Literal) and atom in self._axes

    def axis(self, atom: Atom) -> int | None:
        return self._axes[atom] if atom in self else None

    def _visit(self, body: Body) -> None:
        for eqn in body.eqns:
            if eqn.primitive is assign_p:
                self._cells[eqn.outvars[0]] = eqn.params["cell"]
            elif eqn.primitive in (loop_p, branch_p):
                self._visit_inside(eqn)

    def _visit_inside(self, eqn: JaxprEqn) -> None:
        operands = eqn.invars if eqn.primitive is loop_p else eqn.invars[1:]
        if eqn.primitive is loop_p:  # A pipeline's buffers start as zeros that no cell holds.
            for side in (operands, eqn.outvars):
                values = eqn.params["form"].by_cell(side).items()
                self._cells |= {x: cell for cell, x in values if not isinstance(x, Literal)}
        for body in inner_bodies(eqn):
            self._copy(operands, body.invars)
            self._visit(body)
            self._copy(body.outvars, eqn.outvars)

    def _copy(self, sources: Sequence[Atom], others: Sequence[Var]) -> None:
        for source, other in zip(sources, others, strict=True):
            if not isinstance(source, Literal) and source in self._cells:
                self._cells.setdefault(other, self._cells[source])


NOTHING_SHARDED = ShardedValues(Body([], [], []), {}, (), Variation(1), 1)
