"""`LSTM` and `GRU`.

Flax's cells keep one matrix per gate. These layers keep Keras' fused matrices, so Keras'
initializers and weights carry over, and one matrix product covers the inputs of all time steps.
"""

from typing import Any, ClassVar, TypeAlias, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_array
from ipu_ops.layers import options
from ipu_ops.layers.constraints import Constraint
from ipu_ops.layers.keras_layer import KerasLayer, LayerOptions, LayerScope
from ipu_ops.layers.options import Activation
from ipu_ops.state.extra_losses import Regularizer
from ipu_ops.state.initializers import Initializer
from ipu_ops.state.randomness import next_rng_key

State: TypeAlias = list[jax.Array]
"""The hidden state and, for an LSTM, the cell state. Each has shape `[batch, units]`."""


class _Recurrent(KerasLayer):
    _gates: ClassVar[int]
    _states: ClassVar[int]

    def __init__(
        self, dropout: float, sequences: bool, state: bool, backwards: bool, common: LayerOptions
    ) -> None:
        self._dropout = options.fraction("dropout", dropout)
        self._return_sequences, self._return_state, self._go_backwards = sequences, state, backwards
        super().__init__(**common)

    def _set_cell(self, units: int, activation: Any, gate_activation: Any, use_bias: bool) -> None:
        self._units, self._use_bias = options.size("units", units), use_bias
        self._activation = options.activation("activation", activation)
        self._gate = options.activation("recurrent_activation", gate_activation)

    def _set_initializers(self, kernel: Any, recurrent: Any, bias: Any) -> None:
        self._kernel_init = options.initializer("kernel_initializer", kernel)
        self._recurrent_init = options.initializer("recurrent_initializer", recurrent)
        self._bias_init = options.initializer("bias_initializer", bias)

    def __call__(  # type: ignore[override]
        self,
        inputs: Any,
        *,
        initial_state: Any = None,
        mask: Any = None,
        training: bool | None = None,
    ) -> Any:
        """Runs the layer over inputs of shape `[batch, time, features]`.

        Args:
            initial_state: A list like the states that `return_state` gives. The default is zeros.
            mask: Of shape `[batch, time]`. Where it is false, a step keeps the state and repeats
                the last output, which at first is zeros.
            training: Whether `dropout` applies.

        Returns:
            The last output, or with `return_sequences` every output in the order of computation.
            With `return_state`, a list of that result followed by the final states.
        """
        return self._run(
            inputs,
            state=None if initial_state is None else self._as_state(initial_state),
            mask=None if mask is None else as_array(mask, bool),
            key=next_rng_key() if training and self._dropout else None,
        )

    def _initial_bias(self, key: jax.Array, dtype: Any) -> jax.Array:
        raise NotImplementedError

    def _step(self, state: State, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> State:
        """Returns the next state, from one step's projected input and the recurrent `kernel`."""
        raise NotImplementedError

    def _forward(
        self, scope: LayerScope, x: jax.Array, state: Any = None, mask: Any = None, key: Any = None
    ) -> Any:
        self._check_input(x, x.ndim == 3, "of shape [batch, time, features]")
        if mask is not None:
            fits = mask.shape == x.shape[:2]
            self._check_input(x, fits, f"that starts with `mask`'s {mask.shape}")
            x = jnp.where(mask[..., None], x, 0)  # A NaN in the padding would reach the gradients.
        x = nn.Dropout(self._dropout, [1], deterministic=key is None)(self._cast(x), rng=key)
        kernel, recurrent_kernel, bias = self._parameters(scope, x)

        def step(old: State, item: tuple[jax.Array, jax.Array | None]) -> tuple[State, jax.Array]:
            (product, is_real), state = item, old[1:]  # `old[0]` is the previous output.
            state = self._step(state, product, recurrent_kernel, bias)
            new = [state[0], *state]
            if is_real is not None:
                new = [jnp.where(is_real[:, None], a, b) for a, b in zip(new, old, strict=True)]
            return new, new[0]

        order = slice(None, None, -1 if self._go_backwards else 1)
        steps = x.swapaxes(0, 1)[order] @ kernel, None if mask is None else mask.T[order]
        first = self._first_state(x, state)
        (last, *state), outputs = jax.lax.scan(step, [jnp.zeros_like(first[0]), *first], steps)
        output = outputs.swapaxes(0, 1) if self._return_sequences else last
        return [output, *state] if self._return_state else output

    def _parameters(self, scope: LayerScope, x: jax.Array) -> list[jax.Array]:
        width, dtype = self._gates * self._units, self._weight_dtype
        weights = [
            scope.param("kernel", self._kernel_init, (x.shape[-1], width), dtype),
            scope.param("recurrent_kernel", self._recurrent_init, (self._units, width), dtype),
            scope.param("bias", self._initial_bias, dtype) if self._use_bias else jnp.zeros(width),
        ]
        return [weight.astype(x.dtype) for weight in weights]

    def _as_state(self, value: Any) -> State:
        is_list = isinstance(value, list | tuple) and all(as_array(x).ndim == 2 for x in value)
        return list(map(as_array, value if is_list else [value]))

    def _first_state(self, x: jax.Array, given: State | None) -> State:
        shapes = [(x.shape[0], self._units)] * self._states
        if given is None:
            return [jnp.zeros(shape, x.dtype) for shape in shapes]
        if (found := [part.shape for part in given]) != shapes:
            raise ValueError(
                f"Layer {self.name!r} expects an `initial_state` of shapes {shapes}, got {found}."
            )
        return [part.astype(x.dtype) for part in given]


class LSTM(_Recurrent):
    """A long short-term memory layer. Its two states are the hidden state and the cell state.

    The columns of `kernel`, `recurrent_kernel` and `bias` hold, in order, the input gate, the
    forget gate, the candidate and the output gate.

    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     LSTM(4, return_sequences=True)(jnp.ones((2, 5, 3))).shape
    (2, 5, 4)

    Args:
        unit_forget_bias: Start the forget gate's bias at 1.
        dropout: The fraction of input features to drop. All time steps use the same mask.
    """

    _default_name, _gates, _states = "lstm", 4, 2

    def __init__(
        self,
        units: int,
        activation: str | Activation | None = "tanh",
        recurrent_activation: str | Activation | None = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: str | Initializer = "glorot_uniform",
        recurrent_initializer: str | Initializer = "orthogonal",
        bias_initializer: str | Initializer = "zeros",
        unit_forget_bias: bool = True,
        kernel_regularizer: str | Regularizer | None = None,
        recurrent_regularizer: str | Regularizer | None = None,
        bias_regularizer: str | Regularizer | None = None,
        *,
        kernel_constraint: str | Constraint | None = None,
        recurrent_constraint: str | Constraint | None = None,
        bias_constraint: str | Constraint | None = None,
        dropout: float = 0.0,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        **common: Unpack[LayerOptions],
    ) -> None:
        self._unit_forget_bias = unit_forget_bias
        self._set_cell(units, activation, recurrent_activation, use_bias)
        self._set_initializers(kernel_initializer, recurrent_initializer, bias_initializer)
        super().__init__(dropout, return_sequences, return_state, go_backwards, common)
        self._restrict("kernel", kernel_regularizer, kernel_constraint)
        self._restrict("recurrent_kernel", recurrent_regularizer, recurrent_constraint)
        self._restrict("bias", bias_regularizer, bias_constraint)

    def _initial_bias(self, key: jax.Array, dtype: Any) -> jax.Array:
        bias = self._bias_init(key, (4 * self._units,), dtype)
        return bias.at[self._units : 2 * self._units].set(1) if self._unit_forget_bias else bias

    def _step(self, state: State, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> State:
        output, cell = state
        in_, forget, candidate, out = jnp.split(x + output @ kernel + bias[None], 4, axis=-1)
        cell = self._gate(forget) * cell + self._gate(in_) * self._activation(candidate)
        return [self._gate(out) * self._activation(cell), cell]


class GRU(_Recurrent):
    """A gated recurrent unit layer. Its only state is the hidden state, which is also its output.

    The columns of `kernel`, `recurrent_kernel` and `bias` hold, in order, the update gate, the
    reset gate and the candidate.

    Args:
        dropout: The fraction of input features to drop. All time steps use the same mask.
        reset_after: Apply the reset gate after the recurrent product rather than before. `bias`
            then has two rows, for the input and for that product.
    """

    _default_name, _gates, _states = "gru", 3, 1

    def __init__(
        self,
        units: int,
        activation: str | Activation | None = "tanh",
        recurrent_activation: str | Activation | None = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: str | Initializer = "glorot_uniform",
        recurrent_initializer: str | Initializer = "orthogonal",
        bias_initializer: str | Initializer = "zeros",
        kernel_regularizer: str | Regularizer | None = None,
        recurrent_regularizer: str | Regularizer | None = None,
        bias_regularizer: str | Regularizer | None = None,
        *,
        kernel_constraint: str | Constraint | None = None,
        recurrent_constraint: str | Constraint | None = None,
        bias_constraint: str | Constraint | None = None,
        dropout: float = 0.0,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        reset_after: bool = True,
        **common: Unpack[LayerOptions],
    ) -> None:
        self._reset_after = reset_after
        self._set_cell(units, activation, recurrent_activation, use_bias)
        self._set_initializers(kernel_initializer, recurrent_initializer, bias_initializer)
        super().__init__(dropout, return_sequences, return_state, go_backwards, common)
        self._restrict("kernel", kernel_regularizer, kernel_constraint)
        self._restrict("recurrent_kernel", recurrent_regularizer, recurrent_constraint)
        self._restrict("bias", bias_regularizer, bias_constraint)

    def _initial_bias(self, key: jax.Array, dtype: Any) -> jax.Array:
        width = 3 * self._units
        return self._bias_init(key, (2, width) if self._reset_after else (width,), dtype)

    def _step(self, state: State, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> State:
        (output,), bias = state, jnp.atleast_2d(bias)
        x_keep, x_reset, x_new = jnp.split(x + bias[:1], 3, axis=-1)
        recurrent = output @ kernel + (bias[1:] if len(bias) == 2 else 0)
        h_keep, h_reset, h_new = jnp.split(recurrent, 3, axis=-1)
        keep, reset = self._gate(x_keep + h_keep), self._gate(x_reset + h_reset)
        past = reset * h_new if self._reset_after else (reset * output) @ kernel[:, -self._units :]
        return [keep * output + (1 - keep) * self._activation(x_new + past)]
