"""What every layer has."""

import warnings
from typing import TYPE_CHECKING, Any, NoReturn

from ipu_ops.program.names import Name
from ipu_ops.program.variables import Variable


class Layer:
    """A name, and the variables that are made under it."""

    def __init__(self, kind: str, name: str | None) -> None:
        self._name = Name(kind, name)
        self._variables: dict[str, Variable] = {}

    @property
    def name(self) -> str:
        return str(self._name)

    @property
    def variables(self) -> list[Variable]:
        """The weights and statistics. There are none before the first call."""
        return list(self._variables.values())

    @property
    def trainable_variables(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.trainable]

    if not TYPE_CHECKING:  # A type checker that saw these would accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {name!r}. A layer's weights are "
                "not attributes. After its first call they are in `layer.variables` and "
                "`layer.trainable_variables`, each with a `name`, `numpy()` and `assign(value)`."
            )

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "trainable" and value is False:
                warnings.warn(
                    "Setting `layer.trainable` freezes nothing. Make a Keras layer with "
                    "`trainable=False`, or leave its variables out of the optimizer's `var_list`.",
                    stacklevel=2,
                )
            super().__setattr__(name, value)
