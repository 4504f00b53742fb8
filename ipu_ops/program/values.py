"""Values as they cross between the host and device code, and the token that stands for an op."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.execution.run import Stored

_NUMBERS = (int, float, complex, np.generic)
_ALWAYS_SUPPORTED = frozenset(map(np.dtype, ("float32", "float16", "int32", "uint8", "bool")))


class Op:
    """What an assignment, an update, an enqueue or a print returns.

    These happen in program order whether or not the token is used. It exists so that code written
    for TensorFlow can still return one or pass it as a `train_op`.
    """

    def __repr__(self) -> str:
        return "<op>"

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("An op has no value. To use what was assigned, read the variable.")


def is_op(value: Any) -> bool:
    """Whether a value is an op, `None`, or a non-empty list or tuple of only those."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_op, value))
    return value is None or isinstance(value, Op)


class HostArray(np.ndarray):
    """A result on the host: a NumPy array that also has TensorFlow's `numpy` method."""

    def numpy(self) -> Any:
        """The value as a plain array, or as a NumPy scalar if it has no axes."""
        return np.asarray(self)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)


def is_key(value: Any) -> bool:
    """Whether an array, or its type, is that of JAX's typed random keys."""
    dtype = getattr(value, "dtype", None)
    if dtype is None or isinstance(dtype, np.dtype):
        return False
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def to_host(result: Stored) -> Any:
    """Copies replica 0's value, since a later run may donate the original."""
    if is_key(result.array):
        return jnp.copy(result.first)
    array = np.asarray(hosts.gather(result.array))
    return np.array(array[0] if result.per_replica else array).view(HostArray)


def is_array_data(value: Any) -> bool:
    """Whether a value is a list of numbers, nested or not, which stands for one array."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, _NUMBERS) or is_array_data(item) for item in value)
    )


def as_array(value: Any, dtype: Any = None) -> Any:
    """Gives data a fixed dtype that JAX supports, and leaves host data on the host.

    >>> as_array([1, 2]).dtype, as_array(0.5).dtype
    (dtype('int32'), dtype('float32'))
    """
    if dtype is None and type(value) is np.ndarray and value.dtype in _ALWAYS_SUPPORTED:
        return value
    if hasattr(value, "__jax_array__") and not isinstance(value, jax.Array):
        value = value.__jax_array__()
    if is_key(value):
        return value
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        value = jnp.asarray(value)
        return value.astype(jax.dtypes.canonicalize_dtype(dtype or value.dtype))
    array = np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"Expected numbers or an array of them, got {value!r:.80}.")
    wanted = jax.dtypes.canonicalize_dtype(dtype or array.dtype)
    if array.dtype.kind in "iu" and wanted.kind in "iu" and array.size and array.dtype != wanted:
        for extreme in (array.min(), array.max()):
            if not np.iinfo(wanted).min <= extreme <= np.iinfo(wanted).max:
                raise ValueError(f"The integer {extreme} does not fit in {wanted} on the device.")
    return array.astype(wanted, copy=False)


def as_arrays(nest: Any) -> Any:
    """Applies `as_array` to each leaf. Variables become their values."""
    return jax.tree.map(as_array, nest, is_leaf=is_array_data)
