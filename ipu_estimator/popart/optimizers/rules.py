"""The update formulas of PopART's optimizers, as pure functions of one weight.

`w` is the weight, `g` its gradient and `h` its hyperparameters. A slot is one tensor of its state.
A hyperparameter is a Python number if it is constant, and otherwise a scalar on the device. A term
with a constant factor of zero is left out while tracing, along with any slot that only it needs.
"""

import dataclasses
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ipu_estimator.popart.names import ACCL, ACCL1, ACCL2, ACCL3, STEP
from ipu_estimator.popart.optimizers.values import (
    AdamMode,
    AdaptiveMode,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)

Hyper: TypeAlias = SimpleNamespace
"""One weight's hyperparameters, under names such as `learningRate`."""

State: TypeAlias = dict[str, jax.Array]
"""One weight's optimizer state, by slot name: the prefix of the tensor id, such as `Accl1___`."""


class SlotSpec(NamedTuple):
    """Describes one state tensor of a weight. A dtype or shape of `None` means the weight's."""

    dtype: np.dtype | None
    fill: float = 0
    shape: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class SGDRule:
    accumulatorAndMomentum: SGDAccumulatorAndMomentum
    accum_type: np.dtype | None
    accl1_type: np.dtype | None

    def slots(self, h: Hyper) -> dict[str, SlotSpec]:
        if _is_zero(h.momentum):
            return {}
        is_combined = self.accumulatorAndMomentum is SGDAccumulatorAndMomentum.Combined
        return {ACCL if is_combined else ACCL1: SlotSpec(self.accl1_type)}

    @property
    def algorithm(self) -> str:
        """A name shared by the rules that can load each other's saved state."""
        return "SGD"

    def scales(self, h: Hyper) -> dict[str, float]:
        """Returns the factor by which each state tensor is multiplied when it is stored."""
        return dict.fromkeys(self.slots(h), float(h.velocityScaling))

    def update(self, h: Hyper, w: jax.Array, g: jax.Array, state: State) -> tuple[jax.Array, State]:
        if state:
            v = self.velocity(h, w, g, state)
            step = v / h.velocityScaling
        else:
            step = (1 - h.dampening) * _plus(g, h.weightDecay, w)
        if not _is_zero(h.nesterov):
            ahead = _plus(_plus(g, h.weightDecay, w), h.momentum, step)
            step = jnp.where(h.nesterov != 0, ahead, step)
        w = w - h.learningRate * step
        if ACCL in state:
            return w, {ACCL: _plus(h.momentum * v, self.stored_decay(h), w)}
        return w, {ACCL1: v} if state else {}

    def velocity(self, h: Hyper, w: jax.Array, g: jax.Array, state: State) -> jax.Array:
        gain = h.velocityScaling * (1 - h.dampening)
        if ACCL in state:
            return state[ACCL] + gain * g
        return h.momentum * state[ACCL1] + gain * _plus(g, h.weightDecay, w)

    def stored_decay(self, h: Hyper) -> Any:
        """Returns the multiple of the weight that a `Combined` velocity holds as weight decay."""
        if _is_zero(h.weightDecay):
            return 0.0
        return h.velocityScaling * (1 - h.dampening) * h.weightDecay


@dataclasses.dataclass(frozen=True)
class AdamRule:
    mode: AdamMode
    weight_decay_mode: WeightDecayMode
    scaled_optimizer_state: bool
    accum_type: np.dtype | None
    accl1_type: np.dtype | None
    accl2_type: np.dtype | None

    def slots(self, h: Hyper) -> dict[str, SlotSpec]:
        step = SlotSpec(np.dtype(np.float32), shape=())
        return {ACCL1: SlotSpec(self.accl1_type), ACCL2: SlotSpec(self.accl2_type), STEP: step}

    @property
    def algorithm(self) -> str:
        return "AdaMax" if self.mode is AdamMode.AdaMax else "Adam"

    def scales(self, h: Hyper) -> dict[str, float]:
        if not self.scaled_optimizer_state:
            return {}
        scale = float(h.lossScaling)
        return {ACCL1: scale, ACCL2: scale if self.mode is AdamMode.AdaMax else scale**2}

    def update(self, h: Hyper, w: jax.Array, g: jax.Array, state: State) -> tuple[jax.Array, State]:
        g, decay = _regularized(self.weight_decay_mode, h, w, g)
        eps = h.eps
        if self.scaled_optimizer_state:
            g, eps = g * h.lossScaling, eps * h.lossScaling
        t, m = state[STEP] + 1, _average(state[ACCL1], g, h.beta1)
        if self.mode is AdamMode.AdaMax:
            v = size = jnp.maximum(h.beta2 * state[ACCL2], jnp.abs(g))
        else:
            v = _average(state[ACCL2], g * g, h.beta2)
            size = jnp.sqrt(self._unbiased(v, h.beta2, t))
        step = _plus(self._unbiased(m, h.beta1, t) / (size + eps), decay, w)
        rate = h.learningRate
        if self.mode in (AdamMode.Lamb, AdamMode.LambNoBias):
            rate = rate * _trust_ratio(w, step, h.maxWeightNorm)
        return w - rate * step, {ACCL1: m, ACCL2: v, STEP: t}

    def _unbiased(self, moment: jax.Array, beta: Any, t: jax.Array) -> jax.Array:
        if self.mode in (AdamMode.AdamNoBias, AdamMode.LambNoBias) or _is_zero(beta):
            return moment
        # This is 1 - beta**t, without its rounding in float32.
        return moment / -jnp.expm1(t * jnp.log1p(jnp.asarray(beta - 1, t.dtype)))


@dataclasses.dataclass(frozen=True)
class AdaptiveRule:
    mode: AdaptiveMode
    weight_decay_mode: WeightDecayMode
    rmsprop_tf_variant: bool
    accum_type: np.dtype | None
    accl1_type: np.dtype | None
    accl2_type: np.dtype | None
    accl3_type: np.dtype | None

    def slots(self, h: Hyper) -> dict[str, SlotSpec]:
        slots = {ACCL1: SlotSpec(self.accl1_type, fill=float(self.rmsprop_tf_variant))}
        if self.mode in (AdaptiveMode.CenteredRMSProp, AdaptiveMode.AdaDelta):
            slots[ACCL2] = SlotSpec(self.accl2_type)
        if not _is_zero(h.momentum):
            slots[ACCL3] = SlotSpec(self.accl3_type)
        return slots

    @property
    def algorithm(self) -> str:
        return self.mode.name + " of TensorFlow" * self.rmsprop_tf_variant

    def scales(self, h: Hyper) -> dict[str, float]:
        return {}

    def update(self, h: Hyper, w: jax.Array, g: jax.Array, state: State) -> tuple[jax.Array, State]:
        g, decay = _regularized(self.weight_decay_mode, h, w, g)
        step, new = self._normalized(h, g, state)
        rate = h.learningRate
        if ACCL3 in state:
            if self.rmsprop_tf_variant:
                step, rate = rate * step, 1.0
            step = new[ACCL3] = h.momentum * state[ACCL3] + step
        return w - rate * _plus(step, decay, w), new

    def _normalized(self, h: Hyper, g: jax.Array, state: State) -> tuple[jax.Array, State]:
        if self.mode is AdaptiveMode.AdaGrad:
            square = state[ACCL1] + g * g
        else:
            square = _average(state[ACCL1], g * g, h.alpha)
        new = {ACCL1: square}
        if self.mode is AdaptiveMode.AdaDelta:
            step = g * jnp.sqrt(state[ACCL2] + h.eps) / jnp.sqrt(square + h.eps)
            return step, new | {ACCL2: _average(state[ACCL2], step * step, h.alpha)}
        if self.mode is AdaptiveMode.CenteredRMSProp:
            mean = new[ACCL2] = _average(state[ACCL2], g, h.alpha)
            square = jnp.maximum(square - mean * mean, 0)  # Rounding can take it below zero.
        size = jnp.sqrt(square + h.eps) if self.rmsprop_tf_variant else jnp.sqrt(square) + h.eps
        return g / size, new


Rule: TypeAlias = SGDRule | AdamRule | AdaptiveRule


def _is_zero(value: Any) -> bool:
    return isinstance(value, float) and value == 0


def _plus(x: jax.Array, factor: Any, y: jax.Array) -> jax.Array:
    """Returns `x + factor * y`, skipping a constant zero factor, which XLA would not remove."""
    return x if _is_zero(factor) else x + factor * y


def _average(old: jax.Array, sample: jax.Array, decay: Any) -> jax.Array:
    return decay * old + (1 - decay) * sample


def _regularized(
    mode: WeightDecayMode, h: Hyper, w: jax.Array, g: jax.Array
) -> tuple[jax.Array, Any]:
    if mode is WeightDecayMode.L2Regularization:
        return _plus(g, h.weightDecay, w), 0.0
    return g, h.weightDecay


def _trust_ratio(w: jax.Array, step: jax.Array, max_weight_norm: Any) -> jax.Array:
    size = jnp.minimum(jnp.linalg.vector_norm(w), max_weight_norm)
    length = jnp.linalg.vector_norm(step)
    is_defined = (size > 0) & (length > 0)
    return jnp.where(is_defined, size, 1) / jnp.where(is_defined, length, 1)
