"""Copies the values of variables to the host, and restores them."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.execution import regions
from ipu_ops.execution.run import STATE_LOCK, Stored
from ipu_ops.state.saved_values import fitted
from ipu_ops.state.store import VariableStore, registry_of
from ipu_ops.state.unnamed import Unnamed, saved_names
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.cells import Category
from ipu_ops.tracing.frames import current_frame


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The values of variables at one moment, such as an estimator writes to a checkpoint.

    >>> with VariableStore() as store:
    ...     w = Variable(1.0, name="w")
    >>> snapshot = Snapshot.of(store)
    >>> _ = w.assign(2.0)
    >>> snapshot.restore(store)
    >>> print(w.numpy())
    1.0

    Attributes:
        variables: The value of each variable, by name.
        draws: The number of random keys drawn so far. `None` restarts the random stream.
        unnamed: A JSON description of the model's unnamed layers. `renamed_for` needs it.
        categories: What each variable holds, if the values were taken from variables.
    """

    variables: Mapping[str, Stored] = dataclasses.field(default_factory=dict)
    draws: Stored | None = None
    unnamed: Sequence[Mapping[str, Any]] = ()
    categories: Mapping[str, Category] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, source: VariableStore | Mapping[str, Variable]) -> Self:
        """Returns a host copy of a store's variables, or of a dict of variables under its keys.

        It gathers the values of all replicas, so every process must call it.
        """
        with cls.borrowed(source) as live:
            return live.on_host()

    @classmethod
    @contextlib.contextmanager
    def borrowed(cls, source: VariableStore | Mapping[str, Variable]) -> Iterator[Self]:
        """Yields a snapshot that copies nothing. No other thread runs a program during the block.

        Its arrays may be sharded or lazy, and the next run of a program may overwrite them.
        """
        with STATE_LOCK:
            variables = cls.view(source).variables
            made = source.variables if isinstance(source, VariableStore) else source
            categories = {name: cls.category_of(variable) for name, variable in made.items()}
            if isinstance(source, VariableStore):
                registry = registry_of(source)
                unnamed = list(map(dataclasses.asdict, registry.unnamed_with_shapes()))
                yield cls(variables, _on_host(registry.draws_cell.stored), unnamed, categories)
            else:
                yield cls(variables, categories=categories)

    def on_host(self) -> Self:
        """Returns a copy that has only NumPy arrays. Every process must call it."""
        variables = {name: _on_host(stored) for name, stored in self.variables.items()}
        return dataclasses.replace(self, variables=variables)

    @classmethod
    def view(cls, source: VariableStore | Mapping[str, Variable]) -> Self:
        """Returns a snapshot that copies nothing, and serves only to call `changed_in` later.

        Do not read its arrays: the next run of a program may overwrite them.
        """
        cls.require_host("Taking a snapshot")
        if isinstance(source, VariableStore):
            return cls({**registry_of(source).pending, **cls.view(source.variables).variables})
        return cls({name: cell_of(variable).stored for name, variable in source.items()})

    def changed_in(self, store: VariableStore) -> list[str]:
        """Returns the names of `store`'s variables that were assigned after this snapshot.

        The snapshot must come from `Snapshot.view`, or unchanged variables may be listed too.
        """
        cells = registry_of(store).cells
        return [n for n, old in self.variables.items() if n in cells and cells[n].stored is not old]

    def restore(
        self, target: VariableStore | Mapping[str, Variable], *, reuse: VariableStore | None = None
    ) -> None:
        """Loads the values into a store's variables, or into a dict of variables by its keys.

        A variable that the snapshot lacks returns to its initial value. A store keeps any value
        that has no variable yet, and gives it to the variable when that is created.

        Args:
            reuse: A store that is no longer needed. If it still has this snapshot's values on the
                device, `target` takes those arrays, which saves a transfer from the host.

        Raises:
            errors.InvalidArgumentError: If a value has the wrong shape, or the variable's dtype
                cannot hold it exactly. No variable is changed then.
        """
        self.require_host("Restoring a snapshot")
        variables = target.variables if isinstance(target, VariableStore) else target
        donors = reuse.variables if reuse else {}
        values = {
            cell_of(variable): _value_for(variable, self.variables.get(name), donors.get(name))
            for name, variable in variables.items()
        }
        for cell, value in values.items():
            cell.stored = value
        if isinstance(target, VariableStore):
            registry = registry_of(target)
            registry.pending = {n: x for n, x in self.variables.items() if n not in variables}
            registry.draws_cell.stored = self.draws

    def renamed_for(self, store: VariableStore) -> Self:
        """Returns the snapshot with its unnamed layers numbered as they are in `store`.

        A layer that was saved as `dense_1` is `dense` in a trace that skips the layer before it.
        Its weights and their optimizer state are renamed to match.
        """
        registry = registry_of(store)
        saved = [Unnamed(x["name"], x["kind"], tuple(x["site"]), x["shapes"]) for x in self.unnamed]
        moves = saved_names(saved, registry.unnamed_with_shapes(), registry.cells)
        involved, values = {*moves, *moves.values()}, self.variables
        kept = {name: value for name, value in values.items() if name not in involved}
        moved = {name: values[source] for name, source in moves.items() if source in values}
        return dataclasses.replace(self, variables=kept | moved)

    def averaged(self) -> Self:
        """Returns the snapshot with each variable's moving average, if it has one, as its value."""
        values = dict(self.variables)
        for name, stored in self.variables.items():
            average, count = map(self.variables.get, average_names(name))
            if average is not None and count is not None and np.any(count.array):
                if average.array.dtype != stored.array.dtype:
                    rounded = regions.copy(average.array).astype(stored.array.dtype)
                    average = Stored(rounded, average.distribution)
                values[name] = average
        return dataclasses.replace(self, variables=values)

    def without_other_averages(self, store: VariableStore) -> Self:
        """Drops the moving averages that `store` lacks, which its training would leave stale."""
        pairs = map(average_names, self.variables)
        saved = {name for pair in pairs if pair[1] in self.variables for name in pair}
        stale = saved - store.variables.keys()
        kept = {name: value for name, value in self.variables.items() if name not in stale}
        return dataclasses.replace(self, variables=kept)

    def missing(self, variables: Iterable[Variable]) -> list[Variable]:
        """Returns the `variables` that have no value in this snapshot, except optional ones."""
        return [v for v in variables if v.name not in self.variables and not self.is_optional(v)]

    @staticmethod
    def is_optional(variable: Variable) -> bool:
        """Returns whether a checkpoint may lack the variable, which then has its initial value."""
        return cell_of(variable).is_optional

    @staticmethod
    def category_of(variable: Variable) -> Category:
        """Returns what the variable holds, such as weights or optimizer state."""
        return cell_of(variable).category

    @staticmethod
    def require_host(action: str) -> None:
        """Raises a `RuntimeError` that names `action` if it is called in device code."""
        if current_frame():
            raise RuntimeError(f"{action} cannot run in device code. Call it between runs.")


def average_names(name: str) -> tuple[str, str]:
    """Returns the names of a variable's moving average, and of the number of values in that."""
    return f"{name}/ExponentialMovingAverage", f"{name}/ExponentialMovingAverage/count"


def _on_host(stored: Stored) -> Stored:
    array = hosts.gather(stored.array)
    return Stored(regions.copy(array) if np.shape(array) else np.array(array), stored.distribution)


def _value_for(variable: Variable, saved: Stored | None, donor: Variable | None) -> Stored | None:
    if saved is None:
        return None
    cell, old = cell_of(variable), cell_of(variable if donor is None else donor)
    if old.aval == cell.aval and old.holds(saved):
        return old.stored
    return fitted(saved, cell.aval, variable.name)
