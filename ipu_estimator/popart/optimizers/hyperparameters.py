"""Stores a session's hyperparameters, and checks that a new optimizer is compatible."""

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, TypeAlias

import jax.numpy as jnp
import numpy as np

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.names import DEFAULT, SPECIFIC
from ipu_estimator.popart.optimizers.descriptions import OptimizerSpec
from ipu_ops import Variable

Key: TypeAlias = tuple[str, str | None]
"""A hyperparameter's name, and the id of its weight, or `None` for the default."""

_LOSS_SCALING: Key = ("lossScaling", None)


class Hyperparameters:
    """A session's hyperparameters: numbers if they are constant, and otherwise device variables.

    Attributes:
        spec: A copy of what the optimizer specified when the session was made.
    """

    def __init__(self, spec: OptimizerSpec, dtype: np.dtype) -> None:
        self.spec = copy.deepcopy(spec)
        keys = [(name, id) for id in spec.given for name in spec.defaults]
        values = {key: spec.value(*key) for key in (*keys, _LOSS_SCALING)}
        self._numbers = {key: value.val() for key, value in values.items()}
        self._variables = {
            key: Variable(np.asarray(value.val(), dtype), False, _name(*key))
            for key, value in values.items()
            if not value.isConst()
        }
        self.loss_scale: Any = self._variables.get(_LOSS_SCALING, self._numbers[_LOSS_SCALING])

    def on_host(self, weight_id: str | None, new: OptimizerSpec | None = None) -> SimpleNamespace:
        """Returns one weight's hyperparameters, from the optimizer `new` if that is given.

        Constant ones are Python floats, and the others are NumPy scalars.
        """
        value = functools.partial(self._new_value, new) if new else self._numbers.get
        return self._namespace(weight_id, lambda key: np.asarray(value(key)))

    def on_device(self, weight_id: str | None, dtype: Any = None) -> SimpleNamespace:
        """Returns one weight's hyperparameters as JAX arrays, or as floats if they are constant."""
        return self._namespace(weight_id, lambda key: jnp.asarray(self._variables[key], dtype))

    def check(self, new: OptimizerSpec) -> None:
        """Raises `popart_exception` if switching to the optimizer `new` would need recompiling."""
        old = self.spec
        if new.kind != old.kind:
            _refuse("the class", old.cls.__name__, new.cls.__name__)
        for name, setting in old.settings.items():
            if str(setting) != str(new.settings[name]):  # To NumPy, `None` equals float64.
                _refuse(name, setting, new.settings[name])
        if _clip_groups(old) != _clip_groups(new):
            _refuse("clip_norm_settings", old.clipping, new.clipping)
        if old.specific != new.specific:
            _refuse("the ids given to insertSpecific", old.specific, new.specific)
        for key, number in self._numbers.items():
            if key not in self._variables and (wanted := self._new_value(new, key)) != number:
                field = f"the constant {key[0]}" + (f" of {key[1]!r}" if key[1] else "")
                _refuse(field, number, wanted, " To change a value, start it with isConst False.")

    def load(self, new: OptimizerSpec) -> None:
        """Sets the non-constant hyperparameters to those of an optimizer that passed `check`."""
        for key, variable in self._variables.items():
            self._numbers[key] = self._new_value(new, key)
            variable.assign(np.asarray(self._numbers[key], variable.dtype))

    def _new_value(self, new: OptimizerSpec, key: Key) -> float:
        """Returns `new`'s value for `key`, or the old one if it is constant and not in `new`."""
        (name, weight_id), old = key, self.spec
        for id in (weight_id, None):
            if name in new.given[id]:
                break
            if name in old.given[id] and old.value(name, id).isConst():
                return old.value(name, id).val()
        return new.value(*key).val()

    def _namespace(self, weight_id: str | None, read: Callable[[Key], Any]) -> SimpleNamespace:
        owner = weight_id if weight_id in self.spec.given else None
        keys = [*((name, owner) for name in self.spec.defaults), _LOSS_SCALING]
        return SimpleNamespace(
            **{key[0]: read(key) if key in self._variables else self._numbers[key] for key in keys}
        )


def _name(name: str, weight_id: str | None) -> str:
    return name + (DEFAULT if weight_id is None else SPECIFIC + weight_id)


def _clip_groups(spec: OptimizerSpec) -> set[tuple[frozenset[str] | None, float]]:
    return {
        (None if group.weightIds is None else frozenset(group.weightIds), group.maxNorm)
        for group in spec.clipping
    }


def _refuse(field: str, old: Any, new: Any, advice: str = " Make a new session.") -> NoReturn:
    raise popart_exception(
        f"The new optimizer cannot replace the compiled one: {field} would change from {old} to "
        f"{new}.{advice}"
    )
