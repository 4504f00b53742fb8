"""Fourier transforms. The last axis of a signal holds its real and optional imaginary parts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import fft
from numpy.lib.array_utils import normalize_axis_index
from onnx import helper

from ipu_ops.onnx.node import Node
from ipu_ops.onnx.registry import operator


@operator("DFT", static=[1, 2])
def dft(node: Node, x: Any, length: Any = None, axis: Any = None) -> jax.Array:
    default = -2 if node["axis"] is None else node["axis"]
    axis = normalize_axis_index(default if axis is None else axis.item(), x.ndim)
    forward, inverse = (fft.rfft, fft.irfft) if node["onesided"] else (fft.fft, fft.ifft)
    transform = inverse if node["inverse"] else forward
    y = transform(_from_parts(node, x), None if length is None else length.item(), axis)
    return _to_parts(y).astype(x.dtype)


@operator("STFT", static=[1, 3])
def stft(node: Node, x: Any, step: np.ndarray, window: Any = None, length: Any = None) -> jax.Array:
    total = x.shape[1]
    size = length.item() if length is not None else total if window is None else len(window)
    if step.item() < 1 or not 0 < size <= total:
        raise node.invalid(f"{total} samples have no frames of {size} at a step of {step.item()}")
    starts = np.arange(0, total - size + 1, step.item())
    frames = _from_parts(node, x)[:, starts[:, None] + np.arange(size)]
    if window is not None:
        frames = frames * window.reshape(1, 1, size)
    return _to_parts((fft.rfft if node["onesided"] else fft.fft)(frames)).astype(x.dtype)


@operator("MelWeightMatrix", static=range(5))
def mel_weight_matrix(node: Node, *inputs: np.ndarray) -> np.ndarray:
    bands, length, rate, *hertz = (x.item() for x in inputs)
    # The corners are evenly spaced in mels, which is geometrically in 700 + hertz. ONNX stops one
    # step short of the upper edge, and moves each corner down to a bin.
    corners = np.geomspace(700 + hertz[0], 700 + hertz[1], bands + 2, endpoint=False) - 700
    corners = (length + 1) * corners // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    offsets = np.arange(length // 2 + 1)[:, None] - peak
    widths = np.where(offsets < 0, peak - left, right - peak).clip(1)
    dtype = helper.tensor_dtype_to_np_dtype(node["output_datatype"])
    return (1 - abs(offsets) / widths).clip(0).astype(dtype)


def _from_parts(node: Node, x: Any) -> jax.Array:
    if x.shape[-1] not in (1, 2):
        raise node.invalid(f"the last axis must have 1 or 2 parts of a number, not {x.shape[-1]}")
    x = jnp.asarray(x, float)  # The widest that is enabled, since terms that cancel leave noise.
    return x[..., 0] if x.shape[-1] == 1 else jax.lax.complex(x[..., 0], x[..., 1])


def _to_parts(y: jax.Array) -> jax.Array:
    return jnp.stack([y.real, y.imag], -1) if jnp.iscomplexobj(y) else y[..., None]
