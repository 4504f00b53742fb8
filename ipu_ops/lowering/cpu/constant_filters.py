"""Convolutions whose filter is known while tracing, so that the host can prepare it once."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.lowering.cpu import winograd
from ipu_ops.lowering.cpu.branches import shortcut_if


def convolve(
    x: jax.Array,
    w: np.ndarray,
    window_strides: Sequence[int],
    padding: winograd.Padding,
    *,
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    may_tile: bool = True,
) -> jax.Array:
    """Convolves `x[batch, feature, *space]` with a constant `w[output, feature, *space]`.

    The convolution runs channels-last, and XLA cancels the transposes between consecutive layers.
    If `may_tile`, it uses Winograd's method where that is faster than XLA's convolution.
    """
    x, kernel = jnp.moveaxis(x, 1, -1), np.moveaxis(w, (0, 1), (-1, -2)).copy()
    last = x.ndim - 1
    activations, filters = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))

    def direct(x: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(
            x,
            jnp.asarray(kernel),
            window_strides,
            padding,
            rhs_dilation=rhs_dilation,
            dimension_numbers=lax.ConvDimensionNumbers(activations, filters, activations),
            feature_group_count=feature_group_count,
        )

    is_plain = {*window_strides, *rhs_dilation, feature_group_count} == {1}
    if not (may_tile and is_plain and (tile := winograd.tile_size(x, kernel, padding))):
        return jnp.moveaxis(direct(x), -1, 1)

    @jax.custom_jvp
    def tiled(x: jax.Array) -> jax.Array:
        how = x, kernel, padding, tile
        return shortcut_if(
            winograd.is_accurate(*how), lambda: winograd.convolve(*how), lambda: direct(x)
        )

    tiled.defjvps(lambda tangent, *_: direct(tangent))  # The tiled form has a slow gradient.
    return jnp.moveaxis(tiled(x), -1, 1)
