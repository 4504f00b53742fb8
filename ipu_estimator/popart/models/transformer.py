"""Edits a finished model: its types, its inputs, and where its initializers are kept."""

from collections.abc import Callable, Iterable, MutableSequence, Set
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, defs

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models import files
from ipu_estimator.popart.models.namespace import Namespace
from ipu_estimator.popart.models.tensor_info import numpy_dtype
from ipu_estimator.popart.models.tensors import make_tensor
from ipu_estimator.popart.names import is_state
from ipu_ops.onnx.graph import opsets_of
from ipu_ops.onnx.loading import ModelSource, find_messages
from ipu_ops.runtime import PathLike

__all__ = ["GraphTransformer"]

_NUMBER_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def _conversion(old: int, new: int) -> Callable[["GraphTransformer"], None]:
    def convert(self: "GraphTransformer") -> None:
        self._convert(old, new)

    convert.__doc__ = f"Retypes every {numpy_dtype(old)} tensor as {numpy_dtype(new)}."
    return convert


class GraphTransformer:
    """Edits a copy of a model, given as bytes or a path. The model need not be strictly valid.

    A conversion retypes initializers, tensors in attributes, declared types, and the types that
    nodes such as `Cast` name, in subgraphs too. It leaves an optimizer's saved state as it is.
    """

    def __init__(self, modelProtoOrFilename: ModelSource) -> None:
        self._model, self._folder = files.read_model(modelProtoOrFilename)
        self._graph = self._model.graph

    def getModelProto(self) -> bytes:
        return files.serialize(self._model, self._folder)

    convertFloatsToHalfs = _conversion(TensorProto.FLOAT, TensorProto.FLOAT16)
    convertDoublesToFloats = _conversion(TensorProto.DOUBLE, TensorProto.FLOAT)
    convertDoublesToHalfs = _conversion(TensorProto.DOUBLE, TensorProto.FLOAT16)
    convertBFloats16ToFloat32 = _conversion(TensorProto.BFLOAT16, TensorProto.FLOAT)
    convertUINT8ToINT32 = _conversion(TensorProto.UINT8, TensorProto.INT32)
    convertUINT16ToINT32 = _conversion(TensorProto.UINT16, TensorProto.INT32)
    convertINT8ToINT32 = _conversion(TensorProto.INT8, TensorProto.INT32)
    convertINT16ToINT32 = _conversion(TensorProto.INT16, TensorProto.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """A value that does not fit is an error, or with `clip` becomes the nearest that does."""
        self._convert(TensorProto.INT64, TensorProto.INT32, clip)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        """Replaces initializers with `Constant` nodes of the same ids, which are not trained."""
        tensors = files.find_initializers(self._graph, ids)
        for position, tensor in enumerate(tensors):
            node = onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            self._graph.node.insert(position, node)
        self._remove_inputs({tensor.name for tensor in tensors})

    def convertAllFixedPointInitializersToConstants(self) -> None:
        """Does so for every integer and boolean initializer."""
        kinds = {t.name: TensorProto.DataType.Name(t.data_type) for t in self._graph.initializer}
        self.convertInitializersToConstants(
            name for name, kind in kinds.items() if "INT" in kind or kind == "BOOL"
        )

    def removeUnusedInputs(self) -> None:
        """Drops the inputs and initializers that no node reads and no graph returns."""
        graphs = list(find_messages(self._graph, onnx.GraphProto))
        used = {name for graph in graphs for node in graph.node for name in node.input}
        used |= {value.name for graph in graphs for value in graph.output}
        self._remove_inputs({v.name for v in (*self._graph.input, *self._graph.initializer)} - used)

    def prepareNodesForTraining(self) -> None:
        """Makes each `BatchNormalization` use the batch's statistics, by giving it five outputs.

        From opset 14, ONNX says the same with three outputs and `training_mode`.
        """
        namespace = Namespace(self._model, {})
        has_mode = namespace.choose("") >= 14
        for node in list(find_messages(self._graph, onnx.NodeProto)):
            if node.op_type == "BatchNormalization":
                node.output.extend([""] * ((3 if has_mode else 5) - len(node.output)))
                for i, name in enumerate(node.output):
                    node.output[i] = name or namespace.ids.take(f"{node.op_type}:{i}")
                _remove(node.attribute, {"training_mode", "is_test"})
                if has_mode:
                    node.attribute.append(onnx.helper.make_attribute("training_mode", 1))

    def saveInitializersExternally(self, ids: Iterable[str], filename: PathLike) -> None:
        """Moves the data of these initializers into a file, which is overwritten."""
        files.save_externally(self._model, self._folder, ids, filename)

    def _remove_inputs(self, names: Set[str]) -> None:
        _remove(self._graph.input, names)
        _remove(self._graph.initializer, names)

    def _convert(self, old: int, new: int, clip: bool = False) -> None:
        model = onnx.ModelProto()  # A copy, so that an error leaves nothing half converted.
        model.CopyFrom(self._model)
        for node in list(find_messages(model, onnx.NodeProto)):
            if node.domain in ("", "ai.onnx"):
                _state_type(node, old, opsets_of(model.opset_import).get("", 1))
            for attribute in node.attribute:
                if attribute.name in ("to", "dtype", "data_type") and attribute.i == old:
                    attribute.i = new
        for kind in list(find_messages(model, onnx.TypeProto.Tensor)):
            if kind.elem_type == old:
                kind.elem_type = new
        for tensor in list(find_messages(model, TensorProto)):
            if tensor.data_type == old and not is_state(tensor.name):
                value = files.read_tensor(tensor, self._folder)
                cast = _cast(value, numpy_dtype(new), clip, tensor.name)
                tensor.CopyFrom(make_tensor(cast, tensor.name))
        self._model, self._graph = model, model.graph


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


def _remove(messages: MutableSequence[Any], names: Set[str]) -> None:
    for position in reversed(range(len(messages))):
        if messages[position].name in names:
            del messages[position]
