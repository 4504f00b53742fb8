"""Advice for a program that does not fit in memory, or whose pipeline is unbalanced.

The gain of each suggestion is found by estimating the program again with that change.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ipu_ops.lowering.schedule import PipelineSchedule, Recompute
from ipu_ops.profiling.estimate import Estimate
from ipu_ops.profiling.machine import format_bytes
from ipu_ops.profiling.operations import PipelineRun
from ipu_ops.profiling.timeline import Timeline
from ipu_ops.tracing.cells import Category

_UNBALANCED = 1.3  # The busiest IPU's cycles, relative to the mean.
_WORTHWHILE = 0.05  # The smallest relative saving that is worth suggesting.
_MOST_MAPPINGS = 500
_RECOMPUTE = "Turn on recomputation (`allow_recompute`, or PopART's `RecomputationType.Pipeline`)"


def advise(estimate: Estimate) -> list[str]:
    return [*_memory_advice(estimate), *_balance_advice(estimate)]


def _memory_advice(estimate: Estimate) -> Iterator[str]:
    capacity = estimate.machine.capacity
    if estimate.peak <= capacity:
        return
    for shard, usage in enumerate(estimate.usage):
        if usage.peak > capacity:
            stages = ", ".join(estimate.stages_on(shard))
            largest = max(usage.at_peak, key=lambda tensor: tensor.nbytes)
            copies = f" in {largest.copies} stashed copies" if largest.copies > 1 else ""
            yield (
                f"IPU {estimate.ipus[shard]}{f' ({stages})' if stages else ''} does not "
                f"fit: it needs an estimated {format_bytes(usage.peak)} of "
                f"{format_bytes(capacity)}. Its largest tensor is {largest.name}, of "
                f"{format_bytes(largest.nbytes)}{copies}."
            )
    options = [*_pipeline_options(estimate)]
    for action, other in options:
        if other.peak < (1 - _WORTHWHILE) * estimate.peak:
            excess, slowdown = other.peak - capacity, other.cycles / estimate.cycles - 1
            outcome = "fits" if excess <= 0 else f"is still {format_bytes(excess)} too much"
            yield (
                f"{action}: the fullest IPU would need an estimated {format_bytes(other.peak)}, "
                f"which {outcome}, and the cycles would change by {slowdown:+.0%}."
            )
    if all(other.peak > capacity for _, other in options):
        yield _general_advice(estimate)


def _pipeline_options(estimate: Estimate) -> Iterator[tuple[str, Estimate]]:
    if (timeline := estimate.timeline) is None:
        return
    run, form = timeline.run, timeline.run.form
    changes: dict[str, dict[str, Any]] = {}
    if form.training and form.recompute is Recompute.NOTHING:
        changes[_RECOMPUTE] = {"recompute": Recompute.FROM_INPUTS}
    is_grouped = form.schedule is PipelineSchedule.Grouped
    if form.training and is_grouped and estimate.machine.can_interleave:
        changes["Use the `Interleaved` schedule"] = {"schedule": PipelineSchedule.Interleaved}
    if len(changes) == 2:
        both = {name: value for change in changes.values() for name, value in change.items()}
        changes["Use both recomputation and the `Interleaved` schedule"] = both
    yield from ((action, estimate.with_pipeline(**change)) for action, change in changes.items())
    if best := _best_mapping(run, _stage_bytes(run)):
        yield f"Use `device_mapping={best}`", estimate.with_pipeline(parts=tuple(enumerate(best)))


def _general_advice(estimate: Estimate) -> str:
    usage, capacity = max(estimate.usage, key=lambda usage: usage.peak), estimate.machine.capacity
    excess, stashed = usage.peak - capacity, usage.of(Category.STASHED)
    ipus = math.ceil(sum(usage.peak for usage in estimate.usage) / capacity)
    ways = [f"spread the model over at least {max(ipus, estimate.program.shards + 1)} IPUs"]
    largest = max(usage.at_peak, key=lambda tensor: tensor.nbytes // tensor.copies)
    if largest.nbytes // largest.copies > capacity:
        ways = [f"split {largest.name}, which fits on no single IPU"]
    if stashed >= excess:
        ways.append(f"use a smaller batch, since activations take {format_bytes(stashed)}")
    if stashed >= excess and estimate.timeline is None:
        ways.append("recompute layers with `jax.checkpoint`")
    return f"To free an estimated {format_bytes(excess)}, {', or '.join(ways)}."


def _balance_advice(estimate: Estimate) -> Iterator[str]:
    if (timeline := estimate.timeline) is None:
        return
    form = timeline.run.form
    loads = [sum(timeline.stage_cycles(n, b) for b in (False, True)) for n in range(form.stages)]
    shards: dict[int, float] = defaultdict(float)
    for shard, cycles in itertools.chain(*(each.items() for each in timeline.costs.values())):
        shards[shard] += cycles
    if not shards or max(shards.values()) * len(shards) <= _UNBALANCED * sum(shards.values()):
        return
    busiest = max(shards, key=shards.__getitem__)
    stage = max((n for n, home in form.parts if home == busiest), key=loads.__getitem__)
    finding = (
        f"The pipeline is unbalanced: IPU {estimate.ipus[busiest]} has an estimated "
        f"{shards[busiest] / sum(shards.values()):.0%} of the work, and its longest stage is "
        f"{estimate.stage_names[stage]}."
    )
    if best := _best_mapping(timeline.run, loads):
        saving = 1 - estimate.with_pipeline(parts=tuple(enumerate(best))).cycles / estimate.cycles
        if saving > _WORTHWHILE:
            yield f"{finding} `device_mapping={best}` would save {saving:.0%} of the cycles."
            return
    saving = 1 - _balanced(timeline, len(shards)).cycles() / timeline.cycles()
    if saving > _WORTHWHILE:
        yield (
            f"{finding} No mapping is much better. Moving layers to the shorter stages "
            f"until the IPUs are even would save {saving:.0%} of the pipeline's cycles."
        )


def _balanced(timeline: Timeline, shards: int) -> Timeline:
    """Returns a pipeline's timeline as it would be if every IPU had an equal share of the work."""
    form = timeline.run.form
    sharing = [shard for _, shard in form.parts]
    costs: dict[tuple[int, bool], dict[int, float]] = defaultdict(dict)
    for backward in (False, True):
        total = sum(timeline.stage_cycles(n, backward) for n in range(form.stages))
        for stage, shard in form.parts:
            costs[stage, backward][shard] = total / shards / sharing.count(shard)
    return dataclasses.replace(timeline, costs=costs)


def _mappings(run: PipelineRun) -> Iterator[list[int]]:
    """Yields in-order assignments of pipeline stages to IPUs that keep each variable on one IPU."""
    stages, shards = run.form.stages, sorted({shard for _, shard in run.form.parts})
    if len(run.form.parts) > stages:
        return
    users: dict[Any, set[int]] = defaultdict(set)
    for stage, tensor in _variables(run):
        users[tensor].add(stage)
    cuts = itertools.combinations(range(1, stages), len(shards) - 1)
    for cut in itertools.islice(cuts, _MOST_MAPPINGS):
        mapping = [shards[sum(stage >= at for at in cut)] for stage in range(stages)]
        if all(len({mapping[stage] for stage in group}) == 1 for group in users.values()):
            yield mapping


def _variables(run: PipelineRun) -> set[tuple[int, Any]]:
    """Returns (stage, allocation) for each weight or gradient accumulator that a stage reads."""
    return {
        (op.site.task.stage, tensor)
        for op in run.operations
        for tensor in op.inputs
        if op.site.task and tensor.category in (Category.WEIGHTS, Category.ACCUMULATORS)
    }


def _stage_bytes(run: PipelineRun) -> list[float]:
    loads = [float(sum(tensor.nbytes for tensor in stash)) for stash in run.stashes]
    for stage, tensor in _variables(run):
        loads[stage] += tensor.nbytes
    return loads


def _best_mapping(run: PipelineRun, loads: list[float]) -> list[int] | None:
    def busiest(mapping: list[int]) -> float:
        pairs = list(zip(loads, mapping, strict=True))
        return max(sum(load for load, shard in pairs if shard == each) for each in set(mapping))

    return min(_mappings(run), key=busiest, default=None)
