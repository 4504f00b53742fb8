"""Gives each of Keras' variables a twin on the device. The two share one buffer when they can."""

import weakref
from typing import Any

import jax
import keras
import numpy as np

from ipu_ops import VariableStore
from ipu_ops.extend import Category, Snapshot, declare, hosts

_twins: dict[int, "Twin"] = {}


class Twin:
    """The device's form of a Keras variable.

    Keras passes a twin from step to step as if it were an array, and reads its value only when a
    callback or the end of an epoch needs it.
    """

    def __init__(self, original: keras.Variable, category: Category) -> None:
        aval = jax.core.ShapedArray(original.shape, jax.numpy.dtype(original.dtype))
        with VariableStore():  # No checkpoint of the user's store includes it.
            start = aval, lambda: np.zeros(aval.shape, aval.dtype)
            self.variable = declare(original.path, start, trainable=False, category=category)
        self._lent: weakref.ref[jax.Array] | None = None

    @staticmethod
    def of(original: keras.Variable, category: Category) -> "Twin":
        """Returns the one twin of a variable, which lives as long as the variable."""
        if id(original) not in _twins:
            _twins[id(original)] = Twin(original, category)
            weakref.finalize(original, _twins.pop, id(original))
        return _twins[id(original)]

    def load(self, value: Any) -> None:
        """Takes the value that Keras holds, unless that is what `__jax_array__` last gave it."""
        if value is not self and not (self._lent and self._lent() is value):
            self.variable.assign(value)
            self._lent = None

    def __jax_array__(self) -> jax.Array:
        """Returns the value on one device. As in plain Keras, a later step may reuse its buffer."""
        array = hosts.gather(Snapshot.view({"": self.variable}).variables[""].array)
        if isinstance(array, jax.Array) and array.is_fully_replicated:
            array = array.addressable_data(0) if len(array.devices()) > 1 else array
        else:
            array = jax.numpy.asarray(np.asarray(array))
        self._lent = weakref.ref(array)
        return array
