"""The base class of all layers."""

from typing import TYPE_CHECKING, NoReturn

from ipu_ops.state.initializers import Start
from ipu_ops.state.names import Name
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import Variable, declare, declare_trainable


class Layer:
    """The base class of layers, which holds a name and the variables created under that name."""

    def __init__(self, kind: str, name: str | None) -> None:
        self._name = Name(kind, name)
        self._variables: dict[str, Variable] = {}
        self._weight_variables: dict[str, Variable] = {}
        self._trainable = True

    @property
    def name(self) -> str:
        return str(self._name)

    @property
    def trainable(self) -> bool:
        """Whether the layer is trained. `False` freezes its weights and batch statistics."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._trainable = bool(value)
        for variable in self._weight_variables.values():
            declare_trainable(variable, self._trainable)

    @property
    def variables(self) -> list[Variable]:
        """The layer's weights and statistics. The list is empty before the first call."""
        return list(self._variables.values())

    @property
    def trainable_variables(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.trainable]

    def _variable(self, name: str, start: Start, *, is_weight: bool) -> Variable:
        """Finds or creates the variable `name`. `start` is (shape and dtype, initializer)."""
        is_known = name in self._variables and (
            self._variables[name] is current_store().variables.get(name)
        )
        trainable = None if is_known else is_weight and self._trainable
        variable = self._variables[name] = declare(name, start, trainable=trainable, maker=self)
        if is_weight:
            self._weight_variables[name] = variable
        return variable

    if not TYPE_CHECKING:  # A type checker that saw this would accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {name!r}. A layer's weights are "
                "not attributes. After its first call they are in `layer.variables` and "
                "`layer.trainable_variables`, each with a `name`, `numpy()` and `assign(value)`."
            )
