"""Saves and loads an optimizer's state as extra initializers of an ONNX model."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import onnx

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.files import remove_named
from ipu_estimator.popart.models.tensor_info import numpy_dtype
from ipu_estimator.popart.names import ACCL, ACCL1, ACCL3, is_state
from ipu_estimator.popart.optimizers.updater import Updater

_logger = logging.getLogger("ipu_estimator.popart")

_KEY = "ipu_estimator.optimizer_state"
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class SavedState:
    """The optimizer state that was saved in an ONNX model.

    Attributes:
        note: The model's metadata about the state, which is empty in files that PopART wrote. It
            names the "optimizer" class, and may give its "algorithm" and the state's "scales".
    """

    arrays: Mapping[str, np.ndarray]
    note: Mapping[str, Any]

    @classmethod
    def take_from(cls, model: onnx.ModelProto) -> Self:
        """Removes the optimizer state from a model, whose data must be loaded, and returns it."""
        tensors = (tensor for tensor in model.graph.initializer if is_state(tensor.name))
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
        remove_named(arrays, model.graph.initializer, model.graph.input)
        return cls(arrays, _note_of(model))

    def usable_by(
        self, updater: Updater | None, weights: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Returns the saved state, converted to the updater's tensor ids, scaling and dtypes.

        `weights` are the weights from the same model. If another algorithm saved the state, the
        result is the updater's initial state.
        """
        if not (updater and updater.state and self.arrays):
            return {}
        if not self._is_meant_for(updater):
            _logger.info("The model has another algorithm's state. %s starts afresh.", updater.kind)
            return updater.initial_state(weights)
        wanted, saved, state = updater.scales(), self._scales(updater), {}
        for name, array in self.arrays.items():
            slot, weight = _split(name)
            id = _own_slot(slot, updater) + weight
            if id in updater.state:
                factor = wanted.get(id, 1) / saved.get(name, saved.get(id, 1))
                if id != name and array.shape == weights[weight].shape:
                    array = updater.converted_velocity(weight, array * factor, weights[weight])
                    factor = 1
                state[id] = updater.rescaled(id, array, factor)
        return state

    def _is_meant_for(self, updater: Updater) -> bool:
        if "algorithm" in self.note:
            return self.note["algorithm"] == updater.algorithm
        saved = {_own_slot(_split(name)[0], updater) for name in self.arrays}
        differing = saved ^ {_split(name)[0] for name in updater.state}
        # `Adaptive` has its third slot only with momentum.
        return self.note.get("optimizer", updater.kind) == updater.kind and differing <= {ACCL3}

    def _scales(self, updater: Updater) -> Mapping[str, float]:
        if "scales" in self.note:
            return self.note["scales"]
        return updater.unrecorded_scales() if self.note else updater.scales()


def copy_for_state(
    model: onnx.ModelProto, values: Mapping[str, np.ndarray], updater: Updater
) -> onnx.ModelProto:
    """Returns a copy of `model` into which the optimizer state in `values` can be written.

    The copy's metadata describes the optimizer. State initializers that are missing from `values`,
    or have another shape or dtype there, are removed.
    """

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
        note = {"optimizer": updater.kind, "algorithm": updater.algorithm}
        properties[_KEY] = json.dumps(
            {"format_version": _FORMAT_VERSION, **note, "scales": updater.scales()}
        )
    onnx.helper.set_model_props(copy, properties)
    return copy


def _note_of(model: onnx.ModelProto) -> dict[str, Any]:
    notes = [json.loads(entry.value) for entry in model.metadata_props if entry.key == _KEY]
    if notes and (version := notes[0]["format_version"]) > _FORMAT_VERSION:
        raise popart_exception(
            f"The model's optimizer state has format version {version}, but this release reads up "
            f"to version {_FORMAT_VERSION}. Upgrade ipu-estimator."
        )
    return notes[0] if notes else {}


def _split(name: str) -> tuple[str, str]:
    slot, separator, weight = name.partition("___")
    return slot + separator, weight


def _own_slot(slot: str, updater: Updater) -> str:
    """Returns the id prefix that `updater` uses for the state saved under the prefix `slot`."""
    is_velocity = updater.kind == "SGD" and slot in (ACCL, ACCL1)
    return _split(next(iter(updater.state)))[0] if is_velocity else slot
