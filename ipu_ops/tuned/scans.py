"""Runs a whole `scan` in one call of `csrc/scan.h`, if its steps keep the rows of a batch apart.

That is so for a recurrent layer, whose step multiplies rows by constant weights and goes on
elementwise. Every array that a step writes is seen as a matrix with the batch's number of rows.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipu_ops.lowering.bodies import Atom, Body, contains
from ipu_ops.lowering.jax_control import scan_operands
from ipu_ops.tuned.assembly import Assembly
from ipu_ops.tuned.atoms import NARROW, is_supported, shape_of
from ipu_ops.tuned.calls import Caller
from ipu_ops.tuned.expansions import expansion
from ipu_ops.tuned.flattening import flatten
from ipu_ops.tuned.graph import Graph
from ipu_ops.tuned.grouping import Group
from ipu_ops.tuned.nodes import Given, Map, Node, Operand, Product, Write
from ipu_ops.tuned.walks import Walk

# Each thread reads all the weights in each step. More than fit in its cache need many rows.
_CACHED_WEIGHTS, _MOST_WEIGHTS, _MANY_ROWS = 320 << 10, 768 << 10, 24


class _Slot(NamedTuple):
    """The position of an array among the call's operands or results, and its stride per step."""

    is_result: bool
    position: int
    stride: int = 0


@dataclasses.dataclass
class RowScan:
    """A `scan` as a list of stages, each of which can run on any of the rows.

    Attributes:
        slots: Where the nodes are that must be in memory.
        scratch: Those that need a buffer only within a step. They follow the scan's own results.
    """

    eqn: JaxprEqn
    body: Body
    rows: int
    stages: Sequence[Assembly]
    slots: Mapping[Node, _Slot]
    scratch: Sequence[Node]

    @classmethod
    def of(cls, eqn: JaxprEqn, operations: Mapping[str, int]) -> Self | None:
        """Returns `None` unless the kernels can run the whole scan, and that is the fastest way."""
        if eqn.effects or not all(map(is_supported, [*eqn.invars, *eqn.outvars])):
            return None
        if contains([eqn], [primitives.conv_general_dilated_p]):
            return None
        body = flatten(Body.of(eqn.params["jaxpr"]), _expansion)
        graph = Graph(body, operations, small=1)
        slots = _input_slots(graph, eqn, body)
        if not all(node in slots or _is_computable(node) for node in graph.nodes):
            return None
        carried = len(scan_operands(eqn, eqn.invars)[1])
        copies, updates = _results(graph, body, carried, slots)
        nodes = [node for node in graph.nodes if not isinstance(node, Given)]
        if not (rows := _rows([*nodes, *copies, *updates], slots)):
            return None
        passes = [*_passes([*nodes, *copies]), *_passes(updates)]
        scratch = [node for node in dict.fromkeys(_loaded(passes)) if node not in slots]
        slots |= {node: _Slot(True, i) for i, node in enumerate(scratch, len(eqn.outvars))}
        stages = [_assembled(nodes, rows, slots) for nodes in passes]
        written = [node for node, slot in slots.items() if slot.is_result]
        if any(stage.slices(node) % rows for stage in stages for node in written):
            return None
        return cls(eqn, body, rows, stages, slots, scratch)

    def run(self, caller: Caller, operations: Mapping[str, int], args: Sequence[Any]) -> list[Any]:
        inputs: list[Atom] = [*self.body.invars, *self.body.consts]
        values = zip([*args, *self.body.consts.values()], inputs, strict=True)
        operands = [jnp.asarray(value, var.aval.dtype) for value, var in values]
        results: list[Atom] = [*self.eqn.outvars, *(node.atom for node in self.scratch)]
        types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in results]
        _, carried, _ = scan_operands(self.eqn, range(len(args)))
        words = self._words(operations, caller.first_result(operands))
        aliases = {position: i for i, position in enumerate(carried)}
        return caller.launch(words, operands, types, aliases, is_scan=True)[: len(self.eqn.outvars)]

    def _words(self, operations: Mapping[str, int], first_result: int) -> list[int]:
        """Returns the fields of `Scan`."""
        params, slots = self.eqn.params, list(dict.fromkeys(self.slots.values()))
        words = [params["length"], -1 if params["reverse"] else 1, self.rows, len(slots)]
        for slot in slots:
            words += [slot.position + first_result * slot.is_result, slot.stride]
        words.append(len(self.stages))
        numbers = {node: slots.index(slot) for node, slot in self.slots.items()}
        return words + [word for stage in self.stages for word in stage.words(operations, numbers)]


def _expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """Also cuts the operands of a concatenation into equal parts, which one pass can join."""
    if eqn.primitive is not primitives.concatenate_p:
        return expansion(eqn)
    axis = eqn.params["dimension"]
    width = math.gcd(*(shape_of(atom)[axis] for atom in eqn.invars))

    def join(*arrays: jax.Array) -> jax.Array:
        parts = (jnp.split(x, x.shape[axis] // width, axis) for x in arrays)
        return lax.concatenate([*itertools.chain(*parts)], axis)

    is_uneven = any(shape_of(atom)[axis] != width for atom in eqn.invars)
    return join if is_uneven and width >= NARROW and all(map(is_supported, eqn.invars)) else None


def _rows(nodes: Sequence[Node], slots: Mapping[Node, _Slot]) -> int | None:
    """Returns the products' number of rows, if all nodes divide into them and the weights suit."""
    products = [node for node in nodes if isinstance(node, Product)]
    if len(heights := {node.size // node.columns for node in products}) != 1:
        return None
    (rows,), constants = heights, {x for x, at in slots.items() if not (at.is_result or at.stride)}
    walks = [x.walk for node in nodes for x in _operands(node)]
    walks += [walk for node in nodes if isinstance(node, Write) for walk in node.targets]
    if any(walk.size % rows or not walk.split(walk.size // rows) for walk in walks):
        return None
    weights = [node.b for node in products]
    most = _MOST_WEIGHTS if rows >= _MANY_ROWS else _CACHED_WEIGHTS
    return rows if constants.issuperset(weights) and sum(x.size for x in weights) <= most else None


def _is_computable(node: Node) -> bool:
    if isinstance(node, Given):
        return isinstance(node.atom, Literal) and node.size == 1
    return isinstance(node, Product | Map) or (isinstance(node, Write) and not node.window)


def _input_slots(graph: Graph, eqn: JaxprEqn, body: Body) -> dict[Node, _Slot]:
    """A carry is updated in place, in the call's result."""
    nodes = [graph.value(var).node for var in (*body.invars, *body.consts)]
    slots = {node: _Slot(False, i) for i, node in enumerate(nodes)}
    _, carries, xs = scan_operands(eqn, nodes[: len(body.invars)])
    slots |= {node: _Slot(True, i) for i, node in enumerate(carries)}
    return slots | {node: slots[node]._replace(stride=node.size) for node in xs}


def _results(
    graph: Graph, body: Body, carried: int, slots: dict[Node, _Slot]
) -> tuple[list[Node], list[Node]]:
    """Gives each result a slot. Returns the copies that this takes, and the carries' updates."""
    copies, updates = list[Node](), list[Node]()
    for position, atom in enumerate(body.outvars):
        operand = _operand(graph, atom)
        is_input = isinstance(operand.node, Given)
        if position < carried:
            if is_input:  # It may be a carry, which another update overwrites.
                copies.append(_copy(atom, operand))
                operand = Operand(copies[-1], Walk.dense(copies[-1].size))
            updates.append(_copy(atom, operand))
            slots[updates[-1]] = _Slot(True, position)
            continue
        node = operand.node
        if is_input or node in slots or not operand.is_pointwise:
            copies.append(node := _copy(atom, operand))
        slots[node] = _Slot(True, position, node.size)
    return copies, updates


def _operand(graph: Graph, atom: Atom) -> Operand:
    node, view = graph.value(atom)
    return Operand(node, view.walk(range(len(view.axes))))


def _copy(atom: Atom, operand: Operand) -> Map:
    order = range(len(shape_of(atom)))
    return Map(atom=Var(atom.aval), order=order, operation="copy", operands=[operand])


def _passes(nodes: Sequence[Node]) -> list[list[Node]]:
    """Puts each node in the earliest pass that has its size and can get its operands."""
    passes, homes = list[list[Node]](), dict[Node, int]()
    for node in nodes:
        waits = (homes[x.node] + (not _is_passed(x)) for x in _operands(node) if x.node in homes)
        options = range(max(waits, default=0), len(passes))
        fitting = (i for i in options if _can_share(passes[i][0], node))
        homes[node] = next(fitting, len(passes))
        passes += [[]] * (homes[node] == len(passes))
        passes[homes[node]].append(node)
    return passes


def _assembled(nodes: Sequence[Node], rows: int, stored: Container[Node]) -> Assembly:
    size, product = _size(nodes[0]), nodes[0] if isinstance(nodes[0], Product) else None
    group = Group(0, size, size // rows, product)
    return Assembly(group, nodes, [node for node in nodes if node in stored])


def _loaded(passes: Sequence[Sequence[Node]]) -> Iterator[Node]:
    """Yields the nodes that one pass computes and another reads."""
    for nodes in passes:
        operands = (x.node for node in nodes for x in _operands(node))
        yield from (node for node in operands if node not in nodes and not isinstance(node, Given))


def _is_passed(operand: Operand) -> bool:
    """Returns whether a reader in the same pass could take `operand` from a register."""
    return isinstance(operand.node, Map) and operand.is_pointwise


def _can_share(first: Node, second: Node) -> bool:
    has_product = isinstance(first, Product) or isinstance(second, Product)
    return not has_product and _size(first) == _size(second)


def _operands(node: Node) -> Sequence[Operand]:
    if isinstance(node, Product):
        return [Operand(node.a, Walk.dense(node.a.size))]
    assert isinstance(node, Map | Write)
    return node.operands


def _size(node: Node) -> int:
    """Returns the number of elements for which a pass runs to compute `node`."""
    return node.targets[0].size if isinstance(node, Write) else node.size
