"""Pairs each eager `tf.Variable` that device code uses with a `Variable` of the runtime.

A *resident* variable stays on the device between runs. Every eager op and every call of a function
is intercepted, and first brings the resident variables that it takes back to the host. Any other
variable is brought back after each run that changes it.

TensorFlow never writes into a buffer that something else refers to. So holding the buffer of the
last shared value is enough to tell whether the host has assigned a variable since.
"""

import contextlib
import contextvars
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from jax.core import ShapedArray

from ipu_estimator.tensorflow.private.eager import intercept_ops, spec_behind
from ipu_estimator.tensorflow.private.graphs import eager_mode
from ipu_ops import Variable, VariableStore, exact_dtypes
from ipu_ops.contexts import setting
from ipu_ops.extend import Category, Snapshot, Stored, declare

_handles: dict[int, "EagerHandle"] = {}  # By the `id` of the tensor, while that exists.
_resident: dict[int, "EagerHandle"] = {}
_numbers = itertools.count()
_lock = threading.RLock()
_is_copying = contextvars.ContextVar("is_copying", default=False)


class EagerHandle:
    """Stands for an eager variable as a `VarHandleOp` does for a variable of a graph.

    Attributes:
        name: A name that no other variable has.
        label: TensorFlow's name, if it is known.
        is_weight: Whether the variable is known to be trainable.
        is_current_on_device: Whether the host surely has no newer value than the device.
    """

    type = "VarHandleOp"

    def __init__(self, tensor: tf.Tensor, spec: tf.TensorSpec, label: str) -> None:
        self.name, self.is_current_on_device = f"{label}.{next(_numbers)}", False
        self.label, self.is_weight = label, False
        self._spec, self._id = spec, id(tensor)
        self._tensor = weakref.ref(tensor, functools.partial(_forget, id(tensor)))
        self._on_host: np.ndarray | None = None  # Each side's form of the last shared value.
        self._on_device: Stored | None = None

    @property
    def outputs(self) -> list[tf.Tensor]:
        return [self._tensor()]

    def get_attr(self, name: str) -> Any:
        """Returns the variable's `"shape"` or `"dtype"`."""
        return getattr(self._spec, name)

    @functools.cached_property
    def variable(self) -> Variable:
        """The runtime's variable, which is freed with this handle."""
        shape, dtype = self._spec.shape, self._spec.dtype
        if not (shape.is_fully_defined() and (dtype.is_numeric or dtype.is_bool)):
            raise tf.errors.InvalidArgumentError(
                None,
                None,
                f"Device code needs variables that are arrays of numbers with a fixed shape, but "
                f"{self.name!r} has the dtype {dtype.name} and the shape {shape}.",
            )
        weights = {handle.label for handle in list(_resident.values()) if handle.is_weight}
        return lone_variable(self.name, self._spec, category_of(self.label, weights))

    def update_device(self) -> None:
        """Copies the host's value to every replica, if the host has assigned the variable."""
        with _lock:
            value = self._host_value()
            if self._on_host is None or not np.may_share_memory(value, self._on_host):
                with exact_dtypes():
                    self.variable.assign(value)
                self._on_host, self._on_device = value, self._device_value()
            self.is_current_on_device = self._id in _resident

    def update_host(self) -> None:
        """Copies replica 0's value to the host, if the device has assigned the variable."""
        with _lock:
            if self._on_device is None or (current := self._device_value()) is self._on_device:
                return
            with _unwatched():
                value = tf.convert_to_tensor(self.variable.numpy(), self._spec.dtype)
                tf.raw_ops.AssignVariableOp(resource=self._tensor(), value=value)
            self._on_host, self._on_device = self._host_value(), current

    def _host_value(self) -> np.ndarray:
        """Returns a view of the buffer of the host's variable."""
        with _unwatched():
            value = tf.raw_ops.ReadVariableOp(resource=self._tensor(), dtype=self._spec.dtype)
            return buffer_of(value)

    def _device_value(self) -> Stored:
        return Snapshot.view({self.name: self.variable}).variables[self.name]


def lone_variable(name: str, spec: tf.TensorSpec, category: Category | None = None) -> Variable:
    """Returns a variable in a store of its own. It is zero, and takes no memory until used."""
    aval = ShapedArray(tuple(spec.shape.as_list()), np.dtype(spec.dtype.as_numpy_dtype))
    start = aval, functools.partial(np.zeros, aval.shape, aval.dtype)
    with VariableStore():
        return declare(name, start, trainable=spec.dtype.is_floating, category=category)


def category_of(name: str, weights: Collection[str]) -> Category | None:
    """Recognises an optimizer's slot, which TensorFlow marks only by naming it after its weight."""
    parts = name.split("/")
    spans = itertools.combinations(range(len(parts) + 1), 2)
    is_slot = name not in weights and any("/".join(parts[i:j]) in weights for i, j in spans)
    return Category.OPTIMIZER_STATE if is_slot else None


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Returns a context for the eager ops that copy a variable, which are not intercepted."""
    with eager_mode(), setting(_is_copying, True):
        yield


def buffer_of(tensor: tf.Tensor) -> np.ndarray:
    """Returns an eager tensor's values without copying them."""
    if tensor.dtype == tf.bfloat16:  # Python's buffer protocol has no code for it.
        return np.asarray(tf.bitcast(tensor, tf.uint16)).view(tensor.dtype.as_numpy_dtype)
    return np.asarray(tensor)


def eager_handle(tensor: tf.Tensor, label: str = "Variable") -> EagerHandle | None:
    """Returns the one `EagerHandle` of an eager resource, or `None` if that is not a variable."""
    with _lock:
        if id(tensor) not in _handles and (spec := spec_behind(tensor)) is not None:
            _handles[id(tensor)] = EagerHandle(tensor, spec, label)
        return _handles.get(id(tensor))


def make_resident(variable: tf.Variable) -> None:
    """Lets a new eager variable stay on the device between runs."""
    _watch_host()
    if handle := eager_handle(variable.handle, variable.name.partition(":")[0]):
        handle.is_weight = variable.trainable
        _resident[id(variable.handle)] = handle


@contextlib.contextmanager
def sharing(handles: Sequence[EagerHandle]) -> Iterator[None]:
    """Returns the context in which to run a program that uses these variables."""
    for handle in handles:
        if not handle.is_current_on_device:
            handle.update_device()
    try:
        yield
    finally:
        for handle in handles:
            if not handle.is_current_on_device:
                handle.update_host()


def _forget(key: int, _: object) -> None:
    _handles.pop(key, None)
    _resident.pop(key, None)


@functools.cache
def _watch_host() -> None:
    intercept_ops(_resident, _run_on_host)


def _run_on_host(keys: Sequence[int], run: Callable[[], Any]) -> Any:
    """Runs an eager op that takes resident variables."""
    if _is_copying.get():
        return run()
    handles = [handle for key in keys if (handle := _resident.get(key))]
    for handle in handles:
        handle.update_host()
    try:
        results = run()
    finally:
        for handle in handles:
            handle.is_current_on_device = False
    # A result such as a dataset may hold the variables, and use them later without an eager op.
    if any(x.dtype in (tf.resource, tf.variant) for x in tf.nest.flatten(results) if x is not None):
        for key in keys:
            _resident.pop(key, None)
    return results
