"""Changes one element type to another throughout a model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, defs

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.files import read_tensor
from ipu_estimator.popart.models.namespace import Namespace
from ipu_estimator.popart.models.tensor_info import numpy_dtype, type_name
from ipu_estimator.popart.models.tensors import make_tensor
from ipu_estimator.popart.names import is_state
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
    """A copy in which the type `old` is `new`, but for an optimizer's saved state."""
    model, opset = onnx.ModelProto(), opsets_of(original.opset_import).get("", 1)
    model.CopyFrom(original)
    for node in list(find_messages(model, onnx.NodeProto)):
        if node.domain in ("", "ai.onnx"):
            _state_type(node, old, opset)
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
    return model


def _cast(value: np.ndarray, dtype: np.dtype, clip: bool, name: str) -> np.ndarray:
    if value.dtype == np.int64:
        clipped = value.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not clip and (outside := value[clipped != value]).size:
            raise popart_exception(
                f"The tensor {name!r} holds {outside[0]}, which does not fit in {dtype}. "
                "Pass clip=True to use the nearest value that does."
            )
        value = clipped
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


def _state_type(node: onnx.NodeProto, kind: int, opset: int) -> None:
    """Rewrites a node that makes the type `kind` without naming it, so that it does name it."""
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
    """`Shape`, `ArgMax` and others give only one type. It is cast where it meets the new one."""
    ids, still_old = Namespace(model, {}).ids, set[str]()
    for graph in list(find_messages(model, onnx.GraphProto)):
        casts = []
        for position, node in enumerate(graph.node):
            for i in _clashes(node, old, opset, still_old):
                cast = onnx.helper.make_node("Cast", [node.input[i]], [ids.take("Cast:0")], to=new)
                cast.attribute.extend(tag for tag in node.attribute if tag.name.startswith("__"))
                node.input[i] = cast.output[0]
                casts.append((position, cast))
        for position, cast in reversed(casts):
            graph.node.insert(position, cast)


def _clashes(node: onnx.NodeProto, old: int, opset: int, still_old: set[str]) -> list[int]:
    """The positions of the inputs to cast. Results that keep the old type join `still_old`."""
    if node.domain not in ("", "ai.onnx") or not defs.has(node.op_type, opset):
        return []
    schema = defs.get_schema(node.op_type, opset)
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
    """The schema's entry for each input or output, by position, if that says what its type is."""
    last = len(formals) - 1  # It may be variadic.
    found = {i: formals[min(i, last)] for i, name in enumerate(names) if name and formals}
    return {i: formal for i, formal in found.items() if formal.is_homogeneous}
