"""Builds an ONNX model a node at a time."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx

from ipu_estimator.popart.enums import Enum
from ipu_estimator.popart.errors import check_type, popart_exception
from ipu_estimator.popart.keywords import old_debug_keywords
from ipu_estimator.popart.models import files, shapes
from ipu_estimator.popart.models.annotations import BROADCAST, Annotations, RecomputeType
from ipu_estimator.popart.models.checks import check_windows
from ipu_estimator.popart.models.graphcore import AiGraphcore
from ipu_estimator.popart.models.namespace import ModelNamespace, defaultAiOnnxOpset
from ipu_estimator.popart.models.opsets import NodeAdder, Opset
from ipu_estimator.popart.models.protos import is_float, make_attribute, make_tensor
from ipu_estimator.popart.models.tensor_info import TensorInfo, element_type
from ipu_estimator.popart.settings.dataflow import InputSettings
from ipu_estimator.popart.settings.locations import VariableSettings
from ipu_estimator.popart.settings.option_types import ReplicatedStreamMode
from ipu_ops.files import PathLike
from ipu_ops.onnx.loading import ModelSource

_DOMAINS = {"Onnx": "", "OnnxMl": "ai.onnx.ml"}
_INPUT_KEYWORDS = ("tensorInfo", "dataType", "shape", "settings", "inputSettings")


class Builder(Annotations):
    """Builds an ONNX model, or annotates and extends one. Tensors are named by string ids.

    >>> builder = Builder()
    >>> x = builder.addInputTensor("FLOAT", [8, 3])
    >>> w = builder.addInitializedInputTensor(np.ones((3, 2), np.float32))
    >>> y = builder.aiOnnx.matmul([x, w])
    >>> x, w, y, builder.getTensorShape(y)
    ('input', 'init_input', 'MatMul:0', [8, 2])

    Args:
        modelProtoOrFilename: A model to start from, as bytes or a path.
        opsets: The opset version of "ai.onnx", "ai.onnx.ml" or "ai.graphcore", by domain. A version
            that the starting model already declares takes precedence.
    """

    def __init__(
        self,
        modelProtoOrFilename: ModelSource | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        if modelProtoOrFilename is None:
            self._model, self._folder = onnx.ModelProto(ir_version=4), None
            self._model.graph.name = "main"
        else:
            self._model, self._folder = files.read_model(modelProtoOrFilename)
        self._graph = self._model.graph
        self._namespace = ModelNamespace(self._model, opsets or {})
        self._is_subgraph = False
        self._parent_inputs: set[str] = set()
        self._prefix = ""
        super().__init__(self._graph.node)

    @property
    def aiOnnx(self) -> Opset:
        """Methods that add ONNX's operators. Use `aiOnnxOpset<n>` instead to choose opset n."""
        return Opset(self._adder, "", self._namespace.choose(""))

    @property
    def aiOnnxMl(self) -> Opset:
        return Opset(self._adder, "ai.onnx.ml", self._namespace.choose("ai.onnx.ml"))

    @property
    def aiGraphcore(self) -> AiGraphcore:
        """Methods that add Graphcore's own operators, such as the losses."""
        return AiGraphcore(self._adder)

    aiGraphcoreOpset1 = aiGraphcore

    def __getattr__(self, name: str) -> Opset:
        if match := re.fullmatch(r"ai(Onnx|OnnxMl)Opset(\d+)", name):
            domain = _DOMAINS[match[1]]
            return Opset(self._adder, domain, self._namespace.choose(domain, int(match[2])))
        raise AttributeError(f"Builder has no attribute {name!r}.", name=name, obj=self)

    def __deepcopy__(self, _: Any) -> "Builder":
        return Builder(self.getModelProto())  # A deep copy would detach `_graph` from `_model`.

    @old_debug_keywords
    def addInputTensor(self, *args: Any, debugContext: str = "", **kwargs: Any) -> str:
        """Adds an input, and returns its id.

        Takes `(tensorInfo)` or `(dataType, shape)`, then optional `InputSettings`, then an optional
        name.
        """
        given = [*args, *(kwargs.pop(key) for key in _INPUT_KEYWORDS if key in kwargs)]
        if given and not isinstance(given[0], TensorInfo):
            given[:2] = [TensorInfo(*given[:2])]
        has_settings = len(given) > 1 and isinstance(given[1], InputSettings)
        settings = given.pop(1) if has_settings else InputSettings()
        if kwargs or not 1 <= len(given) <= 2 or isinstance(given[-1], Enum):
            raise TypeError(
                "addInputTensor takes a TensorInfo or a type and a shape, then InputSettings, then "
                "a name."
            )
        info, name, *_ = *given, debugContext
        id, kind = self._new_id(name or "input"), element_type(info.data_type())
        value = onnx.helper.make_tensor_value_info(id, kind, info.shape())
        if settings.replicatedStreamMode() is ReplicatedStreamMode.Broadcast:
            value.metadata_props.add(key=BROADCAST, value="1")
        return self._add_input(value)

    @old_debug_keywords
    def addInitializedInputTensor(
        self, initVal: Any, variableSettings: Any = None, debugContext: str = ""
    ) -> str:
        """Adds a copy of the array `initVal` as an initializer and graph input. Returns its id.

        Without `VariableSettings`, the name may be the second argument.
        """
        if isinstance(variableSettings, str) and not debugContext:
            variableSettings, debugContext = None, variableSettings
        check_type("variableSettings", variableSettings, VariableSettings | None)
        tensor = make_tensor(initVal)
        id = tensor.name = self._new_id(debugContext or "init_input")
        self._add_input(onnx.helper.make_tensor_value_info(id, tensor.data_type, tensor.dims))
        self._graph.initializer.append(tensor)
        self._tensors[id] = shapes.from_initializer(self._graph.initializer[-1], self._folder)
        return id

    @old_debug_keywords
    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        """Adds a subgraph input whose type and shape come from the node that calls the subgraph."""
        if not self._is_subgraph:
            raise popart_exception("Only a subgraph can have an untyped input. Use addInputTensor.")
        return self._add_input(onnx.ValueInfoProto(name=self._new_id(debugContext or "input")))

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        """Makes a tensor of an enclosing graph an input of this one, with the same id."""
        if not self._is_subgraph:
            raise popart_exception(f"Cannot take {tensorId!r} from a parent: this is no subgraph.")
        self._graph.input.append(shapes.value_info(self._tensors.parents, tensorId))
        self._parent_inputs.add(tensorId)

    def addOutputTensor(self, outputName: str) -> None:
        self._graph.output.append(shapes.value_info(self._tensors, outputName))

    def createSubgraphBuilder(self) -> "Builder":
        """Returns a builder for a subgraph, such as a loop body, that sees this graph's tensors."""
        child = Builder()
        child._is_subgraph, child._namespace = True, self._namespace
        child._tensors = self._tensors.new_child()
        child.setGraphName(self._namespace.graphs.take("subgraph"))
        return child

    def setGraphName(self, name: str) -> None:
        self._graph.name = name

    @contextlib.contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        """Returns a context that prefixes new tensor ids and node names with `name/`."""
        outer, self._prefix = self._prefix, f"{self._prefix}{name}/"
        try:
            yield
        finally:
            self._prefix = outer

    def getNameScope(self, name: str = "") -> str:
        return self._prefix + name

    def checkpointOutput(self, nodeOutputNames: Sequence[str]) -> list[str]:
        """Adds copies of tensors and returns their ids. The backward pass never recomputes them."""
        ids = self._check_ids(nodeOutputNames, "checkpointOutput")
        with self.recomputeOutput(RecomputeType.Checkpoint):
            return [self.aiOnnx.identity([id]) for id in ids]

    @old_debug_keywords
    def reshape_const(
        self, aiOnnx: Opset, args: Sequence[str], shape: Sequence[int], debugContext: str = ""
    ) -> str:
        """Adds a `Reshape` of the tensor `args[0]` to `shape`, which is a list of integers."""
        return reshape_const(aiOnnx, args, shape, debugContext)

    @old_debug_keywords
    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
        debugContext: str = "",
    ) -> list[str]:
        """Adds a node of any type and domain, even one that a session cannot run."""
        domain = "" if domain == "ai.onnx" else domain
        if domain and domain not in self._namespace.opsets:
            self._namespace.choose(domain, opVersion)
        name = name or debugContext
        return self._add_node(
            opName, inputs, numOutputs, attributes, domain=domain, debug_context=name
        )

    def getModelProto(self) -> bytes:
        self._namespace.write_opsets(self._model)
        return files.serialize(self._model, self._folder)

    def saveModelProto(self, filename: PathLike) -> None:
        self._namespace.write_opsets(self._model)
        files.save_model(self._model, self._folder, filename)

    def saveInitializersExternally(self, ids: Iterable[str], filename: PathLike) -> None:
        """Moves the data of these initializers into a file, which is overwritten."""
        files.save_externally(self._model, self._folder, ids, filename)

    def getInputTensorIds(self) -> list[str]:
        """Returns the ids of the graph's inputs in order, including the initializers."""
        values = *self._graph.input, *self._graph.initializer
        return list(dict.fromkeys(value.name for value in values))

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.output]

    def getValueTensorIds(self) -> list[str]:
        """Returns the ids of the outputs of all nodes."""
        return list(self._producers)

    def getTrainableTensorIds(self) -> list[str]:
        """Returns the ids of the float initializers, except batch-norm running statistics."""
        norms = (node for node in self._graph.node if node.op_type == "BatchNormalization")
        running = {name for node in norms for name in node.input[3:]}
        return [t.name for t in self._graph.initializer if is_float(t) and t.name not in running]

    def isInitializer(self, id: str) -> bool:
        return any(tensor.name == id for tensor in self._graph.initializer)

    def getTensorShape(self, id: str) -> list[int]:
        """Returns a tensor's shape, with -1 for a size that a loaded model leaves symbolic."""
        return list(self._known(id, "shape"))

    def getTensorDtypeString(self, id: str) -> str:
        """Returns NumPy's name for a tensor's type, such as "float32"."""
        return self._known(id, "dtype").name

    @property
    def _adder(self) -> NodeAdder:
        return NodeAdder(self._add_node, self._check_ids)

    @functools.cached_property
    def _tensors(self) -> shapes.TensorTypes:
        # Inferred on first use, so a model that is loaded only to be annotated is never traced.
        return shapes.of_graph(self._graph, self._namespace.opsets, self._folder)

    def _add_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        num_outputs: int,
        attributes: Mapping[str, Any],
        *,
        domain: str = "",
        debug_context: str = "",
        stem: str = "",
    ) -> list[str]:
        """Adds a node and returns its outputs' ids. An invalid node leaves the graph unchanged.

        Attributes that are `None` are omitted, and one that is a `Builder` becomes a subgraph. The
        output ids start with `stem`, or with `op_type` if `stem` is empty.
        """
        inputs = self._check_ids(inputs, op_type)
        node = onnx.NodeProto(op_type=op_type, domain=domain, input=inputs)
        for key, value in {**self._tags, **attributes}.items():
            if isinstance(value, Builder):
                value = self._as_graph(value, op_type, _count_arguments(node))
            if value is not None:
                is_made = isinstance(value, onnx.AttributeProto)
                node.attribute.append(value if is_made else make_attribute(key, value))
        check_windows(node, self._tensors)
        self._namespace.choose(domain)
        node.output.extend(self._new_id(f"{stem or op_type}:{i}") for i in range(num_outputs))
        if debug_context:
            # onnxruntime refuses a model in which two nodes have one name.
            node.name = self._namespace.nodes.take(f"{self._prefix}{debug_context}")
        opsets = {"": defaultAiOnnxOpset} | self._namespace.opsets
        self._tensors.update(shapes.infer(node, opsets, self._tensors))
        self._graph.node.append(node)
        self._producers |= dict.fromkeys(node.output, self._graph.node[-1])
        return list(node.output)

    def _as_graph(self, callee: Self, caller: str, num_arguments: int) -> onnx.GraphProto:
        """Copies `callee`'s graph. Parent tensors stay inputs only if `caller` passes them."""
        graph = onnx.GraphProto()
        graph.CopyFrom(callee._graph)
        inputs = [value for value in callee._graph.input if not callee.isInitializer(value.name)]
        own = [value for value in inputs if value.name not in callee._parent_inputs]
        if caller != "Scan" and num_arguments not in (len(inputs), len(own)):
            raise popart_exception(
                f"{caller} passes {num_arguments} inputs to the graph {graph.name!r}, "
                f"which takes {len(inputs)}."
            )
        graph.ClearField("input")
        graph.input.extend(inputs if len(inputs) == num_arguments else own)
        return graph

    def _add_input(self, info: onnx.ValueInfoProto) -> str:
        self._tensors[info.name] = shapes.from_value_info(info)
        self._graph.input.append(info)
        return info.name

    def _new_id(self, stem: str) -> str:
        return self._namespace.ids.take(f"{self._prefix}{stem}")

    def _check_ids(self, ids: Iterable[str], caller: str) -> list[str]:
        if isinstance(ids, str):
            raise popart_exception(f"{caller} takes a list of tensor ids. Pass [{ids!r}].")
        if not isinstance(ids, Iterable):
            raise popart_exception(f"{caller} takes a list of tensor ids, but got {ids!r}.")
        ids = list(ids)
        for id in ids:
            if not isinstance(id, str) or id:  # "" skips an optional input.
                shapes.find(self._tensors, id)
        return ids

    def _known(self, id: str, what: str) -> Any:
        tensor = shapes.find(self._tensors, id)
        if (answer := getattr(tensor, what)) is None:
            raise popart_exception(f"The {what} of {id!r} is not known: {tensor.problem}")
        return answer


def _count_arguments(node: onnx.NodeProto) -> int:
    """Returns how many inputs a node passes to its subgraphs."""
    count = len(node.input)
    return {"If": 0, "PackedDataBlock": count // 3}.get(node.op_type, count)


@old_debug_keywords
def reshape_const(
    aiOnnx: Opset, args: Sequence[str], shape: Sequence[int], debugContext: str = ""
) -> str:
    """Adds a `Reshape` of the tensor `args[0]`, and an int64 `Constant` that holds `shape`."""
    ids = aiOnnx.adder.check_ids(args, "reshape_const")
    name = debugContext and f"{debugContext}_const"
    constant = aiOnnx.constant(np.array(shape, np.int64), debugContext=name)
    return aiOnnx.reshape([*ids, constant], debugContext=debugContext)
