"""Estimates each IPU's memory use, counting a buffer from its creation to its last read."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

from ipu_ops.profiling.operations import Allocation, FlatProgram, Operation
from ipu_ops.tracing.cells import Category


@dataclasses.dataclass(frozen=True)
class Usage:
    """The memory use of one shard (the part of a model on one IPU) over a run of the program.

    Attributes:
        liveness: The name of each of the shard's operations, and the bytes that are then live.
        at_peak: The buffers that are live when memory use is highest.
    """

    liveness: list[tuple[str, int]]
    at_peak: list[Allocation]

    def of(self, category: Category) -> int:
        return sum(tensor.nbytes for tensor in self.at_peak if tensor.category is category)

    @property
    def peak(self) -> int:
        return sum(tensor.nbytes for tensor in self.at_peak)


def mark_stashes(program: FlatProgram) -> None:
    """Gives the category `STASHED` to the activations that are kept for the backward pass.

    In a pipeline, such an activation is allocated for the whole run, with room for several
    micro-batches, and is also added to the pipeline's `stashes`.
    """
    origin = {tensor: op.site for op in program.operations for tensor in op.outputs}

    def kept_for(operation: Operation) -> list[Allocation]:
        site = operation.site
        if not site.is_backward or (site.task and not site.task.backward):
            return []  # A pipeline's last stage runs its backward pass at once, with no stash.
        return [
            t for t in operation.inputs if t in origin and t.copies and not origin[t].is_backward
        ]

    for tensor in itertools.chain(*map(kept_for, program.operations)):
        tensor.category = Category.STASHED
    for pipeline in program.pipelines:
        copies = pipeline.stashed_copies()
        for operation in pipeline.operations:
            if task := operation.site.task:
                for tensor in (t for t in kept_for(operation) if origin[t].task):
                    tensor.copies, tensor.is_resident = max(tensor.copies, copies[task.stage]), True
                    pipeline.stashes[task.stage].add(tensor)


def usage(program: FlatProgram, shard: int) -> Usage:
    operations = program.operations
    spans = {t: span for t, span in _lifetimes(program).items() if t.shard == shard and t.nbytes}
    changes = [0] * (len(operations) + 1)
    for tensor, (first, last) in spans.items():
        changes[first] += tensor.nbytes
        changes[last + 1] -= tensor.nbytes
    alive = list(itertools.accumulate(changes[:-1]))
    peak = alive.index(max(alive))
    points = enumerate(operations)
    liveness = [(op.name, alive[i]) for i, op in points if op.shard == shard or i == peak]
    return Usage(liveness, [t for t, (first, last) in spans.items() if first <= peak <= last])


def _lifetimes(program: FlatProgram) -> dict[Allocation, tuple[int, int]]:
    """Returns the indices of the first and last operation during which each buffer is live."""
    operations = program.operations
    whole = 0, len(operations) - 1
    last, fused = _last_reads(operations)
    spans = dict.fromkeys(program.residents, whole)
    for i, op in enumerate(operations):
        if fused.intersection(op.outputs):
            continue
        spans |= {t: whole if t.is_resident else (i, last.get(t, i)) for t in op.outputs}
        dying = [t for t in op.inputs if last[t] == i and t in spans and not t.is_resident]
        roomy = (t for t in dying if t.nbytes >= op.outputs[0].nbytes)
        if op.is_elementwise and (reused := next(roomy, None)):  # The operation works in place.
            spans[reused] = spans[reused][0], i - 1
    return spans


def _last_reads(operations: Sequence[Operation]) -> tuple[dict[Allocation, int], set[Allocation]]:
    """Returns the index of each buffer's last reader, and the buffers that fusion eliminates."""
    readers: dict[Allocation, set[int]] = defaultdict(set)
    fused = set()
    for i, operation in reversed(list(enumerate(operations))):
        when = i
        if operation.is_elementwise and len(readers[result := operation.outputs[0]]) == 1:
            (reader,) = readers[result]
            is_plain = result.copies and result.category is Category.TEMPORARIES
            if is_plain and operations[reader].is_elementwise:
                fused.add(result)
                when = reader
        for tensor in operation.inputs:
            readers[tensor].add(when)
    return {tensor: max(times) for tensor, times in readers.items() if times}, fused
