"""Reads a flat body as a graph of nodes, in which rearranging an array is free."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from ipu_ops.lowering.bodies import Atom, Body, variables
from ipu_ops.tuned import convolutions, products, reductions, views
from ipu_ops.tuned.atoms import SMALL, dtype_of, is_float, is_supported, shape_of, size_of
from ipu_ops.tuned.nodes import Given, Map, Node, Operand, Slice, Value, Window, Write
from ipu_ops.tuned.walks import View, Walk

_SYNONYMS = {"add_any": "add", "and": "min", "or": "max", "xor": "ne"}  # Truth is 0 or 1.

Results: TypeAlias = Sequence[Value] | None
"""The values that an equation gives, or `None` if it is left to XLA."""


class Graph:
    """The nodes of a body, in the order of its equations.

    An elementwise result keeps the axes in the order that its operands have in memory. So a
    convolution's result stays channels-last up to the next one, whatever the program's own layout.

    Args:
        operations: The names of the kernels' operations.
        small: Arrays with fewer elements than this are left to XLA.
    """

    def __init__(self, body: Body, operations: Collection[str], small: int = SMALL) -> None:
        self.nodes: list[Node] = []
        self._small = small
        self._values: dict[Var, Value] = {}
        self._orders: dict[tuple[int, ...], Sequence[int]] = {}  # The latest for each shape.
        self._last_effect: list[Node] = []
        self._readers = _readers(body)
        self._rules: dict[str, Callable[..., Results]] = {
            **dict.fromkeys([*operations, *_SYNONYMS], self._elementwise),
            **dict.fromkeys(views.RULES, self._rearrangement),
            **dict.fromkeys(("reduce_sum", "reduce_max"), self._reduction),
            "convert_element_type": self._conversion,
            "concatenate": self._concatenation,
            "dot_general": self._product,
            "conv_general_dilated": self._convolution,
        }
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

    def _laid_out(self, atom: Atom, value: Value) -> Value:
        """Returns `value` in a buffer that is just `atom`, which XLA copies it to if it must."""
        node = value.node
        is_plain = node.atom is atom and node.view == View.dense(shape_of(atom))
        is_plain &= node.shape == shape_of(atom) and not isinstance(node, Slice)
        return value if is_plain else self._given(atom, [node])

    def _read(self, eqn: JaxprEqn) -> Results:
        if eqn.primitive.name in ("dynamic_slice", "dynamic_update_slice"):
            return self._window(eqn)
        rule = self._rules.get(eqn.primitive.name)
        if not rule or eqn.effects or not all(map(is_supported, [*eqn.invars, *eqn.outvars])):
            return None
        return rule(eqn, *map(self.value, eqn.invars))

    def _leave_to_xla(self, eqn: JaxprEqn) -> list[Value]:
        sources = [self.value(var).node for var in variables(eqn.invars)]
        if eqn.effects or len(eqn.outvars) != 1:  # One node stands for the equation as a whole.
            earlier = self._last_effect if eqn.effects else []
            sources = [self._given(Var(ShapedArray((), np.bool_)), [*sources, *earlier]).node]
            self._last_effect = sources if eqn.effects else self._last_effect
        return [self._given(var, sources) for var in eqn.outvars]

    # The rules, each of which takes an equation and its operands' values.

    def _rearrangement(self, eqn: JaxprEqn, value: Value) -> Results:
        return [Value(value.node, view) for view in views.rearrange(eqn, value.view)]

    def _conversion(self, eqn: JaxprEqn, value: Value) -> Results:
        if dtype_of(eqn.invars[0]) == dtype_of(eqn.outvars[0]):
            return [value]
        return [self._map(eqn, "copy", [value])] if is_float(eqn.outvars[0]) else None

    def _elementwise(self, eqn: JaxprEqn, *values: Value) -> Results:
        name = _SYNONYMS.get(eqn.primitive.name, eqn.primitive.name)
        if eqn.params.get("accuracy") or (name == "select_n" and len(values) != 3):
            return None
        # XLA makes a choice of a product with truth values, and losses rely on it to hide NaNs.
        for mask, x in (values, values[::-1]) if name == "mul" else ():
            if _is_truth(mask, size_of(eqn.outvars[0])):
                return [self._map(eqn, "mask", [mask, x])]
        return [self._map(eqn, name, values)]

    def _reduction(self, eqn: JaxprEqn, value: Value) -> Results:
        (x,), (result,) = eqn.invars, eqn.outvars
        if size_of(x) == size_of(result):  # Its axes have one element.
            kept = [axis for axis in range(len(shape_of(x))) if axis not in eqn.params["axes"]]
            return [Value(value.node, value.view.transpose(kept))]
        is_worthwhile = is_float(x) and size_of(x) >= self._small
        node = reductions.describe(eqn, value) if is_worthwhile else None
        return [self._add(node)] if node else None

    def _concatenation(self, eqn: JaxprEqn, *values: Value) -> Results:
        shape, axis = shape_of(eqn.invars[0]), eqn.params["dimension"]
        if math.prod(shape) < self._small or any(shape_of(atom) != shape for atom in eqn.invars):
            return None
        (result,), order = eqn.outvars, self._order(shape, values)
        whole = View.dense(shape_of(result), order)
        parts = (whole.slice(axis, i * shape[axis], shape[axis]) for i in range(len(values)))
        targets = [part.walk(order) for part in parts if part]
        operands = [value.read(order) for value in values]
        node = Write(atom=result, order=order, operands=operands, targets=targets)
        return [self._add(node)] if targets[0].inner[1] == 1 else None

    def _product(self, eqn: JaxprEqn, lhs: Value, rhs: Value) -> Results:
        (result,) = eqn.outvars
        if not all(map(is_float, [*eqn.invars, result])) or not products.is_worthwhile(eqn):
            return None
        wanted: Sequence[int] = range(len(shape_of(result)))
        match self._readers[result]:
            case [JaxprEqn() as reader] if reader.primitive.name == "transpose":
                wanted = reader.params["permutation"]
        return [self._add(products.describe(eqn, lhs, rhs, wanted))]

    def _convolution(self, eqn: JaxprEqn, *values: Value) -> Results:
        if not all(map(is_float, [*eqn.invars, *eqn.outvars])) or not convolutions.is_worthwhile(
            eqn
        ):
            return None
        if not convolutions.can_read(eqn, *values):
            values = tuple(map(self._laid_out, eqn.invars, values))
        value = self._add(convolutions.describe(eqn, *values))
        # The optimizer reads a gradient with several arrays that are in the program's layout.
        is_gradient = convolutions.is_filter_gradient(eqn)
        return [self._laid_out(eqn.outvars[0], value) if is_gradient else value]

    def _window(self, eqn: JaxprEqn) -> Results:
        """Reads a dynamic slice or update of the first axis, such as a loop's for each step."""
        (result,), is_update = eqn.outvars, eqn.primitive.name == "dynamic_update_slice"
        base, part = eqn.invars[0], eqn.invars[1] if is_update else result
        shape = shape_of(part)
        if not (shape and is_supported(part)) or size_of(part) < self._small:
            return None
        start = eqn.invars[1 + is_update]
        if shape[1:] != shape_of(base)[1:] or dtype_of(start) != np.int32:
            return None
        if is_update and (isinstance(base, Literal) or len(self._readers[base]) > 1):
            return None  # The update overwrites it.
        window = Window(self._laid_out(base, self.value(base)).node, self.value(start).node)
        common: dict[str, Any] = {"atom": result, "order": range(len(shape)), "window": window}
        if is_update:
            operand = self.value(part).read(range(len(shape)))
            return [
                self._add(Write(**common, operands=[operand], targets=[Walk.dense(size_of(part))]))
            ]
        sources = [window.base, *(self.value(atom).node for atom in eqn.invars[1:])]
        return [self._add(Slice(**common, sources=sources))]

    def _map(self, eqn: JaxprEqn, operation: str, values: Sequence[Value]) -> Value:
        (result,) = eqn.outvars
        shape = shape_of(result)
        values = [Value(x, view.broadcast(shape, range(len(view.axes)))) for x, view in values]
        order = self._order(shape, values)
        operands: Sequence[Operand] = [value.read(order) for value in values]
        if operation == "add" and (fused := self._multiply_add(eqn, operands)):
            operation, operands = "multiply_add", fused
        lengths = (x.node.row_length for x in operands if x.node.row_length and x.is_pointwise)
        node = Map(atom=result, order=order, operation=operation, operands=operands)
        node.row_length = next(lengths, None)
        return self._add(node)

    def _order(self, shape: tuple[int, ...], values: Sequence[Value]) -> Sequence[int]:
        """Chooses the order in memory of a result's axes: that of the operand with most to read."""
        lead = max(values, key=lambda x: (x.view.distinct, not isinstance(x.node, Given))).view
        if lead.distinct == math.prod(shape) or shape not in self._orders:
            self._orders[shape] = lead.memory_order()
        return self._orders[shape]

    def _multiply_add(self, eqn: JaxprEqn, terms: Sequence[Operand]) -> list[Operand] | None:
        """Returns the factors and the other term, if one term is a product that nothing else reads.

        That is decided here and not for each call, because a value must round alike wherever it is
        recomputed: a gradient may compare it with its own maximum.
        """
        for atom, term, other in zip(eqn.invars, terms, terms[::-1], strict=True):
            node = term.node
            is_product = isinstance(node, Map) and node.operation == "mul" and node.atom is atom
            is_private = is_product and len(self._readers[atom]) == 1 and term.is_pointwise
            if is_private and node.size >= self._small:
                return [*node.operands, other]
        return None


def _is_truth(value: Value, size: int) -> bool:
    """Returns whether `value` is a whole array of `size` booleans that was converted to floats."""
    node, view = value
    return isinstance(node, Map) and node.operation == "copy" and node.size == view.distinct == size


def _readers(body: Body) -> dict[Atom, list[JaxprEqn | None]]:
    """Lists the equations that read each variable, and `None` for each time that it is a result."""
    readers: dict[Atom, list[JaxprEqn | None]] = defaultdict(list)
    for eqn in (*body.eqns, None):
        for var in variables(eqn.invars if eqn else body.outvars):
            readers[var].append(eqn)
    return readers
