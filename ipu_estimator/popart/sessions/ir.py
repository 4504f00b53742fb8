"""A session's forward graph as JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ipu_estimator.popart.models.annotations import EXECUTION_PHASE, PIPELINE_STAGE, VIRTUAL_GRAPH
from ipu_estimator.popart.models.tensor_info import type_name
from ipu_estimator.popart.sessions.placement import NodePlacement
from ipu_estimator.popart.sessions.stepio import Type
from ipu_ops.onnx.graph import Graph, GraphNode
from ipu_ops.onnx.node import attribute_value


def serialize(graph: Graph, placement: NodePlacement, types: Mapping[str, Type]) -> str:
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
