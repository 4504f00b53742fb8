"""Reads and writes models and their external data. Every file is replaced atomically.

A model travels with the folder of its file, which is where its relative locations start. One that
came as bytes has no folder, and they start in the working directory.
"""

import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableSequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from ipu_estimator.popart.errors import as_popart_errors, popart_exception
from ipu_estimator.popart.models.tensor_info import numpy_dtype
from ipu_estimator.popart.models.tensors import is_external, make_tensor
from ipu_ops import errors
from ipu_ops.onnx import loading
from ipu_ops.runtime import PathLike, replacing


def read_model(source: loading.ModelSource) -> tuple[ModelProto, Path | None]:
    """A new message, unchecked and with its external data unread, and its folder."""
    try:
        return loading.parse_model(source)
    except (errors.OpError, TypeError, OSError) as error:
        raise popart_exception(
            "A model must be the path of an ONNX file, or a serialised ModelProto as bytes. "
            f"{getattr(error, 'message', error)}"
        ) from error


@as_popart_errors()
def completed(proto: ModelProto, folder: Path | None) -> ModelProto:
    """A checked copy to run, with its functions inlined and its external data read in."""
    return loading.load_model(proto, _base(folder))


@as_popart_errors()
def read_tensor(tensor: TensorProto, folder: Path | None) -> np.ndarray:
    """A tensor's value, wherever that is kept."""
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
    """Deletes messages by name from repeated fields, without copying those that stay."""
    for messages in fields:
        for position in reversed(range(len(messages))):
            if messages[position].name in names:
                del messages[position]


def serialize(proto: ModelProto, folder: Path | None) -> bytes:
    """The model as bytes. They have no folder, so a folder that it had goes into its locations."""
    return _relocated(proto, folder, None).SerializeToString()


def save_with_values(
    proto: ModelProto, folder: Path | None, values: Mapping[str, np.ndarray], path: PathLike
) -> None:
    """Writes a model with new values for some of its initializers. `proto` is not changed.

    An initializer keeps its place, type and storage, so an external one is rewritten in its file.
    A value for which the model has no initializer is appended.
    """
    target = _destination(path)
    model = _relocated(proto, folder, Path(path).parent.resolve())
    known = {tensor.name: tensor for tensor in model.graph.initializer}
    originals = {tensor.name: tensor for tensor in proto.graph.initializer}
    patches: dict[Path, dict[int, bytes]] = defaultdict(dict)
    for name, value in values.items():
        if (tensor := known.get(name)) is None:
            _append(model, make_tensor(value, name))
            continue
        value = np.asarray(value, numpy_dtype(tensor.data_type)).reshape(tensor.dims)
        if is_external(tensor):
            offset = int(_entries(tensor).get("offset", 0))
            patches[_data_file(originals[name], folder)][offset] = _raw(value)
        else:
            tensor.CopyFrom(make_tensor(value, name, raw=tensor.HasField("raw_data")))
    if any(_data_file(tensor, folder) == target for tensor in _external(proto)):
        raise popart_exception(f"{str(path)!r} holds the model's external data. Use another path.")
    # No file is replaced until all are written.
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replacing(target)).write_bytes(model.SerializeToString())
        for file, pieces in patches.items():
            temporary = stack.enter_context(_replacing(file))
            shutil.copy(file, temporary)
            with temporary.open("r+b") as copy:
                for offset, data in pieces.items():
                    copy.seek(offset)
                    copy.write(data)


def save_externally(
    proto: ModelProto, folder: Path | None, ids: Iterable[str], filename: PathLike
) -> None:
    """Moves the data of some initializers out of `proto` and into a new file."""
    tensors, target = find_initializers(proto.graph, ids), _destination(filename)
    for tensor in tensors:
        if is_external(tensor):
            raise popart_exception(f"The initializer {tensor.name!r} is already external.")
    for tensor in _external(proto):
        if (_base(folder) / _entries(tensor).get("location", "")).resolve() == target:
            raise popart_exception(
                f"Overwriting {str(filename)!r} would lose the initializer {tensor.name!r}. "
                "Use another file, or save them all in one call."
            )
    with _replacing(target) as temporary, temporary.open("wb") as file:
        lengths = [file.write(_raw(read_tensor(tensor, folder))) for tensor in tensors]
    is_found = Path(filename).is_absolute() or (
        _base(folder) == _base(None) and target.is_relative_to(_base(folder))
    )
    location, offset = os.fspath(filename if is_found else target), 0
    for tensor, length in zip(tensors, lengths, strict=True):
        tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        tensor.data_location = TensorProto.EXTERNAL
        for key, entry in {"location": location, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(entry))
        offset += length


def _append(model: ModelProto, tensor: TensorProto) -> None:
    model.graph.initializer.append(tensor)
    if model.ir_version < 4:  # Until then, every initializer had to be an input too.
        info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(info)


def _relocated(proto: ModelProto, old: Path | None, new: Path | None) -> ModelProto:
    """A copy that finds its external data from the folder `new`."""
    model = ModelProto()
    model.CopyFrom(proto)
    for tensor in _external(model) if old != new else ():
        for entry in tensor.external_data:
            if entry.key == "location" and not Path(entry.value).is_absolute():
                file = _data_file(tensor, old)
                entry.value = str(
                    file.relative_to(new) if new and file.is_relative_to(new) else file
                )
    return model


def _base(folder: Path | None) -> Path:
    return folder or Path.cwd()


def _external(proto: ModelProto) -> Iterator[TensorProto]:
    return filter(is_external, loading.find_messages(proto, TensorProto))


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


@as_popart_errors()
def _data_file(tensor: TensorProto, folder: Path | None) -> Path:
    location = _entries(tensor).get("location", "")
    return loading.data_file(tensor.name, location, _base(folder)).resolve()


def _raw(array: np.ndarray) -> bytes:
    return onnx.numpy_helper.from_array(array).raw_data


def _destination(path: PathLike) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise popart_exception(
            f"Cannot write {str(path)!r}: the directory {str(target.parent)!r} does not exist."
        )
    if target.exists() and not target.is_file():
        raise popart_exception(f"Cannot write {str(path)!r}: it is not a regular file.")
    return target


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    try:
        with replacing(path) as temporary:
            yield temporary
    except OSError as error:
        raise popart_exception(f"Cannot write {str(path)!r}: {error.strerror}.") from error
