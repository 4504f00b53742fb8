"""The base class of optimizers, and helpers for (gradient, variable) pairs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from ipu_ops.arrays import as_array, as_dtype, as_float
from ipu_ops.precision import NARROW, x64_if
from ipu_ops.program.autodiff import scale_loss
from ipu_ops.program.settings import FixedSettings
from ipu_ops.program.sparse import used_rows, where_used
from ipu_ops.state.initializers import Start
from ipu_ops.state.names import Name, current_namespace
from ipu_ops.state.registry import current_registry
from ipu_ops.state.variables import Variable, cell_of, declare, trainable_variables
from ipu_ops.tracing.cells import Category
from ipu_ops.tracing.collectives import cross_replica_sum
from ipu_ops.tracing.frames import current_frame, require_frame
from ipu_ops.tracing.values import Op
from ipu_ops.training.instructions import current_instructions, instructing
from ipu_ops.training.objective import Objective

GradsAndVars: TypeAlias = list[tuple[Any, Variable]]
P = ParamSpec("P")


def _skipped_in_evaluation(update: Callable[P, Op]) -> Callable[P, Op]:
    @functools.wraps(update)
    def skipping(*args: P.args, **kwargs: P.kwargs) -> Op:
        frame = current_frame()
        return Op() if frame and frame.tracing.frozen else update(*args, **kwargs)

    return skipping


class Optimizer(FixedSettings):
    """The base of all optimizers. A subclass overrides `apply_gradients`.

    An optimizer keeps its state in variables that are named after it. So the state survives when
    the object is built again in the next trace, and it is saved with the weights. In evaluation
    and prediction, `minimize` and `apply_gradients` do nothing, in a subclass too.

    Args:
        use_locking: Has no effect.
        name: The prefix of its variables' names. A name that is taken gets a numeric suffix.
    """

    _category = Category.OPTIMIZER_STATE

    def __init__(self, use_locking: bool = False, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"An optimizer's `name` must be a string, got {name!r}.")
        self._state_name = Name(name or type(self).__name__, reserve=False)
        self._state: dict[str, Variable] = {}
        self._slots: dict[str, dict[str, Variable]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "apply_gradients" in vars(cls):
            cls.apply_gradients = _skipped_in_evaluation(cls.apply_gradients)  # type: ignore[method-assign]

    def compute_gradients(
        self, loss: Any, var_list: Iterable[Variable] | None = None
    ) -> GradsAndVars:
        """Returns `(gradient, variable)` pairs, with `None` for a variable that `loss` ignores.

        Args:
            loss: A computed value. If it is not a scalar, its sum is differentiated.
            var_list: By default, all trainable variables.
        """
        require_frame("`compute_gradients`, like `minimize`,")
        variables = trainable_variables() if var_list is None else _variables(var_list)
        if not variables and var_list is not None:
            names = [variable.name for variable in trainable_variables()]
            raise ValueError(
                "`var_list` is empty, so there are no variables to optimize. A layer has none "
                f"before its first call. The trainable variables so far are {names!s:.400}."
            )
        if not variables:
            raise ValueError(
                "There are no variables to optimize. Make the model's variables before calling "
                "the optimizer, and for an estimator inside `model_fn`, or pass a `var_list`. Wrap "
                "a model of another library in a layer, and check any `trainable` rule."
            )
        _check_losses_were_read()
        if (scale := self._loss_scale()) is not None:
            loss, _ = scale_loss(loss, scale)
        grads = current_instructions().differentiate(loss, variables)
        pairs = list(zip(grads, variables, strict=True))
        Objective.record(loss, updated(pairs))
        return pairs

    @_skipped_in_evaluation
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
    ) -> Op:
        """Updates each variable that has a gradient, in device code or on the host.

        Under `strategy.run`, the gradients are first summed over replicas.

        Args:
            global_step: A variable to add one to.
            name: Has no effect.
        """
        pairs = [pair for pair in checked(grads_and_vars) if pair[0] is not None]
        _check_global_step(global_step, pairs)
        objective = objective_of(pairs)
        if current_instructions().sum_replicas:
            pairs = [(cross_replica_sum(as_float(grad)), var) for grad, var in pairs]
            objective = objective.over_replicas(cross_replica_sum)
        if pairs:
            with jax.named_scope("update"), _precise(var for _, var in pairs):
                with instructing(objective=objective):
                    self._apply(pairs)
                for var in updated(pairs):
                    if var.constraint:
                        var.assign(var.constraint(as_float(var)))
            self._claim(pairs)
        if global_step is not None:
            global_step.assign_add(1)
        return Op()

    @_skipped_in_evaluation
    def minimize(
        self,
        loss: Any,
        global_step: Variable | None = None,
        var_list: Iterable[Variable] | None = None,
    ) -> Op:
        """Computes the gradients of `loss` and updates the variables with them."""
        pairs = self.compute_gradients(loss, var_list=var_list)
        return self.apply_gradients(pairs, **given(global_step=global_step))

    def get_slot(self, var: Variable, name: str) -> Variable | None:
        """Returns the slot (per-variable state, such as `"momentum"`) of `var`, or `None`."""
        return self._slots.get(name, {}).get(var.name)

    def get_slot_names(self) -> list[str]:
        return sorted(self._slots)

    def variables(self) -> list[Variable]:
        """Returns the state variables that this optimizer has created so far."""
        return list(self._state.values())

    # The library's own optimizers, and those of its front ends, build on the methods below.

    def _apply(self, pairs: GradsAndVars) -> None:
        raise NotImplementedError(f"{type(self).__name__} must override `apply_gradients`.")

    def _loss_scale(self) -> float | Variable | None:
        """Returns the factor by which to scale the loss before differentiating, or `None`."""
        return None

    def _claim(self, pairs: GradsAndVars) -> None:
        """Records what it updates, by which a resumed run finds its state under any number."""
        if self._state:
            names = current_registry().updated.setdefault(str(self._state_name), set())
            names.update(var.name for var in updated(pairs))

    def _reads_loss(self, pairs: GradsAndVars) -> bool:
        """Returns whether an update with these gradients needs the value of their loss."""
        return False

    def _reduces_first(self) -> bool:
        instructions = current_instructions()
        is_standard = type(self).apply_gradients is Optimizer.apply_gradients
        return is_standard and instructions.sum_replicas and instructions.guard is None

    def _slot(
        self, var: Variable, name: str, *, fill: float = 0, dtype: Any = None, shape: Any = None
    ) -> Variable:
        """Returns `var`'s state variable `name`, which by default has the shape of `var`."""
        dtype = dtype or jnp.promote_types(var.dtype, jnp.float32)
        start = filled(var.shape if shape is None else shape, fill, dtype)
        slot = self._declare(self._slot_name(var, name), start)
        self._slots.setdefault(name, {})[var.name] = slot
        return slot

    def _slot_name(self, var: Variable, name: str) -> str:
        return f"{var.name}/{self._state_name}/{name}"

    def _add(self, var: Variable, update: Any) -> None:
        """Adds `update` to `var`. In half precision, the rounding error joins the next update."""
        if not is_half(var.dtype):
            var.assign_add(update)
            return
        remainder = self._remainder(var)
        old, total = as_float(var), remainder + update
        # Without the barrier XLA skips the rounding, and the remainder is always zero.
        new = jax.lax.optimization_barrier((old + total).astype(var.dtype))
        rest = jnp.where(jnp.isfinite(new), total - (as_float(new) - old), 0)
        var.assign(where_used(used_rows(update, var), new, var))
        remainder.assign(where_used(used_rows(update, var), rest, remainder))

    def _exact(self, var: Variable) -> jax.Array:
        """Returns the value of `var`, in at least float32 and with any rounding error put back."""
        return self._remainder(var) + as_float(var) if is_half(var.dtype) else jnp.asarray(var)

    def _remainder(self, var: Variable) -> Variable:
        remainder = self._slot(var, "remainder")
        cell_of(remainder).is_optional = True
        return remainder

    def _counter(self, name: str) -> Variable:
        return self._declare(f"{self._state_name}/{name}", filled((), 0, np.int32))

    def _declare(self, name: str, start: Start) -> Variable:
        variable = declare(name, start, trainable=False, maker=self, category=self._category)
        self._state[name] = variable
        return variable


def reduces_first(optimizer: Optimizer) -> bool:
    """Returns whether `optimizer` sums or averages gradients over all replicas before other use."""
    return optimizer._reduces_first()  # noqa: SLF001 (the class is this module's)


def reads_loss(optimizer: Optimizer, pairs: GradsAndVars) -> bool:
    """Returns whether `optimizer` needs the value of the loss to apply `pairs`."""
    return optimizer._reads_loss(pairs)  # noqa: SLF001 (the class is this module's)


def objective_of(pairs: GradsAndVars) -> Objective:
    """Returns the loss that `pairs` are the gradients of, as the wrappers have combined it."""
    return current_instructions().objective or Objective.take(updated(pairs))


def checked(grads_and_vars: Iterable[tuple[Any, Variable]]) -> GradsAndVars:
    """Validates (gradient, variable) pairs, and converts each gradient to an array or `None`."""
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
            grads[var] = as_float(grads[var]) + grad
    return [(grad, var) for var, grad in grads.items()]


def updated(pairs: GradsAndVars) -> list[Variable]:
    """Returns the variables that have a gradient, each once."""
    return list(dict.fromkeys(var for grad, var in pairs if grad is not None))


def given(**options: Any) -> dict[str, Any]:
    """Returns the options that are not `None`, as a user's override may lack those parameters."""
    return {name: value for name, value in options.items() if value is not None}


def clip_by_global_norm(t_list: Iterable[Any], clip_norm: Any) -> tuple[list[Any], jax.Array]:
    """Scales arrays so that their joint L2 norm is at most `clip_norm`, skipping any `None`.

    >>> clipped, norm = clip_by_global_norm([3.0, None, 4.0], 2.5)
    >>> float(clipped[0]), clipped[1], float(norm)
    (1.5, None, 5.0)

    Returns:
        The arrays, and their norm before clipping.
    """
    arrays = [None if x is None else jnp.asarray(as_array(x)) for x in t_list]
    with _precise(present := [x for x in arrays if x is not None]):
        norm = _joint_norm(present)
        scale = jnp.where(norm <= clip_norm, 1, clip_norm / norm)
        return [None if x is None else _scaled(x, scale) for x in arrays], norm


def _joint_norm(arrays: list[jax.Array]) -> jax.Array:
    sizes = [jnp.abs(as_float(array)) for array in arrays]
    largest = jnp.array([jnp.max(x, initial=0) for x in sizes]).max(initial=0)
    unit = jnp.where(largest > 2.0**32, 2.0**80, 1.0)  # Keeps the squares from overflowing.
    return unit * jnp.sqrt(sum(jnp.sum((x / unit) ** 2) for x in sizes))


def _precise(values: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that enables JAX's 64-bit mode in eager code if any value is 64-bit."""
    return x64_if(current_frame() is None and any(value.dtype in NARROW for value in values))


def _scaled(array: jax.Array, scale: jax.Array) -> jax.Array:
    product = as_float(array) * scale
    return product.astype(array.dtype) if jnp.issubdtype(array.dtype, jnp.inexact) else product


def is_half(dtype: Any) -> bool:
    """Returns whether `dtype` is a floating-point type narrower than float32."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def _check_global_step(global_step: Any, pairs: GradsAndVars) -> None:
    is_weight = any(var is global_step for _, var in pairs)
    if is_weight or isinstance(global_step, list | tuple):
        raise TypeError(
            f"`global_step` must be a counter, got {global_step!r:.80}. To choose the variables to "
            "train, pass `var_list` by keyword."
        )


def _check_losses_were_read() -> None:
    if (namespace := current_namespace()) and namespace.unread_losses:
        raise ValueError(
            f"The loss leaves out {namespace.unread_losses[0][1]}. After each call of the layer, "
            "add `sum(layer.losses)` to the loss, or add `losses.get_regularization_loss()` once "
            "for all layers. To train without it, read one of those and leave it unused."
        )


def _variables(var_list: Any) -> list[Variable]:
    variables = [var_list] if isinstance(var_list, Variable) else list(var_list)
    for variable in variables:
        if not isinstance(variable, Variable):
            raise TypeError(f"`var_list` must hold Variables, got {variable!r:.80}.")
    return list(dict.fromkeys(variables))


def filled(shape: tuple[int, ...], fill: float, dtype: Any) -> Start:
    """Returns the abstract value and the initializer of an array full of `fill`, for `declare`."""
    dtype = as_dtype(dtype)
    return ShapedArray(shape, dtype), lambda: np.broadcast_to(np.asarray(fill, dtype), shape)
