"""The arguments of PopART's optimizers: hyperparameter values, clipping settings and modes."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from ipu_estimator.popart.enums import Enum
from ipu_estimator.popart.errors import popart_exception


class SGDAccumulatorAndMomentum(Enum):
    """How SGD stores its momentum.

    `Separate` stores the last step's velocity. `Combined` stores the part of the next step's
    velocity that is known before its gradient is: the momentum and weight decay terms.
    """

    Combined = 0
    Separate = 1


class WeightDecayMode(Enum):
    """Whether weight decay is added to the step, as in AdamW, or to the gradient."""

    Decay = 0
    L2Regularization = 1


class AdamMode(Enum):
    """The variants of `Adam`. The `NoBias` variants skip the bias correction of both moments."""

    Adam = 0
    AdamNoBias = 1
    AdaMax = 2
    Lamb = 3
    LambNoBias = 4


class AdaptiveMode(Enum):
    """Which algorithm the `Adaptive` optimizer uses."""

    AdaGrad = 0
    RMSProp = 1
    CenteredRMSProp = 2
    AdaDelta = 3


class OptimizerValue:
    """A hyperparameter's value. A constant value is compiled in and cannot be changed later."""

    def __init__(self, val: float = 0.0, isConst: bool = True) -> None:
        self._value, self._is_const = float(val), bool(isConst)

    def val(self) -> float:
        return self._value

    def isConst(self) -> bool:
        return self._is_const

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OptimizerValue) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._value, self._is_const))

    def __repr__(self) -> str:
        return f"OptimizerValue({self._value}, {self._is_const})"


@dataclasses.dataclass(frozen=True)
class OptimizerValueMap:
    """One hyperparameter's default, and the values that particular weights have instead."""

    _default: OptimizerValue
    _specific: Mapping[str, OptimizerValue]

    def getDefault(self) -> OptimizerValue:
        return self._default

    def get(self, weightId: str) -> OptimizerValue:
        return self._specific.get(weightId, self._default)


@dataclasses.dataclass
class ClipNormSettings:
    """A group of weights whose gradients are scaled down to a joint L2 norm of at most `maxNorm`.

    Attributes:
        weightIds: The ids of the weights, or `None` for all weights.
    """

    weightIds: Iterable[str] | None
    maxNorm: float

    def __post_init__(self) -> None:
        if isinstance(self.weightIds, str):
            raise TypeError(f"weightIds must be a list of ids, such as [{self.weightIds!r}].")
        if self.weightIds is not None:
            self.weightIds = list(dict.fromkeys(self.weightIds))
        self.maxNorm = hyperparameter("maxNorm", (self.maxNorm, True)).val()

    @classmethod
    def clipWeights(cls, weightIds: Iterable[str], maxNorm: float) -> Self:
        return cls(weightIds, maxNorm)

    @classmethod
    def clipAllWeights(cls, maxNorm: float) -> Self:
        return cls(None, maxNorm)


def hyperparameter(key: str, given: Any) -> OptimizerValue:
    """Returns a validated `OptimizerValue` for a `(value, isConst)` pair or a constant number."""
    match given:
        case OptimizerValue():
            value = given
        case (number, bool() | np.bool_() | int() as is_const) if _is_number(number):
            value = OptimizerValue(number, bool(is_const))
        case _ if _is_number(given):
            value = OptimizerValue(given)
        case _:
            raise TypeError(f"{key} must be a (number, isConst) pair, got {given!r:.80}.")
    name = key.removeprefix("default").lower()
    if name in ("lossscaling", "eps", "velocityscaling") and not value.val() > 0:
        raise popart_exception(f"{key} must be positive, got {value.val()}.")
    if not value.val() >= 0:
        raise popart_exception(f"{key} must be a number that is not negative, got {value.val()}.")
    if name in ("beta1", "beta2", "alpha") and value.val() > 1:
        raise popart_exception(f"{key} is a decay rate, so it is at most 1, got {value.val()}.")
    if name == "learningrate" and value == OptimizerValue(0):
        raise popart_exception(
            f"{key} is a constant 0, so nothing would ever be learnt. To start from zero and "
            "change it later, pass (0, False)."
        )
    return value


def _is_number(value: Any) -> bool:
    is_scalar_array = getattr(value, "shape", None) == () and not isinstance(value, str)
    return isinstance(value, numbers.Real) or is_scalar_array
