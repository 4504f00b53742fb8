"""Finds the types and shapes of tensors by tracing the operators that a session would run."""

import dataclasses
import functools
import graphlib
from collections import ChainMap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.files import read_tensor
from ipu_estimator.popart.models.tensor_info import element_type
from ipu_ops import VariableStore
from ipu_ops.onnx.graph import GraphNode, Opsets


@dataclasses.dataclass(eq=False)
class TensorType:
    """A tensor's inferred dtype and shape, and its value if it is a constant.

    Attributes:
        shape: The shape, with -1 for a symbolic size.
        problem: Why the type or the shape is not known.
        compute: Computes a constant from the values of `sources`, only when a shape needs it.
    """

    dtype: np.dtype | None = None
    shape: tuple[int, ...] | None = None
    problem: str = ""
    compute: Callable[[dict[str, Any]], np.ndarray] | None = None
    sources: Mapping[str, "TensorType"] = dataclasses.field(default_factory=dict)
    value: np.ndarray | None = None

    @property
    def is_constant(self) -> bool:
        return self.compute is not None or self.value is not None


TensorTypes = ChainMap[str, TensorType]


def from_value_info(info: onnx.ValueInfoProto) -> TensorType:
    kind, tensor = info.type.tensor_type, TensorType()
    if kind.elem_type:
        tensor.dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if kind.HasField("shape"):
        tensor.shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in kind.shape.dim)
    if tensor.dtype is None or tensor.shape is None or min(tensor.shape, default=0) < 0:
        tensor.problem = f"{info.name!r} is declared without a type and a fixed shape."
    return tensor


def from_initializer(proto: onnx.TensorProto, folder: Path | None) -> TensorType:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
    return TensorType(dtype, tuple(proto.dims), compute=lambda _: read_tensor(proto, folder))


def find(tensors: TensorTypes, id: str) -> TensorType:
    if isinstance(id, list):
        raise popart_exception(
            f"Expected one id, got the list {id!r:.200}. Some operators always return a list "
            "of outputs: take one of them, as with `[0]`."
        )
    if not isinstance(id, str) or id not in tensors:
        raise popart_exception(f"Unknown tensor {id!r:.200}. The valid ids are {list(tensors)}.")
    return tensors[id]


def value_info(tensors: TensorTypes, id: str) -> onnx.ValueInfoProto:
    tensor = find(tensors, id)
    if tensor.dtype is None:
        return onnx.ValueInfoProto(name=id)
    shape = tensor.shape and [size if size >= 0 else None for size in tensor.shape]
    return onnx.helper.make_tensor_value_info(id, element_type(tensor.dtype), shape)


def of_graph(graph: onnx.GraphProto, opsets: Opsets, folder: Path | None) -> TensorTypes:
    """Infers the type of every tensor in a graph. Where inference fails, uses the declared type."""
    tensors = ChainMap({info.name: from_value_info(info) for info in graph.input})
    tensors.update({proto.name: from_initializer(proto, folder) for proto in graph.initializer})
    stated = {info.name: from_value_info(info) for info in (*graph.value_info, *graph.output)}
    for node in graph.node:
        for name, tensor in infer(node, opsets, tensors).items():
            tensors[name] = stated.get(name, tensor) if tensor.problem else tensor
    return tensors


def infer(node: onnx.NodeProto, opsets: Opsets, tensors: TensorTypes) -> dict[str, TensorType]:
    """Infers the types of a node's outputs. On failure, each type's `problem` gives the reason."""
    try:
        graph_node = GraphNode(node, opsets)
        inputs = {name: tensors[name] for name in graph_node.needs}
        problem = next((tensor.problem for tensor in inputs.values() if tensor.problem), "")
        if not problem:
            # A new store keeps random operators from advancing the user's random stream.
            with jax.enable_x64(True), VariableStore():
                return _trace(graph_node, inputs)
    except Exception as error:
        problem = getattr(error, "message", None) or f"{node.op_type} failed with {error!r}."
    return {name: TensorType(problem=problem) for name in node.output if name}


def _trace(node: GraphNode, inputs: dict[str, TensorType]) -> dict[str, TensorType]:
    # A constant condition can decide shapes too, as it does in `If` and `Loop`.
    wanted = node.static_inputs() | {
        name for name, t in inputs.items() if t.dtype == bool and t.shape in ((), (1,))
    }
    constants = {
        name: _constant_value(t) for name, t in inputs.items() if name in wanted and t.is_constant
    }
    abstract = {name: jax.ShapeDtypeStruct(t.shape, t.dtype) for name, t in inputs.items()}
    is_constant = all(tensor.is_constant for tensor in inputs.values())
    found = {}
    for name, result in node.abstract_eval(abstract | constants).items():
        found[name] = tensor = TensorType(np.dtype(result.dtype), tuple(result.shape))
        if isinstance(result, np.ndarray):
            tensor.value = result
        elif is_constant:
            tensor.compute, tensor.sources = functools.partial(_run, node, name), inputs
    return found


def _run(node: GraphNode, output: str, values: dict[str, Any]) -> Any:
    node(values)
    return values[output]


def _constant_value(tensor: TensorType) -> Any:
    """Computes a constant tensor's value, without recursion, as its inputs may nest deeply."""
    needs: dict[TensorType, list[TensorType]] = {}
    stack = [tensor]
    while stack:
        if (top := stack.pop()) not in needs:
            needs[top] = list(top.sources.values()) if top.value is None else []
            stack += needs[top]
    for each in graphlib.TopologicalSorter(needs).static_order():
        if each.value is None and each.compute:
            each.value = each.compute({name: t.value for name, t in each.sources.items()})
    return tensor.value
