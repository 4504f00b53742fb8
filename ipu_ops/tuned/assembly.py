"""Writes the nodes of one pass as a program for the interpreter in `csrc/machine.h`."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax.extend.core import Literal

from ipu_ops.tuned.grouping import Group
from ipu_ops.tuned.instructions import Instruction, encode, schedule
from ipu_ops.tuned.nodes import ColumnSum, Map, Node, Operand, Product, RowReduction, Write
from ipu_ops.tuned.walks import Walk

_SHORT_ROW, _LONG_ROW = 16, 1024


class Assembly:
    """The program that computes `nodes`, and writes `outputs` to memory.

    Attributes:
        inputs: The nodes whose buffers it reads.
    """

    def __init__(self, group: Group, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.outputs, self.product = outputs, group.product
        self._columns = group.columns or _free_columns(group.size, nodes)
        self.size, self._rows = group.size, group.size // self._columns
        self._code: list[Instruction] = []
        self._accesses: list[tuple[Node, Walk, Walk]] = []
        self._sums: list[ColumnSum] = []
        self._computed: dict[Node, Instruction] = {}
        self._fetched: dict[tuple[Operand, bool], Instruction] = {}
        # What only saves an input goes early, so that a result may overwrite that input.
        saves = {
            x
            for x in nodes
            if isinstance(x, Write) and x.window and x.operands[0].node not in nodes
        }
        for node in sorted(nodes, key=lambda x: (x is not group.product, x not in saves)):
            self._compute(node)
        self._runs = schedule(self._code)
        self._code = list(itertools.chain(*self._runs))
        factors = [group.product.a, group.product.b] if group.product else []
        self.inputs = list(dict.fromkeys([*factors, *(i.reads for i in self._code if i.reads)]))

    def slices(self, node: Node) -> int:
        """Returns into how many equal slices `node` and the rows divide, each using its own."""
        walks = (Walk.of([*r.loops, *c.loops], r.start) for n, r, c in self._accesses if n is node)
        counts = [self._rows, *(walk.slices(node.size) for walk in walks)]
        if product := self.product:
            counts += [product.slices] * (node is product.a) + [1] * (node is product.b)
        return 1 if isinstance(node, ColumnSum) else math.gcd(*counts)

    def may_overwrite(self, output: Node) -> list[Node]:
        """Returns the inputs that the program has finished with when it writes `output`'s tile.

        Those that are fewest operations from `output` come first, as a weight is from its update.
        """
        if not isinstance(output, Map) or output.row_length:
            return []
        writer = self._computed[output]
        later = self._code[self._code.index(writer) + 1 :]
        busy = {i.reads for reader in later for i in (reader, *reader.sources)}
        busy |= {operand.node for operand, _ in self._fetched if not operand.is_pointwise}
        busy |= {self.product.a, self.product.b} if self.product else set()
        kind = output.shape, output.atom.aval.dtype
        free = (node for node in writer.loads() if node not in busy)
        return [node for node in free if (node.shape, node.atom.aval.dtype) == kind]

    def words(self, operations: Mapping[str, int], buffers: Mapping[Node, int]) -> list[int]:
        """Returns the fields of `Program`, and then those of `Product` if there is one."""
        needs_whole_rows = any(instruction.per_row for instruction in self._code)
        words = [self._rows, self._columns, needs_whole_rows, len(self._accesses)]
        for node, rows, columns in self._accesses:
            words += [buffers[node], *rows.words(), *columns.words()]
        words.append(len(self._sums))
        for node in self._sums:
            words += [buffers[node], node.size, *self._split(node.target)[0].words()]
        words += encode(self._runs, operations)
        if product := self.product:
            words += [buffers[product.a], buffers[product.b], *product.words]
        return words

    def _compute(self, node: Node) -> None:
        match node:
            case Product():
                instruction = Instruction("product")
            case Map():
                per_row = bool(node.row_length)
                sources = [self._fetch(operand, per_row) for operand in node.operands]
                instruction = Instruction(node.operation, sources, per_row=per_row)
            case RowReduction():
                source = self._fetch(node.operands[0], False)
                instruction = Instruction(node.operation, [source], per_row=True)
            case ColumnSum():
                source = self._fetch(node.operands[0], False)
                instruction = Instruction("sum_columns", [source], [len(self._sums)])
                self._sums.append(node)
            case Write():
                for operand, target in zip(node.operands, node.targets, strict=True):
                    self._write(node, operand, target)
                return
        if node in self.outputs and not isinstance(node, ColumnSum):
            instruction.output = self._access(node, Walk.dense(node.size), instruction.per_row)
        self._computed[node] = instruction
        self._code.append(instruction)

    def _write(self, node: Write, operand: Operand, target: Walk) -> None:
        source = self._fetch(operand, False)
        is_computed = source is self._computed.get(operand.node) and isinstance(operand.node, Map)
        if not is_computed or source.output >= 0:
            self._code.append(source := Instruction("copy", [source]))
        source.output = self._access(node, target, False)

    def _fetch(self, operand: Operand, per_row: bool) -> Instruction:
        node, walk = operand
        if node in self._computed and operand.is_pointwise:
            return self._computed[node]
        if (operand, per_row) in self._fetched:
            return self._fetched[operand, per_row]
        if node in self._computed and operand.is_spread:
            instruction = Instruction("spread", [self._computed[node]])
        elif isinstance(node.atom, Literal) and node.size == 1:
            bits = np.asarray(node.atom.val, np.float32).view(np.int32).item()
            instruction = Instruction("constant", numbers=[bits])
        else:
            access = self._access(node, walk, per_row)
            operation = "scalar" if walk.is_scalar else "load"
            instruction = Instruction(operation, numbers=[access], per_row=per_row, reads=node)
        self._fetched[operand, per_row] = instruction
        self._code.append(instruction)
        return instruction

    def _access(self, node: Node, walk: Walk, per_row: bool) -> int:
        self._accesses.append((node, walk, Walk(())) if per_row else (node, *self._split(walk)))
        return len(self._accesses) - 1

    def _split(self, walk: Walk) -> tuple[Walk, Walk]:
        parts = walk.split(self._columns)
        assert parts
        return parts


def _free_columns(size: int, nodes: Sequence[Node]) -> int:
    """Returns the longest rows that every operand reads with one stride, or else the whole size."""
    walks = [operand.walk for node in nodes for operand in node.operands]
    walks += [target for node in nodes if isinstance(node, Write) for target in node.targets]
    columns = min(walk.inner[0] for walk in walks)
    if columns == size and _SHORT_ROW <= (last := nodes[0].shape[-1]) <= _LONG_ROW:
        columns = math.gcd(size, last)  # Any would do, and rows of the array suit a chain.
    return columns if all(walk.split(columns) for walk in walks) else size
