"""Keras optimizers whose state can have another dtype than the weights.

They compute each update in float32 or wider, whatever `optimizer_compute_precisions` says.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from ipu_estimator.tensorflow.ipu.layers.basic import serializable
from ipu_estimator.tensorflow.ipu.slices import dense
from ipu_estimator.tensorflow.private.optimizers import OptimizerWithSlots

_HINTS = (
    "optimizer_compute_precisions",
    "outline_apply_gradients",
    "outline_apply_gradients_kwargs",
)


class _IpuOptimizer(OptimizerWithSlots):
    """Applies `step` to each weight. Each of `settings` becomes an attribute."""

    def __init__(
        self,
        learning_rate: Any,
        slots: Mapping[str, Any],
        name: str,
        keywords: dict[str, Any],
        **settings: Any,
    ) -> None:
        keywords = {key: value for key, value in keywords.items() if key not in _HINTS}
        super().__init__(learning_rate, slots, name, **keywords)
        self._settings = tuple(settings)
        for key, value in settings.items():
            setattr(self, key, value)

    def step(
        self, name: str, weight: tf.Tensor, gradient: tf.Tensor, *slots: tf.Tensor
    ) -> Sequence[tf.Tensor]:
        """Returns the next values of the weight called `name` and of its slots."""
        raise NotImplementedError

    def update_step(self, gradient: Any, variable: tf.Variable) -> None:
        dtype = tf.float64 if variable.dtype == tf.float64 else tf.float32
        slots = self.slots_of(variable)
        values = (tf.cast(dense(x), dtype) for x in (variable, gradient, *slots))
        for old, new in zip([variable, *slots], self.step(variable.name, *values), strict=True):
            old.assign(tf.cast(new, old.dtype))

    def get_config(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._settings}
        names = {name: x.name for name, x in values.items() if isinstance(x, tf.DType)}
        return super().get_config() | values | names

    def _rate(self, like: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.learning_rate, like.dtype)

    def _moments(self, gradient: tf.Tensor, m: tf.Tensor, v: tf.Tensor) -> tuple[Any, Any]:
        square = tf.square(gradient)
        return m + (gradient - m) * (1 - self.beta_1), v + (square - v) * (1 - self.beta_2)

    def _bias(self, beta: float, like: tf.Tensor) -> tf.Tensor:
        """The factor by which a moment that starts at zero is too small."""
        count = tf.cast(self.iterations + 1, like.dtype)
        return 1 - tf.cast(beta, like.dtype) ** count if self.debiasing else tf.ones_like(count)


@serializable
class SGDIpuOptimizer(_IpuOptimizer):
    """Gradient descent with momentum, as in Keras."""

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        name: str = "SGD",
        momentum_accum_dtype: Any = None,
        **keywords: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            {"momentum": momentum_accum_dtype} if momentum else {},
            name,
            keywords,
            momentum=momentum,
            nesterov=nesterov,
            momentum_accum_dtype=momentum_accum_dtype,
        )

    def step(self, name: str, weight: Any, gradient: Any, *slots: Any) -> Sequence[tf.Tensor]:
        change = -self._rate(weight) * gradient
        if not slots:
            return [weight + change]
        velocity = self.momentum * slots[0] + change
        return weight + (self.momentum * velocity + change if self.nesterov else velocity), velocity


@serializable
class AdamIpuOptimizer(_IpuOptimizer):
    """Adam, as in Keras. `debiasing=False` leaves out the correction of the first steps."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "Adam",
        m_dtype: Any = None,
        v_dtype: Any = None,
        vhat_dtype: Any = None,
        debiasing: bool = True,
        **keywords: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            {"m": m_dtype, "v": v_dtype} | ({"vhat": vhat_dtype} if amsgrad else {}),
            name,
            keywords,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            m_dtype=m_dtype,
            v_dtype=v_dtype,
            vhat_dtype=vhat_dtype,
            debiasing=debiasing,
        )

    def step(self, name: str, weight: Any, gradient: Any, *slots: Any) -> Sequence[tf.Tensor]:
        m, v = self._moments(gradient, *slots[:2])
        squares = [v, tf.maximum(slots[2], v)] if self.amsgrad else [v]
        rate = self._rate(m) * tf.sqrt(self._bias(self.beta_2, v)) / self._bias(self.beta_1, m)
        return weight - rate * m / (tf.sqrt(squares[-1]) + self.epsilon), m, *squares


@serializable
class LAMBIpuOptimizer(_IpuOptimizer):
    """LAMB (You et al., 2019): Adam with weight decay, with each step scaled to its weight's norm.

    Args:
        exclude_from_weight_decay: Regular expressions for the names of weights that do not decay.
        exclude_from_layer_adaptation: The same for weights whose steps are not scaled. By default
            it is `exclude_from_weight_decay`.
        weight_norm_clip: The largest norm of a weight that scales a step.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay_rate: float = 0.0,
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_layer_adaptation: Sequence[str] | None = None,
        name: str = "LAMB",
        debiasing: bool = True,
        m_dtype: Any = None,
        v_dtype: Any = None,
        weight_norm_clip: float | None = None,
        **keywords: Any,
    ) -> None:
        if exclude_from_layer_adaptation is None:
            exclude_from_layer_adaptation = exclude_from_weight_decay
        super().__init__(
            learning_rate,
            {"m": m_dtype, "v": v_dtype},
            name,
            keywords,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            weight_decay_rate=weight_decay_rate,
            exclude_from_layer_adaptation=tuple(exclude_from_layer_adaptation or ()),
            debiasing=debiasing,
            m_dtype=m_dtype,
            v_dtype=v_dtype,
            weight_norm_clip=weight_norm_clip,
        )
        self._undecayed = tuple(exclude_from_weight_decay or ())  # Keras has a method of that name.

    def step(self, name: str, weight: Any, gradient: Any, *slots: Any) -> Sequence[tf.Tensor]:
        m, v = self._moments(gradient, *slots)
        spread = tf.sqrt(v / self._bias(self.beta_2, v)) + self.epsilon
        change = m / self._bias(self.beta_1, m) / spread
        if not _matches(name, self._undecayed):
            change += self.weight_decay_rate * weight
        if not _matches(name, self.exclude_from_layer_adaptation):
            size, length = tf.norm(weight), tf.norm(change)
            size = tf.minimum(size, self.weight_norm_clip or float("inf"))
            change *= tf.where((size > 0) & (length > 0), size / length, tf.ones_like(size))
        return weight - self._rate(weight) * change, m, v

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"exclude_from_weight_decay": list(self._undecayed)}


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(re.search(pattern, name.removesuffix(":0")) for pattern in patterns)
