"""What an operator's implementation knows of its node."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ipu_ops import errors


@dataclasses.dataclass(frozen=True)
class Node:
    """One use of an operator. `node["axis"]` is an attribute, or else ONNX's default, or `None`.

    Strings are `str`, tensors are NumPy arrays, and lists are lists.

    Attributes:
        outputs: How many outputs the node lists, skipped ones included.
        training: Whether the model is being trained, for operators that cannot say so themselves.
        run: Calls a graph attribute on a list of inputs, where the enclosing values are in scope.
    """

    op_type: str
    name: str
    opset: int
    attributes: Mapping[str, Any]
    outputs: int
    training: bool
    run: Callable[[Any, Sequence[Any]], list[Any]]

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes.get(attribute)

    def get(self, attribute: str, default: Any) -> Any:
        """An attribute of an operator that has no schema to give its default."""
        return self.attributes.get(attribute, default)

    def __str__(self) -> str:
        return f"{self.op_type}-{self.opset} (node {self.name!r})"

    def invalid(self, problem: str) -> errors.InvalidArgumentError:
        """The error for a node that breaks ONNX's rules."""
        return errors.InvalidArgumentError(f"{self}: {problem}.")

    def unsupported(self, feature: str) -> errors.UnimplementedError:
        """The error for a valid node that cannot be run."""
        return errors.UnimplementedError(f"{self} is not supported with {feature}.")


def device_dtype(element_type: int) -> np.dtype:
    """The dtype for an ONNX type."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if dtype == np.dtype(object):
        raise errors.UnimplementedError("ONNX string tensors are not supported.")
    return dtype


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    return _decoded(onnx.helper.get_attribute_value(attribute))


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
