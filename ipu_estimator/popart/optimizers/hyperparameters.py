"""The hyperparameters of a compiled optimizer, and what may replace them."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, TypeAlias

import jax.numpy as jnp
import numpy as np

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.names import DEFAULT, SPECIFIC
from ipu_estimator.popart.optimizers.descriptions import SGD, Adam, Adaptive, Optimizer
from ipu_ops import Variable

Key: TypeAlias = tuple[str, str | None]
"""A hyperparameter's name, and the id of its weight, or `None` for the default."""

_LOSS_SCALING: Key = ("lossScaling", None)


def kind_of(optimizer: Any) -> type[Optimizer]:
    """Which of the three algorithms this is. `ConstSGD` is an `SGD`."""
    for kind in (SGD, Adam, Adaptive):
        if isinstance(optimizer, kind):
            return kind
    raise TypeError(f"Expected a popart SGD, ConstSGD, Adam or Adaptive, got {optimizer!r:.80}.")


class Hyperparameters:
    """Holds the constant ones as numbers and the others as variables of `dtype`.

    Attributes:
        compiled: A copy of the optimizer as it was first given.
        specific: The ids of the weights that have values of their own.
    """

    def __init__(self, optimizer: Optimizer, dtype: np.dtype) -> None:
        self.compiled = copy.deepcopy(optimizer)
        self.specific = _specific(optimizer)
        keys = [(name, id) for id in optimizer._given for name in optimizer._DEFAULTS]
        values = {key: optimizer._value(*key) for key in (*keys, _LOSS_SCALING)}
        self._numbers = {key: value.val() for key, value in values.items()}
        self._variables = {
            key: Variable(np.asarray(value.val(), dtype), False, _name(key))
            for key, value in values.items()
            if not value.isConst()
        }

    def on_host(
        self, weight_id: str | None, replacement: Optimizer | None = None
    ) -> SimpleNamespace:
        """One weight's values, now or under `replacement`. Only constants are of type `float`."""
        if replacement is None:
            return self._of(weight_id, lambda key: np.asarray(self._numbers[key]))
        return self._of(weight_id, lambda key: np.asarray(self._wanted(replacement, key)))

    def on_device(self, weight_id: str | None, dtype: Any = None) -> SimpleNamespace:
        """The same in device code."""
        return self._of(weight_id, lambda key: jnp.asarray(self._variables[key], dtype))

    def check(self, replacement: Optimizer) -> None:
        """Raises unless the compiled program can act as `replacement`."""
        old, new = self.compiled, replacement
        if kind_of(new) is not kind_of(old):
            _refuse("the class", type(old).__name__, type(new).__name__)
        for name, setting in old._settings.items():
            if str(setting) != str(new._settings[name]):  # To NumPy, `None` equals float64.
                _refuse(name, setting, new._settings[name])
        if _clip_groups(old) != _clip_groups(new):
            _refuse("clip_norm_settings", old._clipping, new._clipping)
        if self.specific != _specific(new):
            _refuse("the ids given to insertSpecific", self.specific, _specific(new))
        for key, number in self._numbers.items():
            if key not in self._variables and (wanted := self._wanted(new, key)) != number:
                field = f"the constant {key[0]}" + (f" of {key[1]!r}" if key[1] else "")
                _refuse(field, number, wanted, " To change a value, start it with isConst False.")

    def load(self, replacement: Optimizer) -> None:
        """Takes the values of a replacement that has been checked."""
        for key, variable in self._variables.items():
            self._numbers[key] = self._wanted(replacement, key)
            variable.assign(np.asarray(self._numbers[key], variable.dtype))

    def _wanted(self, replacement: Optimizer, key: Key) -> float:
        """The value that a replacement asks for. A constant that it omits stays as it is."""
        name, weight_id = key
        for id in (weight_id, None):
            if name in replacement._given[id]:
                break
            if name in self.compiled._given[id] and self.compiled._value(name, id).isConst():
                return self.compiled._value(name, id).val()
        return replacement._value(*key).val()

    def _of(self, weight_id: str | None, read: Callable[[Key], Any]) -> SimpleNamespace:
        owner = weight_id if weight_id in self.compiled._given else None
        keys = [*((name, owner) for name in self.compiled._DEFAULTS), _LOSS_SCALING]
        return SimpleNamespace(
            **{key[0]: read(key) if key in self._variables else self._numbers[key] for key in keys}
        )


def _name(key: Key) -> str:
    name, weight_id = key
    return name + (DEFAULT if weight_id is None else SPECIFIC + weight_id)


def _specific(optimizer: Optimizer) -> list[str]:
    return sorted(id for id in optimizer._given if id is not None)


def _clip_groups(optimizer: Optimizer) -> set[tuple[frozenset[str] | None, float]]:
    return {
        (None if group.weightIds is None else frozenset(group.weightIds), group.maxNorm)
        for group in optimizer._clipping
    }


def _refuse(field: str, old: Any, new: Any, advice: str = " Make a new session.") -> NoReturn:
    raise popart_exception(
        f"The new optimizer cannot replace the compiled one: {field} would change from {old} to "
        f"{new}.{advice}"
    )
