"""The results of device code: arrays on the host, and the `Op` token."""

from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np

from ipu_ops.arrays import is_key
from ipu_ops.devices import hosts
from ipu_ops.execution import regions
from ipu_ops.execution.run import Stored


class Op:
    """The token that an assignment, an optimizer update, an enqueue or a print returns.

    These effects happen in program order whether or not the token is used. The token lets code
    written for TensorFlow return an op, or pass one as a `train_op`.
    """

    def __repr__(self) -> str:
        return "<op>"

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("An op has no value. To use what was assigned, read the variable.")


def is_op(value: Any) -> bool:
    """Returns whether a value is an `Op`, `None`, or a non-empty list or tuple of only those."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_op, value))
    return value is None or isinstance(value, Op)


class HostArray(np.ndarray):
    """A result on the host: a NumPy array that also has TensorFlow's `numpy` method."""

    def numpy(self) -> Any:
        """Returns the value as a plain NumPy array, or as a NumPy scalar if it has no axes."""
        return np.asarray(self)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)


def to_host(result: Stored) -> Any:
    """Returns a host copy of replica 0's value, which later runs of a program cannot overwrite."""
    if is_key(result.array):
        return jnp.copy(result.first)
    array = hosts.gather(result.array)
    if result.per_replica:
        array = np.asarray(array)[0]
    elif np.shape(array):  # A scalar may be a Python number.
        return regions.copy(array).view(HostArray)
    return np.array(array).view(HostArray)
