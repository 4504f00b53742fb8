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

from ipu_estimator.popart.models.files import read_tensor
from ipu_ops import VariableStore
from ipu_ops.onnx.graph import GraphNode, Opsets
from ipu_ops.tracing.bodies import dry_run


@dataclasses.dataclass(eq=False)
class Tensor:
    """What is known of a tensor.

    Attributes:
        shape: A size that is symbolic is -1.
        problem: Why the type or the shape is not known.
        compute: For a constant, gives its value from those of `sources`. It is called only when
            some shape depends on that value.
    """

    dtype: np.dtype | None = None
    shape: tuple[int, ...] | None = None
    problem: str = ""
    compute: Callable[[dict[str, Any]], np.ndarray] | None = None
    sources: Mapping[str, "Tensor"] = dataclasses.field(default_factory=dict)
    value: np.ndarray | None = None

    @property
    def is_constant(self) -> bool:
        return self.compute is not None or self.value is not None


Tensors = ChainMap[str, Tensor]


def declared(info: onnx.ValueInfoProto) -> Tensor:
    kind, tensor = info.type.tensor_type, Tensor()
    if kind.elem_type:
        tensor.dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if kind.HasField("shape"):
        tensor.shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in kind.shape.dim)
    if tensor.dtype is None or tensor.shape is None or min(tensor.shape, default=0) < 0:
        tensor.problem = f"{info.name!r} is declared without a type and a fixed shape."
    return tensor


def initialized(proto: onnx.TensorProto, folder: Path | None) -> Tensor:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
    return Tensor(dtype, tuple(proto.dims), compute=lambda _: read_tensor(proto, folder))


def of_graph(graph: onnx.GraphProto, opsets: Opsets, folder: Path | None) -> Tensors:
    """Every tensor of a loaded graph. Where inference fails, what the graph declares stands."""
    tensors = ChainMap({info.name: declared(info) for info in graph.input})
    tensors.update({proto.name: initialized(proto, folder) for proto in graph.initializer})
    stated = {info.name: declared(info) for info in (*graph.value_info, *graph.output)}
    for node in graph.node:
        for name, tensor in infer(node, opsets, tensors).items():
            tensors[name] = stated.get(name, tensor) if tensor.problem else tensor
    return tensors


def infer(node: onnx.NodeProto, opsets: Opsets, tensors: Tensors) -> dict[str, Tensor]:
    """A node's outputs. A failure is only recorded, since it is for a session to refuse a model."""
    outputs = [name for name in node.output if name]
    try:
        step = GraphNode(node, opsets)
        inputs = {name: tensors[name] for name in step.needs}
        problem = next((tensor.problem for tensor in inputs.values() if tensor.problem), "")
        if not problem:
            # The store takes the draws of random operators, which must not advance the user's.
            with jax.enable_x64(True), VariableStore():
                return _trace(step, inputs, outputs)
    except Exception as error:
        problem = getattr(error, "message", None) or f"{node.op_type} failed with {error!r}."
    return {name: Tensor(problem=problem) for name in outputs}


def _trace(step: GraphNode, inputs: dict[str, Tensor], outputs: list[str]) -> dict[str, Tensor]:
    # A constant condition can decide shapes too, as it does in `If` and `Loop`.
    wanted = step.static_inputs() | {
        name for name, t in inputs.items() if t.dtype == bool and t.shape in ((), (1,))
    }
    constants = {name: _fold(t) for name, t in inputs.items() if name in wanted and t.is_constant}
    abstract = {name: jax.ShapeDtypeStruct(t.shape, t.dtype) for name, t in inputs.items()}
    folds = all(tensor.is_constant for tensor in inputs.values())
    found = {}

    def run(traced: dict[str, Any]) -> None:
        values = traced | constants
        step(values, False)
        for name in outputs:
            result = values[name]
            found[name] = tensor = Tensor(np.dtype(result.dtype), tuple(result.shape))
            if isinstance(result, np.ndarray):
                tensor.value = result
            elif folds:
                tensor.compute, tensor.sources = functools.partial(_run, step, name), inputs

    # As device code, so that an operator may draw keys, print, or sum over replicas.
    dry_run(lambda: ([], jax.eval_shape(run, abstract)))
    return found


def _run(step: GraphNode, output: str, values: dict[str, Any]) -> Any:
    step(values, False)
    return values[output]


def _fold(tensor: Tensor) -> Any:
    """Computes a constant, without recursion, since the chain that leads to it may be long."""
    needs: dict[Tensor, list[Tensor]] = {}
    stack = [tensor]
    while stack:
        if (top := stack.pop()) not in needs:
            needs[top] = list(top.sources.values()) if top.value is None else []
            stack += needs[top]
    for each in graphlib.TopologicalSorter(needs).static_order():
        if each.value is None and each.compute:
            each.value = each.compute({name: t.value for name, t in each.sources.items()})
    return tensor.value
