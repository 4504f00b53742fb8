"""The geometry of a convolution, and helpers that pad and slice its input."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

FEW_CHANNELS = 4  # Up to this many, a general convolution spends most of its time gathering.


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    size: int  # The length of the result on this axis.
    stride: int
    padding: tuple[int, int]
    input_dilation: int
    kernel_dilation: int


def pad(x: jax.Array, axes: Sequence[Axis], first_axis: int = 1) -> jax.Array:
    """Pads and dilates the spatial axes of `x`, which start at `first_axis`, with zeros."""
    edges = [(0, 0, 0)] * x.ndim
    edges[first_axis : first_axis + len(axes)] = [(*a.padding, a.input_dilation - 1) for a in axes]
    return lax.pad(x, np.zeros((), x.dtype), edges)


def view(x: jax.Array, first_axis: int, spans: list[tuple[int, int, int]]) -> jax.Array:
    """Slices the axes of `x` from `first_axis` on, each by one `(start, count, step)`."""
    whole = [(0, size, 1) for size in x.shape]
    whole[first_axis : first_axis + len(spans)] = spans
    starts, counts, steps = np.transpose(whole)
    limits = starts + (counts - 1) * steps + 1
    return lax.slice(x, starts.tolist(), limits.tolist(), steps.tolist())
