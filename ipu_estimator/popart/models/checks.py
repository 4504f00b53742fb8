"""The checks that `Builder` makes when a node is added. A session makes the remaining checks."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.shapes import TensorTypes
from ipu_ops.onnx.node import attribute_value

_UNBOUNDED = 2**31 - 1
_WINDOWED = ("Conv", "ConvTranspose", "ConvInteger", "MaxPool", "AveragePool", "LpPool")


def check_count(op_type: str, what: str, given: int, least: int, most: int) -> None:
    """Raises unless `least <= given <= most`. `what` names the count: "inputs" or "outputs"."""
    if not least <= given <= most:
        allowed = f"{least} to {most}" if most < _UNBOUNDED else f"at least {least}"
        raise popart_exception(
            f"{op_type} was given {given} {what}, but takes {least if least == most else allowed}."
        )


def check_windows(node: onnx.NodeProto, tensors: TensorTypes) -> None:
    """Raises if a convolution's or pool's kernel, strides or pads do not suit its input shapes."""
    if node.domain or node.op_type not in _WINDOWED:
        return
    shapes = [tensors[name].shape if name else None for name in node.input[:2]]
    known = [list(shape) for shape in shapes if shape and min(shape) >= 0]
    if len(known) < len(shapes) or len(known[0]) < 3:
        return
    x, *weights = known
    given = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    rank, kernel = len(x) - 2, given.get("kernel_shape")
    if weights and kernel and kernel != weights[0][2:]:
        raise popart_exception(
            f"{node.op_type}: kernel_shape is {kernel}, but the weights have the shape "
            f"{weights[0]}, whose kernel is {weights[0][2:]}."
        )
    for name, each in {"strides": 1, "pads": 2, "dilations": 1, "kernel_shape": 1}.items():
        if name in given and len(given[name]) != each * rank:
            raise popart_exception(
                f"{node.op_type}: {name} has the length {len(given[name])}, but an input of "
                f"spatial rank {rank} needs {each * rank} values."
            )
    kernel = weights[0][2:] if weights else given["kernel_shape"]
    is_padded_to_fit = given.get("auto_pad", "").startswith("SAME")
    if node.op_type != "ConvTranspose" and len(kernel) == rank and not is_padded_to_fit:
        shape = [x[0], weights[0][0] if weights else x[1], *_output_sizes(x[2:], kernel, given)]
        if min(shape) < 0:
            raise popart_exception(
                f"{node.op_type}: the output would have the shape {shape}, with a negative size. "
                f"Pad the input {x}, or use a smaller kernel than {kernel}."
            )


def _output_sizes(
    sizes: Sequence[int], kernel: Sequence[int], given: Mapping[str, Any]
) -> list[int]:
    rank = len(sizes)
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = given.get("pads", [0] * 2 * rank)
    return [
        (size + sum(pads[i::rank]) - (kernel[i] - 1) * dilations[i] - 1) // max(strides[i], 1) + 1
        for i, size in enumerate(sizes)
    ]
