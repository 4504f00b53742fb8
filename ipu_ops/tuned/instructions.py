"""Orders a program's instructions, and gives them registers. See `csrc/instructions.h`."""

import dataclasses
import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ipu_ops.tuned.nodes import Node


class _Kind(enum.IntEnum):
    """After the scalars and the product, a program goes through the other kinds in rounds."""

    SCALAR = -2
    PRODUCT = -1
    ROW_LOAD = 0
    ROW_MAP = 1
    LOAD = 2
    MAP = 3
    REDUCTION = 4


_ROUND = _Kind.REDUCTION + 1
_KINDS = {
    **dict.fromkeys(("constant", "scalar"), _Kind.SCALAR),
    "product": _Kind.PRODUCT,
    **dict.fromkeys(("load", "spread"), _Kind.LOAD),
    **dict.fromkeys(("reduce_sum", "reduce_max", "sum_columns"), _Kind.REDUCTION),
}


class _Kept(enum.IntEnum):
    NOTHING = 0
    STRIP = 1
    TILE = 2


@dataclasses.dataclass(eq=False)
class Instruction:
    """An operation on the results of `sources`.

    Attributes:
        numbers: Its arguments that are not registers.
        per_row: Whether it has a result for each row, or for each element.
        output: The number of the access that stores its result, or -1.
        reads: The node that it loads.
    """

    operation: str
    sources: Sequence["Instruction"] = ()
    numbers: Sequence[int] = ()
    per_row: bool = False
    output: int = -1
    reads: Node | None = None

    @property
    def kind(self) -> _Kind:
        kind = _KINDS.get(self.operation, _Kind.MAP)
        return _Kind(kind - 2) if self.per_row and kind in (_Kind.LOAD, _Kind.MAP) else kind

    def loads(self) -> Iterator[Node]:
        """Yields the nodes that its result is computed from, the nearest first."""
        waiting, seen = [self], {self}
        for instruction in waiting:
            if instruction.reads:
                yield instruction.reads
            waiting += (source for source in instruction.sources if source not in seen)
            seen.update(instruction.sources)


def schedule(code: Sequence[Instruction]) -> list[list[Instruction]]:
    """Sorts instructions into as few runs of one kind as it can. A run of maps shares one loop."""
    levels: dict[Instruction, int] = {}
    for instruction in code:
        earliest = max([0, *(levels[source] for source in instruction.sources)])
        kind = instruction.kind
        levels[instruction] = kind if kind < 0 else earliest + (kind - earliest) % _ROUND
    runs = itertools.groupby(sorted(code, key=levels.__getitem__), levels.__getitem__)
    return [list(_in_chains(list(run))) for _, run in runs]


def _in_chains(run: Sequence[Instruction]) -> Iterator[Instruction]:
    """Puts after each instruction, where it can, one that uses its result."""
    waiting, readers = set(run), _readers(run)
    for first in run:
        instruction = first if first in waiting else None
        while instruction:
            yield instruction
            waiting.remove(instruction)
            ready = (x for x in readers[instruction] if waiting.isdisjoint(x.sources))
            instruction = next(ready, None)


def encode(runs: Sequence[Sequence[Instruction]], operations: Mapping[str, int]) -> list[int]:
    """Returns the number of registers, of scalars and of instructions, and the instructions."""
    code = list(itertools.chain(*runs))
    readers, registers = _readers(code), _Registers()
    words = []
    for run in runs:
        is_map, members = run[0].kind in (_Kind.MAP, _Kind.ROW_MAP), set(run)
        for previous, instruction, following in zip(
            [None, *run], run, [*run[1:], None], strict=False
        ):
            sources, later = instruction.sources, readers[instruction]
            held = sources.index(previous) if is_map and previous in sources else -1
            if not is_map or instruction.output >= 0 or not members.issuperset(later):
                kept = _Kept.TILE
            else:
                kept = _Kept.NOTHING if later == [following] else _Kept.STRIP
            arguments = [*map(registers.of, sources), *instruction.numbers, -1, -1, -1][:3]
            registers.release([x for x in dict.fromkeys(sources) if readers[x][-1] is instruction])
            target = registers.take(instruction, kept)
            words += [operations[instruction.operation], target, *arguments]
            words += [instruction.per_row, instruction.output, held, kept, following is None]
        registers.release([x for x in run if not readers[x]])
        registers.end_run()
    scalars = sum(instruction.kind is _Kind.SCALAR for instruction in code)
    return [registers.count, scalars, len(code), *words]


def _readers(code: Sequence[Instruction]) -> Mapping[Instruction, list[Instruction]]:
    """An instruction that reads a result twice is listed twice."""
    readers = defaultdict(list)
    for instruction in code:
        for source in instruction.sources:
            readers[source].append(instruction)
    return readers


class _Registers:
    """A run goes strip by strip, so a tile's register is in use until the run ends."""

    def __init__(self) -> None:
        self.count = 0
        self._taken: dict[Instruction, tuple[int, bool]] = {}
        self._free: dict[bool, list[int]] = {False: [], True: []}  # By whether they are for tiles.
        self._ending: list[int] = []

    def of(self, instruction: Instruction) -> int:
        return self._taken[instruction][0]

    def take(self, instruction: Instruction, kept: _Kept) -> int:
        free = self._free[kept is _Kept.TILE]
        if not free:
            free.append(self.count)
            self.count += 1
        self._taken[instruction] = free.pop(), kept is _Kept.TILE
        return self.of(instruction)

    def release(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            register, is_tile = self._taken[instruction]
            if instruction.kind is not _Kind.SCALAR:  # A scalar serves all tiles.
                (self._ending if is_tile else self._free[False]).append(register)

    def end_run(self) -> None:
        self._free[True] += self._ending
        self._ending = []
