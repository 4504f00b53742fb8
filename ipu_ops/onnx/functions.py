"""Expands the operators that ONNX defines as functions of other operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from ipu_ops.onnx.loading import find_messages

STATIC_INPUTS: Mapping[str, Sequence[int]] = {
    "BlackmanWindow": [0],
    "CenterCropPad": [1],
    "HammingWindow": [0],
    "HannWindow": [0],
    "Unpack": [1],
}
"""For each function operator, the positions of the inputs whose values determine a shape."""


def function_version(schema: Any, opset: int) -> int | None:
    """Returns the version of an operator's function body for `opset`, or `None` if it has none."""
    versions = schema.all_function_opset_versions if schema else ()
    return max((version for version in versions if version <= opset), default=None)


def expand(
    schema: Any,
    opset: int,
    call: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    inputs: Sequence[Any],
) -> tuple[onnx.GraphProto, Sequence[onnx.OperatorSetIdProto]]:
    """Returns the graph that defines the operator of the node `call`, and that graph's opsets."""
    version = function_version(schema, opset)
    if version in schema.function_opset_versions:
        data = schema.get_function_with_opset_version(version)
    else:
        padded = [*inputs, *[None] * (len(call.input) - len(inputs))]
        types = [_type_of(value).SerializeToString() for value in padded]
        build = schema.get_context_dependent_function_with_opset_version
        data = build(version, call.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(data)
    for node in find_messages(function, onnx.NodeProto):
        _resolve_references(node, attributes)
    made = {name for node in function.node for name in node.output}
    # A function leaves out the outputs that its caller skips. Any value can hold their places.
    outputs = [name if name in made else function.input[0] for name in function.output]
    declare = helper.make_empty_tensor_value_info
    graph = helper.make_graph(
        function.node, call.op_type, list(map(declare, function.input)), list(map(declare, outputs))
    )
    return graph, function.opset_import


def _type_of(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _resolve_references(node: onnx.NodeProto, callers: Mapping[str, onnx.AttributeProto]) -> None:
    for attribute in list(node.attribute):
        if not (reference := attribute.ref_attr_name):
            continue
        if reference in callers:
            name = attribute.name
            attribute.CopyFrom(callers[reference])
            attribute.name = name
        else:
            node.attribute.remove(attribute)
