"""Adapts an optax transformation to the `Optimizer` interface."""

import dataclasses
import weakref
from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_float, is_key
from ipu_ops.state.initializers import Start, starts_from
from ipu_ops.state.names import current_namespace
from ipu_ops.state.store import VariableStore, current_store
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.training.optimizer import GradsAndVars, Optimizer, is_half, merged


@dataclasses.dataclass
class _VariableGroup:
    """The state of the transformation for one set of variables.

    Attributes:
        sets: The sets of variable names that have used this state. Freezing a variable adds a set.
        last_trace: Identifies the last trace that used this state. It is `None` for eager code.
        state: The variable that stores each leaf of the optax state, by the leaf's path.
    """

    number: int
    sets: list[frozenset[str]] = dataclasses.field(default_factory=list)
    last_trace: object = None
    state: dict[str, Variable] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class _StateLayout:
    """The variables that store an optax state, and how to rebuild the pytree from them.

    Attributes:
        key_kinds: For each leaf that is a random key, its implementation.
        injected: For the position of each `inject_hyperparams` leaf, a variable with the value that
            the transformation was last constructed with.
    """

    slots: list[Variable]
    key_kinds: list[Any]
    injected: dict[int, Variable]
    tree: Any


class OptaxOptimizer(Optimizer):
    """Updates variables with an optax transformation.

    The transformation sees a flat `{variable name: array}` dict of the variables that have a
    gradient, in float32 or wider, so an optax mask selects variables by name. A schedule advances
    once per weight update. The state is saved as `<name>/<leaf path>`, separately for each set of
    variables. Wrappers such as `CrossReplicaOptimizer` wrap a transformation in this class.
    """

    def __init__(self, transformation: Any, name: str = "Optax") -> None:
        if not _is_transformation(transformation):
            raise TypeError(
                f"Expected an optax transformation such as `optax.adam(1e-3)`, got "
                f"{transformation!r:.80}."
            )
        super().__init__(name=name)
        self._transformation = transformation
        self._layouts: dict[frozenset[Variable], _StateLayout] = {}
        self._groups = weakref.WeakKeyDictionary[VariableStore, list[_VariableGroup]]()

    @property
    def learning_rate(self) -> Variable:
        """The learning rate variable of `optax.inject_hyperparams`. The first update creates it."""
        return self._rates()[0]

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        for variable in self._rates():
            variable.assign(rate)

    lr = learning_rate

    def _rates(self) -> list[Variable]:
        found = [
            variable
            for group in self._groups.get(current_store(), [])
            for path, variable in group.state.items()
            if path.endswith("hyperparams/learning_rate") and not _is_scheduled(path, group)
        ]
        if not found:
            raise AttributeError(
                "This optimizer keeps no rate that can be read or set. It has one after its first "
                "update if it is made as in `optax.inject_hyperparams(optax.adam)(1e-3)`."
            )
        return found

    def _apply(self, pairs: GradsAndVars) -> None:
        variables = {var.name: var for _, var in pairs}
        layout, weights = self._layout(variables), _values(variables)
        if layout.injected:
            _refresh_hyperparams(layout, jax.tree.leaves(self._transformation.init(weights)))
        state = layout.tree.unflatten(
            jax.random.wrap_key_data(jnp.asarray(slot), impl=kind) if kind else jnp.asarray(slot)
            for slot, kind in zip(layout.slots, layout.key_kinds, strict=True)
        )
        grads = {var.name: grad.astype(weights[var.name].dtype) for grad, var in merged(pairs)}
        updates, state = self._transformation.update(grads, state, weights)
        for slot, leaf in zip(layout.slots, jax.tree.leaves(state), strict=True):
            slot.assign(_as_data(leaf))
        for name, var in variables.items():
            self._add(var, updates[name])

    def _layout(self, variables: dict[str, Variable]) -> _StateLayout:
        group, key = self._group(frozenset(variables)), frozenset(variables.values())

        def initialize() -> tuple[list[Any], Any]:
            items, tree = jax.tree.flatten_with_path(self._transformation.init(_values(variables)))
            kinds = [jax.random.key_impl(leaf) if is_key(leaf) else None for _, leaf in items]
            return [_as_data(leaf) for _, leaf in items], ([path for path, _ in items], kinds, tree)

        if key not in self._layouts:
            starts, (paths, kinds, tree) = starts_from(initialize)
            names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
            slots = [self._leaf(group, *leaf) for leaf in zip(names, starts, strict=True)]
            injected = {
                i: self._declare_with_fallback(slots[i], f"{slots[i].name}/given", starts[i])
                for i, path in enumerate(paths)
                if path[-2:-1] == (jax.tree_util.GetAttrKey("hyperparams"),)
            }
            self._layouts[key] = _StateLayout(slots, kinds, injected, tree)
        return self._layouts[key]

    def _group(self, names: frozenset[str]) -> _VariableGroup:
        """Returns the state for `names`. It may be another trace's, for more or fewer variables."""
        groups, trace = self._groups.setdefault(current_store(), []), current_namespace()
        same = [group for group in groups if names in group.sets]
        nested = [
            group
            for group in groups
            if (trace is None or group.last_trace is not trace)
            and any(names < other or names > other for other in group.sets)
        ]
        if not (same or nested):
            groups.append(_VariableGroup(len(groups)))
        group = (*same, *nested, groups[-1])[0]
        group.sets += [] if same else [names]
        group.last_trace = trace
        return group

    def _leaf(self, group: _VariableGroup, path: str, start: Start) -> Variable:
        others = [g.state[path] for g in self._groups[current_store()] if path in g.state]
        if path not in group.state and others:
            name = f"{self._state_name}/set_{group.number}/{path}".rstrip("/")
            group.state[path] = self._declare_with_fallback(others[0], name, start)
        elif path not in group.state:
            group.state[path] = self._declare(f"{self._state_name}/{path}".rstrip("/"), start)
        return group.state[path]

    def _declare_with_fallback(self, other: Variable, name: str, start: Start) -> Variable:
        """Declares `name`. If a checkpoint has `other` but not `name`, both get `other`'s value."""
        aval, first_value = start

        def initial_value() -> Any:
            stored = cell_of(other).stored
            is_saved = stored.origin is not None and other.shape == aval.shape
            return stored.merged if is_saved else first_value()

        variable = self._declare(name, (aval, initial_value))
        cell_of(variable).is_optional = True
        return variable


def _refresh_hyperparams(layout: _StateLayout, fresh_leaves: list[Any]) -> None:
    """Stores each `inject_hyperparams` argument whose value has changed since the last update.

    The other hyperparameters keep their stored values, which the user may have assigned.
    """
    for position, given in layout.injected.items():
        slot, value = layout.slots[position], fresh_leaves[position]
        slot.assign(jnp.where(given == value, jnp.asarray(slot), value))
        given.assign(value)


def _is_scheduled(path: str, group: _VariableGroup) -> bool:
    counter = path.replace("hyperparams/", "hyperparams_states/")
    return any(other.startswith(counter) for other in group.state)


def as_optimizer(optimizer: Any) -> Optimizer:
    """Returns an `Optimizer` unchanged, and wraps an optax transformation in `OptaxOptimizer`."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    if _is_transformation(optimizer):
        return OptaxOptimizer(optimizer)
    raise TypeError(
        f"Expected an `ipu_ops.optimizers.Optimizer` or an optax transformation such as "
        f"`optax.adam(1e-3)`, got {optimizer!r:.80}."
    )


def _is_transformation(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("init", "update"))


def _values(variables: dict[str, Variable]) -> dict[str, jax.Array]:
    return {n: as_float(v) if is_half(v.dtype) else jnp.asarray(v) for n, v in variables.items()}


def _as_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf)
