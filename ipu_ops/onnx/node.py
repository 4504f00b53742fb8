"""The `Node` that an operator's implementation receives as its first argument."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx

from ipu_ops import errors
from ipu_ops.state.randomness import draw_key

Seed = int | float | None


def key_from_store(seed: Seed) -> jax.Array:
    """Draws the current `VariableStore`'s next random key. A `seed` replaces the store's seed."""
    return draw_key(None if seed is None else np.array([seed], np.float64).view(np.uint32))


@dataclasses.dataclass(frozen=True)
class Node:
    """One call of an ONNX operator: its attributes, and the options that the graph runs with.

    `node["axis"]` is the attribute's value, ONNX's default for it, or `None`. Strings arrive as
    `str`, and tensors as NumPy arrays.

    Attributes:
        outputs: How many outputs the node lists, skipped ones included.
        values: The tensors of the enclosing graph by name, which a subgraph may read.
        training: Whether dropout applies, for operators that have no `training_mode` input.
        optimize_for_cpu: On a CPU, use the forms of convolution and pooling that are fastest
            there. Turn it off to trace a program for an IPU memory estimate.
        key_source: Gives random operators their keys.
    """

    op_type: str
    name: str
    opset: int
    attributes: Mapping[str, Any]
    outputs: int
    values: Mapping[str, Any]
    training: bool
    optimize_for_cpu: bool = True
    key_source: Callable[[Seed], jax.Array] = key_from_store

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes.get(attribute)

    def get(self, attribute: str, default: Any) -> Any:
        """Returns an attribute's value, or `default` if the node does not set that attribute."""
        return self.attributes.get(attribute, default)

    def next_key(self) -> jax.Array:
        """Draws a new random key, seeded by the node's `seed` attribute if it has one."""
        return self.key_source(self["seed"])

    def run(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        """Runs a subgraph on `inputs`, with this node's options, and returns its outputs."""
        captured = {name: self.values[name] for name in graph.captured}
        given = captured | dict(zip(graph.inputs, inputs, strict=False))
        results = graph(
            given,
            training=self.training,
            optimize_for_cpu=self.optimize_for_cpu,
            key_source=self.key_source,
        )
        return [results[name] for name in graph.outputs]

    def __str__(self) -> str:
        return f"{self.op_type}-{self.opset} (node {self.name!r})"

    def invalid(self, problem: str) -> errors.InvalidArgumentError:
        """Returns the error to raise when this node breaks ONNX's rules."""
        return errors.InvalidArgumentError(f"{self}: {problem}.")

    def unsupported(self, feature: str) -> errors.UnimplementedError:
        """Returns the error to raise when this node uses a feature that is not implemented."""
        return errors.UnimplementedError(f"{self} is not supported with {feature}.")


def device_dtype(element_type: int) -> np.dtype:
    """Returns the NumPy dtype for an ONNX element type. Strings are not supported."""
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
