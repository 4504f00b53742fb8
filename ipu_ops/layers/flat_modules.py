"""The interface through which `Flax` sees a Linen or NNX module as a flat list of arrays."""

import enum
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
DrawKey = Callable[[], jax.Array]
Applied = tuple[Any, list[Any], dict[str, Any]]  # The result, the updated arrays, the sown values.


class Role(enum.Enum):
    """Whether an array of a Flax module is a weight, a batch statistic or other state."""

    WEIGHT = enum.auto()
    STATISTIC = enum.auto()
    STATE = enum.auto()


class Structure(Protocol):
    """Rebuilds a Flax module from a flat list of arrays, given each array's path and `Role`."""

    paths: Sequence[str]
    roles: Sequence[Role]

    def apply(
        self, arrays: Sequence[Any], draw_key: DrawKey, arguments: Arguments, *, is_frozen: bool
    ) -> Applied:
        """Calls the module. If `is_frozen`, its batch norms use their moving statistics."""

    def export(self, arrays: Sequence[Any]) -> Any:
        """Returns `arrays` as a variables dict for a Linen module, or as a module for NNX."""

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
