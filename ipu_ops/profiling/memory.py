"""How much memory each shard needs, from when each tensor is made and last read."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

from ipu_ops.profiling.operations import Operation, Tensor, Unfolding
from ipu_ops.profiling.timeline import stashed_copies
from ipu_ops.tracing.categories import Category


@dataclasses.dataclass(frozen=True)
class Usage:
    """The memory of one shard.

    Attributes:
        liveness: The name of each of its operations, and the bytes that are then alive.
        at_peak: The tensors that are alive when that is highest.
    """

    liveness: list[tuple[str, int]]
    at_peak: list[Tensor]

    def of(self, category: Category) -> int:
        return sum(tensor.nbytes for tensor in self.at_peak if tensor.category is category)

    @property
    def peak(self) -> int:
        return sum(tensor.nbytes for tensor in self.at_peak)


def mark_stashes(program: Unfolding) -> dict[tuple[int, int], set[Tensor]]:
    """Finds what a forward pass keeps for the backward one.

    A pipeline keeps that for several micro-batches, and all the time.

    Returns:
        The stashes by the number of their pipeline and their stage.
    """
    makers = {tensor: op.context for op in program.operations for tensor in op.makes}

    def kept_for(operation: Operation) -> list[Tensor]:
        context = operation.context
        if not context.is_backward or (context.task and not context.task.backward):
            return []  # A pipeline's last stage turns round at once.
        return [
            t for t in operation.reads if t in makers and t.copies and not makers[t].is_backward
        ]

    for tensor in itertools.chain(*map(kept_for, program.operations)):
        tensor.category = Category.STASHED
    stashes = defaultdict(set)
    for number, pipeline in enumerate(program.pipelines):
        copies = stashed_copies(pipeline)
        for operation in pipeline.operations:
            if task := operation.context.task:
                for tensor in (t for t in kept_for(operation) if makers[t].task):
                    tensor.copies, tensor.is_resident = max(tensor.copies, copies[task.stage]), True
                    stashes[number, task.stage].add(tensor)
    return stashes


def usage(program: Unfolding, shard: int) -> Usage:
    operations = program.operations
    spans = {t: span for t, span in _spans(program).items() if t.shard == shard and t.nbytes}
    changes = [0] * (len(operations) + 1)
    for tensor, (first, last) in spans.items():
        changes[first] += tensor.nbytes
        changes[last + 1] -= tensor.nbytes
    alive = list(itertools.accumulate(changes[:-1]))
    peak = alive.index(max(alive))
    points = enumerate(operations)
    liveness = [(op.name, alive[i]) for i, op in points if op.shard == shard or i == peak]
    return Usage(liveness, [t for t, (first, last) in spans.items() if first <= peak <= last])


def _spans(program: Unfolding) -> dict[Tensor, tuple[int, int]]:
    """The first and the last operation during which each tensor takes memory."""
    operations = program.operations
    whole = 0, len(operations) - 1
    last, fused = _last_reads(operations)
    spans = dict.fromkeys(program.residents, whole)
    for i, operation in enumerate(operations):
        if fused.intersection(operation.makes):
            continue
        spans |= {t: whole if t.is_resident else (i, last.get(t, i)) for t in operation.makes}
        dying = [t for t in operation.reads if last[t] == i and t in spans and not t.is_resident]
        if operation.is_elementwise and (reused := _as_large(dying, operation.makes[0])):
            spans[reused] = spans[reused][0], i - 1
    return spans


def _last_reads(operations: Sequence[Operation]) -> tuple[dict[Tensor, int], set[Tensor]]:
    """Also gives the tensors that never exist, since the one operation that reads them is fused."""
    readers: dict[Tensor, set[int]] = defaultdict(set)
    fused = set()
    for i, operation in reversed(list(enumerate(operations))):
        when = i
        if operation.is_elementwise and len(readers[result := operation.makes[0]]) == 1:
            (reader,) = readers[result]
            is_plain = result.copies and result.category is Category.TEMPORARIES
            if is_plain and operations[reader].is_elementwise:
                fused.add(result)
                when = reader
        for tensor in operation.reads:
            readers[tensor].add(when)
    return {tensor: max(times) for tensor, times in readers.items() if times}, fused


def _as_large(candidates: Sequence[Tensor], result: Tensor) -> Tensor | None:
    return next((tensor for tensor in candidates if tensor.nbytes >= result.nbytes), None)
