"""How a layer sees a Linen, NNX or Equinox module: as a flat list of arrays."""

import enum
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Trains = Callable[[str], bool]  # Whether the batch statistic at a path is updated.


class Applied(NamedTuple):
    """The outcome of a call of a module.

    Attributes:
        arrays: The new value of each array. One that did not change is the same object.
        sown: The values that the call recorded, by `"<collection>/<path>"`.
        returned: The names of those that are also in `result`.
    """

    result: Any
    arrays: Sequence[Any]
    sown: dict[str, Any]
    returned: Sequence[str] = ()


class Role(enum.Enum):
    """Whether an array of a module is a weight, a batch statistic or other state."""

    WEIGHT = enum.auto()
    STATISTIC = enum.auto()
    STATE = enum.auto()


class Structure(Protocol):
    """Rebuilds a module from a flat list of arrays.

    Attributes:
        paths, roles: The path within the layer and the `Role` of each array.
        full_paths: Each array's path in the library's own tree, such as Linen's variables dict.
        draws: How many random keys a call needs.
    """

    paths: Sequence[str]
    roles: Sequence[Role]
    draws: int

    @property
    def full_paths(self) -> Sequence[str]: ...

    def is_spare(self, path: str) -> bool:
        """Returns whether the library's own tree may have an array here that is not stored."""

    def apply(
        self, arrays: Sequence[Any], keys: Sequence[jax.Array], arguments: Arguments, trains: Trains
    ) -> Applied:
        """Calls the module. A batch norm whose statistics do not train uses the moving ones."""

    def export(self, arrays: Sequence[Any]) -> Any:
        """Returns `arrays` as a variables dict for a Linen module, and otherwise as a module."""

    def merged_with(self, earlier: Any) -> "Structure":
        """Returns this structure plus any arrays that only the structure `earlier` has."""


def is_loss(name: str) -> bool:
    """Returns whether a value that Flax's `sow` recorded as `"<collection>/<path>"` is a loss.

    >>> is_loss("losses/router/balance"), is_loss("aux/z_loss"), is_loss("aux/loss_head/logits")
    (True, True, False)
    """
    parts = name.lower().split("/")
    return any(part.endswith(("loss", "losses")) for part in (parts[0], parts[-1]))


def numbered(paths: Iterable[str]) -> list[str]:
    """Appends an index to each repeated path, for Flax variables that hold several arrays.

    >>> numbered(["w", "carry", "carry"])
    ['w', 'carry/0', 'carry/1']
    """
    paths = list(paths)
    numbers = {path: itertools.count() for path, uses in Counter(paths).items() if uses > 1}
    return [f"{path}/{next(numbers[path])}" if path in numbers else path for path in paths]
