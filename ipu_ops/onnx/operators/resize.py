"""Resize and Upsample. The sample positions and their weights are computed while tracing."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators.elementwise import aligned
from ipu_ops.onnx.registry import operator

_BEFORE_OPSET_11 = "simple"  # onnxruntime's name for rounding up to shrink, and down to enlarge.


@dataclasses.dataclass(frozen=True)
class _Scaling:
    """An axis resized from length `old` to `new`, cropped from the fraction `start` to `end`."""

    old: int
    new: int
    scale: float
    start: float
    end: float

    def positions(self, node: Node) -> np.ndarray:
        """Returns the input coordinate of each output element."""
        i, last = np.arange(self.new), self.old - 1
        # Float32 hides the error in a scale such as 0.6, which would otherwise decide ties.
        precision: Any = np.float32 if node["mode"] == "nearest" else np.float64
        centred = ((i + 0.5) / self.scale).astype(precision) - 0.5
        match node["coordinate_transformation_mode"]:
            case "asymmetric":
                return (i / self.scale).astype(precision)
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + (self.old - precision(self.new / self.scale)) / 2
            case "pytorch_half_pixel":
                return centred if self.new > 1 else np.zeros(self.new)
            case "tf_half_pixel_for_nn":
                return centred + 0.5
            case "align_corners":
                return i * last / max(self.new - 1, 1)
            case "tf_crop_and_resize" if self.new == 1:
                return np.array([(self.start + self.end) / 2 * last])
            case "tf_crop_and_resize":
                return np.linspace(self.start, self.end, self.new) * last
            case other:
                raise node.unsupported(f"the coordinate transformation {other!r}")


@operator("Upsample", static=[1])
@operator("Resize", since=10, static=[1])
def upsample(node: Node, x: Any, scales: np.ndarray | None = None) -> jax.Array:
    if scales is None:
        listed = node["scales"] or [1, 1, node["height_scale"], node["width_scale"]]
        scales = np.array(listed, np.float32)
    attributes = {
        "mode": "linear" if node["mode"] == "bilinear" else node["mode"],
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": _BEFORE_OPSET_11,
    }
    return resize(dataclasses.replace(node, attributes=attributes), x, None, scales)


@operator("Resize", since=11, static=[1, 2, 3])
def resize(node: Node, x: Any, roi: Any = None, scales: Any = None, sizes: Any = None) -> jax.Array:
    if node["mode"] not in ("nearest", "linear", "cubic"):
        raise node.unsupported(f"the mode {node['mode']!r}")
    is_nearest = node["mode"] == "nearest"
    if not is_nearest and not jnp.issubdtype(x.dtype, jnp.floating):
        raise node.unsupported(f"{node['mode']} interpolation of {x.dtype}")
    y = jnp.asarray(x) if is_nearest else as_float(x)
    outside = np.zeros((1,) * x.ndim, bool)
    for axis, scaling in _scalings(node, x.shape, roi, scales, sizes).items():
        if (scaling.new, scaling.scale, scaling.start, scaling.end) == (scaling.old, 1, 0, 1):
            continue
        positions = scaling.positions(node)
        y = (_nearest if is_nearest else _interpolate)(node, y, axis, positions, scaling.scale)
        outside = outside | aligned((positions < 0) | (positions > scaling.old - 1), axis, x.ndim)
    if node["coordinate_transformation_mode"] == "tf_crop_and_resize":
        y = jnp.where(outside, np.asarray(node["extrapolation_value"], y.dtype), y)
    return y.astype(x.dtype)


def _scalings(node: Node, shape: Any, roi: Any, scales: Any, sizes: Any) -> dict[int, _Scaling]:
    axes = normalize_axis_tuple(node["axes"] or range(len(shape)), len(shape))
    old = np.array([shape[axis] for axis in axes])
    given = [x for x in (scales, sizes) if x is not None and x.size]
    if len(given) != 1 or given[0].shape != old.shape or (given[0] <= 0).any():
        raise node.invalid(f"it needs either scales or sizes, positive, for {len(axes)} axes")
    if given[0] is scales:  # In float32, as the scales are: 0.7 of 10 must be 7.
        new = np.floor(old.astype(np.float32) * scales).astype(int)
    elif (policy := node["keep_aspect_ratio_policy"] or "stretch") == "stretch":
        new, scales = sizes, sizes / old
    elif policy in ("not_larger", "not_smaller"):
        scales = np.full(len(axes), (min if policy == "not_larger" else max)(sizes / old))
        new = np.floor(old * scales + 0.5).astype(int)
    else:
        raise node.unsupported(f"the aspect ratio policy {policy!r}")
    is_cropped = node["coordinate_transformation_mode"] == "tf_crop_and_resize"
    starts, ends = np.reshape(roi if is_cropped else np.repeat([0, 1], len(axes)), (2, len(axes)))
    columns = (column.tolist() for column in (old, new, scales, starts, ends))
    return dict(zip(axes, map(_Scaling, *columns), strict=True))


_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _nearest(node: Node, x: jax.Array, axis: int, positions: np.ndarray, scale: float) -> jax.Array:
    if (mode := node["nearest_mode"]) == _BEFORE_OPSET_11:
        mode = "ceil" if scale < 1 else "floor"
    if mode not in _ROUNDINGS:
        raise node.unsupported(f"the rounding {mode!r}")
    rounded = _ROUNDINGS[mode](positions)
    indices, repeats = rounded.astype(np.int32).clip(0, x.shape[axis] - 1), int(scale)
    if np.array_equal(indices, np.arange(x.shape[axis]).repeat(repeats)):
        return jnp.repeat(x, repeats, axis)  # Its gradient is a sum, where a gather's is a scatter.
    return jnp.take(x, indices, axis, mode="clip")


def _interpolate(
    node: Node, x: jax.Array, axis: int, positions: np.ndarray, scale: float
) -> jax.Array:
    """Interpolates `x` at `positions` along `axis`, extending `x` by repeating its edge values."""
    is_cubic, stretch = node["mode"] == "cubic", max(1 / scale, 1) if node["antialias"] else 1
    reach = math.ceil((2 if is_cubic else 1) * stretch)
    taps = np.floor(positions).astype(int) + np.arange(1 - reach, 1 + reach)[:, None]
    distances = abs(taps - positions) / stretch
    weights = _cubic(distances, node["cubic_coeff_a"]) if is_cubic else (1 - distances).clip(0)
    indices = taps.clip(0, x.shape[axis] - 1).astype(np.int32)
    if node["exclude_outside"]:
        weights = weights * (indices == taps)
    totals = weights.sum(0)
    weights = (weights / np.where(totals == 0, 1, totals)).astype(x.dtype)
    terms = (
        jnp.take(x, index, axis, mode="clip") * aligned(weight, axis, x.ndim)
        for index, weight in zip(indices, weights, strict=True)
    )
    return sum(terms, start=next(terms))


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    """Evaluates Keys' cubic convolution kernel at distances `d`."""
    near, far = ((a + 2) * d - (a + 3)) * d**2 + 1, a * (d - 1) * (d - 2) ** 2
    return np.select([d <= 1, d < 2], [near, far])
