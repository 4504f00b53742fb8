"""Users' data, in whatever form it comes, as arrays that JAX supports."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_NUMBERS = (int, float, complex, np.generic)
_WIDE = tuple(map(np.dtype, ("float64", "complex64", "complex128")))
_ALWAYS_SUPPORTED = frozenset(map(np.dtype, ("float32", "float16", "int32", "uint8", "bool")))


def is_key(value: Any) -> bool:
    """Whether an array, or its type, is that of JAX's typed random keys."""
    # `issubdtype` would raise at a dtype of PyTorch's or TensorFlow's.
    return getattr(getattr(value, "dtype", None), "type", None) is jax.dtypes.prng_key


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
    if isinstance(value, Mapping):
        raise TypeError(
            f"Expected numbers or an array of them, got a dict with the keys {list(value)!s:.200}. "
            "Pass one of its entries."
        )
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        value = jnp.asarray(value)
        return value.astype(jax.dtypes.canonicalize_dtype(dtype or value.dtype))
    array = np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"Expected numbers or an array of them, got {value!r:.80}.")
    wanted = jax.dtypes.canonicalize_dtype(dtype or array.dtype.newbyteorder("="))
    if array.dtype.kind in "iu" and wanted.kind in "iu" and array.size and array.dtype != wanted:
        for extreme in (array.min(), array.max()):
            if not np.iinfo(wanted).min <= extreme <= np.iinfo(wanted).max:
                raise ValueError(f"The integer {extreme} does not fit in {wanted} on the device.")
    return array.astype(wanted, copy=False)


def as_float(values: Any) -> jax.Array:
    """Converts to float32 or wider, in which sums neither overflow nor lose small terms."""
    array = jnp.asarray(values)
    return array if array.dtype in _WIDE else array.astype(jnp.float32)


def as_arrays(nest: Any) -> Any:
    """Applies `as_array` to each leaf. Variables become their values."""
    return jax.tree.map(as_array, nest, is_leaf=is_array_data)
