"""Changes one element type to another throughout a model."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, defs
from onnx.helper import make_node

from ipu_estimator.popart.models.files import read_tensor
from ipu_estimator.popart.models.namespace import ModelNamespace
from ipu_estimator.popart.models.protos import make_tensor
from ipu_estimator.popart.models.tensor_info import numpy_dtype, type_name
from ipu_estimator.popart.names import is_state
from ipu_estimator.popart.narrowing import narrowed
from ipu_ops.onnx.graph import opsets_of
from ipu_ops.onnx.loading import find_messages

_NUMBER_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def retyped(
    original: onnx.ModelProto, folder: Path | None, old: int, new: int, *, clip: bool
) -> onnx.ModelProto:
    """Copies a model, changing the element type `old` to `new` except in optimizer state."""
    model, opset = onnx.ModelProto(), opsets_of(original.opset_import).get("", 1)
    model.CopyFrom(original)
    for node in list(find_messages(model, onnx.NodeProto)):
        if node.domain in ("", "ai.onnx"):
            _make_type_explicit(node, old, opset)
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype", "data_type") and attribute.i == old:
                attribute.i = new
    for kind in list(find_messages(model, onnx.TypeProto.Tensor)):
        if kind.elem_type == old:
            kind.elem_type = new
    for tensor in list(find_messages(model, TensorProto)):
        if tensor.data_type == old and not is_state(tensor.name):
            cast = _cast(read_tensor(tensor, folder), numpy_dtype(new), clip, tensor.name)
            tensor.CopyFrom(make_tensor(cast, tensor.name))
    _insert_casts(model, old, new, opset)
    if old == TensorProto.FLOAT:
        _restore_floats(model, original, folder, opset)
    return model


def _cast(value: np.ndarray, dtype: np.dtype, clip: bool, name: str) -> np.ndarray:
    if clip:
        limits = np.iinfo(dtype) if dtype.kind == "i" else np.finfo(dtype)
        value = np.where(np.isinf(value), value, value.clip(limits.min, limits.max))
    remedy = "Pass clip=True to use the nearest value that does."
    return narrowed(value, dtype, f"The tensor {name!r}", remedy)


def _make_type_explicit(node: onnx.NodeProto, kind: int, opset: int) -> None:
    """If a node's output type is `kind` by default, adds an attribute that states the type."""
    given = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == "Constant":
        for name in given.keys() & _NUMBER_TYPES.keys():
            value = np.array(onnx.helper.get_attribute_value(given[name]), _NUMBER_TYPES[name])
            if value.dtype == numpy_dtype(kind):
                given[name].CopyFrom(onnx.helper.make_attribute("value", make_tensor(value)))
    elif node.op_type == "ConstantOfShape":
        if "value" not in given and kind == TensorProto.FLOAT:
            zero = make_tensor(np.zeros(1, np.float32))
            node.attribute.append(onnx.helper.make_attribute("value", zero))
    elif "dtype" not in given and defs.has(node.op_type, opset):
        declared = defs.get_schema(node.op_type, opset).attributes.get("dtype")
        if declared and declared.default_value.i == kind:
            node.attribute.append(declared.default_value)


def _insert_casts(model: onnx.ModelProto, old: int, new: int, opset: int) -> None:
    """Casts outputs that must stay `old`, such as `Shape`'s, for the nodes that need `new`."""
    ids, still_old = ModelNamespace(model, {}).ids, set[str]()
    _insert_before_inputs(
        model,
        lambda node: _inputs_to_cast(node, old, opset, still_old),
        lambda name: make_node("Cast", [name], [ids.take("Cast:0")], to=new),
    )


def _restore_floats(
    model: onnx.ModelProto, original: onnx.ModelProto, folder: Path | None, opset: int
) -> None:
    """Restores the type of the inputs that ONNX requires to be float32, such as `Resize` scales."""
    ids, constants = ModelNamespace(model, {}).ids, _constants(original)

    def source(name: str) -> onnx.NodeProto:
        if name not in constants:
            return make_node("Cast", [name], [ids.take("Cast:0")], to=TensorProto.FLOAT)
        value = make_tensor(read_tensor(constants[name], folder))
        return make_node("Constant", [], [ids.take("Constant:0")], value=value)

    _insert_before_inputs(model, lambda node: _float32_inputs(node, opset), source)


def _constants(model: onnx.ModelProto) -> dict[str, TensorProto]:
    """Returns a model's constants by id, except ids defined twice, as in two sides of a branch."""
    found, uses = dict[str, TensorProto](), Counter[str]()
    for graph in find_messages(model, onnx.GraphProto):
        own = {tensor.name: tensor for tensor in graph.initializer}
        uses.update({*own, *(value.name for value in graph.input)})
        for node in graph.node:
            uses.update(node.output)
            for attribute in node.attribute if node.op_type == "Constant" else ():
                if attribute.name == "value":
                    own[node.output[0]] = attribute.t
                elif attribute.name == "value_floats":
                    own[node.output[0]] = make_tensor(np.array(attribute.floats, np.float32))
        found |= own
    return {name: tensor for name, tensor in found.items() if uses[name] == 1}


def _float32_inputs(node: onnx.NodeProto, opset: int) -> list[int]:
    formals = _formals(node.input, schema.inputs) if (schema := _schema(node, opset)) else {}
    return [i for i, formal in formals.items() if formal.type_str == "tensor(float)"]


def _insert_before_inputs(
    model: onnx.ModelProto,
    chosen: Callable[[onnx.NodeProto], list[int]],
    source: Callable[[str], onnx.NodeProto],
) -> None:
    """Feeds each node's inputs at positions `chosen(node)` from a new node, `source(input id)`."""
    for graph in list(find_messages(model, onnx.GraphProto)):
        added = []
        for position, node in enumerate(graph.node):
            for i in chosen(node):
                new = source(node.input[i])
                new.attribute.extend(tag for tag in node.attribute if tag.name.startswith("__"))
                node.input[i] = new.output[0]
                added.append((position, new))
        for position, new in reversed(added):
            graph.node.insert(position, new)


def _schema(node: onnx.NodeProto, opset: int) -> defs.OpSchema | None:
    is_known = node.domain in ("", "ai.onnx") and defs.has(node.op_type, opset)
    return defs.get_schema(node.op_type, opset) if is_known else None


def _inputs_to_cast(node: onnx.NodeProto, old: int, opset: int, still_old: set[str]) -> list[int]:
    """Returns the positions of a node's inputs that must be cast from `old` to match the others.

    Also adds to `still_old` the ids of the node's outputs that keep the type `old`.
    """
    if not (schema := _schema(node, opset)):
        return []
    # Inputs and outputs with one type variable, such as "T", must agree.
    variables = {i: formal.type_str for i, formal in _formals(node.input, schema.inputs).items()}
    changed = {variable for i, variable in variables.items() if node.input[i] not in still_old}
    kept = set(variables.values()) - changed
    for i, formal in _formals(node.output, schema.outputs).items():
        if formal.type_str in kept or formal.types == {f"tensor({type_name(old).lower()})"}:
            still_old.add(node.output[i])
    if node.op_type == "Loop" and old == TensorProto.INT64:
        still_old.update(counter.name for a in node.attribute for counter in a.g.input[:1])
    return [i for i in variables if variables[i] in changed and node.input[i] in still_old]


def _formals(
    names: Sequence[str], formals: Sequence[defs.OpSchema.FormalParameter]
) -> dict[int, defs.OpSchema.FormalParameter]:
    """Maps positions in `names` to ONNX schema parameters, except variadic ones of mixed types."""
    last = len(formals) - 1  # It may be variadic.
    found = {i: formals[min(i, last)] for i, name in enumerate(names) if name and formals}
    return {i: formal for i, formal in found.items() if formal.is_homogeneous}
