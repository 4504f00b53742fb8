"""Converts user data (numbers, lists, arrays and data frames) to arrays that JAX supports."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.precision import (
    NARROW,
    WHOLE_LIMIT,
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
_NARROW_NUMBERS = {int: np.int32, float: np.float32}
_WIDE = tuple(map(np.dtype, ("float64", "complex64", "complex128")))
_ALWAYS_SUPPORTED = frozenset(map(np.dtype, ("float32", "float16", "int32", "uint8", "bool")))
_RAGGED = (
    "The lists in the column {!r} differ in length. Pad them to one, as "
    "`Dataset.from_tensor_slices(table).padded_batch(size)` does for lists of single values."
)


def is_key(value: Any) -> bool:
    """Returns whether an array, or an array type, has the dtype of a JAX random key."""
    # `issubdtype` would raise at a dtype of PyTorch's or TensorFlow's.
    return getattr(getattr(value, "dtype", None), "type", None) is jax.dtypes.prng_key


def is_array_data(value: Any) -> bool:
    """Returns whether a value is a list of numbers, possibly nested, to treat as one array."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, _NUMBERS) or is_array_data(item) for item in value)
    )


def is_table(value: Any) -> bool:
    """Returns whether a value is a pandas data frame, or an Arrow table or record batch."""
    return _is_frame(value) or (hasattr(type(value), "column_names") and hasattr(value, "schema"))


def is_arrow_array(value: Any) -> bool:
    return hasattr(type(value), "null_count") and hasattr(value, "type")


def column_as_numpy(column: Any, name: Any = None) -> np.ndarray:
    """Converts a pandas or Arrow column. Text becomes `str` objects, with "" for a missing value.

    Raises:
        ValueError: Integers or booleans lack a value, or lists differ in length.
    """
    return arrow_as_numpy(column, name) if is_arrow_array(column) else _series_as_numpy(column)


def columns_of(table: Any, convert: Callable[[Any, Any], Any] = column_as_numpy) -> dict[Any, Any]:
    """Returns `convert(column, name)` for each column of a data frame or Arrow table, by name."""
    is_frame = _is_frame(table)
    pairs = list(table.items() if is_frame else zip(table.column_names, table.columns, strict=True))
    if len(dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"A table's columns need different names, but they are {names!s:.500}.")
    return {name: convert(column, name) for name, column in pairs}


def arrow_as_numpy(values: Any, name: str | None = None) -> np.ndarray:
    """Converts an Arrow array, whose lists must have one length, as `column_as_numpy` does."""
    import pyarrow as pa

    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    if values.type in (pa.string(), pa.large_string()):
        # Equal strings share one object, which saves memory, and time when they are hashed.
        codes = (values.fill_null("") if values.null_count else values).dictionary_encode()
        return codes.dictionary.to_numpy(zero_copy_only=False)[codes.indices.to_numpy()]
    if values.null_count and not pa.types.is_floating(values.type):
        raise ValueError(
            f"The {values.type} column {name!r} has missing values, which a device cannot mark. "
            "Pass `x.fill_null(0)`, and `x.is_valid()` beside it as a weight."
        )
    if not hasattr(values, "value_lengths"):
        return values.to_numpy(zero_copy_only=False)
    if len(lengths := values.value_lengths().unique()) > 1:
        raise ValueError(_RAGGED.format(name))
    items = arrow_as_numpy(values.flatten(), name)
    return items.reshape(len(values), *lengths.to_pylist(), *items.shape[1:])


def has_dtype(value: Any) -> bool:
    """Returns whether data carries a dtype. Python numbers and lists of them do not."""
    while isinstance(value, list | tuple | range) and value:
        value = value[0]
    return any(hasattr(value, name) for name in ("dtype", "dtypes", "null_count"))


def as_dtype(dtype: Any) -> np.dtype:
    """Converts to a NumPy dtype. Python's `int` and `float` mean JAX's default dtypes."""
    is_python = isinstance(dtype, type) and dtype in _PYTHON_NUMBERS
    return jax.dtypes.canonicalize_dtype(dtype) if is_python else np.dtype(dtype)


def as_array(value: Any, dtype: Any = None) -> Any:
    """Converts data to an array of `dtype`. Without `dtype`, 64-bit data is narrowed if safe.

    64-bit host data becomes 32-bit, unless that would destroy a value (see `precision.lost_value`).
    Data that stays 64-bit is returned as a JAX array, because JAX would narrow a NumPy array. Other
    host data is returned as a NumPy array.

    >>> as_array([1, 2]).dtype, as_array(0.5).dtype, as_array(2**40).dtype
    (dtype('int32'), dtype('float32'), dtype('int64'))
    """
    if dtype is None and type(value) is np.ndarray and value.dtype in _ALWAYS_SUPPORTED:
        return value
    if dtype is None and _is_ordinary_number(value):
        return np.array(value, _NARROW_NUMBERS[type(value)])
    if hasattr(value, "__jax_array__") and not isinstance(value, jax.Array):
        value = value.__jax_array__()
    if is_key(value):
        return value
    if isinstance(value, Mapping):
        raise TypeError(
            f"Expected numbers or an array of them, got a dict with the keys {list(value)!s:.200}. "
            "Pass one of its entries."
        )
    if dtype is not None and _is_concrete_64_bit(value):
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
    """Converts data to a dtype that is fixed elsewhere, such as an exported model's input dtype.

    Raises:
        ValueError: If the cast would change a host value by more than rounding.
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
    """Applies `as_array` to each leaf. Variables become their values, and tables become dicts."""

    def convert(leaf: Any) -> Any:
        return as_arrays(columns_of(leaf)) if is_table(leaf) else as_array(leaf)

    return jax.tree.map(convert, nest, is_leaf=is_array_data)


def aligned_array(
    shape: tuple[int, ...], dtype: np.dtype, allocate: Callable[..., np.ndarray] = np.empty
) -> np.ndarray:
    """Allocates a 64-byte-aligned NumPy array, which a CPU device can use without a copy."""
    if dtype.hasobject:
        return allocate(shape, dtype)
    memory = allocate(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, offset=-memory.ctypes.data % _ALIGNMENT)


def as_numpy(value: Any) -> np.ndarray:
    """Like `np.asarray`, but raises `ValueError` if a mask or an integer's digits would be lost."""
    if type(value) is np.ndarray or type(value) in _PYTHON_NUMBERS:
        return np.asarray(value)
    if _is_frame(value):
        return _stack_columns(value)
    if is_arrow_array(value):
        return arrow_as_numpy(value)
    _refuse_missing(value)
    array = np.asarray(value)
    if isinstance(value, list | tuple) and _may_have_rounded(array):
        _check_integers(jax.tree.leaves(value), "a list", "Put them in an array of their own.")
    return array


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "items") and hasattr(value, "dtypes") and hasattr(value, "columns")


def _series_as_numpy(series: Any) -> np.ndarray:
    array = as_numpy(series)
    if not array.dtype.hasobject:
        return array
    missing = np.asarray(series.isna())
    first = next(iter(array[~missing]), "")
    if isinstance(first, str):
        return np.where(missing, "", array)
    if missing.any() and not isinstance(first, bytes):
        raise ValueError(f"The column {series.name!r} has missing values. Fill them with `fillna`.")
    try:  # Lists, and numbers that are stored as objects.
        return array if isinstance(first, bytes) else as_numpy(array.tolist())
    except ValueError as error:
        if "inhomogeneous" in str(error):
            raise ValueError(_RAGGED.format(series.name)) from error
        raise ValueError(f"The column {series.name!r} is not one array. {error}") from error


def _is_ordinary_number(value: Any) -> bool:
    """Returns whether a value is a Python number that is narrowed, whatever its digits."""
    is_narrowed = type(value) in _NARROW_NUMBERS and not jax.enable_x64.value
    return is_narrowed and (value == 0 or 2.0**-100 < abs(value) <= WHOLE_LIMIT)


def _is_on_device(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def _is_concrete_64_bit(value: Any) -> bool:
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
    with np.errstate(invalid="ignore", over="ignore"):
        cast = _cast(array, dtype)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    lost = array[np.isfinite(cast) != np.isfinite(array) if is_float else cast != array]
    if lost.size or not is_float:
        return lost[0] if lost.size else None
    return lost_value(array.astype(np.result_type(array, np.float64), copy=False))


def _stack_columns(frame: Any) -> np.ndarray:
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
