"""PopART's optimizer classes. They only describe an update, which `Updater` carries out."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

import jax.numpy as jnp
import numpy as np

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.tensor_info import numpy_dtype
from ipu_estimator.popart.names import capitalized
from ipu_estimator.popart.optimizers.values import (
    AdamMode,
    AdaptiveMode,
    ClipNormSettings,
    OptimizerValue,
    OptimizerValueMap,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
    hyperparameter,
)
from ipu_estimator.popart.settings.checked import converted

Values: TypeAlias = Mapping[str, Any]
"""Hyperparameters, as `{key: (value, isConst)}`."""


@dataclasses.dataclass
class OptimizerSpec:
    """Everything that a user has specified for one PopART optimizer.

    Attributes:
        defaults: The default of each hyperparameter that can be set per weight.
        given: The hyperparameters that were set, by weight id. Those under `None` apply to all
            weights that have no value of their own.
        settings: The modes and dtypes, which are the arguments of the optimizer's update rule.
    """

    cls: type["Optimizer"]
    defaults: Mapping[str, float]
    given: dict[str | None, dict[str, OptimizerValue]]
    clipping: list[ClipNormSettings]
    settings: Mapping[str, Any]

    @property
    def kind(self) -> str:
        return next(kind for kind in (SGD, Adam, Adaptive) if issubclass(self.cls, kind)).__name__

    @property
    def specific(self) -> list[str]:
        """The sorted ids of the weights that were given to `insertSpecific`."""
        return sorted(id for id in self.given if id is not None)

    def value(self, name: str, weight_id: str | None = None) -> OptimizerValue:
        """Returns the value set for `weight_id`, else that for all weights, else the default."""
        default = OptimizerValue(1 if name == "lossScaling" else self.defaults[name])
        return self.given.get(weight_id, {}).get(name, self.given[None].get(name, default))


def spec_of(value: Any) -> OptimizerSpec:
    if not isinstance(value, SGD | Adam | Adaptive):
        raise TypeError(f"Expected a popart SGD, ConstSGD, Adam or Adaptive, got {value!r:.80}.")
    return value._spec


def _map_of(name: str) -> Callable[["Optimizer"], OptimizerValueMap]:
    def method(self: "Optimizer") -> OptimizerValueMap:
        specific = {id: self._spec.value(name, id) for id in self._spec.specific}
        return OptimizerValueMap(self._spec.value(name), specific)

    method.__doc__ = f"Returns the default `{name}`, and the values for particular weights."
    return method


class Optimizer:
    """The base of `SGD`, `Adam` and `Adaptive`.

    Each takes hyperparameters as `{key: (value, isConst)}`. A hyperparameter that is left out is
    constant, at its default. All accept `defaultLearningRate`, `defaultWeightDecay` and
    `lossScaling`.

    >>> sgd = SGD({"defaultLearningRate": (0.5, False)})
    >>> sgd.insertSpecific("bias", {"learningRate": (1.0, True)})
    >>> sgd.learningRates().getDefault(), sgd.learningRates().get("bias")
    (OptimizerValue(0.5, False), OptimizerValue(1.0, True))
    """

    _DEFAULTS: ClassVar[dict[str, float]] = {}

    def __init__(
        self, values: Values | None, clipping: Iterable[ClipNormSettings], **settings: Any
    ) -> None:
        keys = {default_key(name): name for name in (*self._DEFAULTS, "lossScaling")}
        given = self._parsed(values or {}, keys)
        groups = [
            converted("Each of clip_norm_settings", ClipNormSettings, group)
            for group in converted("clip_norm_settings", list, clipping)
        ]
        self._spec = OptimizerSpec(type(self), self._DEFAULTS, {None: given}, groups, settings)

    def insertSpecific(self, weightId: str, values: Values) -> None:
        """Sets one weight's hyperparameters. Keys have no `default` prefix, as in `momentum`."""
        parsed = self._parsed(values, {name: name for name in self._DEFAULTS})
        self._spec.given.setdefault(converted("weightId", str, weightId), {}).update(parsed)

    def lossScaling(self) -> OptimizerValue:
        return self._spec.value("lossScaling")

    def getLossScalingVal(self) -> float:
        return self.lossScaling().val()

    learningRates = _map_of("learningRate")
    weightDecays = _map_of("weightDecay")

    def _parsed(self, values: Values, keys: Mapping[str, str]) -> dict[str, OptimizerValue]:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{type(self).__name__} takes a dict, such as {{{next(iter(keys))!r}: (0.1, True)}}"
                f", got {values!r:.80}."
            )
        if unknown := [key for key in values if key not in keys]:
            raise popart_exception(
                f"Invalid key {unknown[0]!r} for {type(self).__name__}. The allowed keys are "
                f"{list(keys)}."
            )
        return {keys[key]: hyperparameter(key, value) for key, value in values.items()}


class SGD(Optimizer):
    """SGD with momentum: `v = mm * v + vs * (1 - dm) * (g + wd * w)`, then `w -= lr / vs * v`.

    `w` is a weight, `g` its gradient, `v` its velocity, `lr` the learning rate and `wd` the weight
    decay. Besides `Optimizer`'s keys, `values` takes `defaultMomentum` (mm), `defaultDampening`
    (dm), `defaultVelocityScaling` (vs) and `nesterov`. With `nesterov`, the step is
    `lr * (g + wd * w + mm * v / vs)`. Unlike in PyTorch, dampening also applies on the first step
    and when there is no momentum.

    Args:
        accumulatorAndMomentum: With `Combined`, a new momentum or weight decay acts a step late.
        accumType: The `DataType` in which gradients are summed. By default, at least float32.
        accl1Type: The `DataType` of the velocity `v`. By default, the weight's.
    """

    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "momentum": 0,
        "dampening": 0,
        "velocityScaling": 1,
        "nesterov": 0,
    }

    def __init__(
        self,
        values: Values | None = None,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: Any = None,
        accl1Type: Any = None,
    ) -> None:
        super().__init__(
            values,
            clip_norm_settings,
            accumulatorAndMomentum=converted(
                "accumulatorAndMomentum", SGDAccumulatorAndMomentum, accumulatorAndMomentum
            ),
            **_dtypes(accum_type=accumType, accl1_type=accl1Type),
        )

    momentums = _map_of("momentum")
    dampenings = _map_of("dampening")
    velocityScalings = _map_of("velocityScaling")
    nesterovs = _map_of("nesterov")


class ConstSGD(SGD):
    """SGD with constant hyperparameters: `w -= learning_rate * (g + weight_decay * w)`."""

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0,
        loss_scaling: float = 1,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": (learning_rate, True),
            "defaultWeightDecay": (weight_decay, True),
            "lossScaling": (loss_scaling, True),
        }
        super().__init__(values, clip_norm_settings)


class Adam(Optimizer):
    """Adam, AdaMax or Lamb. By default, weight decay is as in AdamW.

    Besides `Optimizer`'s keys, `values` takes `defaultBeta1`, `defaultBeta2`, `defaultEps` and,
    for Lamb, `defaultMaxWeightNorm`.

    Args:
        accum_type: The `DataType` in which gradients are summed. By default, at least float32.
        accl1_type: The `DataType` of the first moment.
        accl2_type: The `DataType` of the second moment.
        scaled_optimizer_state: Store the moments of `gradient * lossScaling`,
            so that small moments do not underflow in half precision.
    """

    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
    }

    def __init__(
        self,
        values: Values | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: Any = None,
        accl1_type: Any = "FLOAT",
        accl2_type: Any = "FLOAT",
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
    ) -> None:
        super().__init__(
            values,
            clip_norm_settings,
            mode=converted("mode", AdamMode, mode),
            weight_decay_mode=converted("weight_decay_mode", WeightDecayMode, weight_decay_mode),
            scaled_optimizer_state=bool(scaled_optimizer_state),
            **_dtypes(accum_type=accum_type, accl1_type=accl1_type, accl2_type=accl2_type),
        )

    beta1s = _map_of("beta1")
    beta2s = _map_of("beta2")
    epss = _map_of("eps")
    maxWeightNorms = _map_of("maxWeightNorm")


class Adaptive(Optimizer):
    """AdaGrad, RMSProp or AdaDelta, with momentum.

    Besides `Optimizer`'s keys, `values` takes `defaultAlpha` (the decay rate of the moving
    averages), `defaultMomentum` and `defaultEps`.

    Args:
        accum_type: The `DataType` in which gradients are summed. By default, at least float32.
        accl1_type: The `DataType` of the mean square.
        accl2_type: The `DataType` of the second average in `CenteredRMSProp` and `AdaDelta`.
        accl3_type: The `DataType` of the velocity.
        rmsprop_tf_variant: As in TensorFlow, the mean square starts at 1, `eps` goes inside the
            root, and the velocity includes the learning rate.
    """

    _DEFAULTS: ClassVar = {
        "learningRate": 0.01,
        "weightDecay": 0,
        "alpha": 0.99,
        "momentum": 0,
        "eps": 1e-6,
    }

    def __init__(
        self,
        values: Values | None = None,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: Any = None,
        accl1_type: Any = "FLOAT",
        accl2_type: Any = "FLOAT",
        accl3_type: Any = "FLOAT",
        rmsprop_tf_variant: bool = False,
    ) -> None:
        if rmsprop_tf_variant and mode in (AdaptiveMode.AdaGrad, AdaptiveMode.AdaDelta):
            raise popart_exception(
                f"rmsprop_tf_variant needs the mode RMSProp or CenteredRMSProp, got {mode.name}."
            )
        super().__init__(
            values,
            (),
            mode=converted("mode", AdaptiveMode, mode),
            weight_decay_mode=converted("weight_decay_mode", WeightDecayMode, weight_decay_mode),
            rmsprop_tf_variant=bool(rmsprop_tf_variant),
            **_dtypes(accum_type=accum_type, accl1_type=accl1_type),
            **_dtypes(accl2_type=accl2_type, accl3_type=accl3_type),
        )

    alphas = _map_of("alpha")
    momentums = _map_of("momentum")
    epss = _map_of("eps")


def default_key(name: str) -> str:
    """Returns the key that sets a hyperparameter for all weights, such as `defaultMomentum`."""
    return name if name in ("lossScaling", "nesterov") else f"default{capitalized(name)}"


def _dtypes(**types: Any) -> dict[str, np.dtype | None]:
    return {option: _dtype(option, given) for option, given in types.items()}


def _dtype(option: str, given: Any) -> np.dtype | None:
    name = str(getattr(given, "name", given))
    if given is None or name == "UNDEFINED":
        return None
    with contextlib.suppress(popart_exception):
        if jnp.issubdtype(dtype := numpy_dtype(name), jnp.floating):
            return dtype
    raise popart_exception(f"{option} must be a float DataType, such as FLOAT16, got {given!r}.")
