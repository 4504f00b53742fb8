"""Convolution and pooling over batches of images."""

from collections.abc import Sequence
from typing import Any, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipu_ops.layers import options
from ipu_ops.layers.constraints import Constraint
from ipu_ops.layers.keras_layer import KerasLayer, LayerOptions, LayerScope
from ipu_ops.layers.options import Activation, Pair
from ipu_ops.state.extra_losses import Regularizer
from ipu_ops.state.initializers import Initializer


class _Sliding(KerasLayer):
    """The base of convolution and pooling layers, whose `_slide` gets channels-last images."""

    def __init__(
        self, window: Sequence[int], padding: str, data_format: str | None, common: LayerOptions
    ) -> None:
        self._window = tuple(window)
        self._padding = options.padding(padding)
        self._channels_first = options.is_channels_first(data_format)
        super().__init__(**common)

    def _slide(self, scope: LayerScope, images: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _forward(self, scope: LayerScope, x: jax.Array) -> jax.Array:
        axes = "channels, height, width" if self._channels_first else "height, width, channels"
        self._check_input(x, x.ndim == 4, f"of shape [batch, {axes}]")
        images = jnp.moveaxis(x, 1, -1) if self._channels_first else x
        sides = zip(self._window, images.shape[1:3], strict=True)
        fits = self._padding == "SAME" or all(n <= size for n, size in sides)
        expected = f'of height and width at least {self._window}, unless `padding` is "same"'
        self._check_input(x, fits, expected)
        y = self._slide(scope, self._cast(images))
        return jnp.moveaxis(y, -1, 1) if self._channels_first else y


class Conv2D(_Sliding):
    """A 2D convolution, with a `kernel` of shape `[*kernel_size, channels // groups, filters]`.

    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     Conv2D(8, 3, strides=2, padding="same")(jnp.ones((1, 28, 28, 3))).shape
    (1, 14, 14, 8)
    """

    _default_name = "conv2d"

    def __init__(
        self,
        filters: int,
        kernel_size: Pair,
        strides: Pair = (1, 1),
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Pair = (1, 1),
        groups: int = 1,
        activation: str | Activation | None = None,
        use_bias: bool = True,
        kernel_initializer: str | Initializer = "glorot_uniform",
        bias_initializer: str | Initializer = "zeros",
        kernel_regularizer: str | Regularizer | None = None,
        bias_regularizer: str | Regularizer | None = None,
        *,
        kernel_constraint: str | Constraint | None = None,
        bias_constraint: str | Constraint | None = None,
        **common: Unpack[LayerOptions],
    ) -> None:
        kernel_size = options.pair("kernel_size", kernel_size)
        dilation_rate = options.pair("dilation_rate", dilation_rate)
        self._groups = options.size("groups", groups)
        self._activation = options.activation("activation", activation)
        self._options: dict[str, Any] = {
            "features": options.size("filters", filters),
            "kernel_size": kernel_size,
            "strides": options.pair("strides", strides),
            "kernel_dilation": dilation_rate,
            "feature_group_count": self._groups,
            "use_bias": use_bias,
            "kernel_init": options.initializer("kernel_initializer", kernel_initializer),
            "bias_init": options.initializer("bias_initializer", bias_initializer),
        }
        if filters % groups:
            raise ValueError(f"`filters` must be a multiple of `groups`, got {filters}, {groups}.")
        window = [(n - 1) * gap + 1 for n, gap in zip(kernel_size, dilation_rate, strict=True)]
        super().__init__(window, padding, data_format, common)
        self._restrict("kernel", kernel_regularizer, kernel_constraint)
        self._restrict("bias", bias_regularizer, bias_constraint)

    def _forward(self, scope: LayerScope, x: jax.Array) -> jax.Array:
        return self._activation(super()._forward(scope, x))

    def _slide(self, scope: LayerScope, images: jax.Array) -> jax.Array:
        if images.shape[-1] % self._groups:
            raise ValueError(
                f"Layer {self.name!r} expects a multiple of `groups` ({self._groups}) channels, "
                f"got {images.shape[-1]}."
            )
        types: dict[str, Any] = {"dtype": images.dtype, "param_dtype": self._weight_dtype}
        return scope.inline(nn.Conv(**self._options, **types, padding=self._padding))(images)


class _Pooling(_Sliding):
    def __init__(
        self,
        pool_size: Pair = (2, 2),
        strides: Pair | None = None,
        padding: str = "valid",
        data_format: str | None = None,
        **common: Unpack[LayerOptions],
    ) -> None:
        window = options.pair("pool_size", pool_size)
        self._strides = window if strides is None else options.pair("strides", strides)
        super().__init__(window, padding, data_format, common)


class MaxPooling2D(_Pooling):
    """Takes the maximum of each window of an image. `strides` defaults to `pool_size`."""

    _default_name = "max_pooling2d"

    def _slide(self, scope: LayerScope, images: jax.Array) -> jax.Array:
        return nn.max_pool(images, self._window, self._strides, self._padding)


class AveragePooling2D(_Pooling):
    """Averages each window of an image, ignoring padding. `strides` defaults to `pool_size`."""

    _default_name = "average_pooling2d"

    def _slide(self, scope: LayerScope, images: jax.Array) -> jax.Array:
        wide = images.astype(jnp.promote_types(images.dtype, "float32"))  # Float16 sums overflow.
        is_unpadded = self._padding == "VALID"  # Then every window has the same count.
        means = nn.avg_pool(wide, self._window, self._strides, self._padding, is_unpadded)
        return means.astype(images.dtype)
