"""Writes the nodes of one call as a program for the interpreter in `csrc/program.h`."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jax.extend.core import Literal

from ipu_ops.tuned.grouping import Group, row_length
from ipu_ops.tuned.nodes import ColumnSum, Map, Node, Operand, Product, RowReduction, Write
from ipu_ops.tuned.walks import Walk


@dataclasses.dataclass(eq=False)
class _Instruction:
    """Its result is in a register, from which `sources` are read.

    Attributes:
        reads: The node that it loads.
        is_kept: Whether it has a register to itself, whose content can serve the next tile.
    """

    operation: str
    sources: Sequence["_Instruction"] = ()
    numbers: Sequence[int] = ()
    per_row: bool = False
    output: int = -1
    reads: Node | None = None
    is_kept: bool = False


class Assembly:
    """The program that computes `nodes`, and writes `outputs` to memory.

    Attributes:
        inputs: The nodes whose buffers it reads.
    """

    def __init__(self, group: Group, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.outputs, self.product = outputs, group.product
        self._columns = group.columns or _free_columns(group.size, nodes)
        self.size, self._rows = group.size, group.size // self._columns
        self._code: list[_Instruction] = []
        self._accesses: list[tuple[Node, Walk, Walk]] = []
        self._sums: list[ColumnSum] = []
        self._computed: dict[Node, _Instruction] = {}
        self._fetched: dict[tuple[Operand, bool], _Instruction] = {}
        for node in sorted(nodes, key=lambda node: node is not group.product):
            self._compute(node)
        factors = [group.product.a, group.product.b] if group.product else []
        self.inputs = list(dict.fromkeys([*factors, *(i.reads for i in self._code if i.reads)]))

    def slices(self, node: Node) -> int:
        """Returns into how many equal slices `node` and the rows divide, each using only its own."""
        walks = (Walk.of([*r.loops, *c.loops], r.start) for n, r, c in self._accesses if n is node)
        counts = [self._rows, *(walk.slices(node.size) for walk in walks)]
        if product := self.product:
            counts += [product.slices] * (node is product.a) + [1] * (node is product.b)
        return 1 if isinstance(node, ColumnSum) else math.gcd(*counts)

    def may_overwrite(self, output: Node) -> list[Node]:
        """Returns the inputs that the program has finished with when it writes `output`'s tile."""
        if not isinstance(output, Map) or output.columns:
            return []
        writer = self._computed[output]
        later = self._code[self._code.index(writer) + 1 :]
        busy = {i.reads for reader in later for i in (reader, *reader.sources)}
        busy |= {operand.node for operand, _ in self._fetched if not operand.is_pointwise}
        busy |= {self.product.a, self.product.b} if self.product else set()
        nearest_first, waiting = dict[Node | None, None](), [writer]
        seen = {writer}
        for instruction in waiting:
            nearest_first[instruction.reads] = None
            waiting += [source for source in instruction.sources if source not in seen]
            seen.update(instruction.sources)
        kind = output.shape, output.atom.aval.dtype
        free = (node for node in nearest_first if node and node not in busy)
        return [node for node in free if (node.shape, node.atom.aval.dtype) == kind]

    def words(self, operations: Mapping[str, int], buffers: Mapping[Node, int]) -> list[int]:
        """Returns the fields of `Program`, and then those of `Product` if there is one."""
        registers = _allocate(self._code)
        needs_whole_rows = any(instruction.per_row for instruction in self._code)
        words = [self._rows, self._columns, needs_whole_rows, max(registers.values()) + 1]
        words.append(len(self._accesses))
        for node, rows, columns in self._accesses:
            words += [buffers[node], *rows.words(), *columns.words()]
        words.append(len(self._sums))
        for node in self._sums:
            words += [buffers[node], node.size, *self._split(node.target)[0].words()]
        words.append(len(self._code))
        for i in self._code:
            a, b, c = [*(registers[source] for source in i.sources), *i.numbers, 0, 0, 0][:3]
            words += [operations[i.operation], registers[i], a, b, c, i.per_row, i.output]
        if product := self.product:
            words += [buffers[product.a], buffers[product.b], *product.words]
        return words

    def _compute(self, node: Node) -> None:
        match node:
            case Product():
                instruction = _Instruction("product")
            case Map():
                per_row = bool(node.columns)
                sources = [self._fetch(operand, per_row) for operand in node.operands]
                instruction = _Instruction(node.operation, sources, per_row=per_row)
            case RowReduction():
                source = self._fetch(node.operands[0], False)
                instruction = _Instruction(node.operation, [source], per_row=True)
            case ColumnSum():
                source = self._fetch(node.operands[0], False)
                instruction = _Instruction("sum_columns", [source], [len(self._sums)])
                self._sums.append(node)
            case Write():
                for operand, target in zip(node.operands, node.targets, strict=True):
                    source = self._fetch(operand, False)
                    self._code.append(
                        _Instruction("copy", [source], output=self._access(node, target, False))
                    )
                return
        if node in self.outputs and not isinstance(node, ColumnSum):
            instruction.output = self._access(node, Walk.dense(node.size), instruction.per_row)
        self._computed[node] = instruction
        self._code.append(instruction)

    def _fetch(self, operand: Operand, per_row: bool) -> _Instruction:
        node, walk = operand
        if node in self._computed and operand.is_pointwise:
            return self._computed[node]
        if (operand, per_row) in self._fetched:
            return self._fetched[operand, per_row]
        if node in self._computed and row_length(operand):
            instruction = _Instruction("spread", [self._computed[node]])
        elif isinstance(node.atom, Literal) and node.size == 1:
            bits = np.asarray(node.atom.val, np.float32).view(np.int32).item()
            instruction = _Instruction("constant", numbers=[bits])
        else:
            access = self._access(node, walk, per_row)
            is_kept = not walk.is_scalar and self._accesses[access][1].inner[1] == 0
            instruction = _Instruction(
                "scalar" if walk.is_scalar else "load",
                numbers=[access, is_kept],
                per_row=per_row,
                reads=node,
                is_kept=is_kept,
            )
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


def _free_columns(size: int, nodes: Collection[Node]) -> int:
    """Returns the longest rows that every operand reads with one stride, or else the whole size."""
    walks = [operand.walk for node in nodes for operand in getattr(node, "operands", ())]
    walks += [target for node in nodes if isinstance(node, Write) for target in node.targets]
    columns = min(walk.inner[0] for walk in walks)
    return columns if all(walk.split(columns) for walk in walks) else size


def _allocate(code: Sequence[_Instruction]) -> dict[_Instruction, int]:
    """Gives each result a register. It reuses the latest to be freed, which is still cached."""
    last_reader = {source: reader for reader in code for source in reader.sources}
    registers: dict[_Instruction, int] = {}
    free, count = list[int](), 0
    for instruction in code:
        done = [s for s in dict.fromkeys(instruction.sources) if last_reader[s] is instruction]
        # A result may replace an operand only if their elements are in the same places.
        is_aligned = instruction.operation != "spread"
        early = [
            s
            for s in done
            if is_aligned and s.operation not in ("constant", "scalar", "spread", "load")
        ]
        free += [registers[s] for s in early]
        if free and not instruction.is_kept:
            registers[instruction] = free.pop()
        else:
            registers[instruction], count = count, count + 1
        free += [registers[s] for s in done if s not in early and not s.is_kept]
        if instruction not in last_reader:
            free.append(registers[instruction])
    return registers
