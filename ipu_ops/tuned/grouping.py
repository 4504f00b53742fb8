"""Decides which nodes each call of a kernel computes.

A call makes one pass over a matrix. It may start with a product, and it goes on with any number of
elementwise operations and reductions. Elementwise nodes wait until something needs them in memory
or reduces them. They then join the earliest call that shares data with them and has all they need.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ipu_ops.tuned.graph import NARROW, SMALL, Graph
from ipu_ops.tuned.nodes import ColumnSum, Given, Map, Node, Operand, Product, RowReduction, Write
from ipu_ops.tuned.walks import Walk

# A product that feeds whole rows reads all its second operand for each block, so that must be cached.
_MOST_WEIGHTS = 160 << 10


@dataclasses.dataclass(eq=False)
class Group:
    """The nodes of one call, whose matrix has `size` elements.

    Attributes:
        position: Its place among the calls, which run in order.
        columns: The length of its rows, or `None` while any would do.
        walks: How it reads arrays, which must all divide into rows of that length.
    """

    position: int
    size: int
    columns: int | None = None
    product: Product | None = None
    members: list[Node] = dataclasses.field(default_factory=list)
    walks: set[Walk] = dataclasses.field(default_factory=set)


class _Cone(NamedTuple):
    """A node, the waiting nodes that it needs, and what those read. Some have a value per row."""

    members: list[Node]
    inputs: list[Operand]
    size: int
    columns: int | None

    def is_per_row(self, operand: Operand) -> bool:
        return operand.walk.size != self.size

    def walks(self) -> set[Walk]:
        read = {x.walk for x in self.inputs if not self.is_per_row(x)}
        return read.union(*(node.targets for node in self.members if isinstance(node, Write)))


def row_length(operand: Operand) -> int | None:
    """If `operand` repeats a result of reducing rows along those rows, returns their length."""
    node = operand.node
    if not isinstance(node, Map | RowReduction) or not node.columns:
        return None
    return node.columns if operand.walk == Walk.of([(node.size, 1), (node.columns, 0)]) else None


class Grouping:
    """Gives each node of a graph to a group, or to XLA.

    Attributes:
        homes: The group that first computes a node. XLA computes the nodes that have none.
        ready: The position of the last group that a node waits for, or -1.
        stored: The nodes that must be in memory.
        read_by_xla: The nodes that XLA's operations read.
    """

    def __init__(self, graph: Graph) -> None:
        self.groups: list[Group] = []
        self.homes: dict[Node, Group] = {}
        self.stored: set[Node] = set()
        self.read_by_xla: set[Node] = set()
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.ready: dict[Node, int] = {}
        self._readers: dict[Node, list[Group]] = defaultdict(list)
        for node in graph.nodes:
            self._visit(node)
        for node in graph.results:
            self._store(node)
        self.read_by_xla.update(graph.results)

    def _visit(self, node: Node) -> None:
        match node:
            case Given():
                self._give_to_xla(node, node.sources)
            case Product():
                self._store(node.a)
                self._store(node.b)
                group = Group(len(self.groups), node.size, node.columns, node)
                self.groups.append(group)
                self._join(group, [node])
                self._let_weights_be_read_first()
            case Map() | RowReduction() | ColumnSum() | Write():
                for operand in node.operands:
                    if not self._can_fuse(node, operand):
                        self._store(operand.node)
                for source in _window_of(node):
                    self._store(source)
                if not isinstance(node, Map):
                    self._place(node)
                elif not node.columns and node.size < SMALL:
                    self._give_to_xla(node, (operand.node for operand in node.operands))

    def _let_weights_be_read_first(self) -> None:
        """Moves a layer's weight gradient after its input gradient, which reads the weight.

        The optimizer can then join the weight gradient's call, and update the weight in place.
        """
        match self.groups[-2:]:
            case [
                Group(product=Product() as earlier) as first,
                Group(product=Product() as later) as second,
            ]:
                shared = {earlier.a, earlier.b} & {later.a, later.b}
                is_unread = first.members == [earlier] and earlier not in self.stored
                weights = {later.a, later.b} - shared
                if (
                    shared
                    and is_unread
                    and any(self.ready[x] < 0 and x.size == earlier.size for x in weights)
                    and all(self.ready[x] < first.position for x in weights | shared)
                ):
                    self.groups[-2:] = second, first
                    first.position, second.position = second.position, first.position
                    self.ready |= {earlier: first.position, later: second.position}

    def _can_fuse(self, reader: Node, operand: Operand) -> bool:
        """Returns whether `reader` could take `operand` from a register."""
        if not operand.is_pointwise:
            return bool(row_length(operand)) and not _per_row_of(reader)
        return _per_row_of(operand.node) == (
            _per_row_of(reader) if isinstance(reader, Map) else None
        )

    def _store(self, node: Node) -> None:
        if node not in self.ready:
            self._place(node)
        self.stored.add(node)

    def _give_to_xla(self, node: Node, sources: Iterable[Node]) -> None:
        sources = list(sources)
        for source in sources:
            self._store(source)
        self.read_by_xla.update(sources)
        self.ready[node] = max((self.ready[source] for source in sources), default=-1)

    def _place(self, root: Node) -> None:
        cone = self._cone(root)
        if (group := self._find_group(root, cone)) is None:
            return self._place_in_parts(root, cone)
        group.walks |= cone.walks()
        self._join(group, cone.members)
        for operand in cone.inputs:
            if operand.is_pointwise and not cone.is_per_row(operand):
                self._readers[operand.node].append(group)

    def _place_in_parts(self, root: Node, cone: _Cone) -> None:
        """Places what it can of a cone that fits no group, and leaves the rest to XLA."""
        is_elementwise = isinstance(root, Map) and not root.columns
        if is_elementwise or cone.members == [root]:
            for node in cone.members:
                if node not in self.ready:
                    self._give_to_xla(node, [*(x.node for x in _operands(node)), *_window_of(node)])
            return
        for node in (
            cone.members if isinstance(root, Map) else [*(x.node for x in _operands(root)), root]
        ):
            if node not in self.ready:
                self._place(node)

    def _join(self, group: Group, members: list[Node]) -> None:
        group.members += members
        for node in members:
            self.homes[node], self.ready[node] = group, group.position

    def _cone(self, root: Node) -> _Cone:
        size = _operands(root)[0].walk.size
        columns = _per_row_of(root)
        if columns and isinstance(root, Map):
            size *= columns
        members, inputs, waiting = {root}, [], [root]
        while waiting:
            for operand in _operands(waiting.pop()):
                node, length = operand.node, row_length(operand)
                if node not in self.ready and length and (columns := columns or length) != length:
                    self._store(node)  # It belongs to rows of another length.
                    return self._cone(root)
                if node in self.ready:
                    inputs.append(operand)
                elif node not in members:
                    members.add(node)
                    waiting.append(node)
        return _Cone(sorted(members, key=self.places.__getitem__), inputs, size, columns)

    def _find_group(self, root: Node, cone: _Cone) -> Group | None:
        """Returns a group that can take `cone`, or `None` if XLA would do better."""
        fresh = Group(len(self.groups), cone.size)
        groups = sorted(set(self._neighbours(cone)), key=lambda group: group.position)
        is_per_row = isinstance(root, Map) and root.columns  # That is no reason for a pass.
        for group in groups if is_per_row else [*groups, fresh]:
            columns = group.columns or cone.columns
            if isinstance(root, ColumnSum):
                columns = columns or root.target.inner[0]
            if self._is_in_time(group, cone) and _fits(group, root, cone, columns):
                group.columns = columns
                self.groups += [group] * (group is fresh)
                return group
        return None

    def _neighbours(self, cone: _Cone) -> Iterator[Group]:
        if isinstance(cone.members[-1], Write):  # It is too little work for a call of its own.
            yield from self.groups[-1:]
        for node, _ in cone.inputs:
            yield from self._readers[node]
            if node in self.homes:
                yield self.homes[node]

    def _is_in_time(self, group: Group, cone: _Cone) -> bool:
        def is_at_hand(operand: Operand) -> bool:
            node = operand.node
            if self.homes.get(node) is not group or isinstance(node, ColumnSum | Write):
                return self.ready[node] < group.position
            if not _per_row_of(node):
                return operand.is_pointwise and not cone.is_per_row(operand)
            return operand.is_pointwise if cone.is_per_row(operand) else bool(row_length(operand))

        is_open = all(self.ready[node] < group.position for node in _window_of(cone.members[-1]))
        return group.size == cone.size and is_open and all(map(is_at_hand, cone.inputs))


def _operands(node: Node) -> list[Operand]:
    assert isinstance(node, Map | RowReduction | ColumnSum | Write)
    return list(node.operands)


def _window_of(node: Node) -> tuple[Node, ...]:
    return node.window if isinstance(node, Write) and node.window else ()


def _per_row_of(node: Node) -> int | None:
    """If `node` has a value for each row of a call's matrix, returns the length of the rows."""
    return node.columns if isinstance(node, Map | RowReduction) else None


def _fits(group: Group, root: Node, cone: _Cone, columns: int | None) -> bool:
    walks = cone.walks()
    if group.product is None and any(walk.inner[0] < NARROW for walk in walks):
        return False
    if columns is None:
        return True
    if cone.columns not in (None, columns) or not all(
        w.split(columns) for w in walks | group.walks
    ):
        return False
    if cone.columns and group.product and group.product.depth * columns > _MOST_WEIGHTS:
        return False
    return not isinstance(root, ColumnSum) or root.target.inner[0] == columns
