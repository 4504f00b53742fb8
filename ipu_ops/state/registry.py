"""The contents of a `VariableStore`, and the stack of stores that have been entered."""

import contextvars
import hashlib
from collections import Counter
from collections.abc import Hashable
from itertools import starmap
from typing import Any

import numpy as np
from jax.core import ShapedArray

from ipu_ops import errors
from ipu_ops.execution.run import Stored
from ipu_ops.state.unnamed import Unnamed, optimizer_part, with_shapes
from ipu_ops.tracing.cells import Cell
from ipu_ops.tracing.host import is_prefetching


class Registry:
    """The variables, names and random stream behind one `VariableStore`.

    Attributes:
        store: The `VariableStore` that users see.
        variables, cells: Each `Variable`, and the cell that holds its value, by name.
        pending: Restored values whose variables have not been created yet.
        names: The result of `unique_name` for each `identity` argument.
        taken: The names that are in use by layers and optimizers.
        unnamed: For each `owner` given to `naming`, the layers and variables created with no name.
        updated: The variables that each optimizer with state has updated, all by name.
        seed_cell: The random stream's key, and a flag for whether replicas draw different numbers.
        draws_cell: The number of random keys drawn so far.
    """

    store: Any

    def __init__(self, seed: int) -> None:
        self.seed, self.replicas_differ = seed, True
        self.variables: dict[str, Any] = {}
        self.cells: dict[str, Cell] = {}
        self.pending: dict[str, Stored] = {}
        self.names: dict[Hashable, str] = {}
        self.taken: set[str] = set()
        self.unnamed: dict[Hashable, dict[str, Unnamed]] = {}
        self.updated: dict[str, set[str]] = {}
        self._suffixes: Counter[str] = Counter()
        word = np.dtype(np.uint32)
        self.seed_cell = Cell(ShapedArray((3,), word), self._seed_data, "the random seed")
        self.draws_cell = Cell(ShapedArray((), word), lambda: np.uint32(0), "the random stream")

    def key_data(self, name: str) -> np.ndarray:
        """Returns the two uint32 words of a random key that depends only on the seed and `name`."""
        digest = hashlib.blake2b(f"{self.seed}/{name}".encode(), digest_size=8).digest()
        return np.frombuffer(digest, "<u4")

    def unique_name(self, identity: Hashable | None, wanted: str) -> str:
        """Reserves and returns the name `wanted`, with a suffix such as `_1` if it is taken.

        A later call with the same `identity`, unless that is `None`, returns the same name.
        """
        if identity in self.names:
            return self.names[identity]
        name = wanted
        while name in self.taken or name in self.variables:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self.taken.add(name)
        if identity is not None:
            self.names[identity] = name
        return name

    def unnamed_with_shapes(self) -> list[Unnamed]:
        """Returns the unnamed layers and variables with their shapes, and the optimizers."""
        parts = (part for known in self.unnamed.values() for part in known.values())
        return [*with_shapes(parts, self.cells), *starmap(optimizer_part, self.updated.items())]

    def _seed_data(self) -> np.ndarray:
        return np.array([*self.key_data(""), self.replicas_differ], np.uint32)


registries = contextvars.ContextVar[tuple[Registry, ...]]("stores", default=(Registry(0),))
"""The registry of the default store, followed by those of the entered stores, innermost last."""


def current_registry() -> Registry:
    return registries.get()[-1]


def check_new_variable(name: str) -> None:
    """Raises if a dataset's generator is about to recreate a variable of the default store.

    Generators run in the store of the program they feed, where the variable would get a new value.
    """
    default, *entered = registries.get()
    if is_prefetching() and len(entered) == 1 and name in default.variables:
        raise errors.FailedPreconditionError(
            f"A generator uses {name!r}, which is in the default store, but it runs in the store "
            "that it feeds and would get new weights there. Make the variable in a VariableStore, "
            "and use it inside `with store:` in the generator."
        )
