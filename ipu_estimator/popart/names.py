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

# What joins a hyperparameter's name to the type of the weights, or to one weight's id.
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
    """`learningRate` as it is spelt after another word: `LearningRate`."""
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
    """Whether an id is that of an optimizer's saved state."""
    return id.startswith((ACCL, ACCL1, ACCL2, ACCL3, STEP))
