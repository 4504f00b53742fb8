"""`BatchNormalization` and `LayerNormalization`."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.layers import options
from ipu_ops.layers.keras_layer import Common, KerasLayer, Scope
from ipu_ops.program.initializers import Initializer


class _Normalization(KerasLayer):
    _keras_names: ClassVar = {
        "scale": "gamma",
        "bias": "beta",
        "mean": "moving_mean",
        "var": "moving_variance",
    }

    def __init__(
        self,
        axis: int | Sequence[int],
        epsilon: float,
        center: bool,
        scale: bool,
        beta_initializer: str | Initializer,
        gamma_initializer: str | Initializer,
        common: Common,
    ) -> None:
        self._axis = tuple(map(operator.index, np.atleast_1d(axis).tolist()))
        self._options: dict[str, Any] = {
            "epsilon": float(epsilon),
            "use_bias": center,
            "use_scale": scale,
            "bias_init": options.initializer("beta_initializer", beta_initializer),
            "scale_init": options.initializer("gamma_initializer", gamma_initializer),
            "use_fast_variance": False,  # E[x²] - E[x]² is noise when the mean is large.
        }
        super().__init__(**common)

    def _axes(self, x: jax.Array) -> Any:
        fits = all(-x.ndim <= axis < x.ndim for axis in self._axis)
        self._check_input(x, fits, f"that has `axis` {list(self._axis)}")
        return tuple(sorted({axis % x.ndim for axis in self._axis}))

    def _options_for(self, x: jax.Array) -> dict[str, Any]:
        return self._options | {"dtype": x.dtype, "param_dtype": self._weight_dtype}


class BatchNormalization(_Normalization):
    """Normalizes each feature along `axis`, then multiplies by `gamma` and adds `beta`.

    With `training=True` it uses the mean and the biased variance of this replica's batch, and moves
    `moving_mean` and `moving_variance` towards them by `1 - momentum`. Otherwise, or if the layer
    is not `trainable`, it uses the moving values. They are always float32.
    """

    _default_name = "batch_normalization"

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: str | Initializer = "zeros",
        gamma_initializer: str | Initializer = "ones",
        moving_mean_initializer: str | Initializer = "zeros",
        moving_variance_initializer: str | Initializer = "ones",
        **common: Unpack[Common],
    ) -> None:
        self._momentum = options.fraction("momentum", momentum)
        self._statistics = {
            "mean": options.initializer("moving_mean_initializer", moving_mean_initializer),
            "var": options.initializer("moving_variance_initializer", moving_variance_initializer),
        }
        super().__init__(axis, epsilon, center, scale, beta_initializer, gamma_initializer, common)

    def __call__(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(inputs, training=bool(training and self._trainable))

    def _forward(self, scope: Scope, x: jax.Array, training: bool = False) -> jax.Array:
        x = self._cast(x)
        norm = nn.BatchNorm(not training, self._axes(x), self._momentum, **self._options_for(x))
        y = scope.inline(norm)(x)
        if scope.is_initializing():  # Flax has no initializers for the statistics.
            for name, initializer in self._statistics.items():
                shape = scope.variables["batch_stats"][name].shape
                value = initializer(scope.make_rng(), shape, jnp.float32)
                scope.put_variable("batch_stats", name, value)
        return y


class LayerNormalization(_Normalization):
    """Normalizes each example over `axis`, then multiplies by `gamma` and adds `beta`.

    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     LayerNormalization(epsilon=0)([[0, 4], [7, 5]]).round(3).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """

    _default_name = "layer_normalization"

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: str | Initializer = "zeros",
        gamma_initializer: str | Initializer = "ones",
        **common: Unpack[Common],
    ) -> None:
        super().__init__(axis, epsilon, center, scale, beta_initializer, gamma_initializer, common)

    def _forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        x, axes = self._cast(x), self._axes(x)
        norm = nn.LayerNorm(reduction_axes=axes, feature_axes=axes, **self._options_for(x))
        return scope.inline(norm)(x)
