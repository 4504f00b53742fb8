"""Puts arrays into ONNX's tensor messages, in the fields where PopART programs look for them."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from ipu_estimator.popart.models.tensor_info import element_type, numpy_dtype, type_name
from ipu_estimator.popart.narrowing import unmasked

_FLOAT_DATA_TAG = bytes([TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])
_TYPED = (np.float32, np.float64, np.int32, np.int64)


def make_tensor(value: Any, name: str = "", *, raw: bool | None = None) -> TensorProto:
    """Copies an array, in any memory layout, into a `TensorProto`.

    Args:
        raw: Whether to use `raw_data` instead of a typed field such as `float_data`. By default,
            only floats and signed integers of 32 or 64 bits use a typed field.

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
