"""TensorFlow's optimizers. A learning rate may be a number, a device value or a function.

In the formulas, `w` is a weight, `g` its gradient, `a` its velocity and `rate` the learning rate.
"""

import inspect
import math
import numbers
import weakref
from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_array
from ipu_ops.program.sparse import used_rows, where_used
from ipu_ops.state.store import VariableStore
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.frames import current_frame
from ipu_ops.training.optimizer import GradsAndVars, Optimizer


class _Elementwise(Optimizer):
    """An optimizer that updates each variable independently, computing in at least float32."""

    def __init__(self, learning_rate: Any, name: str) -> None:
        _check_rate(learning_rate)
        super().__init__(name=name)
        self._made_in = _current_frame_ref()
        if current_frame() is None and isinstance(learning_rate, numbers.Real):
            with VariableStore():  # A separate store keeps the rate out of checkpoints.
                learning_rate = Variable(float(learning_rate), False, "learning_rate")
        self._learning_rate = learning_rate

    @property
    def learning_rate(self) -> Any:
        """The learning rate. If the constructor got a number in eager code, this is a variable."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        _check_rate(rate)
        old = vars(self).get("_learning_rate")  # A subclass may set it before `__init__`.
        if isinstance(old, Variable) and not (callable(rate) or isinstance(rate, Variable)):
            old.assign(rate)
        elif old is None or self._made_in == _current_frame_ref():
            self._learning_rate = rate
        else:
            raise ValueError(
                "This optimizer's rate is fixed in the code that made it. To change it from the "
                "host or in a loop, pass a Variable with `trainable=False` as the rate."
            )

    lr = learning_rate

    def _apply(self, pairs: GradsAndVars) -> None:
        rate = self._rate()
        for grad, var in pairs:
            grad = grad.astype(jnp.promote_types(var.dtype, jnp.float32))
            self._add(var, -self._step(grad, var, rate))

    def _rate(self) -> Any:
        rate = self._learning_rate() if callable(self._learning_rate) else self._learning_rate
        # A Python number takes on the precision of each weight.
        return float(rate) if isinstance(rate, numbers.Real) else as_array(rate)

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        """Updates the optimizer's state for `var`, and returns what to subtract from `var`."""
        raise NotImplementedError


class GradientDescentOptimizer(_Elementwise):
    """Plain gradient descent: `w -= rate * g`."""

    def __init__(
        self, learning_rate: Any, use_locking: bool = False, name: str = "GradientDescent"
    ) -> None:
        super().__init__(learning_rate, name)

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        return rate * grad


class MomentumOptimizer(_Elementwise):
    """Gradient descent with momentum: `a = momentum * a + g`, then `w -= rate * a`.

    With `use_nesterov`, the update is `w -= rate * (g + momentum * a)`.
    """

    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, name)
        self._momentum, self._use_nesterov = momentum, use_nesterov

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        slot = self._slot(var, "momentum")
        slot.assign(velocity := self._momentum * slot + grad)
        return rate * (grad + self._momentum * velocity if self._use_nesterov else velocity)


class SGD(_Elementwise):
    """Gradient descent with momentum as in Keras: `a = momentum * a - rate * g`, `w += a`."""

    momentum: Any

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        nesterov: bool = False,
        name: str = "SGD",
    ) -> None:
        super().__init__(learning_rate, name)
        self.momentum, self._nesterov = momentum, nesterov

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        if isinstance(self.momentum, int | float) and not self.momentum:
            return rate * grad
        slot = self._slot(var, "momentum")
        slot.assign(velocity := self.momentum * slot - rate * grad)
        return rate * grad - self.momentum * velocity if self._nesterov else -velocity


class AdamOptimizer(_Elementwise):
    """Adam: `w -= rate * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + epsilon)`.

    `m` and `v` are the moving averages of `g` and `g**2`, and `t` counts the updates. Unlike in
    optax, `epsilon` is added to the root of `v` before its bias correction.
    """

    _is_lazy = False

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adam",
    ) -> None:
        super().__init__(learning_rate, name)
        self._beta1, self._beta2, self._epsilon = beta1, beta2, epsilon

    def _apply(self, pairs: GradsAndVars) -> None:
        self._counter("step").assign_add(1)
        super()._apply(pairs)

    def _rate(self) -> Any:
        def correction(beta: Any) -> jax.Array:  # 1 - beta**t, without its rounding in float32.
            return -jnp.expm1(jnp.asarray(self._counter("step")) * jnp.log1p(beta - 1.0))

        return super()._rate() * jnp.sqrt(correction(self._beta2)) / correction(self._beta1)

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        used = used_rows(grad, var) if self._is_lazy else None
        m = _average(self._slot(var, "m"), grad, self._beta1, used)
        v = _average(self._slot(var, "v"), _squared(grad), self._beta2, used)
        return where_used(used, rate * m / (jnp.sqrt(v) + self._epsilon), 0)


class LazyAdamOptimizer(AdamOptimizer):
    """Adam that leaves a table's row, and its `m` and `v`, alone while the row has no gradient.

    A step then costs the same for any size of table, but the weights differ from Adam's. Other
    variables get Adam's update, and `t` counts all updates. The state has Adam's names.
    """

    _is_lazy = True


class RMSPropOptimizer(_Elementwise):
    """RMSProp: `a = momentum * a + rate * g / sqrt(s + epsilon)`, then `w -= a`.

    `s` is the moving average of `g**2`, and unlike in optax it starts at 1. If `centered`, the
    square of the moving average of `g` is subtracted from `s`.
    """

    def __init__(
        self,
        learning_rate: Any,
        decay: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        name: str = "RMSProp",
    ) -> None:
        super().__init__(learning_rate, name)
        self._decay, self._momentum = decay, momentum
        self._epsilon, self._centered = epsilon, centered

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        spread = _average(self._slot(var, "rms", fill=1), _squared(grad), self._decay)
        if self._centered:
            spread -= _squared(_average(self._slot(var, "mg"), grad, self._decay))
        slot = self._slot(var, "momentum")
        slot.assign(step := self._momentum * slot + rate * grad / jnp.sqrt(spread + self._epsilon))
        return step


class AdagradOptimizer(_Elementwise):
    """Adagrad: `s += g**2`, then `w -= rate * g / sqrt(s)`.

    `s` starts at `initial_accumulator_value`, which must be positive.
    """

    def __init__(
        self,
        learning_rate: Any,
        initial_accumulator_value: float = 0.1,
        use_locking: bool = False,
        name: str = "Adagrad",
    ) -> None:
        _check_number("initial_accumulator_value", initial_accumulator_value, "positive")
        super().__init__(learning_rate, name)
        self._start = initial_accumulator_value

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        slot = self._slot(var, "accumulator", fill=self._start)
        slot.assign(squares := slot + _squared(grad))
        return rate * grad / jnp.sqrt(squares)


class AdadeltaOptimizer(_Elementwise):
    """Adadelta: `u = g * sqrt(d + epsilon) / sqrt(s + epsilon)`, then `w -= rate * u`.

    `s` is the moving average of `g**2`, and `d` that of the earlier `u**2`. Both decay by `rho`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.95,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adadelta",
    ) -> None:
        super().__init__(learning_rate, name)
        self._rho, self._epsilon = rho, epsilon

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        squares = _average(self._slot(var, "accum"), _squared(grad), self._rho)
        updates = self._slot(var, "accum_update")
        update = grad * jnp.sqrt(updates + self._epsilon) / jnp.sqrt(squares + self._epsilon)
        _average(updates, _squared(update), self._rho)
        return rate * update


class FtrlOptimizer(_Elementwise):
    """FTRL-Proximal (McMahan et al., 2013), whose L1 penalty makes weights exactly zero.

    With `q(s) = s**-learning_rate_power / rate`, a step is `z += g - (q(s + g**2) - q(s)) * w` and
    `s += g**2`. Then `w = (clip(z, -l1, l1) - z) / (q(s) + beta / rate + 2 * l2)`. A table's row
    stays as it is while it has no gradient.

    Args:
        l2_shrinkage_regularization_strength: Adds twice this times `w` to `g` in the step of `z`.
    """

    def __init__(
        self,
        learning_rate: Any,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Any = 0.0,
        l2_regularization_strength: Any = 0.0,
        use_locking: bool = False,
        name: str = "Ftrl",
        *,
        l2_shrinkage_regularization_strength: Any = 0.0,
        beta: Any = None,
    ) -> None:
        self._l1, self._l2 = l1_regularization_strength, l2_regularization_strength
        self._shrinkage = l2_shrinkage_regularization_strength
        self._beta = 0.0 if beta is None else beta
        _check_number("learning_rate_power", learning_rate_power, "zero or negative")
        for argument, value in {
            "initial_accumulator_value": initial_accumulator_value,
            "l1_regularization_strength": self._l1,
            "l2_regularization_strength": self._l2,
            "l2_shrinkage_regularization_strength": self._shrinkage,
            "beta": self._beta,
        }.items():
            _check_number(argument, value, "zero or positive")
        super().__init__(learning_rate, name)
        self._power, self._start = -learning_rate_power, initial_accumulator_value

    def _step(self, grad: jax.Array, var: Variable, rate: Any) -> jax.Array:
        def q(squares: Any) -> jax.Array:
            return (jnp.sqrt(squares) if self._power == 0.5 else squares**self._power) / rate

        used, weights = used_rows(grad, var), jnp.asarray(var, grad.dtype)
        slot, linear = self._slot(var, "accum", fill=self._start), self._slot(var, "linear")
        squares = slot + _squared(grad)
        z = linear + grad + (2 * self._shrinkage - (q(squares) - q(jnp.asarray(slot)))) * weights
        slot.assign(squares)
        linear.assign(where_used(used, z, linear))
        new = (jnp.clip(z, -self._l1, self._l1) - z) / (
            q(squares) + self._beta / rate + 2 * self._l2
        )
        return where_used(used, weights - jnp.where(jnp.abs(z) <= self._l1, 0, new), 0)


def _check_number(argument: str, value: Any, rule: str) -> None:
    """Raises unless `value` has one of the signs in `rule`. A device value is not checked."""
    if isinstance(value, numbers.Real):
        sign = "zero" if value == 0 else "negative" if value < 0 else "positive"
        if sign not in rule or not math.isfinite(value):
            raise ValueError(f"`{argument}` must be finite and {rule}, got {value!r}.")


def _current_frame_ref() -> object:
    frame = current_frame()
    return frame and weakref.ref(frame)


def _check_rate(rate: Any) -> None:
    if rate is None or isinstance(rate, str):
        raise TypeError(f"`learning_rate` must be a number, an array or a function, got {rate!r}.")
    if callable(rate):
        try:
            inspect.signature(rate).bind()
        except TypeError as error:
            raise TypeError(
                "A `learning_rate` that is a function must take no arguments. Call a schedule on "
                "the step yourself, or give it to an optax optimizer, as in `optax.sgd(schedule)`."
            ) from error


def _squared(x: jax.Array) -> jax.Array:
    return (x * x.conj()).real if jnp.iscomplexobj(x) else x**2


def _average(slot: Variable, sample: jax.Array, decay: Any, used: Any = None) -> jax.Array:
    average = decay * slot + (1 - decay) * sample
    slot.assign(where_used(used, average, slot))
    return average
