"""Saves a model with new weights, without changing any data file that another model may read."""

import contextlib
import glob
import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import ModelProto

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models import files
from ipu_estimator.popart.models.protos import is_external, make_tensor
from ipu_ops.files import PathLike

_MOST_INLINE_BYTES = 3 * 2**29  # Of weights. A whole ONNX file must stay below 2 GiB.


def save_snapshot(
    proto: ModelProto, folder: Path, values: Mapping[str, np.ndarray], path: PathLike
) -> None:
    """Saves a copy of a model with `values` as its initializers, adding any that the model lacks.

    The initializers go in the model's file if they fit, and otherwise in a new file beside it.
    """
    target = files.model_destination(proto, folder, path)
    model = ModelProto()
    model.CopyFrom(proto)
    known = {tensor.name: tensor for tensor in model.graph.initializer}
    unread = (t for t in known.values() if is_external(t) and t.name not in values)
    values = {**values, **{tensor.name: files.read_tensor(tensor, folder) for tensor in unread}}
    for name, value in values.items():
        if name not in known:
            files.append_initializer(model, make_tensor(value, name))
            known[name] = model.graph.initializer[-1]
        else:
            is_raw = is_external(known[name]) or known[name].HasField("raw_data")
            known[name].CopyFrom(make_tensor(value, name, raw=is_raw))
    for tensor in list(files.external_tensors(model)):
        tensor.CopyFrom(make_tensor(files.read_tensor(tensor, folder), tensor.name, raw=True))

    replaced = _own_data(target)
    if sum(value.nbytes for value in values.values()) > _MOST_INLINE_BYTES:
        data = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.data")
        files.write_data([known[name] for name in values], values.values(), data, data.name)
    with files.writing(target) as temporary:
        temporary.write_bytes(model.SerializeToString())
    for file in replaced:
        file.unlink(missing_ok=True)


def _own_data(path: Path) -> set[Path]:
    """Returns a set of the external data files that `save_snapshot` wrote for the model `path`."""
    if candidates := set(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data")):
        with contextlib.suppress(popart_exception):
            model, folder = files.read_model(path)
            return candidates & {files.file_of(t, folder) for t in files.external_tensors(model)}
    return set()
