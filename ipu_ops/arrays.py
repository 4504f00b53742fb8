"""Users' data, in whatever form it comes, as arrays that JAX supports."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.precision import (
    NARROW,
    explicit_dtypes,
    extremes,
    keeps_dtypes,
    lost_value,
    narrowest_dtype,
    native,
)

_ALIGNMENT = 64
_PYTHON_NUMBERS = (int, float, complex)
_NUMBERS = (*_PYTHON_NUMBERS, np.generic)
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


def has_dtype(value: Any) -> bool:
    """Whether data comes with a dtype, unlike Python's numbers and lists of them."""
    while isinstance(value, list | tuple | range) and value:
        value = value[0]
    return hasattr(value, "dtype") or hasattr(value, "dtypes")


def as_dtype(dtype: Any) -> np.dtype:
    """The dtype that a user names. As in JAX, Python's `int` and `float` mean its defaults."""
    is_python = isinstance(dtype, type) and dtype in _PYTHON_NUMBERS
    return jax.dtypes.canonicalize_dtype(dtype) if is_python else np.dtype(dtype)


def as_array(value: Any, dtype: Any = None) -> Any:
    """Gives data the dtype that is asked for, or else the one that it has on the device.

    64-bit data from the host becomes 32-bit, unless that would destroy its values. It is then a JAX
    array, since JAX would narrow one of NumPy's. Other host data stays on the host.

    >>> as_array([1, 2]).dtype, as_array(0.5).dtype, as_array(2**40).dtype
    (dtype('int32'), dtype('float32'), dtype('int64'))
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
    if dtype is not None and _is_kept_host_data(value):
        value = np.asarray(value)
    if _is_on_device(value):
        with explicit_dtypes():
            value = jnp.asarray(value)
            return value.astype(value.dtype if dtype is None else as_dtype(dtype))
    array = _as_numbers(value)
    if dtype is not None:
        array = _cast(array, as_dtype(dtype))
    elif keeps_dtypes() and (has_dtype(value) or jax.enable_x64.value):
        array = array.astype(native(array.dtype), copy=False)
    else:
        array = array.astype(narrowest_dtype(array), copy=False)
    if array.dtype not in NARROW or jax.enable_x64.value:
        return array
    with jax.core.eval_context(), jax.enable_x64(True):
        return jnp.array(array)


def as_input(value: Any, dtype: Any) -> Any:
    """Like `as_array`, for a dtype that the user did not choose here, such as that of an export.

    Raises:
        ValueError: If the dtype would destroy a value of host data, and not merely round it.
    """
    if _is_on_device(value):
        return as_array(value, dtype)
    given, dtype = _as_numbers(value), as_dtype(dtype)
    if given.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"The value is complex, which {dtype} cannot hold.")
    if not np.can_cast(given.dtype, dtype) and (lost := _lost_in(given, dtype)) is not None:
        raise ValueError(
            f"{dtype} cannot hold the value {lost}. Use a wider dtype there, or if it may be "
            f"rounded, convert it first with `.astype('{dtype}')`."
        )
    return as_array(given, dtype)


def as_float(values: Any) -> jax.Array:
    """Converts to float32 or wider, in which sums neither overflow nor lose small terms."""
    array = jnp.asarray(values)
    return array if array.dtype in _WIDE else array.astype(jnp.float32)


def as_arrays(nest: Any) -> Any:
    """Applies `as_array` to each leaf. Variables become their values."""
    return jax.tree.map(as_array, nest, is_leaf=is_array_data)


def aligned_array(
    shape: tuple[int, ...], dtype: np.dtype, allocate: Callable[..., np.ndarray] = np.empty
) -> np.ndarray:
    """A new host array whose memory a CPU device shares, where it would copy any other."""
    if dtype.hasobject:
        return allocate(shape, dtype)
    memory = allocate(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, offset=-memory.ctypes.data % _ALIGNMENT)


def as_numpy(value: Any) -> np.ndarray:
    """Like `np.asarray`, but it refuses to drop a mask or to change an integer."""
    if type(value) is np.ndarray or type(value) in _PYTHON_NUMBERS:
        return np.asarray(value)
    if hasattr(value, "dtypes") and hasattr(value, "columns") and hasattr(value, "items"):
        return _from_frame(value)
    _refuse_missing(value)
    array = np.asarray(value)
    if isinstance(value, list | tuple) and _may_have_rounded(array):
        _check_integers(jax.tree.leaves(value), "a list", "Put them in an array of their own.")
    return array


def _is_on_device(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def _is_kept_host_data(value: Any) -> bool:
    """Whether it may be what `as_array` gave for 64-bit data, whose casts can still be checked."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and value.dtype in NARROW


def _as_numbers(value: Any) -> np.ndarray:
    array = as_numpy(value)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        error = ValueError if value is None else TypeError  # As in TensorFlow and JAX.
        raise error(f"Expected numbers or an array of them, got {value!r:.80}.")
    return array


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind in "iuf" and dtype.kind in "iu" and array.size and array.dtype != dtype:
        for extreme in extremes(array):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise ValueError(f"The value {extreme} does not fit in {dtype}.")
    return array.astype(dtype, copy=False)


def _lost_in(array: np.ndarray, dtype: np.dtype) -> Any:
    """A value that a cast would destroy, if there is one."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = _cast(array, dtype)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    lost = array[np.isfinite(cast) != np.isfinite(array) if is_float else cast != array]
    if lost.size or not is_float:
        return lost[0] if lost.size else None
    return lost_value(array.astype(np.result_type(array, np.float64), copy=False))


def _from_frame(frame: Any) -> np.ndarray:
    """Stacks the columns of a data frame."""
    columns = [as_numpy(column) for _, column in frame.items()]
    if not columns or any(column.dtype.kind not in "biufc" for column in columns):
        return np.asarray(frame)
    array = np.stack(columns, axis=1)
    if _may_have_rounded(array):
        _check_integers(columns, "a data frame", "Pass `dict(frame)` to keep its columns apart.")
    return array


def _may_have_rounded(array: np.ndarray) -> bool:
    return array.dtype == np.float64 and bool((np.abs(array) >= 2.0**53).any())


def _check_integers(parts: Sequence[Any], whole: str, remedy: str) -> None:
    for part in map(np.ravel, parts):
        for number in part.tolist() if part.dtype.kind in "iu" else ():
            if float(number) != number:
                raise ValueError(
                    f"The integer {number} would change, since {whole} is one array and this one "
                    f"needs floats. {remedy}"
                )


def _refuse_missing(value: Any) -> None:
    """A column of floats with missing values passes, since pandas gives NaN for them."""
    if isinstance(value, list | tuple):
        if not all(issubclass(kind, _NUMBERS) for kind in set(map(type, value))):
            for item in value:
                _refuse_missing(item)
    elif isinstance(value, np.ma.MaskedArray):
        if np.ma.is_masked(value):
            raise ValueError(
                "A device has no masked arrays, and would use the values under this one's mask. "
                "Pass `x.filled(0)`, and `~np.ma.getmaskarray(x)` beside it as a weight."
            )
    elif hasattr(value, "isna") and value.dtype.kind in "biu" and value.isna().any():
        raise ValueError(
            f"The {value.dtype} column {getattr(value, 'name', None)!r} has missing values, which "
            "a device cannot mark. Pass `x.fillna(0)`, and `x.notna()` beside it as a weight."
        )
