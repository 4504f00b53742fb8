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
        stashes: The activations kept for the backward pass, by (pipeline index, stage).
        usage: The memory of each shard of one replica. Shards are rounded up to a power of two.
        peak: The peak memory, in bytes, of the IPU that needs the most.
        main: The index of the pipeline that takes the most cycles, or `None` if there is none.
        timeline: The timeline of that pipeline.
    """

    def __init__(self, program: Program[Any], machine: Machine, body: Body | None = None) -> None:
        self.program, self.machine = program, machine
        self._body = program.graph.body if body is None else body
        self.flat = flat = FlatProgram(program, self._body)
        self.stashes = memory.mark_stashes(flat)
        shards = range(1 << (program.shards - 1).bit_length())
        self.usage = [memory.usage(flat, shard) for shard in shards]
        self.peak = max(usage.peak for usage in self.usage)
        self.timelines = [Timeline.of(run, machine.chip) for run in flat.pipelines]
        pairs = zip(flat.pipelines, self.timelines, strict=True)
        spans = [run.windows * timeline.cycles() for run, timeline in pairs]
        self.main = spans.index(max(spans)) if spans else None
        self.timeline = None if self.main is None else self.timelines[self.main]
        outside = (op for op in flat.operations if op.site.task is None)
        self.cycles = sum(spans) + sum(x.site.count * x.work.cycles(machine.chip) for x in outside)

    @functools.cached_property
    def ipus(self) -> list[int]:
        """The index of the physical IPU that runs each shard."""
        is_plain = any(all(a == b for a, b in line.form.parts) for line in self.timelines)
        return self.machine.physical_ipus(len(self.usage), is_plain_pipeline=is_plain)

    @functools.cached_property
    def stage_names(self) -> list[str]:
        if self.main is None:
            return []
        run = self.flat.pipelines[self.main]
        scopes = (scope for op in run.operations for scope in op.name.split("/"))
        prefix = next((s.rpartition("_stage_")[0] for s in scopes if "_stage_" in s), "pipeline")
        return [f"{prefix}_stage_{stage}" for stage in range(run.form.stages)]

    def stages_on(self, shard: int) -> list[str]:
        parts = self.timeline.form.parts if self.timeline else ()
        return [self.stage_names[stage] for stage, home in dict.fromkeys(parts) if home == shard]

    def with_pipeline(self, **changes: Any) -> Self:
        """Returns the estimate with other `PipelineForm` fields for the costliest pipeline."""
        assert self.timeline is not None
        form, new_form = self.timeline.form, dataclasses.replace(self.timeline.form, **changes)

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
