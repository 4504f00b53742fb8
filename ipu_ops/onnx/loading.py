"""Loads and validates ONNX models, including their external data."""

import graphlib
import math
import os
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from ipu_ops.errors import InvalidArgumentError, NotFoundError
from ipu_ops.files import PathLike

T = TypeVar("T")
ModelSource: TypeAlias = bytes | PathLike | onnx.ModelProto


def load_model(model: ModelSource, folder: Path | None = None) -> onnx.ModelProto:
    """Returns a new `ModelProto`, with local functions inlined and external data read in.

    External data must be inside the model's folder once links are followed, or else be named by an
    absolute path.

    Args:
        model: A serialised model, the path of one, or a `ModelProto`, which is not changed.
        folder: Where the external data is, for a model that is not given by its path.
    """
    proto, own_folder = parse_model(model)
    if proto.functions:  # First, since the inliner cannot take more than 2 GB.
        proto = _inlined(proto)
    _check_sources(proto.graph, frozenset())
    for tensor in find_messages(proto, onnx.TensorProto):
        complete_tensor(tensor, own_folder or folder)
    return proto


def parse_model(model: ModelSource) -> tuple[onnx.ModelProto, Path | None]:
    """Returns `model` as a new `ModelProto`, and its folder (`None` unless `model` is a path)."""
    proto, folder, origin = onnx.ModelProto(), None, "The data given"
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if not path.is_file():
            raise NotFoundError(f"There is no ONNX file at {str(path)!r:.300}.")
        model, folder, origin = path.read_bytes(), path.parent.resolve(), f"The file {str(path)!r}"
    if isinstance(model, onnx.ModelProto):
        proto.CopyFrom(model)
    elif isinstance(model, bytes | bytearray | memoryview):
        try:
            proto.ParseFromString(bytes(model))
        except DecodeError as error:
            raise InvalidArgumentError(
                f"{origin} is not an ONNX model, or is cut short."
            ) from error
    else:
        raise TypeError(f"Expected bytes, a path or an `onnx.ModelProto`, got {model!r:.80}.")
    if not (proto.HasField("graph") and proto.opset_import):
        missing = "opset" if proto.HasField("graph") else "graph"
        raise InvalidArgumentError(
            f"{origin} is not an ONNX model, or is empty or cut short: no {missing}."
        )
    return proto, folder


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines a model's local functions, with the attribute defaults that ONNX's inliner drops."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    order = graphlib.TopologicalSorter[tuple[str, str, str]]()
    for key, function in functions.items():
        order.add(key)
        for callee in functions.keys() & set(map(_callee, find_messages(function, onnx.NodeProto))):
            order.add(callee, key)
    try:
        order.prepare()
        while level := order.get_ready():
            for node in find_messages(proto.graph, onnx.NodeProto):
                if _callee(node) in level:
                    given = {attribute.name for attribute in node.attribute}
                    defaults = functions[_callee(node)].attribute_proto
                    node.attribute.extend(a for a in defaults if a.name not in given)
            proto.ClearField("functions")
            proto.functions.extend(functions[key] for key in level)
            proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
            order.done(*level)
    except (graphlib.CycleError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InvalidArgumentError(
            f"The model's local functions cannot be inlined: {error}"
        ) from error
    return proto


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _check_sources(graph: onnx.GraphProto, outer: Set[str]) -> None:
    known = {"", *outer, *(value.name for value in graph.input)}
    known.update(tensor.name for tensor in graph.initializer)
    known.update(tensor.values.name for tensor in graph.sparse_initializer)
    known.update(name for node in graph.node for name in node.output)
    readers = {value.name: f"an output of the graph {graph.name!r}" for value in graph.output}
    for node in graph.node:
        readers |= dict.fromkeys(node.input, f"an input of the {node.op_type} node {node.name!r}")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _check_sources(attribute.g, known)
    for name, reader in readers.items():
        if name not in known:
            raise InvalidArgumentError(
                f"No input, initializer or node produces {name!r}, which is {reader}."
            )


def find_messages(message: Any, kind: type[T]) -> Iterator[T]:
    """Yields every protobuf message of type `kind` nested in `message`, at any depth."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto):
        return  # Listing its fields would copy its data.
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from find_messages(child, kind)


def complete_tensor(tensor: onnx.TensorProto, folder: Path | None) -> None:
    """Reads a tensor's external data into the tensor, and checks the data against its shape."""
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = _external_data(tensor, folder)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        onnx.numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"The tensor {tensor.name!r} of shape {list(tensor.dims)} is damaged: {error}."
        ) from error


def _external_data(tensor: onnx.TensorProto, folder: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = data_file(tensor.name, entries.get("location", ""), folder)
    offset = int(entries.get("offset", 0))
    available = path.stat().st_size - offset
    # Types of less than a byte are packed, so for them this is only an upper bound.
    itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    most = math.prod(tensor.dims) * itemsize
    length = int(entries.get("length", min(most, available) if itemsize == 1 else most))
    if offset < 0 or not 0 <= length <= available:
        raise InvalidArgumentError(
            f"The tensor {tensor.name!r} needs {length} bytes from offset {offset} of "
            f"{str(path)!r}, which has {available + offset}. Copy or download that file again."
        )
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def data_file(name: str, location: str, folder: Path | None) -> Path:
    """Returns the file that holds a tensor's external data, which the model gives as `location`.

    Raises `InvalidArgumentError` if `location` is relative and leads outside `folder`.
    """
    where = f"The tensor {name!r} keeps its data in {location!r}"
    path = Path(location)
    if not path.is_absolute():
        if folder is None:
            raise InvalidArgumentError(
                f"{where}, beside the model's file. Pass the path of that file."
            )
        path = Path(os.path.realpath(folder / path))
        if not path.is_relative_to(folder):
            raise InvalidArgumentError(
                f"{where}, which leads outside the model's folder {str(folder)!r}. Put the file "
                "itself, and not a link to it, in that folder."
            )
    if not path.is_file():
        raise NotFoundError(f"{where}, but there is no regular file at {str(path)!r}.")
    return path
