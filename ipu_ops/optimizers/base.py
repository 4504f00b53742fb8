"""What all optimizers share."""

import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from ipu_ops.arrays import as_array, as_float
from ipu_ops.optimizers.instructions import current_instructions
from ipu_ops.profiling.categories import Category
from ipu_ops.program.collectives import cross_replica_sum
from ipu_ops.program.frames import current_frame, require_frame
from ipu_ops.program.initializers import Start
from ipu_ops.program.names import Name
from ipu_ops.program.values import Op
from ipu_ops.program.variables import Variable, declare, trainable_variables

GradsAndVars: TypeAlias = list[tuple[Any, Variable]]


class Optimizer:
    """The base of all optimizers. A subclass overrides `apply_gradients`.

    An optimizer keeps its state in variables that are named after it. So the state survives when
    the object is built again in the next trace, and it is saved with the weights.

    Args:
        use_locking: Has no effect.
        name: The prefix of its state. A second optimizer with the same one gets a number.
    """

    _category = Category.OPTIMIZER_STATE

    def __init__(self, use_locking: bool = False, name: str | None = None) -> None:
        self._state_name = Name(name or type(self).__name__, reserve=False)
        self._state: dict[str, Variable] = {}
        self._slots: dict[str, dict[str, Variable]] = {}

    if not TYPE_CHECKING:  # A type checker that saw this would accept any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if name in ("learning_rate", "lr") and type(self).__module__.startswith("ipu_ops."):
                warnings.warn(
                    f"Setting `optimizer.{name}` changes no rate. Give the optimizer a Variable "
                    "with `trainable=False` as its rate, and `assign` to that.",
                    stacklevel=2,
                )
            super().__setattr__(name, value)

    def compute_gradients(
        self, loss: Any, var_list: Iterable[Variable] | None = None
    ) -> GradsAndVars:
        """Returns `(gradient, variable)` pairs, with `None` where the loss does not reach.

        Args:
            loss: A computed value. If it is not a scalar, its sum is differentiated.
            var_list: By default, all trainable variables.
        """
        require_frame("`compute_gradients`, like `minimize`,")
        variables = trainable_variables() if var_list is None else _variables(var_list)
        if not variables:
            raise ValueError(
                "There are no variables to optimize. Make the model's variables before calling "
                "the optimizer, and for an estimator inside `model_fn`, or pass a `var_list`."
            )
        grads = current_instructions().differentiate(loss, variables)
        return list(zip(grads, variables, strict=True))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
    ) -> Op:
        """Updates each variable that has a gradient, in device code or on the host.

        Under `strategy.run` it first sums the gradients over replicas.

        Args:
            global_step: A variable to add one to.
            name: Has no effect.
        """
        pairs = [pair for pair in checked(grads_and_vars) if pair[0] is not None]
        if current_instructions().sum_replicas:
            pairs = [(cross_replica_sum(as_float(grad)), var) for grad, var in pairs]
        if pairs:
            with jax.named_scope("update"):
                self._apply(pairs)
        if global_step is not None:
            global_step.assign_add(1)
        return Op()

    def minimize(
        self,
        loss: Any,
        global_step: Variable | None = None,
        var_list: Iterable[Variable] | None = None,
    ) -> Op:
        """`compute_gradients`, then `apply_gradients`. In evaluation it does nothing."""
        frame = current_frame()
        if frame and frame.tracing.frozen:
            return Op()
        pairs = self.compute_gradients(loss, var_list=var_list)
        return self.apply_gradients(pairs, **given(global_step=global_step))

    def get_slot(self, var: Variable, name: str) -> Variable | None:
        """The state called `name` that this optimizer keeps for `var`, if there is one."""
        return self._slots.get(name, {}).get(var.name)

    def get_slot_names(self) -> list[str]:
        return sorted(self._slots)

    def variables(self) -> list[Variable]:
        """All of this optimizer's state so far."""
        return list(self._state.values())

    def _apply(self, pairs: GradsAndVars) -> None:
        raise NotImplementedError(f"{type(self).__name__} must override `apply_gradients`.")

    def _slot(self, var: Variable, name: str, *, fill: float = 0, dtype: Any = None) -> Variable:
        """State with the shape of `var`. Half-precision weights get float32 state."""
        dtype = dtype or jnp.promote_types(var.dtype, jnp.float32)
        slot = self._declare(
            f"{var.name}/{self._state_name}/{name}", filled(var.shape, fill, dtype)
        )
        self._slots.setdefault(name, {})[var.name] = slot
        return slot

    def _counter(self, name: str) -> Variable:
        return self._declare(f"{self._state_name}/{name}", filled((), 0, np.int32))

    def _declare(self, name: str, start: Start) -> Variable:
        self._state[name] = declare(
            name, start, trainable=False, maker=self, category=self._category
        )
        return self._state[name]


def checked(grads_and_vars: Iterable[tuple[Any, Variable]]) -> GradsAndVars:
    """Lists the pairs, with each gradient as an array of its variable's shape, or `None`."""
    pairs = []
    for pair in grads_and_vars:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[1], Variable)):
            raise TypeError(f"Expected (gradient, variable) pairs, got {pair!r:.120}.")
        grad, var = pair
        grad = None if grad is None else jnp.asarray(as_array(grad))
        if grad is not None and grad.shape != var.shape:
            raise ValueError(
                f"The gradient for {var.name!r} has shape {grad.shape}, not {var.shape}."
            )
        pairs.append((grad, var))
    if not pairs:
        raise ValueError("`apply_gradients` was given no (gradient, variable) pairs.")
    return pairs


def merged(pairs: GradsAndVars) -> GradsAndVars:
    """Adds up the gradients of each variable that is listed more than once."""
    grads: dict[Variable, Any] = {}
    for grad, var in pairs:
        if grads.get(var) is None:
            grads[var] = grad
        elif grad is not None:
            grads[var] += grad
    return [(grad, var) for var, grad in grads.items()]


def given(**options: Any) -> dict[str, Any]:
    """The options that are not `None`, since a user's override may not accept the others."""
    return {name: value for name, value in options.items() if value is not None}


def clip_by_global_norm(t_list: Iterable[Any], clip_norm: Any) -> tuple[list[Any], jax.Array]:
    """Scales arrays so that their joint L2 norm is at most `clip_norm`. A `None` stays.

    >>> clipped, norm = clip_by_global_norm([3.0, None, 4.0], 2.5)
    >>> float(clipped[0]), clipped[1], float(norm)
    (1.5, None, 5.0)

    Returns:
        The arrays, and their norm before clipping.
    """
    arrays = [None if x is None else jnp.asarray(as_array(x)) for x in t_list]
    norm = jnp.sqrt(sum(jnp.sum(x.astype(jnp.float32) ** 2) for x in arrays if x is not None))
    scale = jnp.where(norm <= clip_norm, 1, clip_norm / norm)
    return [None if x is None else (x * scale).astype(x.dtype) for x in arrays], norm


def _variables(var_list: Any) -> list[Variable]:
    variables = [var_list] if isinstance(var_list, Variable) else list(var_list)
    for variable in variables:
        if not isinstance(variable, Variable):
            raise TypeError(f"`var_list` must hold Variables, got {variable!r:.80}.")
    return list(dict.fromkeys(variables))


def filled(shape: tuple[int, ...], fill: float, dtype: Any) -> Start:
    """The start of a variable whose elements are all `fill`."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return ShapedArray(shape, dtype), lambda: np.full(shape, fill, dtype)
