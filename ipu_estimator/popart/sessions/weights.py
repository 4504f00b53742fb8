"""A session's two copies of its weights: one on the host, and one on the device."""

import zlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.optimizers.descriptions import Optimizer
from ipu_estimator.popart.optimizers.updater import Updater
from ipu_estimator.popart.sessions.saved_state import SavedState
from ipu_estimator.popart.sessions.stepio import as_input, check_output
from ipu_ops import Variable
from ipu_ops.extend import Snapshot, declare


class PyWeightsIO:
    """Arrays by weight id, for `readWeights` to fill or `writeWeights` to read. They may be 1-D."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._arrays = dict(weights)


class Weights:
    """The host and device copies of a session's weights. Create it inside their `VariableStore`.

    Args:
        mutable: The initializers that become variables. The others are constants of the program.

    Attributes:
        host: The initializers, and any optimizer state that was loaded or downloaded. Its arrays
            are replaced, never changed in place.
        constants, variables: The device's copy of the initializers.
    """

    def __init__(self, initializers: Mapping[str, np.ndarray], mutable: Collection[str]) -> None:
        self.host = dict(initializers)
        self.variables = {name: _declare(name, initializers[name]) for name in mutable}
        self.constants = {
            name: value for name, value in initializers.items() if name not in self.variables
        }
        self.updater: Updater | None = None

    @property
    def stateful(self) -> Mapping[str, Variable]:
        """The variables of the weights and of the optimizer's state."""
        return ChainMap(self.updater.state if self.updater else {}, self.variables)

    def upload(self) -> bool:
        """Copies the host weights to the device. Returns whether a compiled-in constant changed."""
        values = self._with_state(self.stateful)
        for name, variable in self.stateful.items():
            variable.assign(values[name])
        changed = {n: values[n] for n, old in self.constants.items() if values[n] is not old}
        self.constants |= changed
        return bool(changed)

    def download(self) -> None:
        """Copies the device weights to the host, averaging values that differ between replicas."""
        self.host |= self.constants
        values = Snapshot.of(self.stateful).variables
        self.host |= {name: np.asarray(stored.merged) for name, stored in values.items()}

    def checksum(self) -> int:
        """Returns a checksum of the variables' host values, independent of their order."""
        return sum(zlib.crc32(self.host[name].tobytes()) for name in self.variables)

    def read(self, io: PyWeightsIO) -> None:
        values = self._with_state(io._arrays)
        for name, array in io._arrays.items():
            check_output(name, array, self._find(values, name, array).dtype)
        for name, array in io._arrays.items():
            array[...] = values[name].reshape(array.shape)

    def write(self, io: PyWeightsIO) -> None:
        values, new = self._with_state(io._arrays), {}
        for name, array in io._arrays.items():
            old = self._find(values, name, array)
            new[name] = as_input(name, array, old.dtype).reshape(old.shape).copy()
        self.host |= new

    def reset(
        self, initializers: Mapping[str, np.ndarray], state: SavedState, *, ignore_unknown: bool
    ) -> None:
        """Replaces the host's weights and optimizer state. If it raises, nothing has changed."""
        known: dict[str, Any] = {**self.constants, **self.stateful}
        new = {}
        for name, value in initializers.items():
            if name in known:
                _check_like(name, value, known[name])
                if name not in self.constants or not np.array_equal(value, self.host[name]):
                    new[name] = value
            elif not ignore_unknown:
                raise popart_exception(
                    f"The model has the initializer {name!r}, which this session lacks. To skip "
                    "it, pass `ignoreWeightsInModelWithoutCorrespondingHostWeight=True`."
                )
        for name, value in state.usable_by(self.updater, self.host | new).items():
            _check_like(name, value, known[name])
            new[name] = value
        self.host |= new

    def replace_optimizer(self, optimizer: Optimizer) -> None:
        """Loads new hyperparameters, and rescales the optimizer state on the host and device."""
        assert self.updater is not None
        self.host |= self.updater.load(optimizer, self.host)

    def _with_state(self, names: Iterable[str]) -> Mapping[str, np.ndarray]:
        if self.updater is None or all(name in self.host for name in names):
            return self.host
        return self.updater.initial_state(self.host) | self.host

    @staticmethod
    def _find(values: Mapping[str, np.ndarray], name: str, array: Any) -> np.ndarray:
        if name not in values:
            raise popart_exception(
                f"{name!r} is not an initializer. Those are {list(values)!r:.500}."
            )
        weight, shape = values[name], np.shape(array)
        if np.size(array) != weight.size or (len(shape) == weight.ndim and shape != weight.shape):
            raise popart_exception(
                f"The weight {name!r} has shape {list(weight.shape)}, but its array has "
                f"{list(shape)}. Give one of that shape, or a flat one of {weight.size} elements."
            )
        return weight


def _declare(name: str, value: np.ndarray) -> Variable:
    return declare(name, (jax.typeof(value), lambda: value), trainable=True)


def _check_like(name: str, value: np.ndarray, like: Any) -> None:
    if (value.shape, value.dtype) != (like.shape, like.dtype):
        raise popart_exception(
            f"The tensor {name!r} is {like.dtype}{list(like.shape)} in this session, but "
            f"{value.dtype}{list(value.shape)} in the model."
        )
