"""The part of a model that a session runs, and the role of each of its tensors."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import onnx

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.tensor_info import InputShapeInfo
from ipu_estimator.popart.sessions.effects import Effects
from ipu_ops.onnx.graph import Graph, opsets_of
from ipu_ops.onnx.node import device_dtype
from ipu_ops.onnx.rewrites import fuse_log_sum_exp, fuse_softmax_losses

_NO_GRADIENT = ("Detach", "Shape", "Size")


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What a session needs of a model.

    Attributes:
        values: The ids that anchors may name. Those that the model lacks are ignored.
        gradients: The ids whose gradients are anchored.
        objective: The weight of each scalar in the loss. It is empty in inference.
    """

    values: Collection[str]
    gradients: Collection[str]
    objective: dict[str, float]


class Model:
    """Drops the nodes that reach no anchor, update or side effect, and checks the rest.

    Args:
        proto: A self-contained model, which is changed.

    Attributes:
        ids: Every tensor of the whole model.
        inputs: The type of each input that must be streamed.
        streamable: Those and the unused inputs.
        updates: The tensor that each micro-batch stores in an initializer.
        aborts: See `Effects`.
        floats: The float initializers that are read, but for those that decide a shape.
        differentiated: The ids that have a path to the loss.
        trained: The initializers that the optimizer updates.
    """

    def __init__(
        self, proto: onnx.ModelProto, wanted: Wanted, shapes: InputShapeInfo | None
    ) -> None:
        graph, opsets = proto.graph, {"ai.graphcore": 1} | opsets_of(proto.opset_import)
        self.training = bool(wanted.objective)
        self.ids = tensor_ids(graph)
        self.differentiated = _ancestors(graph.node, wanted.objective, _passes_gradients)
        fuse_log_sum_exp(graph, set(wanted.gradients))
        if self.training:
            fuse_softmax_losses(graph, opsets.get("", 0), set(wanted.gradients))
        effects = Effects(proto, training=self.training)
        self.updates, self.aborts = effects.updates, effects.aborts
        roots = {*wanted.values, *wanted.gradients, *wanted.objective, *self.aborts}
        roots.update(self.updates.values(), *(n.output for n in graph.node if _prints(n)))
        needed = _ancestors(graph.node, roots)
        for position in reversed(range(len(graph.node))):
            if needed.isdisjoint(filter(None, graph.node[position].output)):
                del graph.node[position]

        self.graph = Graph(graph, opsets)
        initializers = self.graph.initializers
        streamable = [value for value in graph.input if value.name not in initializers]
        self.streamable = [value.name for value in streamable]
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
    """Every id of a graph, but not those of its subgraphs."""
    given = {value.name for value in (*graph.input, *graph.initializer)}
    return given | {name for node in graph.node for name in node.output if name}


def _nodes_in(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """A node, and those of its subgraphs."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _nodes_in(inner)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The ids that a node may read, some of which may be its subgraphs' own."""
    for inner in _nodes_in(node):
        yield from inner.input
        yield from (value.name for attribute in inner.attribute for value in attribute.g.output)


def _prints(node: onnx.NodeProto) -> bool:
    return any(inner.op_type == "PrintTensor" for inner in _nodes_in(node))


def _passes_gradients(node: onnx.NodeProto) -> bool:
    return node.op_type not in _NO_GRADIENT


def _ancestors(
    nodes: Sequence[onnx.NodeProto],
    roots: Iterable[str],
    through: Callable[[onnx.NodeProto], bool] = lambda node: True,
) -> set[str]:
    makers = {name: node for node in filter(through, nodes) for name in node.output if name}
    found, waiting = set[str](), list(roots)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += _reads(makers[name]) if name in makers else ()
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
