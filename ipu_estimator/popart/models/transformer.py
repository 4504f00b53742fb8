"""Edits a finished model: its types, its inputs, and where its initializers are kept."""

from collections.abc import Callable, Iterable, Set

import onnx
from onnx import TensorProto

from ipu_estimator.popart.models import files
from ipu_estimator.popart.models.namespace import ModelNamespace
from ipu_estimator.popart.models.retyping import retyped
from ipu_estimator.popart.models.tensor_info import numpy_dtype, type_name
from ipu_ops.files import PathLike
from ipu_ops.onnx.loading import ModelSource, find_messages


def _conversion(old: int, new: int) -> Callable[["GraphTransformer"], None]:
    def convert(self: "GraphTransformer") -> None:
        self._model = retyped(self._model, self._folder, old, new, clip=False)

    convert.__doc__ = f"Retypes every {numpy_dtype(old)} tensor as {numpy_dtype(new)}."
    return convert


def _narrowing(old: int, new: int) -> Callable[..., None]:
    def convert(self: "GraphTransformer", clip: bool = False) -> None:
        self._model = retyped(self._model, self._folder, old, new, clip=clip)

    convert.__doc__ = (
        f"Retypes every {numpy_dtype(old)} tensor as {numpy_dtype(new)}. A value that does not "
        "fit is an error, or with `clip` becomes the nearest that does."
    )
    return convert


class GraphTransformer:
    """Edits a copy of a model, given as bytes or a path. The model need not be strictly valid.

    The methods that convert types change initializers, tensors in attributes, declared types and
    the targets of nodes such as `Cast`, in subgraphs too. Saved optimizer state keeps its type.
    """

    def __init__(self, modelProtoOrFilename: ModelSource) -> None:
        self._model, self._folder = files.read_model(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        return files.serialize(self._model, self._folder)

    convertFloatsToHalfs = _narrowing(TensorProto.FLOAT, TensorProto.FLOAT16)
    convertDoublesToFloats = _narrowing(TensorProto.DOUBLE, TensorProto.FLOAT)
    convertDoublesToHalfs = _narrowing(TensorProto.DOUBLE, TensorProto.FLOAT16)
    convertBFloats16ToFloat32 = _conversion(TensorProto.BFLOAT16, TensorProto.FLOAT)
    convertUINT8ToINT32 = _conversion(TensorProto.UINT8, TensorProto.INT32)
    convertUINT16ToINT32 = _conversion(TensorProto.UINT16, TensorProto.INT32)
    convertINT8ToINT32 = _conversion(TensorProto.INT8, TensorProto.INT32)
    convertINT16ToINT32 = _conversion(TensorProto.INT16, TensorProto.INT32)
    convertINT64ToINT32 = _narrowing(TensorProto.INT64, TensorProto.INT32)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        """Replaces initializers with `Constant` nodes of the same ids, which are not trained."""
        tensors = files.find_initializers(self._model.graph, ids)
        for position, tensor in enumerate(tensors):
            node = onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            self._model.graph.node.insert(position, node)
        self._remove_inputs({tensor.name for tensor in tensors})

    def convertAllFixedPointInitializersToConstants(self) -> None:
        """Replaces every integer and boolean initializer with a `Constant` node."""
        kinds = {t.name: type_name(t.data_type) for t in self._model.graph.initializer}
        self.convertInitializersToConstants(
            name for name, kind in kinds.items() if "INT" in kind or kind == "BOOL"
        )

    def removeUnusedInputs(self) -> None:
        """Drops the inputs and initializers that no node reads and no graph returns."""
        graphs = list(find_messages(self._model.graph, onnx.GraphProto))
        used = {name for graph in graphs for node in graph.node for name in node.input}
        used |= {value.name for graph in graphs for value in graph.output}
        self._remove_inputs({v.name for v in (*graphs[0].input, *graphs[0].initializer)} - used)

    def prepareNodesForTraining(self) -> None:
        """Makes each `BatchNormalization` use the batch's statistics, by giving it five outputs.

        From opset 14, each node gets three outputs and the attribute `training_mode` instead.
        """
        namespace = ModelNamespace(self._model, {})
        has_mode = namespace.choose("") >= 14
        for node in list(find_messages(self._model.graph, onnx.NodeProto)):
            if node.op_type == "BatchNormalization":
                node.output.extend([""] * ((3 if has_mode else 5) - len(node.output)))
                for i, name in enumerate(node.output):
                    node.output[i] = name or namespace.ids.take(f"{node.op_type}:{i}")
                files.remove_named({"training_mode", "is_test"}, node.attribute)
                if has_mode:
                    node.attribute.append(onnx.helper.make_attribute("training_mode", 1))

    def saveInitializersExternally(self, ids: Iterable[str], filename: PathLike) -> None:
        """Moves the data of these initializers into a file, which is overwritten."""
        files.save_externally(self._model, self._folder, ids, filename)

    def _remove_inputs(self, names: Set[str]) -> None:
        files.remove_named(names, self._model.graph.input, self._model.graph.initializer)
