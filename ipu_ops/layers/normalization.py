"""`BatchNormalization` and `LayerNormalization`."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.arrays import as_float
from ipu_ops.layers import options
from ipu_ops.layers.batch_statistics import group_size, moving_average, pooled_moments
from ipu_ops.layers.constraints import Constraint
from ipu_ops.layers.keras_layer import KerasLayer, LayerOptions, LayerScope
from ipu_ops.state.extra_losses import Regularizer
from ipu_ops.state.initializers import Initializer


class _Normalization(KerasLayer):
    _keras_names: ClassVar = {
        "scale": "gamma",
        "bias": "beta",
        "mean": "moving_mean",
        "var": "moving_variance",
    }

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: str | Initializer = "zeros",
        gamma_initializer: str | Initializer = "ones",
        beta_regularizer: str | Regularizer | None = None,
        gamma_regularizer: str | Regularizer | None = None,
        beta_constraint: str | Constraint | None = None,
        gamma_constraint: str | Constraint | None = None,
        **common: Unpack[LayerOptions],
    ) -> None:
        self._axis = tuple(map(operator.index, np.atleast_1d(axis).tolist()))
        self._options: dict[str, Any] = {
            "epsilon": float(epsilon),
            "use_bias": center,
            "use_scale": scale,
            "bias_init": options.initializer("beta_initializer", beta_initializer),
            "scale_init": options.initializer("gamma_initializer", gamma_initializer),
        }
        super().__init__(**common)
        self._restrict("beta", beta_regularizer, beta_constraint)
        self._restrict("gamma", gamma_regularizer, gamma_constraint)

    def _axes(self, x: jax.Array) -> Any:
        fits = all(-x.ndim <= axis < x.ndim for axis in self._axis)
        self._check_input(x, fits, f"that has `axis` {list(self._axis)}")
        return tuple(sorted({axis % x.ndim for axis in self._axis}))


class BatchNormalization(_Normalization):
    """Normalizes each feature along `axis`, then multiplies by `gamma` and adds `beta`.

    With `training=True` the layer uses the mean and the biased variance of this replica's batch, or
    of its replica group's if the configuration sets `distributed_batch_norm_replica_group_size`.
    Those statistics, averaged over all replicas, update `moving_mean` and `moving_variance` with a
    weight of `1 - momentum`. Without `training`, or if not `trainable`, it uses the moving ones.

    As in Keras 2.15, `moving_variance` follows the unbiased variance if the input is a batch of
    images or volumes, with its channels first or last.
    """

    _default_name = "batch_normalization"
    momentum: float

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
        beta_regularizer: str | Regularizer | None = None,
        gamma_regularizer: str | Regularizer | None = None,
        beta_constraint: str | Constraint | None = None,
        gamma_constraint: str | Constraint | None = None,
        **common: Unpack[LayerOptions],
    ) -> None:
        self.momentum = options.fraction("momentum", momentum)
        self._statistics = {
            "mean": options.initializer("moving_mean_initializer", moving_mean_initializer),
            "var": options.initializer("moving_variance_initializer", moving_variance_initializer),
        }
        super().__init__(
            axis,
            epsilon,
            center,
            scale,
            beta_initializer,
            gamma_initializer,
            beta_regularizer,
            gamma_regularizer,
            beta_constraint,
            gamma_constraint,
            **common,
        )

    def __call__(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(inputs, training=bool(training and self._trains("moving_mean")))

    def _forward(self, scope: LayerScope, x: jax.Array, training: bool = False) -> jax.Array:
        x, axes = self._cast(x), self._axes(x)
        shape = tuple(x.shape[axis] for axis in axes)
        others = tuple(axis for axis in range(x.ndim) if axis not in axes)
        gamma, beta = (self._parameter(scope, name, shape) for name in ("scale", "bias"))
        dtype = jnp.promote_types(self._weight_dtype, jnp.float32)
        moving = [
            scope.variable("batch_stats", name, lambda f=f: f(scope.make_rng(), shape, dtype))
            for name, f in self._statistics.items()
        ]
        mean, variance = (statistic.value for statistic in moving)
        if training and 0 not in x.shape and not scope.is_initializing():  # No data, no statistics.
            mean, variance, count = pooled_moments(x, axes, group_size())
            correction = count / jnp.maximum(count - 1, 1) if _is_fused(x, axes) else 1
            momentum = options.fraction("momentum", self.momentum)
            for statistic, sample in zip(moving, (mean, variance * correction), strict=True):
                statistic.value = moving_average(statistic.value, sample, momentum)
        factor = jax.lax.rsqrt(variance + self._options["epsilon"]) * gamma
        mean, factor, beta = (jnp.expand_dims(part, others) for part in (mean, factor, beta))
        return ((as_float(x) - mean) * factor + beta).astype(x.dtype)

    def _parameter(self, scope: LayerScope, name: str, shape: tuple[int, ...]) -> jax.Array:
        if not self._options[f"use_{name}"]:
            return jnp.full(shape, name == "scale", self._weight_dtype)
        return scope.param(name, self._options[f"{name}_init"], shape, self._weight_dtype)


def _is_fused(x: jax.Array, axes: tuple[int, ...]) -> bool:
    """Returns whether Keras would use fused batch norm, whose moving variance is unbiased."""
    return x.ndim in (4, 5) and axes in ((1,), (x.ndim - 1,)) and x.dtype != np.float64


class LayerNormalization(_Normalization):
    """Normalizes each example over `axis`, then multiplies by `gamma` and adds `beta`.

    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     LayerNormalization(epsilon=0)([[0, 4], [7, 5]]).round(3).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """

    _default_name = "layer_normalization"

    def _forward(self, scope: LayerScope, x: jax.Array) -> jax.Array:
        x, axes = self._cast(x), self._axes(x)
        norm = nn.LayerNorm(
            reduction_axes=axes,
            feature_axes=axes,
            dtype=x.dtype,
            param_dtype=self._weight_dtype,
            use_fast_variance=False,  # E[x²] - E[x]² is noise when the mean is large.
            **self._options,
        )
        return scope.inline(norm)(x)
