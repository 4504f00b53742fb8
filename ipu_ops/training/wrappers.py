"""Optimizers that wrap another optimizer and transform the gradients that it receives."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ipu_ops.state.variables import Variable
from ipu_ops.tracing.collectives import cross_replica_mean
from ipu_ops.tracing.values import Op
from ipu_ops.training.from_optax import as_optimizer
from ipu_ops.training.instructions import current_instructions, instructing
from ipu_ops.training.optimizer import (
    GradsAndVars,
    Optimizer,
    checked,
    given,
    objective_of,
    reads_loss,
    updated,
)


class Wrapper(Optimizer):
    """An optimizer that delegates to an inner optimizer or optax transformation."""

    def __init__(self, opt: Any, name: str) -> None:
        self._opt = as_optimizer(opt)
        super().__init__(name=name)

    @property
    def learning_rate(self) -> Any:
        """The inner optimizer's learning rate."""
        return self._opt.learning_rate  # type: ignore[attr-defined]

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        _ = self.learning_rate  # Raises if the inner optimizer has no rate.
        self._opt.learning_rate = rate  # type: ignore[attr-defined]

    lr = learning_rate

    def compute_gradients(
        self, loss: Any, var_list: Iterable[Variable] | None = None, **options: Any
    ) -> GradsAndVars:
        return self._opt.compute_gradients(loss, **given(var_list=var_list), **options)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
        **options: Any,
    ) -> Op:
        options |= given(global_step=global_step, name=name)

        def apply(pairs: GradsAndVars) -> None:
            self._opt.apply_gradients(pairs, **options)

        is_innermost = not isinstance(self._opt, Wrapper)
        forward = functools.partial(_update, apply) if is_innermost else apply
        pairs = checked(grads_and_vars)
        with instructing(objective=objective_of(pairs)):
            self._process_gradients(pairs, forward)
        self._claim(pairs)
        return Op()

    def get_slot(self, var: Variable, name: str) -> Variable | None:
        return self._opt.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._opt.get_slot_names()

    def variables(self) -> list[Variable]:
        return [*self._opt.variables(), *super().variables()]

    def _reads_loss(self, pairs: GradsAndVars) -> bool:
        return reads_loss(self._opt, pairs)

    def _process_gradients(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> None:
        apply(pairs)


def _update(apply: Callable[[GradsAndVars], Any], pairs: GradsAndVars) -> None:
    """Runs the update rule `apply`, with what the wrappers have asked to be done around it."""
    instructions = current_instructions()

    def update(pairs: GradsAndVars) -> None:
        apply(pairs)
        if instructions.after_update:
            for var in updated(pairs):
                instructions.after_update(var)

    with instructing(guard=None, after_update=None):
        if instructions.guard:
            instructions.guard(pairs, update)
        else:
            update(pairs)


def has_optimizer(optimizer: Optimizer, kind: type[Optimizer]) -> bool:
    """Returns whether `optimizer`, or any optimizer that it wraps, is an instance of `kind`."""
    while isinstance(optimizer, Wrapper) and not isinstance(optimizer, kind):
        optimizer = optimizer._opt
    return isinstance(optimizer, kind)


def map_gradients(fn: Callable[[Any, Variable], Any], pairs: GradsAndVars) -> GradsAndVars:
    return [(None if grad is None else fn(grad, var), var) for grad, var in pairs]


class CrossReplicaOptimizer(Wrapper):
    """Averages gradients over replicas before the update, so all keep the same weights."""

    def __init__(self, opt: Any, name: str = "CrossReplicaOptimizer") -> None:
        super().__init__(opt, name)

    def _process_gradients(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> None:
        objective = objective_of(pairs).over_replicas(cross_replica_mean)
        # A strategy must not reduce them a second time.
        with instructing(objective=objective, sum_replicas=False):
            apply(map_gradients(lambda grad, _: cross_replica_mean(grad), pairs))


class ShardedOptimizer(Wrapper):
    """Acts exactly as `optimizer` does, since gradients always run on their forward pass's IPU."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, "ShardedOptimizer")


class MapGradientOptimizer(Wrapper):
    """Replaces each gradient with `gradient_mapping_function(gradient, variable)`.

    The function is called in `compute_gradients`, so it receives the gradient of one mini-batch on
    one replica, before any accumulation or averaging, however the wrappers are nested.
    """

    def __init__(
        self,
        wrapped_optimizer: Any,
        gradient_mapping_function: Callable[[Any, Variable], Any],
        name: str = "MapGradientOptimizer",
    ) -> None:
        if not callable(gradient_mapping_function):
            raise TypeError(
                "`gradient_mapping_function` must be a function of (gradient, variable), got "
                f"{gradient_mapping_function!r:.80}."
            )
        super().__init__(wrapped_optimizer, name)
        self._map = gradient_mapping_function

    def compute_gradients(
        self, loss: Any, var_list: Iterable[Variable] | None = None, **options: Any
    ) -> GradsAndVars:
        return map_gradients(self._map, super().compute_gradients(loss, var_list, **options))
