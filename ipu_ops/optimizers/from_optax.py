"""An optax transformation as an optimizer."""

from typing import Any

import jax

from ipu_ops.arrays import is_key
from ipu_ops.optimizers.base import GradsAndVars, Optimizer, merged
from ipu_ops.program.initializers import starts_from
from ipu_ops.program.variables import Variable


class OptaxOptimizer(Optimizer):
    """Updates variables with an optax transformation.

    The transformation sees a flat `{variable name: array}` dict of the variables that have a
    gradient, so masks go by name. Its schedules count updates, and its state is saved as
    `<name>/<leaf path>`. A wrapper that is given a bare transformation makes one of these.
    """

    def __init__(self, transformation: Any, name: str = "Optax") -> None:
        if not _is_transformation(transformation):
            raise TypeError(
                f"Expected an optax transformation such as `optax.adam(1e-3)`, got "
                f"{transformation!r:.80}."
            )
        super().__init__(name=name)
        self._transformation = transformation
        self._layouts: dict[tuple[Variable, ...], Any] = {}

    def _apply(self, pairs: GradsAndVars) -> None:
        variables = {var.name: var for _, var in pairs}
        slots, key_kinds, tree = self._layout(tuple(variables.values()))
        state = tree.unflatten(
            jax.random.wrap_key_data(_value(slot), impl=kind) if kind else _value(slot)
            for slot, kind in zip(slots, key_kinds, strict=True)
        )
        grads = {var.name: grad.astype(var.dtype) for grad, var in merged(pairs)}
        updates, state = self._transformation.update(grads, state, _value(variables))
        for slot, leaf in zip(slots, jax.tree.leaves(state), strict=True):
            slot.assign(_as_data(leaf))
        for name, var in variables.items():
            var.assign_add(updates[name])

    def _layout(self, variables: tuple[Variable, ...]) -> Any:
        """The variables that hold the state's leaves, which leaves are keys, and its structure."""

        def initialize() -> tuple[list[Any], Any]:
            state = self._transformation.init(_value({var.name: var for var in variables}))
            items, tree = jax.tree.flatten_with_path(state)
            paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in items]
            kinds = [jax.random.key_impl(leaf) if is_key(leaf) else None for _, leaf in items]
            return [_as_data(leaf) for _, leaf in items], (paths, kinds, tree)

        if variables not in self._layouts:
            starts, (paths, kinds, tree) = starts_from(initialize)
            names = (f"{self._state_name}/{path}".rstrip("/") for path in paths)
            self._layouts[variables] = list(map(self._declare, names, starts)), kinds, tree
        return self._layouts[variables]


def as_optimizer(optimizer: Any) -> Optimizer:
    """Accepts an optimizer or an optax transformation."""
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


def _value(nest: Any) -> Any:
    return jax.tree.map(lambda value: value, nest)  # A variable flattens to its value.


def _as_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else jax.numpy.asarray(leaf)
