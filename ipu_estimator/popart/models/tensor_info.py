"""The types and shapes of tensors."""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from ipu_estimator.popart.enums import Enum
from ipu_estimator.popart.errors import check_type, popart_exception


class DataType(Enum):
    """Element types, with ONNX's names and numbers."""

    UNDEFINED = TensorProto.UNDEFINED
    FLOAT = TensorProto.FLOAT
    UINT8 = TensorProto.UINT8
    INT8 = TensorProto.INT8
    UINT16 = TensorProto.UINT16
    INT16 = TensorProto.INT16
    INT32 = TensorProto.INT32
    INT64 = TensorProto.INT64
    STRING = TensorProto.STRING
    BOOL = TensorProto.BOOL
    FLOAT16 = TensorProto.FLOAT16
    DOUBLE = TensorProto.DOUBLE
    UINT32 = TensorProto.UINT32
    UINT64 = TensorProto.UINT64
    COMPLEX64 = TensorProto.COMPLEX64
    COMPLEX128 = TensorProto.COMPLEX128
    BFLOAT16 = TensorProto.BFLOAT16


def element_type(kind: Any) -> int:
    """Returns ONNX's number for a type, from its ONNX name, a `DataType` or a NumPy dtype.

    >>> {element_type(kind) for kind in ("FLOAT", "float32", np.float32, DataType.FLOAT)}
    {1}
    """
    if isinstance(kind, DataType | int | np.integer):
        return int(kind)
    if isinstance(kind, str):
        with contextlib.suppress(ValueError):
            return TensorProto.DataType.Value(kind.upper())
    if kind is not None:  # NumPy reads `None` as float64.
        with contextlib.suppress(TypeError, ValueError, KeyError):
            dtype = np.dtype(kind.lower() if isinstance(kind, str) else kind)
            return onnx.helper.np_dtype_to_tensor_dtype(dtype.newbyteorder("="))
    raise popart_exception(
        f"{kind!r} is not a tensor type. Use a NumPy dtype or one of {list(DataType.__members__)}."
    )


def numpy_dtype(kind: Any) -> np.dtype:
    """Returns the NumPy dtype for anything that `element_type` takes."""
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type(kind))
    except KeyError:
        raise popart_exception(f"A tensor cannot have the type {kind!r}.") from None


def type_name(kind: Any) -> str:
    """Returns ONNX's name, such as "FLOAT", for anything that `element_type` takes."""
    return TensorProto.DataType.Name(element_type(kind))


class TensorInfo:
    """A tensor's element type and shape, which are given directly or taken from an array.

    >>> TensorInfo("FLOAT", [2, 3]) == TensorInfo(np.zeros((2, 3), np.float32))
    True
    """

    def __init__(self, dataType: Any, shape: Sequence[int] | None = None) -> None:
        if shape is None and isinstance(dataType, np.ndarray | np.generic):
            dataType, shape = dataType.dtype, dataType.shape
        self._dtype = numpy_dtype(dataType)
        try:
            self._shape = tuple(map(operator.index, shape))  # type: ignore[arg-type]
        except TypeError:
            raise popart_exception(f"A shape must be a list of integers, not {shape!r}.") from None

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type(self) -> str:
        """Returns ONNX's name for the type, such as "FLOAT"."""
        return type_name(self._dtype)

    def data_type_lcase(self) -> str:
        """Returns NumPy's name for the type, such as "float32"."""
        return self._dtype.name

    def nelms(self) -> int:
        return math.prod(self._shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._dtype, self._shape))

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self.shape()})"


class InputShapeInfo:
    """Tells a session the shapes of inputs that the model leaves out or leaves symbolic."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, id: str, info: TensorInfo) -> None:
        check_type("info", info, TensorInfo)
        self._infos[id] = info

    def has(self, id: str) -> bool:
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        if id not in self._infos:
            raise popart_exception(f"InputShapeInfo has no {id!r}. It has {list(self._infos)}.")
        return self._infos[id]
