"""Adapts an optax transformation to the `Optimizer` interface."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.arrays import as_float, is_key
from ipu_ops.lowering import bodies
from ipu_ops.state.initializers import Start, starts_from
from ipu_ops.state.names import current_namespace
from ipu_ops.state.store import VariableStore, current_store
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing import control
from ipu_ops.training.objective import Objective
from ipu_ops.training.optimizer import GradsAndVars, Optimizer, is_half, merged, objective_of

_NO_LOSS = (
    "This optax transformation needs the loss, but the gradients do not come from one call of "
    "`compute_gradients`. Use `minimize(loss)`, or `compute_gradients(loss)` once for each "
    "`apply_gradients`. To accumulate, give the transformation straight to this library's wrappers."
)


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
        if getattr(transformation.update, "__qualname__", "").startswith("lookahead."):
            transformation = _with_slow_weights_as_state(transformation)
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
        layout = self._layout(variables)
        if layout.injected:
            fresh = self._transformation.init(_values(variables))
            _refresh_hyperparams(layout, jax.tree.leaves(fresh))
        updates, state = self._transform(pairs, objective_of(pairs))
        for slot, leaf in zip(layout.slots, jax.tree.leaves(state), strict=True):
            slot.assign(_as_data(leaf))
        for name, var in variables.items():
            self._add(var, updates[name])

    def _reads_loss(self, pairs: GradsAndVars) -> bool:
        # A chain takes any argument, so only a trace can tell whether some link uses this one.
        pairs = [pair for pair in pairs if pair[0] is not None]
        self._layout({var.name: var for _, var in pairs})

        def trial(loss: jax.Array) -> tuple[list[Any], None]:
            return jax.tree.leaves(self._transform(pairs, Objective(loss))), None

        body = control.trace_loop(trial, [np.float32(0)]).body
        return body.invars[1] in {
            *bodies.free_variables(body.eqns),
            *bodies.variables(body.outvars),
        }

    def _transform(self, pairs: GradsAndVars, objective: Objective) -> tuple[Any, Any]:
        """Returns the transformation's updates and new state, and assigns neither."""
        variables = {var.name: var for _, var in pairs}
        layout = self._layouts[frozenset(variables.values())]
        weights = {name: self._exact(var) for name, var in variables.items()}
        grads = {var.name: grad.astype(weights[var.name].dtype) for grad, var in merged(pairs)}
        state = layout.tree.unflatten(
            jax.random.wrap_key_data(jnp.asarray(slot), impl=kind) if kind else jnp.asarray(slot)
            for slot, kind in zip(layout.slots, layout.key_kinds, strict=True)
        )
        extras = _extra_arguments(self._transformation.update, grads, objective, variables)
        try:
            return self._transformation.update(grads, state, weights, **extras)
        except TypeError as error:
            if objective.value is None and "'value'" in str(error):
                raise ValueError(_NO_LOSS) from error
            raise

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


def _with_slow_weights_as_state(lookahead: Any) -> Any:
    """Adapts `optax.lookahead`, which expects a pair of fast and slow weights, to plain weights."""
    import optax  # It is slow to import, but a program that has a transformation has done so.

    def init(params: Any) -> Any:
        return lookahead.init(optax.LookaheadParams.init_synced(params)), params

    def update(grads: Any, state: Any, params: Any) -> Any:
        inner, slow = state
        updates, inner = lookahead.update(grads, inner, optax.LookaheadParams(params, slow))
        return updates.fast, (inner, optax.apply_updates(slow, updates.slow))

    return optax.GradientTransformation(init, update)


def _extra_arguments(
    update: Callable[..., Any], grads: Any, objective: Objective, variables: dict[str, Variable]
) -> dict[str, Any]:
    """Returns the keyword arguments that `update` takes, under the names that optax gives them."""

    # A line search refuses the arguments that are neither its own nor parameters of `value_fn`.
    def value_fn(params: dict[str, Any], obj_fn: Any = None, grad_fn: Any = None) -> jax.Array:
        return objective.at({variables[name]: x for name, x in params.items()})

    extras = {"grad": grads}
    if objective.value is not None:
        extras |= {"value": objective.value, "value_fn": value_fn, "obj_fn": value_fn}
        extras["grad_fn"] = lambda params, _step: jax.grad(value_fn)(params)
    takes = inspect.getfullargspec(update)
    return {
        n: x for n, x in extras.items() if takes.varkw or n in takes.args[3:] + takes.kwonlyargs
    }


def _is_transformation(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("init", "update"))


def _values(variables: dict[str, Variable]) -> dict[str, jax.Array]:
    return {n: as_float(v) if is_half(v.dtype) else jnp.asarray(v) for n, v in variables.items()}


def _as_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf)
