"""An optimizer's state, as extra initializers of a model."""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from typing import Self

import numpy as np
import onnx

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.files import remove_named
from ipu_estimator.popart.models.tensor_info import numpy_dtype
from ipu_estimator.popart.names import is_state
from ipu_estimator.popart.optimizers.updater import Updater

_KEY = "ipu_estimator.optimizer_state"
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class SavedState:
    """The state in a model, and the class of the optimizer that saved it, if the model says."""

    arrays: Mapping[str, np.ndarray]
    optimizer: str | None

    @classmethod
    def take_from(cls, model: onnx.ModelProto) -> Self:
        """Removes the state from a self-contained model."""
        tensors = (tensor for tensor in model.graph.initializer if is_state(tensor.name))
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
        remove_named(arrays, model.graph.initializer, model.graph.input)
        return cls(arrays, _saved_by(model))

    def usable_by(self, updater: Updater | None) -> dict[str, np.ndarray]:
        """Optimizers give the same ids other meanings, so one never takes another's state."""
        if not (updater and updater.state and self.arrays):
            return {}
        unknown = set(map(_slot, self.arrays)) - set(map(_slot, updater.state))
        if unknown or self.optimizer not in (None, updater.kind):
            warnings.warn(
                f"The model holds the state of another optimizer than this {updater.kind}, which "
                "therefore starts afresh.",
                stacklevel=2,
            )
            return {}
        return {name: array for name, array in self.arrays.items() if name in updater.state}


def ready_for(
    model: onnx.ModelProto, values: Mapping[str, np.ndarray], updater: Updater
) -> onnx.ModelProto:
    """A copy that names the optimizer, and has no state but what `values` can replace as it is."""

    def is_stale(tensor: onnx.TensorProto) -> bool:
        value = values.get(tensor.name)
        form = tuple(tensor.dims), numpy_dtype(tensor.data_type)
        return value is None or (value.shape, value.dtype) != form

    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    stale = {t.name for t in copy.graph.initializer if is_state(t.name) and is_stale(t)}
    remove_named(stale, copy.graph.initializer, copy.graph.input)
    properties = {entry.key: entry.value for entry in model.metadata_props if entry.key != _KEY}
    if any(map(is_state, values)):
        properties[_KEY] = json.dumps(
            {"format_version": _FORMAT_VERSION, "optimizer": updater.kind}
        )
    onnx.helper.set_model_props(copy, properties)
    return copy


def _saved_by(model: onnx.ModelProto) -> str | None:
    notes = [json.loads(entry.value) for entry in model.metadata_props if entry.key == _KEY]
    if notes and (version := notes[0]["format_version"]) > _FORMAT_VERSION:
        raise popart_exception(
            f"The model's optimizer state has format version {version}, but this release reads up "
            f"to version {_FORMAT_VERSION}. Upgrade ipu-estimator."
        )
    return notes[0]["optimizer"] if notes else None


def _slot(name: str) -> str:
    return name.partition("___")[0]
