"""Decides which nodes each pass over memory computes.

A pass goes once over a matrix. It may start with a product, and it goes on with any number of
elementwise operations and reductions. Elementwise nodes wait until something needs them in memory
or reduces them. They then join the earliest pass that shares data with them and has all they need.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ipu_ops.tuned.atoms import NARROW, SMALL
from ipu_ops.tuned.graph import Graph
from ipu_ops.tuned.nodes import ColumnSum, Given, Map, Node, Operand, Product, Write
from ipu_ops.tuned.walks import Walk

CACHED_WEIGHTS = 160 << 10
"""The most floats that stay in the second-level cache, beside a few blocks of other arrays."""

# XLA takes 12 ms and 1 MiB to compile each small fusion, and a kernel takes 2 µs more to call. In a
# body with this many multiplications, the calls cost nothing that could be measured.
_HEAVY = 2**28


@dataclasses.dataclass(eq=False)
class Group:
    """The nodes of one pass, whose matrix has `size` elements.

    Attributes:
        position: Its place among the passes, which run in order.
        columns: The length of its rows, or `None` while any would do.
        walks: How it reads and writes arrays, which must all divide into rows of that length.
    """

    position: int
    size: int
    columns: int | None = None
    product: Product | None = None
    members: list[Node] = dataclasses.field(default_factory=list)
    walks: set[Walk] = dataclasses.field(default_factory=set)


class _Cone(NamedTuple):
    """A node, the waiting nodes that it needs, and what those read. Some have a value per row."""

    root: Node
    members: list[Node]
    inputs: list[Operand]
    size: int
    columns: int | None

    def is_per_row(self, operand: Operand) -> bool:
        return operand.walk.size != self.size

    def walks(self) -> set[Walk]:
        read = {operand.walk for operand in self.inputs if not self.is_per_row(operand)}
        return read.union(self.root.targets if isinstance(self.root, Write) else ())

    def fits(self, group: Group) -> bool:
        """Returns whether it can have `group`'s shape, and is worth a pass if `group` has none."""
        walks, columns = self.walks(), group.columns or self.columns
        if group.size != self.size or self.columns not in (None, columns):
            return False
        if product := group.product:  # With whole rows, each block reads all the weights.
            has_rows = any(node.row_length for node in self.members)
            if has_rows and product.depth * product.columns > CACHED_WEIGHTS:
                return False
        elif any(walk.inner[0] < NARROW for walk in walks):
            return False
        return not columns or all(walk.split(columns) for walk in walks | group.walks)


class Grouping:
    """Gives each node of a graph to a group, or to XLA.

    Attributes:
        homes: The group that first computes a node. XLA computes the nodes that have none.
        ready: The position of the last group that a node waits for, or -1.
        stored: The nodes that must be in memory.
        read_by_xla: The nodes that XLA's operations read.
        places: The position of each node in the graph.
    """

    def __init__(self, graph: Graph) -> None:
        self.groups: list[Group] = []
        self.homes: dict[Node, Group] = {}
        self.ready: dict[Node, int] = {}
        self.stored: set[Node] = set()
        self.read_by_xla = set(graph.results)
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self._readers: dict[Node, list[Group]] = defaultdict(list)
        work = sum(node.size * node.depth for node in graph.nodes if isinstance(node, Product))
        self._small = NARROW if work >= _HEAVY else SMALL
        for node in graph.nodes:
            self._visit(node)
        for node in graph.results:
            self._store(node)

    def _visit(self, node: Node) -> None:
        for source in _in_memory(node):
            self._store(source)
        if isinstance(node, Product):
            self.groups.append(Group(len(self.groups), node.size, node.columns, node))
            self._join(self.groups[-1], [node])
            self._put_weight_gradient_last()
        elif not isinstance(node, Given | Map):
            self._place(node)
        elif isinstance(node, Given) or (node.size < self._small and not node.row_length):
            self._give_to_xla(node)

    def _put_weight_gradient_last(self) -> None:
        """Moves a layer's weight gradient after its input gradient, which reads the weight.

        The optimizer can then join the weight gradient's pass, and update the weight in place.
        """
        first, second = self.groups[-2:][0], self.groups[-1]
        gradient, reader = first.product, second.product
        if first is second or not (gradient and reader):
            return
        factors = {reader.a, reader.b}
        weights = factors - {gradient.a, gradient.b}
        if (
            [(self.ready[node], node.size) for node in weights] == [(-1, gradient.size)]
            and all(self.ready[node] < first.position for node in factors)
            and first.members == [gradient]
            and gradient not in self.stored
        ):
            self.groups[-2:] = second, first
            first.position, second.position = second.position, first.position
            self.ready |= {gradient: first.position, reader: second.position}

    def _store(self, node: Node) -> None:
        self._place(node)
        self.stored.add(node)

    def _give_to_xla(self, node: Node) -> None:
        sources = [*_in_memory(node), *(operand.node for operand in node.operands)]
        for source in sources:
            self._store(source)
        self.read_by_xla.update(sources)
        self.ready[node] = max((self.ready[source] for source in sources), default=-1)

    def _place(self, root: Node) -> None:
        if root in self.ready:
            return
        cone = self._cone(root)
        fitting = (x for x in self._options(cone) if cone.fits(x) and self._is_in_time(x, cone))
        if (group := next(fitting, None)) is None:
            self._place_in_parts(cone)
            return
        self.groups += [group] * (group.position == len(self.groups))
        group.columns = group.columns or cone.columns
        group.walks |= cone.walks()
        self._join(group, cone.members)
        for operand in cone.inputs:
            if operand.is_pointwise and not cone.is_per_row(operand):
                self._readers[operand.node].append(group)

    def _place_in_parts(self, cone: _Cone) -> None:
        """Places what it can of a cone that fits no group, and leaves the rest to XLA."""
        root = cone.root
        if cone.members == [root] or (isinstance(root, Map) and not root.row_length):
            for node in cone.members:
                self._give_to_xla(node)
            return
        parts = cone.members if isinstance(root, Map) else [x.node for x in root.operands]
        for node in (*parts, root):
            self._place(node)

    def _join(self, group: Group, members: Sequence[Node]) -> None:
        group.members += members
        for node in members:
            self.homes[node], self.ready[node] = group, group.position

    def _cone(self, root: Node) -> _Cone:
        columns = root.target.inner[0] if isinstance(root, ColumnSum) else root.row_length
        size = root.size * columns if root.row_length and columns else root.operands[0].walk.size
        members, inputs, waiting = {root}, [], [root]
        while waiting:
            for operand in waiting.pop().operands:
                node = operand.node
                if node in self.ready:
                    inputs.append(operand)
                elif node.row_length and (columns := columns or node.row_length) != node.row_length:
                    self._store(node)  # It belongs to rows of another length.
                    return self._cone(root)
                elif node not in members:
                    members.add(node)
                    waiting.append(node)
        return _Cone(root, sorted(members, key=self.places.__getitem__), inputs, size, columns)

    def _options(self, cone: _Cone) -> Iterator[Group]:
        """Yields the groups that share data with `cone`, the earliest first, and then a new one."""
        inputs = [operand.node for operand in cone.inputs]
        groups = {self.homes[node] for node in inputs if node in self.homes}
        groups.update(*(self._readers[node] for node in inputs))
        if isinstance(cone.root, Write):  # It is little work for a pass of its own.
            groups.update(self.groups[-1:])
        yield from sorted(groups, key=lambda group: group.position)
        if not (isinstance(cone.root, Map) and cone.root.row_length):
            yield Group(len(self.groups), cone.size)

    def _is_in_time(self, group: Group, cone: _Cone) -> bool:
        """Returns whether all that `cone` reads is stored before `group`, or in its registers."""

        def is_at_hand(operand: Operand) -> bool:
            node = operand.node
            if self.homes.get(node) is not group or isinstance(node, ColumnSum | Write):
                return self.ready[node] < group.position
            if cone.is_per_row(operand):
                return bool(node.row_length) and operand.is_pointwise
            return operand.is_spread if node.row_length else operand.is_pointwise

        window = getattr(cone.root, "window", None) or ()
        is_open = all(self.ready[node] < group.position for node in window)
        return is_open and all(map(is_at_hand, cone.inputs))


def _in_memory(node: Node) -> list[Node]:
    """Returns what `node` reads that it could not take from a register."""
    if isinstance(node, Given):
        return list(node.sources)
    if isinstance(node, Product):
        return [node.a, node.b]
    own_rows = node.row_length if isinstance(node, Map) else None

    def is_passed(operand: Operand) -> bool:
        if operand.is_pointwise:
            return operand.node.row_length == own_rows
        return operand.is_spread and not own_rows

    window = getattr(node, "window", None) or ()
    return [*window, *(operand.node for operand in node.operands if not is_passed(operand))]
