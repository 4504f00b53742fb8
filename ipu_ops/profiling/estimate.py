"""All that is estimated for one program on one machine."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from ipu_ops.lowering.bodies import Body, map_jaxprs
from ipu_ops.lowering.primitives import branch_p, is_pipeline, loop_p
from ipu_ops.profiling import memory
from ipu_ops.profiling.machine import Machine
from ipu_ops.profiling.operations import Unfolding
from ipu_ops.profiling.timeline import Timeline
from ipu_ops.tracing.categories import Category

if TYPE_CHECKING:
    from ipu_ops.program.program import Program


@dataclasses.dataclass(frozen=True)
class Subject:
    """A program, as a body from (*cells read, *constants, *arguments).

    Attributes:
        cells: The name and the category of each cell, by index.
        reads: The index of each cell that it reads.
    """

    body: Body
    cells: Sequence[tuple[str, Category]]
    reads: Sequence[int]
    constants: int
    replicas: int
    shards: int

    @classmethod
    def of(cls, program: "Program[Any]") -> Self:
        names = {variable._cell: name for name, variable in program.store.variables.items()}
        cells = [(names.get(cell, cell.label), cell.category) for cell in program.cells]
        graph, replicas = program.graph, program.layout.replicas
        return cls(graph.body, cells, graph.reads, len(program.constants), replicas, program.shards)


class Estimate:
    """Memory and cycles.

    Attributes:
        usage: The memory of each of a replica's shards, of which there are a power of two.
        main: The number of the pipeline that takes the longest, if there is one.
    """

    def __init__(self, subject: Subject, machine: Machine) -> None:
        self.subject, self.machine = subject, machine
        self.program = program = Unfolding(
            subject.body,
            subject.cells,
            subject.reads,
            constants=subject.constants,
            replicas=subject.replicas,
        )
        self.stashes = memory.mark_stashes(program)
        shards = range(1 << (subject.shards - 1).bit_length())
        self.usage = [memory.usage(program, shard) for shard in shards]
        self.timelines = [Timeline.of(run, machine.chip) for run in program.pipelines]
        pairs = zip(program.pipelines, self.timelines, strict=True)
        spans = [run.windows * timeline.cycles() for run, timeline in pairs]
        self.main = spans.index(max(spans)) if spans else None
        outside = (op for op in program.operations if op.context.task is None)
        self.cycles = sum(spans) + sum(
            op.context.count * op.work.cycles(machine.chip) for op in outside
        )

    @property
    def timeline(self) -> Timeline | None:
        return None if self.main is None else self.timelines[self.main]

    @property
    def peak(self) -> int:
        """The bytes of the fullest IPU."""
        return max(usage.peak for usage in self.usage)

    @functools.cached_property
    def ipus(self) -> list[int]:
        """The physical IPU of each shard."""
        is_plain = any(all(a == b for a, b in line.form.parts) for line in self.timelines)
        return self.machine.physical_ipus(len(self.usage), is_plain_pipeline=is_plain)

    @functools.cached_property
    def stage_names(self) -> list[str]:
        if self.main is None:
            return []
        run = self.program.pipelines[self.main]
        scopes = (scope for op in run.operations for scope in op.name.split("/"))
        prefix = next((s.rpartition("_stage_")[0] for s in scopes if "_stage_" in s), "pipeline")
        return [f"{prefix}_stage_{stage}" for stage in range(run.form.stages)]

    def stages_on(self, shard: int) -> list[str]:
        parts = self.timeline.form.parts if self.timeline else ()
        return [self.stage_names[stage] for stage, home in dict.fromkeys(parts) if home == shard]

    def with_pipeline(self, **changes: Any) -> Self:
        """The estimate if the main pipeline had another mapping, schedule or recomputation."""
        assert self.timeline is not None
        form = self.timeline.form

        def changed(body: Body) -> Body:
            return body.replace(eqns=list(map(changed_equation, body.eqns)))

        def changed_equation(eqn: Any) -> Any:
            if is_pipeline(eqn) and eqn.params["form"].pipeline == form:
                loop = dataclasses.replace(
                    eqn.params["form"], pipeline=dataclasses.replace(form, **changes)
                )
                return eqn.replace(params=eqn.params | {"form": loop})
            if eqn.primitive in (loop_p, branch_p):
                return eqn.replace(
                    params={k: map_jaxprs(changed, v) for k, v in eqn.params.items()}
                )
            return eqn

        return type(self)(
            dataclasses.replace(self.subject, body=changed(self.subject.body)), self.machine
        )
