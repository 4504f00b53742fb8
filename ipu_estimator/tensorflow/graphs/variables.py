"""Pairs each variable of a graph with the runtime's `Variable` of the same name."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.core import ShapedArray

from ipu_estimator.tensorflow.graphs.eager_variables import EagerHandle, category_of
from ipu_ops import Variable, errors
from ipu_ops.extend import current_store, declare


def variable_spec(handle: tf.Operation) -> tf.TensorSpec:
    """Returns the shape and dtype of the variable that the `VarHandleOp` `handle` stands for."""
    return tf.TensorSpec(handle.get_attr("shape"), handle.get_attr("dtype"))


def runtime_variable(handle: tf.Operation) -> Variable:
    """Returns the current store's variable for a `VarHandleOp`, and declares it on first use.

    It has no initial value. A `HostSession` gives it the value that the graph's initializer set.
    """
    if isinstance(handle, EagerHandle):
        return handle.variable
    name, spec = handle.name, variable_spec(handle)
    if (existing := current_store().variables.get(name)) is not None:
        return existing

    def refuse() -> NoReturn:
        raise errors.FailedPreconditionError(f"The variable {name!r} has not been initialized.")

    weights = {v.op.name for v in handle.graph.get_collection("trainable_variables")}
    aval = ShapedArray(tuple(spec.shape), np.dtype(spec.dtype.as_numpy_dtype))
    category = category_of(name, weights)
    return declare(name, (aval, refuse), trainable=name in weights, category=category)


class VariableValues:
    """Passes variables to compiled TensorFlow code by value, and assigns those that it changed.

    A variable has its graph's dtype in that code. The runtime's global step is narrower.
    """

    def __init__(self) -> None:
        self._passed: dict[str, tuple[Any, Any]] = {}  # The variable's value, and that value cast.

    def read(self, handles: Iterable[tf.Operation]) -> list[Any]:
        return list(map(self._read, handles))

    def write(self, handles: Iterable[tf.Operation], values: Sequence[Any]) -> None:
        for handle, value in zip(handles, values, strict=True):
            if value is not self._read(handle):
                variable = runtime_variable(handle)
                variable.assign(value.astype(variable.dtype))

    def _read(self, handle: tf.Operation) -> Any:
        value = jnp.asarray(runtime_variable(handle))
        if handle.name not in self._passed or self._passed[handle.name][0] is not value:
            self._passed[handle.name] = value, value.astype(handle.get_attr("dtype").as_numpy_dtype)
        return self._passed[handle.name][1]
