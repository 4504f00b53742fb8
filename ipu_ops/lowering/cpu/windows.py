"""How a kernel meets its input, and the padding and slices that follow from that."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

FEW = 4  # With this few channels, a routine that goes by position gathers more than it multiplies.


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    size: int  # Of the result.
    stride: int
    padding: tuple[int, int]
    input_dilation: int
    kernel_dilation: int


def pad(x: jax.Array, axes: Sequence[Axis], first_axis: int = 1) -> jax.Array:
    """Pads and dilates successive axes with zeros."""
    edges = [(0, 0, 0)] * x.ndim
    edges[first_axis : first_axis + len(axes)] = [(*a.padding, a.input_dilation - 1) for a in axes]
    return lax.pad(x, np.zeros((), x.dtype), edges)


def view(x: jax.Array, first_axis: int, spans: list[tuple[int, int, int]]) -> jax.Array:
    """Takes `count` elements, `step` apart, for each `(start, count, step)` of successive axes."""
    whole = [(0, size, 1) for size in x.shape]
    whole[first_axis : first_axis + len(spans)] = spans
    starts, counts, steps = np.transpose(whole)
    return lax.slice(
        x, starts.tolist(), (starts + (counts - 1) * steps + 1).tolist(), steps.tolist()
    )
