"""Converts Python and NumPy values to ONNX's tensors and attributes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.tensor_info import element_type, numpy_dtype, type_name
from ipu_estimator.popart.narrowing import unmasked

_FLOAT_DATA_TAG = bytes([TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])
_TYPED = (np.float32, np.float64, np.int32, np.int64)


def make_tensor(value: Any, name: str = "", *, raw: bool | None = None) -> TensorProto:
    """Copies an array, in any memory layout, into a `TensorProto`.

    Args:
        raw: Whether to use `raw_data` instead of a typed field such as `float_data`. By default,
            only floats and signed integers of 32 or 64 bits use a typed field, as in PopART.

    >>> make_tensor(np.float32([[1, 2], [3, 4]]).T).float_data
    [1.0, 3.0, 2.0, 4.0]
    """
    array = unmasked("The array", value)
    array = array.astype(numpy_dtype(array.dtype), copy=False)
    if array.dtype not in _TYPED if raw is None else raw:
        return onnx.numpy_helper.from_array(array, name)
    if array.dtype != np.float32:
        return onnx.helper.make_tensor(name, element_type(array.dtype), array.shape, array.ravel())
    # On the wire, `float_data` and `raw_data` differ only in their tag. Swapping that avoids
    # making a Python float of every weight.
    wire = TensorProto(raw_data=array.astype("<f4").tobytes()).SerializeToString()
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=array.shape)
    tensor.MergeFromString(_FLOAT_DATA_TAG + wire[1:])
    return tensor


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def is_float(tensor: TensorProto) -> bool:
    name = type_name(tensor.data_type)
    return "FLOAT" in name or name == "DOUBLE"


def _integer(value: Any) -> int:
    is_whole = isinstance(value, float | np.floating | np.bool_) and float(value).is_integer()
    return int(value) if is_whole else operator.index(value)


def _each(convert: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    return lambda values: list(map(convert, values))


_CONVERSIONS: dict[int, Callable[[Any], Any]] = {
    AttributeProto.INT: _integer,
    AttributeProto.INTS: _each(_integer),
    AttributeProto.FLOAT: float,
    AttributeProto.FLOATS: _each(float),
    AttributeProto.TENSOR: make_tensor,
}


def make_attribute(name: str, value: Any, kind: Any = None) -> AttributeProto:
    """Makes an ONNX attribute of the type `kind`, which by default is inferred from `value`.

    >>> make_attribute("alpha", 2, AttributeProto.FLOAT).f
    2.0
    >>> make_attribute("axes", (np.int32(1), True)).ints
    [1, 1]
    """
    try:
        plain = _plain(value) if kind is None else _CONVERSIONS.get(kind, _plain)(value)
        if kind is None and isinstance(plain, list) and not plain:
            kind = AttributeProto.INTS
        return onnx.helper.make_attribute(name, plain, attr_type=kind)
    except (TypeError, ValueError) as error:
        expected = AttributeProto.AttributeType.Name(kind) if kind else "numbers or text"
        raise popart_exception(
            f"The attribute {name!r} takes {expected}, but got {value!r:.80}."
        ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray):
        return make_tensor(value)
    return value.item() if isinstance(value, np.generic) else value
