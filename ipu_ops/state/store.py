"""The store: a set of variables that programs share by name."""

from typing import Self

from ipu_ops.state.registry import Registry, current_registry, registries
from ipu_ops.state.variables import Variable


class VariableStore:
    """A set of named variables, with a random stream.

    There is a process-wide default. `with VariableStore():` starts afresh, and a store can be
    entered again later. A name means the same variable in every program of a store.

    >>> from ipu_ops import get_variable
    >>> with VariableStore() as store:
    ...     w = get_variable("w", initializer=[1.0, 2.0])
    >>> list(store.variables)
    ['w']

    Args:
        seed: With a variable's name, it fixes the variable's initial value. It also seeds
            `next_rng_key`.
    """

    def __init__(self, *, seed: int = 0) -> None:
        self._attach(Registry(seed))

    def __enter__(self) -> Self:
        registries.set((*registries.get(), self._registry))
        return self

    def __exit__(self, *_: object) -> None:
        if current_store() is self:  # A generator may be closed on another thread.
            registries.set(registries.get()[:-1])

    def _attach(self, registry: Registry) -> None:
        self._registry, registry.store = registry, self
        self.variables: dict[str, Variable] = registry.variables


object.__new__(VariableStore)._attach(current_registry())  # The process-wide default store.


def current_store() -> VariableStore:
    """Returns the innermost `VariableStore` that has been entered, or else the default store."""
    return current_registry().store


def registry_of(store: VariableStore) -> Registry:
    """Returns the internal state of a store."""
    return store._registry
