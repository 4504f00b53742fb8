"""Which IPU and which pipeline stage run each node."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.annotations import EXECUTION_PHASE, PIPELINE_STAGE, VIRTUAL_GRAPH
from ipu_estimator.popart.sessions.job import Job
from ipu_estimator.popart.sessions.model import Model
from ipu_estimator.popart.sessions.stepio import Type
from ipu_estimator.popart.settings.option_types import VirtualGraphMode
from ipu_ops.onnx.graph import GraphNode
from ipu_ops.partitions import balanced_cuts


@dataclasses.dataclass(frozen=True)
class NodePlacement:
    """Each node's IPU, pipeline stage and execution phase. A disabled feature's map is empty."""

    ipus: Mapping[GraphNode, int] = dataclasses.field(default_factory=dict)
    stages: Mapping[GraphNode, int] = dataclasses.field(default_factory=dict)
    phases: Mapping[GraphNode, int] = dataclasses.field(default_factory=dict)

    def stage_ipus(self) -> list[int]:
        ipus = {stage: self.ipus[step] for step, stage in self.stages.items()}
        return [ipus[stage] for stage in sorted(ipus)]

    def check_fits(self, available: int) -> None:
        for step, ipu in self.ipus.items():
            if ipu >= available:
                raise popart_exception(
                    f"{_describe(step)} is on virtual graph {ipu}, but a replica has only "
                    f"{available} IPUs. Use a larger device, or fewer replicas."
                )


def place(job: Job, device_ipus: int, trace: Callable[[], Mapping[str, Type]]) -> NodePlacement:
    """Assigns nodes to IPUs by their attributes or, if the mode is automatic, by memory use.

    Args:
        device_ipus: How many IPUs all the replicas have together.
        trace: Returns the type of each tensor. It is called only to balance memory.
    """
    model, options, replicas = job.model, job.options, job.batching.replicas
    ipus, extra = divmod(device_ipus, replicas)
    if extra:
        raise popart_exception(
            f"The device has {device_ipus} IPUs, which do not divide among {replicas} replicas. "
            f"Use a multiple of {replicas}."
        )
    mode, steps = options.virtualGraphMode, _computing_steps(model)
    if mode is VirtualGraphMode.Off:
        placement = NodePlacement()
    elif mode is VirtualGraphMode.Manual:
        placement = NodePlacement(_tags(steps, VIRTUAL_GRAPH, "virtualGraph", "Manual placement"))
    elif mode is VirtualGraphMode.Auto:
        parts = _stage_tags(steps) if options.enablePipelining else {}
        parts = parts or _balanced_split(model, steps, trace(), ipus)
        placement = NodePlacement({step: part % ipus for step, part in parts.items()})
    else:
        settings = options.executionPhaseSettings
        if any(tag(step, EXECUTION_PHASE) is not None for step in steps):
            phases = _phases(steps)
        else:
            phases = _balanced_split(model, steps, trace(), max(settings.phases, 1))
        ipus_used = min(settings.stages, ipus)
        placement = NodePlacement(
            {step: n % ipus_used for step, n in phases.items()}, phases=phases
        )
    if options.enablePipelining:
        placement = dataclasses.replace(placement, stages=_stages(placement.ipus))
        _check_depth(job, len(placement.stage_ipus()))
    return placement


def tag(step: GraphNode, name: str) -> int | None:
    return next((a.i for a in step.proto.attribute if a.name == name), None)


def _describe(step: GraphNode) -> str:
    return f"The {step.proto.op_type} node of {step.proto.output[0]!r}"


def _computing_steps(model: Model) -> list[GraphNode]:
    """Returns the nodes that need a placement: all except those that read only constants."""
    constants = model.graph.initializers.keys() - {*model.floats, *model.updates}
    steps = []
    for step in model.graph.steps:
        if step.needs <= constants:
            constants.update(step.proto.output)
        else:
            steps.append(step)
    return steps


def _tags(steps: Sequence[GraphNode], name: str, method: str, feature: str) -> dict[GraphNode, int]:
    tags = {step: number for step in steps if (number := tag(step, name)) is not None}
    if untagged := [step.proto.output[0] for step in steps if step not in tags]:
        raise popart_exception(
            f"{feature} needs a `{method}` on every node, but those of {untagged} have none."
        )
    for step, number in tags.items():
        if number < 0:
            raise popart_exception(f"{_describe(step)} has the negative `{method}` {number}.")
    return tags


def _phases(steps: Sequence[GraphNode]) -> dict[GraphNode, int]:
    """Returns each node's phase. A node without a tag takes the latest phase of its inputs."""
    tagged = [step for step in steps if tag(step, EXECUTION_PHASE) is not None]
    phases = _tags(tagged, EXECUTION_PHASE, "executionPhase", "Phased execution")
    phase_of: dict[str, int] = {}
    for step in steps:
        latest = max((phase_of.get(name, 0) for name in step.needs), default=0)
        phase_of |= dict.fromkeys(step.proto.output, phases.setdefault(step, latest))
    return phases


def _stage_tags(steps: Sequence[GraphNode]) -> dict[GraphNode, int]:
    if all(tag(step, PIPELINE_STAGE) is None for step in steps):
        return {}
    return _tags(steps, PIPELINE_STAGE, "pipelineStage", "A partly tagged pipeline")


def _balanced_split(
    model: Model, steps: Sequence[GraphNode], types: Mapping[str, Type], parts: int
) -> dict[GraphNode, int]:
    weights, sizes = set(model.floats), {n: x.size * x.dtype.itemsize for n, x in types.items()}
    costs = [
        1 + sum(sizes.get(name, 0) for name in (*step.proto.output, *step.needs & weights))
        for step in steps
    ]
    cuts = balanced_cuts(costs, range(1, len(steps)), min(parts, len(steps)))
    spans = itertools.pairwise(sorted({0, *cuts, len(steps)}))
    return {step: part for part, (start, stop) in enumerate(spans) for step in steps[start:stop]}


def _stages(ipus: Mapping[GraphNode, int]) -> dict[GraphNode, int]:
    used = sorted(set(ipus.values()))
    if len(used) < 2:
        raise popart_exception(
            "Pipelining needs nodes on more than one IPU, and a `virtualGraphMode` other than Off."
        )
    stages = _stage_tags(list(ipus)) or {step: used.index(ipu) for step, ipu in ipus.items()}
    ipu_of: dict[int, int] = {}
    stage_of = {name: stage for step, stage in stages.items() for name in step.proto.output}
    for step, stage in stages.items():
        if ipu_of.setdefault(stage, ipus[step]) != ipus[step]:
            raise popart_exception(
                f"Pipeline stage {stage} is split over the IPUs {ipu_of[stage]} and {ipus[step]}. "
                "Give its nodes one virtual graph, or make two stages of it."
            )
        if late := sorted(name for name in step.needs if stage_of.get(name, 0) > stage):
            raise popart_exception(
                f"{_describe(step)} is in pipeline stage {stage}, but reads {late[0]!r} from stage "
                f"{stage_of[late[0]]}. To return to an IPU, use a later `pipelineStage`."
            )
    for expected, stage in enumerate(sorted(ipu_of)):
        if stage != expected:
            raise popart_exception(
                f"Pipeline stage {expected} has no nodes. Number the stages from 0, with no gap."
            )
    return stages


def _check_depth(job: Job, stages: int) -> None:
    needed = 2 * stages - 1 if job.model.training else stages
    option, depth = "batchesPerStep", job.batching.batches
    if job.options.enableGradientAccumulation:
        option, depth = "accumulationFactor", job.batching.accumulation
    if depth < needed:
        raise popart_exception(
            f"The pipeline has {needed} stages, counting any backward ones, so `{option}` must "
            f"be at least {needed}, but it is {depth}."
        )
