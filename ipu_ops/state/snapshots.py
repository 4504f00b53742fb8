"""Everything that a store holds, as one value that can be saved and put back."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.execution.run import STATE_LOCK, Stored
from ipu_ops.state.store import VariableStore
from ipu_ops.state.variables import Variable, restore_variable


@dataclasses.dataclass(frozen=True)
class StoreState:
    """The values of variables by name, and how many random keys have been drawn."""

    variables: Mapping[str, Stored] = dataclasses.field(default_factory=dict)
    draws: Stored | None = None


def copy_state(store: VariableStore) -> StoreState:
    """Copies a store's values to the host, with those that were loaded but not yet claimed.

    It gathers every replica's, so all processes must call it together.
    """

    def on_host(stored: Stored) -> Stored:
        return Stored(np.array(hosts.gather(stored.array)), stored.per_replica)

    with STATE_LOCK:
        values = {name: variable._cell.stored for name, variable in store.variables.items()}
        copies = {name: on_host(stored) for name, stored in (store._waiting | values).items()}
        return StoreState(copies, on_host(store._draws.stored))


def copy_variable(variable: Variable) -> Stored:
    """Copies one variable to the host, with every replica's value if those differ."""
    alone = VariableStore()
    alone.variables[variable.name] = variable
    return copy_state(alone).variables[variable.name]


def load_state(store: VariableStore, state: StoreState, idle: VariableStore | None = None) -> None:
    """Replaces a store's values with those in `state`, whose arrays are never changed.

    A variable that `state` lacks goes back to its initial value. A value for which there is no
    variable yet waits for one to be made.

    Args:
        idle: A store that will not be used again. Its copies of these values on a device are taken.
    """
    for name, variable in store.variables.items():
        cell, old = variable._cell, (idle or store).variables.get(name, variable)._cell
        if (saved := state.variables.get(name)) is None:
            cell.stored = None
        elif old.aval == cell.aval and old.holds(saved):
            cell.stored = old.stored
        else:
            restore_variable(variable, saved)
    store._waiting = {n: value for n, value in state.variables.items() if n not in store.variables}
    store._draws.stored = state.draws
