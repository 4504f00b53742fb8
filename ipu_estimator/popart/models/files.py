"""Reads and writes models and their external data. Every file is replaced atomically.

A `folder` argument is the directory of a model's file, to which the paths of its external data are
relative. For a model given as bytes, `folder` is `None`, which means the working directory.
"""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, MutableSequence, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from ipu_estimator.popart.errors import as_popart_errors, popart_exception
from ipu_estimator.popart.models.protos import is_external
from ipu_ops import errors
from ipu_ops.files import PathLike, RemotePath, local_path, replacing
from ipu_ops.onnx import loading


def read_model(source: loading.ModelSource) -> tuple[ModelProto, Path | None]:
    """Returns a parsed model and its folder, without validating it or reading external data."""
    try:
        return loading.parse_model(source)
    except (errors.OpError, TypeError, OSError) as error:
        raise popart_exception(
            "A model must be the path of an ONNX file, or a serialised ModelProto as bytes. "
            f"{getattr(error, 'message', error)}"
        ) from error


@as_popart_errors()
def completed(proto: ModelProto, folder: Path | None) -> ModelProto:
    """Returns a validated copy of a model, with functions inlined and external data read in."""
    return loading.load_model(proto, _base(folder))


@as_popart_errors()
def read_tensor(tensor: TensorProto, folder: Path | None) -> np.ndarray:
    """Returns a tensor's value, whether it is stored in the model or in an external file."""
    copy = TensorProto()
    copy.CopyFrom(tensor)
    loading.complete_tensor(copy, _base(folder))
    return onnx.numpy_helper.to_array(copy)


def find_initializers(graph: onnx.GraphProto, ids: Iterable[str]) -> list[TensorProto]:
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    try:
        return [initializers[id] for id in dict.fromkeys([ids] if isinstance(ids, str) else ids)]
    except KeyError as error:
        raise popart_exception(
            f"{error} is not an initializer. The initializers are {list(initializers)}."
        ) from None


def remove_named(names: Collection[str], *fields: MutableSequence[Any]) -> None:
    """Deletes, in place, the messages whose name is in `names` from repeated protobuf fields."""
    for messages in fields:
        for position in reversed(range(len(messages))):
            if messages[position].name in names:
                del messages[position]


def serialize(proto: ModelProto, folder: Path | None) -> bytes:
    """Returns a model as bytes. If `folder` is given, its external data paths become absolute."""
    return _relocated(proto, folder, None).SerializeToString()


def save_model(proto: ModelProto, folder: Path | None, path: PathLike) -> None:
    """Writes a model to a file that refers to the existing external data files, not to copies."""
    target = model_destination(proto, folder, path)
    model = _relocated(proto, folder, target.parent)
    with writing(target) as temporary:
        temporary.write_bytes(model.SerializeToString())


def model_destination(proto: ModelProto, folder: Path | None, path: PathLike) -> Path:
    """Resolves `path` for saving a model. Raises if the model's external data is in that file."""
    target = _destination(path)
    if any(file_of(tensor, folder) == target.resolve() for tensor in external_tensors(proto)):
        raise popart_exception(f"{str(path)!r} holds the model's external data. Use another path.")
    return target


def save_externally(
    proto: ModelProto, folder: Path | None, ids: Iterable[str], filename: PathLike
) -> None:
    """Moves the data of the initializers `ids` out of `proto` and into a new file."""
    tensors, target = find_initializers(proto.graph, ids), _destination(filename)
    for tensor in tensors:
        if is_external(tensor):
            raise popart_exception(f"The initializer {tensor.name!r} is already external.")
    for tensor in external_tensors(proto):
        if file_of(tensor, folder) == target.resolve():
            raise popart_exception(
                f"Overwriting {str(filename)!r} would lose the initializer {tensor.name!r}. "
                "Use another file, or save them all in one call."
            )
    assert not isinstance(filename, RemotePath)  # `_destination` has refused it.
    is_found = Path(filename).is_absolute() or (
        _base(folder) == _base(None) and target.is_relative_to(_base(folder))
    )
    arrays = (read_tensor(tensor, folder) for tensor in tensors)
    write_data(tensors, arrays, target, os.fspath(filename if is_found else target))


def write_data(
    tensors: Sequence[TensorProto], arrays: Iterable[np.ndarray], target: Path, location: str
) -> None:
    """Writes arrays to one file, and points each tensor at its array as external data."""
    with writing(target) as temporary, temporary.open("wb") as file:
        lengths = [file.write(onnx.numpy_helper.from_array(array).raw_data) for array in arrays]
    offset = 0
    for tensor, length in zip(tensors, lengths, strict=True):
        tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        tensor.data_location = TensorProto.EXTERNAL
        for key, entry in {"location": location, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(entry))
        offset += length


def append_initializer(model: ModelProto, tensor: TensorProto) -> None:
    model.graph.initializer.append(tensor)
    if model.ir_version < 4:  # Until then, every initializer had to be an input too.
        info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(info)


def _relocated(proto: ModelProto, old: Path | None, new: Path | None) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(proto)
    for tensor in external_tensors(model) if old != new else ():
        for entry in tensor.external_data:
            if entry.key == "location" and not Path(entry.value).is_absolute():
                file = _data_file(tensor, old)
                entry.value = str(
                    file.relative_to(new) if new and file.is_relative_to(new) else file
                )
    return model


def _base(folder: Path | None) -> Path:
    return folder or Path.cwd()


def external_tensors(proto: ModelProto) -> Iterator[TensorProto]:
    return filter(is_external, loading.find_messages(proto, TensorProto))


def file_of(tensor: TensorProto, folder: Path | None) -> Path:
    """Returns the path of an external tensor's file, whether or not the file exists."""
    return (_base(folder) / _location(tensor)).resolve()


def _location(tensor: TensorProto) -> str:
    return {entry.key: entry.value for entry in tensor.external_data}.get("location", "")


@as_popart_errors()
def _data_file(tensor: TensorProto, folder: Path | None) -> Path:
    return loading.data_file(tensor.name, _location(tensor), _base(folder)).resolve()


def _destination(path: PathLike) -> Path:
    try:
        given = Path(local_path("path", path))
    except ValueError as error:
        raise popart_exception(str(error)) from error
    target = given.parent.resolve() / given.name
    if not target.parent.is_dir():
        raise popart_exception(
            f"Cannot write {str(path)!r}: the directory {str(target.parent)!r} does not exist."
        )
    if target.exists() and not target.is_file():
        raise popart_exception(f"Cannot write {str(path)!r}: it is not a regular file.")
    return target


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces `path` if the block ends without an error."""
    try:
        with replacing(path) as temporary:
            yield temporary
    except OSError as error:
        raise popart_exception(f"Cannot write {str(path)!r}: {error.strerror}.") from error
