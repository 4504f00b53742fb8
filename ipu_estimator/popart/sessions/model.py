"""The part of a model that a session runs, and the role of each of its tensors."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import onnx

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.annotations import BROADCAST
from ipu_estimator.popart.models.tensor_info import InputShapeInfo
from ipu_estimator.popart.sessions.effects import Effects
from ipu_ops.onnx.graph import Graph, opsets_of
from ipu_ops.onnx.loading import find_messages
from ipu_ops.onnx.node import device_dtype
from ipu_ops.onnx.rewrites import fuse_log_sum_exp, fuse_softmax_losses

_NO_GRADIENT = ("CtcBeamSearchDecoder", "Detach", "Shape", "Size")


class Model:
    """A model pruned to the nodes that a run's outputs, its loss or a side effect depend on.

    Args:
        proto: A self-contained model, which is modified.
        anchored: The ids whose values are wanted. Ids that the model lacks are ignored.
        gradients: The ids whose gradients are wanted.
        objective: The factor of each scalar in the total loss, by id. It is empty in inference.

    Attributes:
        ids: The id of every tensor, including those of dropped nodes.
        inputs: The type of each input that the remaining nodes or the outputs need.
        streamable: The ids of all inputs, including unused ones.
        broadcast: The ids of the inputs that give all replicas the same data.
        updates, aborts: See `Effects`.
        floats: The float initializers that are read, except those that determine a shape.
        differentiated: The ids that the loss depends on through differentiable nodes.
        trained: The initializers that the optimizer updates.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        shapes: InputShapeInfo | None,
        anchored: Collection[str],
        gradients: Collection[str],
        objective: Mapping[str, float],
    ) -> None:
        graph, opsets = proto.graph, {"ai.graphcore": 1} | opsets_of(proto.opset_import)
        self.gradients, self.objective, self.training = gradients, objective, bool(objective)
        self.ids = tensor_ids(graph)
        differentiable = (node for node in graph.node if node.op_type not in _NO_GRADIENT)
        self.differentiated = _ancestors(differentiable, objective)
        fuse_log_sum_exp(graph, set(gradients))
        if self.training:
            fuse_softmax_losses(graph, opsets.get("", 0), set(gradients))
        effects = Effects(proto, training=self.training)
        self.updates, self.aborts = effects.updates, effects.aborts
        roots = {*anchored, *gradients, *objective, *self.aborts}
        roots.update(self.updates.values(), *(n.output for n in graph.node if _prints(n)))
        needed = _ancestors(graph.node, roots)
        for position in reversed(range(len(graph.node))):
            if needed.isdisjoint(filter(None, graph.node[position].output)):
                del graph.node[position]

        self.graph = Graph(graph, opsets)
        initializers = self.graph.initializers
        streamable = [value for value in graph.input if value.name not in initializers]
        self.streamable = [value.name for value in streamable]
        self.broadcast = {
            v.name for v in streamable for p in v.metadata_props if p.key == BROADCAST
        }
        self.inputs = {v.name: _input_type(v, shapes) for v in streamable if v.name in needed}
        static = self.graph.static_values()
        self.floats = [
            name
            for name, value in initializers.items()
            if name in needed and name not in static and jnp.issubdtype(value.dtype, jnp.floating)
        ]
        fixed = {*self.updates, *effects.statistics}
        self.trained = [n for n in self.floats if n in self.differentiated and n not in fixed]


def tensor_ids(graph: onnx.GraphProto) -> set[str]:
    """Returns the ids of a graph's tensors, without those of its subgraphs."""
    given = {value.name for value in (*graph.input, *graph.initializer)}
    return given | {name for node in graph.node for name in node.output if name}


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    for inner in find_messages(node, onnx.NodeProto):
        yield from inner.input
        yield from (value.name for attribute in inner.attribute for value in attribute.g.output)


def _prints(node: onnx.NodeProto) -> bool:
    return any(inner.op_type == "PrintTensor" for inner in find_messages(node, onnx.NodeProto))


def _ancestors(nodes: Iterable[onnx.NodeProto], roots: Iterable[str]) -> set[str]:
    producers = {name: node for node in nodes for name in node.output if name}
    found, waiting = set[str](), list(roots)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += _reads(producers[name]) if name in producers else ()
    return found


def _input_type(value: onnx.ValueInfoProto, shapes: InputShapeInfo | None) -> jax.ShapeDtypeStruct:
    tensor = value.type.tensor_type
    if shapes is not None and shapes.has(value.name):
        info = shapes.get(value.name)
        if min(info.shape(), default=0) < 0:
            raise popart_exception(
                f"The InputShapeInfo gives {value.name!r} the shape {info.shape()}. Replace each "
                "negative size with the one that the data will have."
            )
        dtype = device_dtype(tensor.elem_type) if tensor.elem_type else info.data_type_lcase()
        return jax.ShapeDtypeStruct(tuple(info.shape()), jnp.dtype(dtype))
    if not tensor.elem_type:
        raise popart_exception(
            f"The input {value.name!r} is not a tensor with an element type. If it is meant to be "
            "one, give its type in an InputShapeInfo."
        )
    free = (
        f"dimension {axis} ({dim.dim_param or 'unnamed'})"
        for axis, dim in enumerate(tensor.shape.dim)
        if not dim.HasField("dim_value") or dim.dim_value < 0
    )
    if unknown := next(free, None) if tensor.HasField("shape") else "any dimension":
        raise popart_exception(
            f"The model gives no size for {unknown} of the input {value.name!r}. Pass its shape in "
            "an InputShapeInfo, as the session's `inputShapeInfo`."
        )
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    return jax.ShapeDtypeStruct(shape, device_dtype(tensor.elem_type))
