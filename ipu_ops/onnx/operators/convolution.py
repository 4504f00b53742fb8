"""Convolutions: plain, transposed and quantized."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipu_ops import tuned
from ipu_ops.lowering.cpu import constant_filters
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._windows import Window, is_for_cpu, sliding_windows, stated_windows
from ipu_ops.onnx.operators.elementwise import aligned
from ipu_ops.onnx.registry import operator


@operator("Conv")
def conv(node: Node, x: Array, w: Array, bias: Array | None = None) -> Array:
    windows = sliding_windows(node, x.shape[2:], _kernel_shape(node, w))
    if any(window.steps < 1 for window in windows):
        raise node.invalid(f"the kernel {w.shape} does not fit in the padded input {x.shape}")
    if x.shape[1] != w.shape[1] * node["group"]:
        raise node.invalid(
            f"the kernel {w.shape} takes {w.shape[1] * node['group']} channels, but the input "
            f"{x.shape} has {x.shape[1]}. Channels come second, as in NCHW"
        )
    if jnp.issubdtype(x.dtype, jnp.integer) and not is_for_cpu(node):
        return _biased(node, _tap_by_tap(x, w, windows, node["group"]), bias)
    is_prepared = isinstance(w, np.ndarray) and is_for_cpu(node)
    # The native kernels' direct convolution is faster than Winograd's method in XLA.
    prepared = partial(constant_filters.convolve, may_tile=not tuned.is_available("cpu"))
    convolve: Any = prepared if is_prepared else lax.conv_general_dilated
    y = convolve(
        jnp.asarray(x),
        w,
        window_strides=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        feature_group_count=node["group"],
    )
    return _biased(node, y, bias)


@operator("ConvTranspose")
def conv_transpose(node: Node, x: Array, w: Array, bias: Array | None = None) -> Array:
    kernel, groups = _kernel_shape(node, w), node["group"]
    extras = node["output_padding"] or [0] * len(kernel)
    windows = _cropped(node, stated_windows(node, x.shape[2:], kernel), extras)
    # Each group's inputs and outputs change places, and the kernel is read backwards.
    swapped = jnp.reshape(w, (groups, -1, *w.shape[1:])).swapaxes(1, 2)
    y = lax.conv_general_dilated(
        jnp.asarray(x),
        jnp.flip(lax.collapse(swapped, 0, 2), range(2, w.ndim)),
        window_strides=[1] * len(kernel),
        padding=[
            (window.span - 1 - window.before, window.span - 1 - window.after + extra)
            for window, extra in zip(windows, extras, strict=True)
        ],
        lhs_dilation=[window.stride for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        feature_group_count=groups,
    )
    return _biased(node, y, bias)


@operator("ConvInteger")
def conv_integer(node: Node, x: Array, w: Array, x_zero: Any = None, w_zero: Any = None) -> Array:
    return conv(node, _centered(x, x_zero), _centered(w, w_zero))


@operator("QLinearConv")
def qlinear_conv(node: Node, *inputs: Array) -> Array:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = map(jnp.asarray, inputs)
    total = conv(node, _centered(x, x_zero), _centered(w, w_zero), *bias)
    scale = aligned(jnp.ravel(x_scale * w_scale / y_scale), 1, total.ndim)
    y = jnp.round(total.astype(scale.dtype) * scale) + y_zero.astype(scale.dtype).reshape(())
    limits = jnp.iinfo(y_zero.dtype)
    return jnp.clip(y, limits.min, limits.max).astype(y_zero.dtype)


def _tap_by_tap(x: Array, w: Array, windows: list[Window], groups: int) -> Array:
    """Convolves by one matrix product per kernel element, since GPUs cannot convolve int32."""
    x = lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * 2 + [(a.before, a.after, 0) for a in windows])
    x, w = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])

    def product(tap: tuple[int, ...]) -> Array:
        spans = (
            slice(t * a.dilation, t * a.dilation + (a.steps - 1) * a.stride + 1, a.stride)
            for t, a in zip(tap, windows, strict=True)
        )
        return jnp.einsum("ngi...,goi->ngo...", x[..., *spans], w[..., *tap])

    return lax.collapse(reduce(jnp.add, map(product, np.ndindex(w.shape[3:]))), 1, 3)


def _kernel_shape(node: Node, w: Array) -> tuple[int, ...]:
    if node["kernel_shape"] and tuple(node["kernel_shape"]) != w.shape[2:]:
        raise node.invalid(f"kernel_shape is {node['kernel_shape']}, but the weights are {w.shape}")
    return w.shape[2:]


def _cropped(node: Node, windows: list[Window], extras: Sequence[int]) -> list[Window]:
    """Sets each window's padding so that a transposed convolution has the requested size."""
    if node["output_shape"]:
        sizes = node["output_shape"][-len(windows) :]
    elif node["auto_pad"] in ("SAME_UPPER", "SAME_LOWER"):
        sizes = [window.size * window.stride for window in windows]
    else:
        return windows
    return [
        window.padded_by(window.spread + extra - size, node["auto_pad"])
        for window, extra, size in zip(windows, extras, sizes, strict=True)
    ]


def _biased(node: Node, y: Array, bias: Array | None) -> Array:
    if bias is None:
        return y
    if bias.shape != y.shape[1:2]:
        raise node.invalid(f"the bias must have the shape {y.shape[1:2]}, not {bias.shape}")
    return y + aligned(bias, 1, y.ndim)


def _centered(x: Array, zero: Array | None) -> Array:
    x = jnp.asarray(x, jnp.int32)
    return x if zero is None else x - aligned(zero.ravel(), 0, x.ndim).astype(jnp.int32)
