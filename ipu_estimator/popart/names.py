"""The ids of the tensors that training adds to a model.

>>> PREFIX_FUNCTIONS["reservedGradientPrefix"]() + "w"
'Gradient___w'
>>> PREFIX_FUNCTIONS["reservedDefaultLearningRatePrefix"]() + "FLOAT"
'learningRate___default___FLOAT'
"""

from collections.abc import Callable

GRADIENT = "Gradient___"
ACCUM = "Accum___"
ACCL = "Accl___"
ACCL_TO_UPDATE = "AcclIntoUpdate___"
ACCL1 = "Accl1___"
ACCL2 = "Accl2___"
ACCL3 = "Accl3___"
STEP = "Step___"
RESTORED = "Restored___"
LOSS_SCALING = "lossScaling_"

# The separators between a hyperparameter's name and a type of weight, or one weight's id.
DEFAULT = "___default___"
SPECIFIC = "___specific___"

_HYPERPARAMETERS = (
    "scaledLearningRate0",
    "weightDecayScaleFactor0",
    "learningRate",
    "weightDecay",
    "momentum",
    "dampening",
    "velocityScaling",
    "beta1",
    "beta2",
    "eps",
    "maxWeightNorm",
    "alpha",
)


def capitalized(name: str) -> str:
    return name[0].upper() + name[1:]


_PREFIXES = {
    "Gradient": GRADIENT,
    "Accum": ACCUM,
    "Accl": ACCL,
    "AcclToUpdate": ACCL_TO_UPDATE,
    "Accl1": ACCL1,
    "Accl2": ACCL2,
    "Accl3": ACCL3,
    "Step": STEP,
    "Stashed": "Stashed___",
    "Restored": RESTORED,
    "LossScaling": LOSS_SCALING,
    **{f"Default{capitalized(name)}": name + DEFAULT for name in _HYPERPARAMETERS},
    **{f"Specific{capitalized(name)}": name + SPECIFIC for name in _HYPERPARAMETERS},
}


def _function(name: str, prefix: str) -> Callable[[], str]:
    def function() -> str:
        return prefix

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Returns {prefix!r}."
    return function


PREFIX_FUNCTIONS: dict[str, Callable[[], str]] = {
    f"reserved{kind}Prefix": _function(f"reserved{kind}Prefix", prefix)
    for kind, prefix in _PREFIXES.items()
}


def is_state(id: str) -> bool:
    """Returns whether a tensor id names optimizer state, such as a momentum or a step count."""
    return id.startswith((ACCL, ACCL1, ACCL2, ACCL3, STEP))
