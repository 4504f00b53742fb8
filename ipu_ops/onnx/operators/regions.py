"""Operators that sample images at run-time coordinates: grid sampling and regions of interest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._ranges import in_range
from ipu_ops.onnx.registry import operator

# The pixels that are read along one axis, and the weight of each.
Taps = tuple[Array, Array]


@operator("AffineGrid", since=20, static=[1])
def affine_grid(node: Node, theta: Array, size: np.ndarray) -> Array:
    """Implements `AffineGrid` directly, because ONNX's function body fails on a batch of one."""
    batch, _, *sizes = size.tolist()
    if theta.shape != (shape := (batch, len(sizes), len(sizes) + 1)):
        raise node.invalid(f"theta must have the shape {shape}, not {theta.shape}")
    reaches = [(n - 1) / max(n - node["align_corners"], 1) for n in sizes]
    axes = [np.linspace(-reach, reach, n) for reach, n in zip(reaches, sizes, strict=True)]
    wide = as_float(theta)
    # A point lists the innermost axis first.
    coordinates = jnp.meshgrid(*(axis.astype(wide.dtype) for axis in axes), indexing="ij")[::-1]
    points = jnp.stack([*coordinates, jnp.ones(sizes, wide.dtype)], -1)
    return jnp.einsum("...j,nij->n...i", points, wide).astype(theta.dtype)


@operator("GridSample")
def grid_sample(node: Node, x: Array, grid: Array) -> Array:
    rank = x.ndim - 2
    if grid.ndim != x.ndim or grid.shape[-1] != rank:
        raise node.invalid(f"the grid {grid.shape} must end in {rank} axes of {rank} coordinates")

    def sample(image: Array, point: Array) -> Array:
        # A point lists the innermost axis first.
        taps = list(map(functools.partial(_grid_taps, node), point[::-1], image.shape[1:]))
        patch = image[:, *jnp.ix_(*(pixels for pixels, _ in taps))]
        weights = functools.reduce(jnp.multiply.outer, (weights for _, weights in taps))
        return jnp.sum(_weighted(patch, weights[None]), range(1, rank + 1))

    points = lax.collapse(as_float(grid), 1, -1)
    y = jax.vmap(jax.vmap(sample, (None, 0), 1))(jnp.asarray(x), points)
    return y.reshape(*x.shape[:2], *grid.shape[1:-1]).astype(x.dtype)


def _grid_taps(node: Node, coordinate: Array, size: int) -> Taps:
    corners = node["align_corners"]
    position = ((coordinate + 1) * (size - corners) + corners - 1) / 2
    pixels, weights = _interpolation(node, position)
    match node["padding_mode"]:
        case "zeros":
            weights = jnp.where((pixels >= 0) & (pixels < size), weights, 0)
        case "reflection":
            period = max(2 * (size - corners), 1)
            pixels = jnp.minimum(pixels % period, (corners - 1 - pixels) % period)
        case mode if mode != "border":
            raise node.unsupported(f"the padding_mode {mode!r}")
    return jnp.clip(pixels, 0, size - 1).astype(jnp.int32), weights


def _interpolation(node: Node, position: Array) -> Taps:
    low = jnp.floor(position)
    t = position - low
    match node["mode"]:
        case "nearest":
            return jnp.round(position)[None], jnp.ones(1, position.dtype)
        case "linear" | "bilinear":
            return jnp.stack([low, low + 1]), jnp.stack([1 - t, t])
        case "cubic" | "bicubic":  # Keys' kernel, with a = -0.75.
            near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
            far = [-0.75 * d * (1 - d) ** 2 for d in (t, 1 - t)]
            return low + jnp.arange(-1, 3, dtype=low.dtype), jnp.stack([far[0], *near, far[1]])
    raise node.unsupported(f"the mode {node['mode']!r}")


@operator("RoiAlign")
def roi_align(node: Node, x: Array, rois: Array, batch_indices: Array) -> Array:
    if node["mode"] not in ("avg", "max"):
        raise node.unsupported(f"the mode {node['mode']!r}")

    def align(region: tuple[Array, Array]) -> Array:
        (left, top, right, bottom), index = region
        rows = _aligned_bins(node, as_float(x)[index], top, bottom, node["output_height"])
        return _aligned_bins(node, rows, left, right, node["output_width"])

    regions = as_float(rois) * node["spatial_scale"], _images(node, x, batch_indices)
    return lax.map(align, regions).astype(x.dtype)


def _aligned_bins(node: Node, image: Array, start: Array, end: Array, bins: int) -> Array:
    """Pools the range from `start` to `end` of an image's second axis into `bins`, for RoiAlign.

    `image` has the shape `[channels, size, other]`, and the result `[channels, other, bins]`.
    """
    size = image.shape[1]
    positions, is_sample, count = _bin_samples(node, start, end, bins, size)
    is_inside = (positions >= -1) & (positions <= size)
    positions = jnp.clip(positions, 0, size - 1)
    low = jnp.floor(positions)
    pixels = jnp.stack([low, jnp.minimum(low + 1, size - 1)]).astype(jnp.int32)
    weights = jnp.stack([1 - (positions - low), positions - low]) * (is_inside & is_sample)[None]
    image = image.swapaxes(1, 2)
    if node["mode"] == "max":  # ONNX takes the greatest term of the interpolation, not its sum.
        terms = _weighted(image[:, :, pixels], weights[None, None])
        best = jnp.max(terms, (2, 4), initial=-jnp.inf, where=is_sample[None, None, None])
        return jnp.where(count > 0, best, 0)
    columns = jnp.arange(bins)[None, :, None]
    matrix = jnp.zeros((size, bins), weights.dtype).at[pixels, columns].add(weights)
    return lax.cond(
        jnp.isfinite(image).all(),
        jnp.matmul,
        lambda image, matrix: _weighted(image[..., None], matrix[None, None]).sum(2),
        image,
        (matrix / jnp.maximum(count, 1)).astype(image.dtype),
    )


def _bin_samples(
    node: Node, start: Array, end: Array, bins: int, size: int
) -> tuple[Array, Array, Array]:
    """Returns where RoiAlign samples each bin along one axis, padded to a fixed number per bin.

    The results are the positions, a mask that is false for padding, and the true number per bin.
    """
    if node["coordinate_transformation_mode"] == "half_pixel":
        start, width = start - 0.5, (end - start) / bins
    else:
        width = jnp.maximum(end - start, 1) / bins
    edges = start + width * jnp.arange(bins, dtype=width.dtype)[:, None]
    if (slots := node["sampling_ratio"]) > 0:
        count, first = jnp.array(slots, width.dtype), jnp.zeros_like(edges)
    else:
        # The count depends on the data. But samples are then over half a pixel apart, so a fixed
        # number of slots holds all those that touch the image, and one more at each end.
        slots, count = 2 * size + 6, jnp.ceil(width)
        outside = jnp.floor((-1 - edges) * count / jnp.where(count > 0, width, 1)) - 1
        first = lax.stop_gradient(jnp.maximum(jnp.minimum(outside, count - 1), 0))
    numbers = first + jnp.arange(slots, dtype=width.dtype)[None]
    return edges + (numbers + 0.5) * width / jnp.maximum(count, 1), numbers < count, count


@operator("MaxRoiPool")
def max_roi_pool(node: Node, x: Array, rois: Array) -> Array:
    height, width = node["pooled_shape"]

    def pool(region: tuple[Array, Array]) -> Array:
        roi, index = region
        left, top, right, bottom = lax.round(roi[1:] * node["spatial_scale"]).astype(jnp.int32)
        rows = _whole_bins(top, bottom, height, x.shape[2])
        columns = _whole_bins(left, right, width, x.shape[3])
        y = jnp.asarray(x)[index]
        for members in (rows, columns):
            y = jnp.where(members[None, None], y.swapaxes(1, 2)[:, :, None], -jnp.inf).max(axis=3)
        return jnp.where(jnp.outer(rows.any(axis=1), columns.any(axis=1))[None], y, 0)

    return lax.map(pool, (as_float(rois), _images(node, x, rois[:, 0].astype(np.int32))))


def _weighted(pixels: Array, weights: Array) -> Array:
    """Computes `pixels * weights`, where a weight of zero gives zero even for a NaN or infinity."""
    return jnp.where(jnp.isfinite(pixels) | (weights != 0), pixels, 0) * weights


def _images(node: Node, x: Array, indices: Array) -> Array:
    problem = f"the batch index {{value}} is not that of one of the {len(x)} images"
    return jnp.asarray(in_range(node, indices, 0, len(x), problem))


def _whole_bins(first: Array, last: Array, bins: int, size: int) -> Array:
    """Splits the pixels from `first` to `last`, inclusive, into `bins` equal bins.

    Returns a `[bins, size]` mask that is true where a bin covers any part of a pixel.
    """
    length, number = jnp.maximum(last - first + 1, 1), jnp.arange(bins)[:, None]
    offset = jnp.arange(size)[None] - first
    return ((offset + 1) * bins > number * length) & (offset * bins < (number + 1) * length)
