"""Reads a flat body as a graph of nodes, in which rearranging an array is free."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from ipu_ops.lowering.bodies import Atom, Body, variables
from ipu_ops.tuned import convolutions, products, views
from ipu_ops.tuned.nodes import (
    ColumnSum,
    Given,
    Map,
    Node,
    Operand,
    RowReduction,
    Slice,
    Value,
    Window,
    Write,
)
from ipu_ops.tuned.walks import View, Walk

SMALL = 2**12  # With fewer elements than this, XLA's code is done before a kernel has started.
NARROW = 8  # With rows or runs shorter than this, a kernel spends its time between them.
_LONGEST_ROW = 2**16  # A row that is reduced must fit in the cache, several times over.
_SYNONYMS = {"add_any": "add", "and": "min", "or": "max", "xor": "ne"}  # Truth is 0 or 1.


def is_supported(atom: Atom) -> bool:
    return getattr(atom.aval, "dtype", None) in (np.float32, np.bool_) and atom.aval.size > 0


class Graph:
    """The nodes of a body, in the order of its equations.

    An elementwise result keeps the axes in the order that its operands have in memory. So a
    convolution's result stays channels-last up to the next one, whatever the program's own layout.

    Args:
        operations: The names of the kernels' elementwise operations.
        small: Arrays with fewer elements than this are left to XLA.
    """

    def __init__(self, body: Body, operations: Collection[str], small: int = SMALL) -> None:
        self.nodes: list[Node] = []
        self._operations, self._small = operations, small
        self._values: dict[Var, Value] = {}
        self._orders: dict[tuple[int, ...], Sequence[int]] = {}  # The latest for each shape.
        self._readers: dict[Var, list[JaxprEqn | None]] = defaultdict(list)
        self._last_effect: list[Node] = []
        for eqn in body.eqns:
            for var in variables(eqn.invars):
                self._readers[var].append(eqn)
        for var in variables(body.outvars):
            self._readers[var].append(None)
        for eqn in body.eqns:
            values = self._read(eqn) or self._leave_to_xla(eqn)
            self._values.update(zip(eqn.outvars, values, strict=True))
        self.results = [self.value(atom).node for atom in body.outvars]

    def value(self, atom: Atom) -> Value:
        if isinstance(atom, Literal):
            return self._given(atom)
        if atom not in self._values:
            self._values[atom] = self._given(atom)
        return self._values[atom]

    def _add(self, node: Node) -> Value:
        self.nodes.append(node)
        return Value(node, node.view)

    def _given(self, atom: Atom, sources: Sequence[Node] = ()) -> Value:
        return self._add(Given(atom=atom, order=range(len(shape_of(atom))), sources=sources))

    def _leave_to_xla(self, eqn: JaxprEqn) -> list[Value]:
        sources = [self.value(var).node for var in variables(eqn.invars)]
        if eqn.effects or len(eqn.outvars) != 1:  # One node stands for the equation as a whole.
            earlier = self._last_effect if eqn.effects else []
            sources = [self._given(Var(ShapedArray((), np.bool_)), [*sources, *earlier]).node]
            self._last_effect = sources if eqn.effects else self._last_effect
        return [self._given(var, sources) for var in eqn.outvars]

    def _copied(self, atom: Atom, value: Value) -> Value:
        """Returns `value` as XLA lays it out, which is a copy unless it is laid out so already."""
        is_dense = value.view == View.dense(shape_of(atom)) and not isinstance(value.node, Slice)
        is_dense &= value.node.size == atom.aval.size
        return value if is_dense else self._given(atom, [value.node])

    def _read(self, eqn: JaxprEqn) -> list[Value] | None:
        if eqn.primitive.name in ("dynamic_slice", "dynamic_update_slice"):
            return self._window(eqn)
        if eqn.effects or not eqn.invars or not all(map(is_supported, [*eqn.invars, *eqn.outvars])):
            return None
        name, operands = eqn.primitive.name, list(map(self.value, eqn.invars))
        is_float = all(atom.aval.dtype == np.float32 for atom in eqn.invars)  # type: ignore[union-attr]
        if name in views.RULES and len(operands) == 1:
            results = views.rearrange(eqn, operands[0].view)
            return results and [Value(operands[0].node, view) for view in results]  # type: ignore[return-value]
        if name == "concatenate":
            return self._concatenation(eqn, operands)
        if name == "convert_element_type":
            if eqn.params["new_dtype"] == eqn.invars[0].aval.dtype:  # type: ignore[union-attr]
                return operands
            return None if is_float else [self._map(eqn, "copy", operands)]
        if name in ("reduce_sum", "reduce_max") and is_float:
            return self._reduction(eqn, *operands)
        if name == "dot_general" and is_float and products.is_worthwhile(eqn):
            return [
                self._add(products.describe(eqn, *operands, self._wanted_order(eqn.outvars[0])))
            ]  # type: ignore[call-arg]
        if name == "conv_general_dilated" and is_float:
            return [self._convolution(eqn, operands)]
        name = _SYNONYMS.get(name, name)
        if name in self._operations and not eqn.params.get("accuracy"):
            is_choice = name != "select_n" or len(operands) == 3
            return [self._map(eqn, name, operands)] if is_choice else None
        return None

    def _map(self, eqn: JaxprEqn, operation: str, values: Sequence[Value]) -> Value:
        shape = shape_of(eqn.outvars[0])
        spread = [
            Value(node, view.broadcast(shape, range(len(view.axes)))) for node, view in values
        ]
        order = self._order(shape, spread)
        operands = [Operand(node, view.walk(order)) for node, view in spread]
        if operation == "add":
            operation, operands = self._contracted(eqn, operands)
        tied = (getattr(x.node, "columns", None) for x in operands if _is_per_row(x))
        node = Map(
            atom=eqn.outvars[0],
            order=order,
            operation=operation,
            operands=operands,
            columns=next(tied, None),
        )
        return self._add(node)

    def _order(self, shape: tuple[int, ...], values: Sequence[Value]) -> Sequence[int]:
        """Chooses the order in memory of a result's axes: that of the operand with most to read."""
        lead = max(values, key=lambda x: (x.view.distinct, not isinstance(x.node, Given))).view
        if lead.distinct == math.prod(shape) or shape not in self._orders:
            self._orders[shape] = lead.memory_order()
        return self._orders[shape]

    def _contracted(self, eqn: JaxprEqn, terms: list[Operand]) -> tuple[str, Sequence[Operand]]:
        """Joins a sum with a product that nothing else reads.

        That is decided here and not for each kernel, because a value must round alike wherever it
        is recomputed: a gradient may compare it with its own maximum.
        """
        for atom, term, other in zip(eqn.invars, terms, terms[::-1], strict=True):
            node = term.node
            is_private = (
                node.atom is atom and isinstance(atom, Var) and len(self._readers[atom]) == 1
            )
            is_product = (
                isinstance(node, Map) and node.operation == "mul" and node.size >= self._small
            )
            if is_private and is_product and term.is_pointwise:
                return "multiply_add", [*node.operands, other]  # type: ignore[attr-defined]
        return "add", terms

    def _reduction(self, eqn: JaxprEqn, value: Value) -> list[Value] | None:
        shape, (result,), axes = shape_of(eqn.invars[0]), eqn.outvars, eqn.params["axes"]
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        if all(shape[axis] == 1 for axis in axes):
            return [Value(value.node, value.view.transpose(kept))]
        order = value.view.memory_order()
        operand = Operand(value.node, value.view.walk(order))
        if (
            math.prod(shape) < self._small
            or value.view.distinct < math.prod(shape)
            or _is_per_row(operand)
        ):
            return None
        result_order = [kept.index(axis) for axis in order if axis in kept]
        target = View.dense(shape_of(result), result_order).broadcast(shape, kept).walk(order)
        common: dict[str, Any] = {"atom": result, "order": result_order, "operands": [operand]}
        match target.loops:
            case [(_, 1), (columns, 0)] if NARROW <= columns <= _LONGEST_ROW:
                node: Node = RowReduction(**common, operation=eqn.primitive.name, columns=columns)
            case [*_, (run, 0), (columns, 1)] if min(run, columns) >= NARROW:
                if eqn.primitive.name != "reduce_sum":
                    return None
                node = ColumnSum(**common, target=target)
            case _:
                return None
        return [self._add(node)]

    def _concatenation(self, eqn: JaxprEqn, values: Sequence[Value]) -> list[Value] | None:
        shape, axis = shape_of(eqn.invars[0]), eqn.params["dimension"]
        if math.prod(shape) < self._small or any(shape_of(atom) != shape for atom in eqn.invars):
            return None
        order = self._order(shape, values)
        whole = View.dense(shape_of(eqn.outvars[0]), order)
        parts = [whole.slice(axis, i * shape[axis], shape[axis]) for i in range(len(values))]
        targets = [part.walk(order) for part in parts if part]
        if targets[0].inner[1] != 1:
            return None
        operands = [Operand(node, view.walk(order)) for node, view in values]
        return [
            self._add(Write(atom=eqn.outvars[0], order=order, operands=operands, targets=targets))
        ]

    def _window(self, eqn: JaxprEqn) -> list[Value] | None:
        """Reads a dynamic slice or update of the first axis, such as a loop's for each step."""
        (result,), is_update = eqn.outvars, eqn.primitive.name == "dynamic_update_slice"
        base, part = eqn.invars[0], eqn.invars[1] if is_update else result
        shape, order = shape_of(part), range(len(shape_of(part)))
        if (
            not is_supported(part)
            or math.prod(shape) < self._small
            or shape[1:] != shape_of(base)[1:]
        ):
            return None
        index: Atom = eqn.invars[1 + is_update]
        if index.aval.dtype != np.int32 or (is_update and len(self._readers.get(base, ())) != 1):
            return None
        window = Window(self._copied(base, self.value(base)).node, self.value(index).node)
        if not is_update:
            sources = [self.value(atom).node for atom in eqn.invars]
            return [
                self._add(
                    Slice(atom=result, order=order, sources=[*sources, window.base], window=window)
                )
            ]
        node, view = self.value(part)
        operands, targets = [Operand(node, view.walk(order))], [Walk.dense(math.prod(shape))]
        return [
            self._add(
                Write(atom=result, order=order, operands=operands, targets=targets, window=window)
            )
        ]

    def _convolution(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Value:
        node = convolutions.describe(eqn, *operands)
        node = node or convolutions.describe(eqn, *map(self._copied, eqn.invars, operands))
        assert node
        value = self._add(node)
        # The optimizer reads a gradient with several arrays in the program's layout.
        return self._copied(node.atom, value) if convolutions.is_filter_gradient(eqn) else value

    def _wanted_order(self, result: Atom) -> Sequence[int]:
        match self._readers[result]:
            case [JaxprEqn() as reader] if reader.primitive.name == "transpose":
                return reader.params["permutation"]
        return range(result.aval.ndim)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _is_per_row(operand: Operand) -> bool:
    node = operand.node
    return isinstance(node, Map | RowReduction) and bool(node.columns) and operand.is_pointwise
