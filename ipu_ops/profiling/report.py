"""A program's report: a dict of JSON values, from which the text and HTML views are made."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from ipu_ops import errors
from ipu_ops.devices.system import active_config
from ipu_ops.files import PathLike, as_path, replace_file
from ipu_ops.lowering.schedule import Recompute
from ipu_ops.profiling.advice import advise
from ipu_ops.profiling.estimate import Estimate
from ipu_ops.profiling.machine import Machine, format_bytes
from ipu_ops.profiling.operations import REMATERIALIZED
from ipu_ops.program.program import Program
from ipu_ops.tracing.cells import Category

Report: TypeAlias = dict[str, Any]

_FORMAT_VERSION = 1
_NOTE = "Memory and cycles are estimates for a modelled IPU, computed from the program."
_MOST_POINTS, _MOST_TENSORS, _MOST_STEPS, _MOST_BARS = 400, 20, 100, 2000


def make_report(program: Program[Any], name: str = "", machine: Machine | None = None) -> Report:
    """Estimates the memory and cycles of one run of a program, with every loop at its full length.

    Args:
        name: The report's name. By default, the program's.
        machine: The IPUs to model. By default, those of the active configuration.
    """
    model, order = active_config().ipu_model, active_config().selection_order
    machine = machine or Machine(model.version, model.tiles_per_ipu, order)
    estimate, chip = Estimate(program, machine), machine.chip
    ipus = max(machine.ipus, program.layout.replicas * len(estimate.usage))
    return {
        "format_version": _FORMAT_VERSION,
        "name": name or program.name,
        "note": _NOTE,
        "target": {
            "version": machine.version,
            "numIPUs": ipus,
            "numTiles": ipus * chip.tiles,
            "tilesPerIPU": chip.tiles,
            "bytesPerTile": chip.tile_bytes,
            "bytesPerIPU": machine.capacity,
            "clockFrequency": chip.clock,
            "replicas": program.layout.replicas,
        },
        "memory": _memory(estimate, ipus),
        "simulation": _simulation(estimate),
        "pipeline": _pipeline(estimate),
        "advice": advise(estimate),
        "measured": None,
    }


def _memory(estimate: Estimate, ipus: int) -> dict[str, Any]:
    capacity, tiles = estimate.machine.capacity, estimate.machine.chip.tiles
    by_ipu: list[dict[str, Any]] = [
        {
            "ipu": estimate.ipus[shard],
            "shard": shard,
            "stages": estimate.stages_on(shard),
            "total": usage.peak,
            "fits": usage.peak <= capacity,
            "categories": {category.value: usage.of(category) for category in Category},
            "liveness": _downsampled(usage.liveness),
        }
        for shard, usage in enumerate(estimate.usage)
    ]
    peaks = [entry["total"] for entry in sorted(by_ipu, key=lambda entry: entry["ipu"])]
    replica = [peak // tiles + (tile < peak % tiles) for peak in peaks for tile in range(tiles)]
    used = replica * estimate.program.layout.replicas
    tensors = estimate.flat.residents + [t for op in estimate.flat.operations for t in op.outputs]
    return {
        "fits": estimate.peak <= capacity,
        "byIPU": by_ipu,
        "byTile": {"total": used + [0] * (ipus * tiles - len(used))},
        "largestTensors": [
            {
                "name": tensor.name,
                "category": tensor.category.value,
                "ipu": estimate.ipus[tensor.shard],
                "bytes": tensor.nbytes,
                "shape": list(tensor.aval.shape),
                "dtype": str(tensor.aval.dtype),
                "copies": tensor.copies,
            }
            for tensor in sorted(tensors, key=lambda tensor: -tensor.nbytes)[:_MOST_TENSORS]
            if tensor.nbytes
        ],
    }


def _downsampled(points: list[tuple[str, int]]) -> list[list[Any]]:
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [list(max(group, key=lambda point: point[1])) for group in groups]


def _simulation(estimate: Estimate) -> dict[str, Any]:
    steps: dict[tuple[str, int], dict[str, Any]] = {}
    operations, totals = estimate.flat.operations, ("cycles", "flops", "count")
    for op in (op for op in operations if op.site.count and any(op.work)):
        empty = {"name": op.name, "ipu": estimate.ipus[op.shard]} | dict.fromkeys(totals, 0)
        step = steps.setdefault((op.name, op.shard), empty)
        step["cycles"] += op.site.count * op.work.cycles(estimate.machine.chip)
        step["flops"] += op.site.count * op.work.flops
        step["count"] += op.site.count
    costliest = sorted(steps.values(), key=lambda step: -step["cycles"])[:_MOST_STEPS]
    return {
        "cycles": max(1, math.ceil(estimate.cycles)),
        "flops": round(sum(op.site.count * op.work.flops for op in operations)),
        "bytesMoved": round(sum(op.site.count * op.work.moved for op in operations)),
        "steps": [step | {key: math.ceil(step[key]) for key in totals} for step in costliest],
    }


def _pipeline(estimate: Estimate) -> dict[str, Any] | None:
    if (timeline := estimate.timeline) is None:
        return None
    run = timeline.run
    form, stashes, copies = run.form, run.stashes, run.stashed_copies()
    has_checkpoints = any(REMATERIALIZED in op.site.scope for op in run.operations)
    shards = dict(reversed(form.parts))
    return {
        "schedule": form.schedule.name,
        "recomputation": has_checkpoints or form.recompute is not Recompute.NOTHING,
        "microBatches": run.micro_batches,
        "cycles": math.ceil(timeline.cycles()),
        "idleShare": timeline.idle_share(),
        "stages": [
            {
                "name": name,
                "stage": stage,
                "shard": shards[stage],
                "ipu": estimate.ipus[shards[stage]],
                "forwardCycles": math.ceil(timeline.stage_cycles(stage, False)),
                "backwardCycles": math.ceil(timeline.stage_cycles(stage, True)),
                "stashedCopies": copies[stage] if stashes[stage] else 0,
                "stashedBytes": sum(tensor.nbytes for tensor in stashes[stage]),
            }
            for stage, name in enumerate(estimate.stage_names)
        ],
        "timeline": [
            {
                "ipu": estimate.ipus[bar.shard],
                "stage": bar.slot.stage,
                "backward": bar.slot.backward,
                "microBatch": bar.slot.micro_batch,
                "start": round(bar.start, 2),
                "cycles": round(bar.cycles, 2),
            }
            for bar in itertools.islice(timeline.bars(), _MOST_BARS)
        ],
    }


def execution_report(report: Report) -> Report:
    """Returns a report with its cycle estimates, but no memory estimates or measured times."""
    return {key: value for key, value in report.items() if key not in ("memory", "measured")}


def overflow_message(report: Report) -> str:
    """Returns an error message that names the IPUs that are out of memory and gives advice."""
    needs = ", ".join(
        f"IPU {ipu['ipu']} needs {ipu['total']:,} bytes"
        for ipu in report["memory"]["byIPU"]
        if not ipu["fits"]
    )
    verdict = (
        f"By the estimate, {report['name']!r} does not fit in memory: {needs}, but an IPU has "
        f"{report['target']['bytesPerIPU']:,}."
    )
    return "\n".join([verdict, *report["advice"]])


def as_text(report: Report) -> str:
    """Returns a short, human-readable summary of a report."""
    return "\n".join(_lines(report))


def _lines(report: Report) -> Iterator[str]:
    target, simulation = report["target"], report["simulation"]
    yield f"{report['name']}: {report['note']}"
    yield (
        f"Target: {target['numIPUs']} x {target['version']}, each with {target['tilesPerIPU']} "
        f"tiles and {format_bytes(target['bytesPerIPU'])}. Replicas: {target['replicas']}."
    )
    yield "Estimated memory:"
    for ipu in report["memory"]["byIPU"]:
        parts = ", ".join(f"{name} {format_bytes(n)}" for name, n in ipu["categories"].items() if n)
        size, verdict = format_bytes(ipu["total"]), "fits" if ipu["fits"] else "does not fit"
        yield f"  IPU {ipu['ipu']}: {size}, which {verdict} ({parts or 'unused'})"
    yield "Largest tensors:"
    for tensor in report["memory"]["largestTensors"][:5]:
        size = format_bytes(tensor["bytes"])
        copies = f" x {tensor['copies']}" if tensor["copies"] > 1 else ""
        yield f"  {tensor['name']}: {tensor['dtype']}{tensor['shape']}{copies}, {size}"
    yield f"Estimated cycles: {simulation['cycles']:,}, for {simulation['flops']:,} operations."
    if pipeline := report["pipeline"]:
        yield (
            f"Pipeline: {pipeline['schedule']}, {pipeline['microBatches']} micro-batches, idle for "
            f"an estimated {pipeline['idleShare']:.0%}."
        )
        for stage in pipeline["stages"]:
            yield (
                f"  {stage['name']} on IPU {stage['ipu']}: {stage['forwardCycles']:,} cycles "
                f"forward and {stage['backwardCycles']:,} backward"
            )
    yield from report["advice"]
    if report["measured"]:
        yield f"Measured on this machine: {report['measured']['verdict']}"


def write_report(path: PathLike, report: Report) -> None:
    replace_file(as_path(path), json.dumps(report))


def read_report(path: PathLike) -> Report:
    """Loads a JSON report. Raises `InvalidArgumentError` if it is damaged or of a newer format."""
    path = as_path(path)
    try:
        report = json.loads(path.read_bytes())
        errors.check_format(path, report["format_version"], _FORMAT_VERSION)
    except (KeyError, TypeError, ValueError) as error:
        message = f"{path} is not a report, or is damaged ({error!r}). Profile the run again."
        raise errors.InvalidArgumentError(message) from error
    return report
