"""The memory and cycle estimates of one program on one modelled IPU device."""

import dataclasses
import functools
from typing import Any, Self

from ipu_ops.lowering.bodies import Body, map_jaxprs
from ipu_ops.lowering.primitives import branch_p, is_pipeline, loop_p
from ipu_ops.profiling import memory
from ipu_ops.profiling.machine import Machine
from ipu_ops.profiling.operations import FlatProgram
from ipu_ops.profiling.timeline import Timeline
from ipu_ops.program.program import Program


class Estimate:
    """The estimated memory and cycles of one run of a program on a modelled IPU device.

    Args:
        body: Replaces the program's jaxpr, to estimate a variant of the program.

    Attributes:
        flat: The program as a flat list of operations.
        usage: The memory use of each IPU of one replica. Their number is a power of two.
        peak: The peak memory, in bytes, of the IPU that needs the most.
        timeline: The timeline of the pipeline that takes the most cycles, or `None` without one.
    """

    def __init__(self, program: Program[Any], machine: Machine, body: Body | None = None) -> None:
        self.program, self.machine = program, machine
        self._body = program.graph.body if body is None else body
        self.flat = flat = FlatProgram(program, self._body)
        memory.mark_stashes(flat)
        shards = range(1 << (program.shards - 1).bit_length())
        self.usage = [memory.usage(flat, shard) for shard in shards]
        self.peak = max(usage.peak for usage in self.usage)
        timelines = [Timeline.of(run, machine.chip) for run in flat.pipelines]
        spans = [timeline.run.windows * timeline.cycles() for timeline in timelines]
        self.timeline = timelines[spans.index(max(spans))] if spans else None
        outside = (op for op in flat.operations if op.site.task is None)
        self.cycles = sum(spans) + sum(x.site.count * x.work.cycles(machine.chip) for x in outside)

    @functools.cached_property
    def ipus(self) -> list[int]:
        """The index of the physical IPU that runs each shard (each one-IPU part of the model)."""
        is_plain = any(all(a == b for a, b in run.form.parts) for run in self.flat.pipelines)
        return self.machine.physical_ipus(len(self.usage), is_plain_pipeline=is_plain)

    @functools.cached_property
    def stage_names(self) -> list[str]:
        if self.timeline is None:
            return []
        run = self.timeline.run
        scopes = (scope for op in run.operations for scope in op.name.split("/"))
        prefix = next((s.rpartition("_stage_")[0] for s in scopes if "_stage_" in s), "pipeline")
        return [f"{prefix}_stage_{stage}" for stage in range(run.form.stages)]

    def stages_on(self, shard: int) -> list[str]:
        parts = self.timeline.run.form.parts if self.timeline else ()
        return [self.stage_names[stage] for stage, home in dict.fromkeys(parts) if home == shard]

    def with_pipeline(self, **changes: Any) -> Self:
        """Estimates again with the slowest pipeline's fields, such as `schedule`, changed."""
        assert self.timeline is not None
        form = self.timeline.run.form
        new_form = dataclasses.replace(form, **changes)

        def changed(body: Body) -> Body:
            return body.replace(eqns=list(map(changed_equation, body.eqns)))

        def changed_equation(eqn: Any) -> Any:
            if is_pipeline(eqn) and eqn.params["form"].pipeline == form:
                loop = dataclasses.replace(eqn.params["form"], pipeline=new_form)
                return eqn.replace(params=eqn.params | {"form": loop})
            if eqn.primitive in (loop_p, branch_p):
                params = {key: map_jaxprs(changed, value) for key, value in eqn.params.items()}
                return eqn.replace(params=params)
            return eqn

        return type(self)(self.program, self.machine, changed(self._body))
