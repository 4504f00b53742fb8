"""Carries out the update that a PopART optimizer describes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_estimator.popart import names
from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.tensor_info import type_name
from ipu_estimator.popart.narrowing import narrowed
from ipu_estimator.popart.optimizers.descriptions import Optimizer, OptimizerSpec, spec_of
from ipu_estimator.popart.optimizers.hyperparameters import Hyperparameters
from ipu_estimator.popart.optimizers.rules import AdamRule, AdaptiveRule, Rule, SGDRule, State
from ipu_ops import Variable, optimizers

_RULES: dict[str, type[Rule]] = {"SGD": SGDRule, "Adam": AdamRule, "Adaptive": AdaptiveRule}
_KEY_NAME = "stochasticRoundingKey___"


class Updater(optimizers.Optimizer):
    """The `ipu_ops` optimizer that implements a PopART optimizer.

    Create it on the host, in the `VariableStore` that holds the weights.

    `compute_gradients` multiplies the loss by `lossScaling`. The gradients stay scaled while they
    are summed over micro-batches and replicas, and `apply_gradients` divides them again.

    >>> from ipu_estimator.popart import SGD
    >>> w = Variable(1.0, name="weight")
    >>> updater = Updater(SGD({"lossScaling": (8, True)}), {w.name: w}, divisor=2)
    >>> _ = updater.apply_gradients([(80.0, w)])
    >>> float(w)
    0.5

    Args:
        weights: The variables to train, each named by its tensor id.
        divisor: What to divide the gradients by, besides the loss scaling.
        stochastic: Whether half-precision results are rounded at random and not to nearest, so that
            small updates add up. Replicas share the random stream, so their weights stay equal.

    Attributes:
        kind: "SGD", "Adam" or "Adaptive".
        algorithm: A name shared by the optimizers that can load each other's saved state.
        loss_scale: `lossScaling`, as a number if it is constant and otherwise as a variable.
        state: The variables that are saved with the weights, by tensor id.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        weights: Mapping[str, Variable],
        *,
        divisor: int,
        stochastic: bool = False,
    ) -> None:
        self._key = Variable(np.zeros(2, np.uint32), False, _KEY_NAME) if stochastic else None
        wide = _compute_dtype(*(w.dtype for w in weights.values()))
        self._hyper = Hyperparameters(spec := spec_of(optimizer), wide)
        super().__init__(name=spec.kind)
        self.kind, self.loss_scale = spec.kind, self._hyper.loss_scale
        self._rule = _RULES[spec.kind](**spec.settings)
        self.algorithm, self.state = self._rule.algorithm, self._state
        self._weights, self._divisor = dict(weights), divisor
        self._loss_dtypes: set[np.dtype] = set()
        self._check_weights("insertSpecific", spec.specific)
        self._groups = self._clip_groups()
        self._slot_specs = {id: self._rule.slots(self._hyper.on_host(id)) for id in weights}
        for id, weight in weights.items():
            for prefix, (dtype, fill, shape) in self._slot_specs[id].items():
                self._slot(weight, prefix, fill=fill, dtype=dtype or weight.dtype, shape=shape)
        for id, value in self._decayed_state(self._weights).items():
            self.state[id].assign(value)

    def seed(self, seed: int) -> None:
        """Reseeds the random numbers of stochastic rounding. Does nothing without `stochastic`."""
        if self._key is not None:
            self._key.assign(np.array(divmod(seed % 2**64, 2**32), np.uint32))

    def check_loss_dtype(self, dtype: np.dtype) -> None:
        """Raises if `lossScaling` overflows `dtype`, and remembers `dtype` for later checks."""
        self._loss_dtypes.add(dtype)
        self._check_loss_scaling()

    def accumulator_dtype(self, variable: Variable) -> np.dtype:
        """Returns the dtype in which to accumulate a weight's gradients."""
        return self._rule.accum_type or _compute_dtype(variable.dtype)

    def check(self, replacement: Optimizer) -> None:
        """Raises unless `replacement` changes only hyperparameters that are not constant."""
        self._hyper.check(new := spec_of(replacement))
        self._check_loss_scaling(new)

    def load(
        self, replacement: Optimizer, copies: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """Switches to the hyperparameters of `replacement`, on the host and without recompiling.

        State that is stored multiplied by a velocity or loss scaling is rescaled if that factor
        changes. `copies` holds the host's state arrays by id. Those affected are returned rescaled.
        """
        self.check(replacement)
        old, new = self.scales(), self.scales(spec_of(replacement))
        factors = {id: new[id] / old[id] for id in old if new[id] != old[id]}
        state = {id: self.rescaled(id, self.state[id], factor) for id, factor in factors.items()}
        given = (copies or {}).items()
        rescaled = {id: self.rescaled(id, x, factors[id]) for id, x in given if id in factors}
        self._hyper.load(spec_of(replacement))
        for id, value in state.items():
            self.state[id].assign(value)
        return rescaled

    def scales(self, replacement: OptimizerSpec | None = None) -> dict[str, float]:
        """Returns the velocity or loss scaling that each state tensor is stored multiplied by.

        If the optimizer `replacement` is given, the factors come from its hyperparameters.
        """
        return {
            prefix + id: scale
            for id in self._slot_specs
            for prefix, scale in self._rule.scales(self._hyper.on_host(id, replacement)).items()
        }

    def unrecorded_scales(self) -> dict[str, float]:
        """Returns the `scales` to assume for saved state whose metadata does not list them.

        This applies to files that this library wrote, in which Adam's state is scaled only if
        `lossScaling` is constant.
        """
        is_constant = isinstance(self._hyper.on_host(None).lossScaling, float)
        return self.scales() if is_constant or isinstance(self._rule, SGDRule) else {}

    def rescaled(self, id: str, value: Any, factor: float) -> np.ndarray:
        """Returns `value * factor` in the dtype of the state tensor `id`. Raises on overflow."""
        value = np.asarray(value)
        return narrowed(
            value if factor == 1 else value.astype(np.float64) * factor,
            self.state[id].dtype,
            f"The optimizer's state {id!r}",
            "Use a smaller scaling, or a wider type for that state.",
        )

    def converted_velocity(self, id: str, velocity: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Converts a saved SGD velocity to this updater's form, `Combined` or `Separate`."""
        assert isinstance(self._rule, SGDRule)
        h, velocity = self._hyper.on_host(id), velocity.astype(np.float64)
        decay = self._rule.stored_decay(h) * weight.astype(np.float64)
        if names.ACCL in self._slot_specs[id]:
            return h.momentum * velocity + decay
        return (velocity - decay) / h.momentum if h.momentum else np.zeros_like(velocity)

    def initial_state(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the value of each state tensor before the first update of `weights`."""
        return {
            prefix + id: np.full((x := self.state[prefix + id]).shape, slot.fill, x.dtype)
            for id, slots in self._slot_specs.items()
            for prefix, slot in slots.items()
        } | self._decayed_state(weights)

    def tensors(self) -> dict[str, Callable[[], jax.Array]]:
        """Maps each hyperparameter's tensor id to a function that reads it in device code."""
        dtypes = {w.dtype for w in self._weights.values()} | {np.dtype(np.float32)}
        types = {type_name(dtype): dtype for dtype in dtypes}
        specific = self._hyper.spec.specific
        owners: list[tuple[str, str | None, np.dtype]] = [
            *((names.DEFAULT + name, None, dtype) for name, dtype in types.items()),
            *((names.SPECIFIC + id, id, self._weights[id].dtype) for id in specific),
        ]
        tensors = {
            name + suffix: (name, id, dtype)
            for suffix, id, dtype in owners
            for name in self._with_derived(self._hyper.on_host(id)).keys() - {"lossScaling"}
        }
        tensors |= {names.LOSS_SCALING + t: ("lossScaling", None, types[t]) for t in types}
        return {id: functools.partial(self._tensor, *how) for id, how in sorted(tensors.items())}

    def velocity(self, weight_id: str, running_sum: jax.Array) -> jax.Array | None:
        """Returns the velocity that SGD would use if `running_sum` were the weight's gradient.

        Call it in device code, before the update. Without momentum the result is `running_sum`.
        For optimizers other than SGD it is `None`.
        """
        if not isinstance(self._rule, SGDRule):
            return None
        if not self._slot_specs[weight_id]:
            return running_sum
        h, w, state = self._read(weight_id)
        (prefix,) = state
        velocity = self._rule.velocity(h, w, self._unscaled(weight_id, running_sum), state)
        return velocity.astype(self.state[prefix + weight_id].dtype)

    def _loss_scale(self) -> float | Variable:
        return self.loss_scale

    def _slot_name(self, var: Variable, name: str) -> str:
        return name + var.name

    def _apply(self, pairs: list[tuple[Any, Variable]]) -> None:
        grads = {var.name: self._unscaled(var.name, grad) for grad, var in pairs}
        for group, max_norm in self._groups:
            if ids := [id for id in group if id in grads]:
                clipped, _ = optimizers.clip_by_global_norm([grads[id] for id in ids], max_norm)
                grads.update(zip(ids, clipped, strict=True))
        results = []
        for id, grad in grads.items():
            h, w, state = self._read(id)
            w, state = self._rule.update(h, w, grad, state)
            results.append((self._weights[id], w))
            results += [(self.state[prefix + id], value) for prefix, value in state.items()]
        key = None if self._key is None else _next_key(self._key)
        for index, (variable, value) in enumerate(results):
            if key is not None and variable.dtype.itemsize == 2:
                value = round_stochastically(jax.random.fold_in(key, index), value, variable.dtype)
            variable.assign(value.astype(variable.dtype))

    def _check_loss_scaling(self, replacement: OptimizerSpec | None = None) -> None:
        scaling = self._hyper.on_host(None, replacement).lossScaling
        for dtype in self._loss_dtypes:
            narrowed(scaling, dtype, "`lossScaling`", "Lower it, or compute the loss in float32.")

    def _read(self, id: str) -> tuple[Any, jax.Array, State]:
        dtype = _compute_dtype(self._weights[id].dtype)
        state = {p: jnp.asarray(self.state[p + id], dtype) for p in self._slot_specs[id]}
        return self._hyper.on_device(id, dtype), jnp.asarray(self._weights[id], dtype), state

    def _unscaled(self, id: str, grad: jax.Array) -> jax.Array:
        dtype = _compute_dtype(self._weights[id].dtype)
        return grad.astype(dtype) / (self._divisor * self._hyper.on_device(id, dtype).lossScaling)

    def _decayed_state(self, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Returns SGD's initial velocities in `Combined` mode: the first step's weight decay."""
        if not isinstance(self._rule, SGDRule):
            return {}
        return {
            names.ACCL + id: np.asarray(
                decay * np.asarray(weights[id], np.float64), self.state[names.ACCL + id].dtype
            )
            for id, slots in self._slot_specs.items()
            if names.ACCL in slots and (decay := self._rule.stored_decay(self._hyper.on_host(id)))
        }

    def _tensor(self, name: str, weight_id: str | None, dtype: np.dtype) -> jax.Array:
        return jnp.asarray(self._with_derived(self._hyper.on_device(weight_id))[name], dtype)

    def _with_derived(self, h: Any) -> dict[str, Any]:
        """Returns `h` as a dict. For SGD, adds PopART's scaled learning rate and decay factor."""
        if not isinstance(self._rule, SGDRule):
            return vars(h)
        rate = h.learningRate * (1 - h.dampening)
        return vars(h) | {
            "scaledLearningRate0": rate / (h.lossScaling * self._divisor),
            "weightDecayScaleFactor0": 1 - rate * h.weightDecay,
        }

    def _clip_groups(self) -> list[tuple[list[str], float]]:
        groups = [
            (list(self._weights if group.weightIds is None else group.weightIds), group.maxNorm)
            for group in self._hyper.spec.clipping
        ]
        counts = Counter(id for ids, _ in groups for id in ids)
        self._check_weights("clip_norm_settings", counts)
        if shared := [id for id, count in counts.items() if count > 1]:
            raise popart_exception(
                f"The weights {shared} are in several groups of clip_norm_settings. Put each in "
                "at most one."
            )
        return groups

    def _check_weights(self, source: str, ids: Iterable[str]) -> None:
        if unknown := [id for id in ids if id not in self._weights]:
            raise popart_exception(
                f"{source} names {unknown}, which the model does not train. Its weights are "
                f"{list(self._weights)!s:.500}."
            )


class Accumulator(optimizers.GradientAccumulationOptimizerV2):
    """Accumulates gradients over micro-batches, even across several calls of a program."""

    _verify_usage = False

    def reset(self) -> None:
        """Discards the gradients accumulated since the last weight update. Call it on the host."""
        for variable in self._state.values():
            variable.assign(np.zeros(variable.shape, variable.dtype))


def _compute_dtype(*dtypes: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def _next_key(stream: Variable) -> jax.Array:
    key = jax.random.wrap_key_data(jnp.asarray(stream), impl="threefry2x32")
    stream.assign(jax.random.key_data(jax.random.fold_in(key, 0)))
    return jax.random.fold_in(key, 1)


def round_stochastically(key: jax.Array, x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds `x` up or down to `dtype` at random, so that the expected result is `x`.

    >>> x = jnp.full(10_000, 2048.5)
    >>> round(float(round_stochastically(jax.random.key(0), x, np.float16).mean(dtype="f4")), 1)
    2048.5
    """
    nearest = lax.optimization_barrier(x.astype(dtype))  # Or XLA may skip the rounding.
    error = x - nearest.astype(x.dtype)
    other = lax.nextafter(nearest, jnp.where(error > 0, jnp.inf, -jnp.inf).astype(dtype))
    chance = error / (other.astype(x.dtype) - nearest.astype(x.dtype))
    return jnp.where(jax.random.uniform(key, x.shape, x.dtype) < chance, other, nearest)
