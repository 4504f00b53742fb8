"""The geometry that convolutions and pools share."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from ipu_ops.devices.system import jax_devices
from ipu_ops.onnx.node import Node


@dataclasses.dataclass(frozen=True)
class Window:
    """A kernel's size, stride, dilation and padding on one axis of unpadded length `size`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def steps(self) -> int:
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    @property
    def spread(self) -> int:
        """A transposed convolution's output length on this axis, before padding is removed."""
        return (self.size - 1) * self.stride + self.span

    def taps(self) -> np.ndarray:
        """Returns the input position of each kernel element at each step, as `[steps, kernel]`."""
        starts = np.arange(self.steps) * self.stride - self.before
        return np.add.outer(starts, np.arange(self.kernel) * self.dilation)

    def padded_by(self, total: int, auto_pad: str) -> Self:
        """Returns this window with `total` elements of padding, split between the two ends.

        If `total` is odd, SAME_UPPER puts the extra element at the end, and other modes at the
        start. A negative total, which lengthens a transposed convolution, all goes at the end.
        """
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        before = max(before, 0)
        return dataclasses.replace(self, before=before, after=total - before)

    def rounded_up(self) -> Self:
        """Pads for a last, partial step (`ceil_mode`), unless it starts past the input's end."""
        steps = -((self.span - self.before - self.size - self.after) // self.stride) + 1
        steps -= (steps - 1) * self.stride >= self.before + self.size
        after = (steps - 1) * self.stride + self.span - self.before - self.size
        return dataclasses.replace(self, after=max(after, 0))


def is_for_cpu(node: Node) -> bool:
    """Returns whether to use the forms of convolution and pooling that are fastest on a CPU."""
    return node.optimize_for_cpu and jax_devices()[0].platform == "cpu"


def stated_windows(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    """Returns a `Window` per spatial axis, with the node's `pads` but no automatic SAME padding."""
    rank = len(sizes)
    strides, dilations = node["strides"] or [1] * rank, node["dilations"] or [1] * rank
    pads = node["pads"] or [0] * 2 * rank
    for name, values in {"kernel": kernel, "strides": strides, "dilations": dilations}.items():
        if not values or len(values) != rank or min(values) < 1:
            raise node.invalid(
                f"its {name} must have a positive number for each of the input's {rank} spatial "
                f"axes, but got {values}"
            )
    if len(pads) != 2 * rank or min(pads) < 0:
        raise node.invalid(f"its pads must be {2 * rank} numbers, none negative, but got {pads}")
    if node["auto_pad"] not in (None, "", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise node.invalid(
            f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, not {node['auto_pad']!r}"
        )
    if node["auto_pad"] == "VALID":
        pads = [0] * 2 * rank
    return list(map(Window, sizes, kernel, strides, dilations, pads[:rank], pads[rank:]))


def sliding_windows(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    """Returns a `Window` per spatial axis, with SAME padding if `auto_pad` asks, else `pads`."""
    windows = stated_windows(node, sizes, kernel)
    if node["auto_pad"] in ("SAME_UPPER", "SAME_LOWER"):
        return [
            w.padded_by(max(w.span - (w.size - 1) % w.stride - 1, 0), node["auto_pad"])
            for w in windows
        ]
    return windows
