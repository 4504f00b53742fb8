"""Sets and reads ONNX node attributes for IPU placement, recomputation and compiler hints."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto

from ipu_estimator.popart.enums import Enum
from ipu_estimator.popart.errors import check_type, popart_exception
from ipu_estimator.popart.models.files import remove_named
from ipu_estimator.popart.models.protos import make_attribute
from ipu_estimator.popart.settings.locations import TensorLocation
from ipu_ops.onnx.node import attribute_value

VIRTUAL_GRAPH = "__ipu_number"
PIPELINE_STAGE = "__pipeline_stage"
EXECUTION_PHASE = "__execution_phase"
RECOMPUTE = "__recompute_output_in_backward_pass"
_PARTIALS_TYPE = "__partials_type"
_OUTPUT_LOCATION = "__output_tensor_location"

BROADCAST = "__broadcast"
"""The key in an input's `metadata_props` that says that all replicas get the same data."""

UNCAST = "Int64___"
"""Marks the id of an int64 result that is cast to PopART's int32. Both nodes share attributes."""

Outputs: TypeAlias = str | Iterable[str]
Scope: TypeAlias = contextlib.AbstractContextManager[None]


class RecomputeType(Enum):
    """Whether the backward pass keeps a node's outputs or computes them again."""

    Undefined = 0
    Checkpoint = 1
    Recompute = 2
    Recomputed = 3


def _as_integers(location: TensorLocation | None) -> list[int]:
    check_type("value", location, TensorLocation | None)
    *choices, group = dataclasses.astuple(location or TensorLocation())
    return [int(each) for each in (*choices, *group)]


def _getter(kind: int) -> Any:
    def get(self: "Annotations", attributeName: str, nodeOutputNames: Outputs) -> Any:
        return self._read(attributeName, nodeOutputNames, kind)

    return get


def _placement(key: str, scope: str) -> tuple[Any, Any, Any]:
    """Returns the set, has and get methods for a node's IPU, pipeline stage or execution phase."""

    def place(self: "Annotations", nodeOutputNames: Any = 0, value: int | None = None) -> Any:
        """Given `(outputs, n)`, puts the node with those outputs on IPU, stage or phase `n`.

        Given only `(n)`, returns a context that does so for every node added inside it.
        """
        if not isinstance(nodeOutputNames, int | np.integer):
            return self._write(nodeOutputNames, key, value or 0, AttributeProto.INT)
        number = nodeOutputNames if value is None else value
        return self._attribute_scope(make_attribute(key, number, AttributeProto.INT))

    def has(self: "Annotations") -> bool:
        """Returns whether a `with` block is setting the IPU, stage or phase of new nodes."""
        return key in self._tags

    def get(self: "Annotations", nodeOutputNames: Outputs | None = None) -> int:
        """Returns a node's IPU, stage or phase. Given no node, returns the one for new nodes."""
        if nodeOutputNames is not None:
            return self._read(key, nodeOutputNames, AttributeProto.INT)
        if key not in self._tags:
            raise popart_exception(f"No {scope} scope is open. Use `with builder.{scope}(n):`.")
        return self._tags[key].i

    return place, has, get


class Annotations:
    """The methods of `Builder` that read and write the attributes of nodes.

    A node is addressed by the set of all its outputs, or by one id if it has a single output.
    """

    def __init__(self, nodes: Iterable[onnx.NodeProto]) -> None:
        self._producers = {name: node for node in nodes for name in node.output if name}
        self._tags: dict[str, AttributeProto] = {}

    virtualGraph, hasVirtualGraph, getVirtualGraph = _placement(VIRTUAL_GRAPH, "virtualGraph")
    pipelineStage, hasPipelineStage, getPipelineStage = _placement(PIPELINE_STAGE, "pipelineStage")
    executionPhase, hasExecutionPhase, getExecutionPhase = _placement(
        EXECUTION_PHASE, "executionPhase"
    )
    pingPongPhase, hasPingPongPhase, getPingPongPhase = _placement(EXECUTION_PHASE, "pingPongPhase")

    getInt64NodeAttribute = _getter(AttributeProto.INT)
    getInt64VectorNodeAttribute = _getter(AttributeProto.INTS)
    getFloatNodeAttribute = _getter(AttributeProto.FLOAT)
    getFloatVectorNodeAttribute = _getter(AttributeProto.FLOATS)
    getStringNodeAttribute = _getter(AttributeProto.STRING)
    getStringVectorNodeAttribute = _getter(AttributeProto.STRINGS)

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(
                f"The node already has the attribute {attributeName!r}. Remove that first."
            )
        self._write(nodeOutputNames, attributeName, attributeValue)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        self._attribute(attributeName, nodeOutputNames)
        for node in self._nodes(nodeOutputNames):
            remove_named({attributeName}, node.attribute)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [attribute.name for attribute in self._nodes(nodeOutputNames)[0].attribute]

    def recomputeOutputInBackwardPass(
        self, nodeOutputNames: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        self._write(nodeOutputNames, RECOMPUTE, int(value))

    def recomputeOutput(self, value: RecomputeType = RecomputeType.Recompute) -> Scope:
        """Returns a context that sets whether the backward pass recomputes nodes added in it."""
        return self._attribute_scope(make_attribute(RECOMPUTE, int(value)))

    def outputTensorLocation(
        self,
        nodeOutputNames: Outputs | TensorLocation | None = None,
        value: TensorLocation | None = None,
    ) -> Any:
        """Given `(outputs, location)`, records the `TensorLocation` of a node's outputs.

        Given only `(location)`, returns a context that does so for every node added inside it.
        The location has no effect.
        """
        if isinstance(nodeOutputNames, str | Iterable):
            return self._write(nodeOutputNames, _OUTPUT_LOCATION, _as_integers(value))
        integers = _as_integers(value or nodeOutputNames)
        return self._attribute_scope(make_attribute(_OUTPUT_LOCATION, integers))

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs, availableMemoryProportion: float
    ) -> None:
        share = availableMemoryProportion
        if not 0 < share <= 1:
            raise popart_exception(f"availableMemoryProportion must be in (0,1], but is {share}.")
        self._write(nodeOutputName, "__available_memory", share, AttributeProto.FLOAT)

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        self._write(nodeOutputName, _PARTIALS_TYPE, partialsType, AttributeProto.STRING)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        is_set = self.nodeHasAttribute(_PARTIALS_TYPE, nodeOutputName)
        return self.getStringNodeAttribute(_PARTIALS_TYPE, nodeOutputName) if is_set else "FLOAT"

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        for key, value in {"mode": mode, "factor": factor, "precision": keep_precision}.items():
            self._write(nodeOutputName, f"__serialize_matmul_{key}", value)

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        self._write(nodeOutputName, "__inplace_op_names", list(prefs), AttributeProto.STRINGS)
        self._write(
            nodeOutputName, "__inplace_op_priorities", prefs.values(), AttributeProto.FLOATS
        )

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        names = list(patternNames)
        self._write(nodeOutputName, "__exclude_patterns", names, AttributeProto.STRINGS)

    def schedulePriority(self, value: float = 0.0) -> Scope:
        return self._attribute_scope(
            make_attribute("__schedule_priority", value, AttributeProto.FLOAT)
        )

    def outlineAttributes(self, attributes: Mapping[str, str]) -> Scope:
        key = "__outline_attribute"
        outer = attribute_value(self._tags[key]) if key in self._tags else []
        pairs = [str(text) for pair in attributes.items() for text in pair]
        return self._attribute_scope(make_attribute(key, outer + pairs, AttributeProto.STRINGS))

    @contextlib.contextmanager
    def _attribute_scope(self, tag: AttributeProto) -> Iterator[None]:
        outer, self._tags = self._tags, self._tags | {tag.name: tag}
        try:
            yield
        finally:
            self._tags = outer

    def _nodes(self, outputs: Outputs) -> list[onnx.NodeProto]:
        """Returns `[node]` for these outputs. `argmax` and `argmin` give `[node, its Cast]`."""
        wanted = {outputs} if isinstance(outputs, str) else set(outputs)
        node = self._producers.get(min(wanted, default=""))
        if node is None or set(node.output) - {""} != wanted:
            raise popart_exception(
                f"No node has exactly the outputs {sorted(wanted)}. All of a node's outputs are "
                "needed to find it" + (f": did you mean {list(node.output)}?" if node else ".")
            )
        is_cast = node.op_type == "Cast" and UNCAST in node.input[0]
        return [self._producers[node.input[0]], node] if is_cast else [node]

    def _attribute(self, name: str, outputs: Outputs) -> AttributeProto:
        attributes = {attribute.name: attribute for attribute in self._nodes(outputs)[0].attribute}
        if name not in attributes:
            raise popart_exception(
                f"The node has no attribute {name!r}. It has {list(attributes)}."
            )
        return attributes[name]

    def _read(self, name: str, outputs: Outputs, kind: int) -> Any:
        attribute = self._attribute(name, outputs)
        if attribute.type != kind:
            actual, asked = map(AttributeProto.AttributeType.Name, (attribute.type, kind))
            raise popart_exception(f"The attribute {name!r} has the type {actual}, not {asked}.")
        return attribute_value(attribute)

    def _write(self, outputs: Outputs, name: str, value: Any, kind: int | None = None) -> None:
        attribute = make_attribute(name, value, kind)
        for node in self._nodes(outputs):
            remove_named({name}, node.attribute)
            node.attribute.append(attribute)
