"""What every layer has."""

from ipu_ops.program.store import Name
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
