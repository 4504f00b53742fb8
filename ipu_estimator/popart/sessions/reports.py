"""A session's reports: its forward graph, and its estimated memory and cycles on an IPU."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.annotations import EXECUTION_PHASE, PIPELINE_STAGE, VIRTUAL_GRAPH
from ipu_estimator.popart.models.tensor_info import type_name
from ipu_estimator.popart.sessions.job import Job
from ipu_estimator.popart.sessions.placement import NodePlacement
from ipu_estimator.popart.sessions.program import SessionProgram
from ipu_estimator.popart.sessions.stepio import Type
from ipu_estimator.popart.settings.devices import DeviceInfo
from ipu_estimator.popart.settings.option_types import Instrumentation
from ipu_ops import SelectionOrder
from ipu_ops.onnx.graph import Graph, GraphNode
from ipu_ops.onnx.node import attribute_value
from ipu_ops.profiling.machine import Machine
from ipu_ops.profiling.report import make_report


def estimate(job: Job, placement: NodePlacement, device: DeviceInfo) -> dict[str, Any]:
    """Returns a report of the memory and cycles that a session's program would use on `device`."""
    # The running program may use CPU-specific operators, so trace one without them.
    program = SessionProgram(job, placement, optimize_for_cpu=False).program
    version = "ipu1" if device.version == "ipu1" else "ipu2"
    machine = Machine(
        version, device.tilesPerIPU, SelectionOrder.ZIGZAG, device.numIpus, can_interleave=False
    )
    return make_report(program, machine=machine)


def cycle_counts(job: Job, report: dict[str, Any]) -> dict[str, float]:
    """Returns the cycle counts that the option `hardwareInstrumentations` asks for, by name."""
    counts = {}
    if Instrumentation.Outer in job.options.hardwareInstrumentations:
        counts[""] = report["simulation"]["cycles"]
    if Instrumentation.Inner in job.options.hardwareInstrumentations:
        for ipu in (entry["ipu"] for entry in report["memory"]["byIPU"]):
            counts[f"inner_ipu_{ipu}"] = _cycles_on(ipu, report, job.batching.steps)
    return counts


def encoded(report: dict[str, Any], as_cbor: bool) -> bytes:
    if as_cbor:
        raise popart_exception("Reports come only as JSON. Leave `useCbor` off.")
    return json.dumps(report).encode()


def spread(elements: int, ipu: int, target: dict[str, Any]) -> list[list[tuple[int, int]]]:
    """Spreads a tensor evenly over one IPU, and returns each tile's `(start, stop)` ranges."""
    tiles: list[list[tuple[int, int]]] = [[] for _ in range(target["numTiles"])]
    share = max(1, math.ceil(elements / target["tilesPerIPU"]))
    for tile, start in enumerate(range(0, elements, share), ipu * target["tilesPerIPU"]):
        tiles[tile].append((start, min(start + share, elements)))
    return tiles


def graph_json(graph: Graph, placement: NodePlacement, types: Mapping[str, Type]) -> str:
    """Returns JSON that lists each graph's nodes in execution order. Every value is a string."""
    graphs = {
        name: [_operation(step, placement, types) for step in inner.steps]
        for name, inner in _graphs("maingraph", graph)
    }
    return json.dumps(graphs)


def _graphs(name: str, graph: Graph) -> Iterator[tuple[str, Graph]]:
    yield name, graph
    for step in graph.steps:
        for attribute, inner in step.graphs.items():
            yield from _graphs(f"{step.proto.output[0]}/{attribute}", inner)


def _operation(
    step: GraphNode, placement: NodePlacement, types: Mapping[str, Type]
) -> dict[str, Any]:
    node = step.proto
    tags = {
        VIRTUAL_GRAPH: placement.ipus,
        PIPELINE_STAGE: placement.stages,
        EXECUTION_PHASE: placement.phases,
    }
    attributes = {a.name: attribute_value(a) for a in node.attribute if a.name not in tags}
    attributes |= dict.fromkeys(step.graphs, "graph")
    attributes |= {name: numbers[step] for name, numbers in tags.items() if step in numbers}
    return {
        "type": node.op_type,
        "version": str(step.schema.since_version if step.schema else 1),
        "domain": node.domain or "ai.onnx",
        "name": node.name,
        "inputs": [_input(name, i, types.get(name)) for i, name in enumerate(node.input) if name],
        "outputs": [{"name": name, "index": str(i)} for i, name in enumerate(node.output) if name],
        "attributes": {name: str(value) for name, value in attributes.items()},
    }


def _input(name: str, index: int, known: Type | None) -> dict[str, str]:
    entry = {"name": name, "shape": "", "type": "", "index": str(index)}
    if known is not None:  # The types of a subgraph's own tensors are not known.
        entry["shape"] = f"[{' '.join(map(str, known.shape))}]"
        entry["type"] = type_name(known.dtype)
    return entry


def _cycles_on(ipu: int, report: dict[str, Any], micro_batches: int) -> float:
    if report["pipeline"]:
        stages = (stage for stage in report["pipeline"]["stages"] if stage["ipu"] == ipu)
        return float(sum(stage["forwardCycles"] + stage["backwardCycles"] for stage in stages))
    # Only the costliest steps are listed, so they give the IPU's share and not its total.
    steps = report["simulation"]["steps"]
    own = sum(step["cycles"] for step in steps if step["ipu"] == ipu)
    share = own / max(1, sum(step["cycles"] for step in steps))
    return float(share * report["simulation"]["cycles"] / micro_batches)
