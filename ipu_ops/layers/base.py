"""The base class of all layers."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import jax
import numpy as np

from ipu_ops.layers.pretrained import Pretrained
from ipu_ops.state import extra_losses
from ipu_ops.state.extra_losses import ExtraLoss
from ipu_ops.state.initializers import Start
from ipu_ops.state.names import Name
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import Variable, declare, declare_trainable

Trainable: TypeAlias = bool | Callable[[str], bool]
"""Whether a layer trains, or a function that says so for each path, such as `query/kernel`."""


class Layer:
    """The base class of layers, which holds a name and the variables created under that name.

    A subclass passes its initial values through `_pretrained_starts`, and then calls `_variable`
    for each. It stores a batch statistic only if `_trains` says so.
    """

    def __init__(
        self,
        kind: str,
        name: str | None,
        *,
        variables: Mapping[Any, Any] | None = None,
        trainable: Trainable = True,
    ) -> None:
        self._pretrained = None if variables is None else Pretrained(variables)
        self._trainable = _checked_rule(trainable)
        self._name = Name(kind, name)
        self._variables: dict[str, Variable] = {}
        self._weight_variables: dict[str, Variable] = {}  # By path.
        self._losses: dict[ExtraLoss, None] = {}  # Not a list, which a compiled function watches.

    @property
    def name(self) -> str:
        return str(self._name)

    @property
    def trainable(self) -> Trainable:
        """Which weights and batch statistics train: a bool for all, or a function of each path."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: Trainable) -> None:
        self._trainable = _checked_rule(value)
        for path, variable in self._weight_variables.items():
            declare_trainable(variable, self._trains(path))

    @property
    def variables(self) -> list[Variable]:
        """The layer's weights and statistics. The list is empty before the first call."""
        return list(self._variables.values())

    @property
    def trainable_variables(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.trainable]

    @property
    def losses(self) -> list[jax.Array]:
        """The scalars that the last call adds to the loss: regularizers' penalties and sown losses.

        Add them to your loss, or add `losses.get_regularization_loss()` for those of all layers.
        """
        extra_losses.mark_read(self._losses)
        return [loss.read() for loss in self._losses]

    def _keep_losses(self, losses: Sequence[ExtraLoss]) -> None:
        """Records the losses of a call. Optimizers refuse to train until the model reads them."""
        self._losses = dict.fromkeys(losses)
        extra_losses.record(losses)

    def _trains(self, path: str) -> bool:
        """Returns whether the weight or batch statistic at `path` within the layer is updated."""
        return bool(self._trainable(path)) if callable(self._trainable) else self._trainable

    def _pretrained_starts(
        self,
        starts: dict[str, Start],
        aliases: Mapping[str, Sequence[str]] | None = None,
        is_spare: Callable[[str], bool] = lambda _: False,
    ) -> dict[str, Start]:
        """Returns initial values by path: those of `variables=` if given, or else `starts`."""
        if self._pretrained is None:
            return starts
        return self._pretrained.starts(self.name, starts, aliases or {}, is_spare)

    def _variable(self, name: str, start: Start, *, is_weight: bool) -> Variable:
        """Finds or creates the variable `name`. `start` is (shape and dtype, initializer)."""
        path = name.removeprefix(f"{self.name}/")
        is_known = name in self._variables and (
            self._variables[name] is current_store().variables.get(name)
        )
        trainable = None if is_known else is_weight and self._trains(path)
        variable = self._variables[name] = declare(name, start, trainable=trainable, maker=self)
        if is_weight:
            self._weight_variables[path] = variable
        return variable

    if not TYPE_CHECKING:  # A type checker that saw this would accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {name!r}. A layer's weights are "
                "not attributes. After its first call they are in `layer.variables` and "
                "`layer.trainable_variables`, each with a `name`, `numpy()` and `assign(value)`."
            )


def _checked_rule(value: Any) -> Trainable:
    if callable(value):
        return value
    if not isinstance(value, numbers.Integral | np.bool_):
        raise TypeError(
            "`trainable` must be a bool, or a function of a variable's path such as "
            f'`lambda path: path.startswith("head/")`, got {value!r:.80}.'
        )
    return bool(value)
