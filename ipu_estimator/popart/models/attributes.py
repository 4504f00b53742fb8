"""Turns Python and NumPy values into the attributes of nodes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.tensors import make_tensor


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
    """Makes an attribute of the `AttributeProto` type `kind`, or else of the value's own type.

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
