"""`Dense`, `Embedding`, `Flatten` and `Dropout`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_array
from ipu_ops.layers import options
from ipu_ops.layers.constraints import Constraint
from ipu_ops.layers.keras_layer import KerasLayer, LayerOptions, LayerScope
from ipu_ops.layers.options import Activation
from ipu_ops.nn.embedding import check_combiner, embedding_bag, embedding_lookup
from ipu_ops.state.extra_losses import Regularizer
from ipu_ops.state.initializers import Initializer
from ipu_ops.state.randomness import next_rng_key


class Dense(KerasLayer):
    """Computes `activation(inputs @ kernel + bias)` over the last axis.

    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     layer = Dense(1, kernel_initializer="ones")
    ...     print(layer([[1, 2], [3, 4]]).tolist(), layer.variables)
    [[3.0], [7.0]] [<Variable 'dense/kernel' float32[2, 1]>, <Variable 'dense/bias' float32[1]>]
    """

    _default_name = "dense"

    def __init__(
        self,
        units: int,
        activation: str | Activation | None = None,
        use_bias: bool = True,
        kernel_initializer: str | Initializer = "glorot_uniform",
        bias_initializer: str | Initializer = "zeros",
        kernel_regularizer: str | Regularizer | None = None,
        bias_regularizer: str | Regularizer | None = None,
        *,
        kernel_constraint: str | Constraint | None = None,
        bias_constraint: str | Constraint | None = None,
        **common: Unpack[LayerOptions],
    ) -> None:
        self._activation = options.activation("activation", activation)
        self._options: dict[str, Any] = {
            "features": options.size("units", units),
            "use_bias": use_bias,
            "kernel_init": options.initializer("kernel_initializer", kernel_initializer),
            "bias_init": options.initializer("bias_initializer", bias_initializer),
        }
        super().__init__(**common)
        self._restrict("kernel", kernel_regularizer, kernel_constraint)
        self._restrict("bias", bias_regularizer, bias_constraint)

    def _forward(self, scope: LayerScope, x: jax.Array) -> jax.Array:
        self._check_input(x, x.ndim > 0, "of shape [..., features]")
        x = self._cast(x)
        dense = nn.Dense(**self._options, dtype=x.dtype, param_dtype=self._weight_dtype)
        return self._activation(scope.inline(dense)(x))


class Embedding(KerasLayer):
    """Looks up a row of `embeddings`, of shape `[input_dim, output_dim]`, for each id.

    An id outside `[0, input_dim)` raises `InvalidArgumentError`. Floats are truncated, as in Keras.
    """

    _default_name = "embedding"
    _keras_names: ClassVar = {"embedding": "embeddings"}

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: str | Initializer = "uniform",
        embeddings_regularizer: str | Regularizer | None = None,
        *,
        embeddings_constraint: str | Constraint | None = None,
        **common: Unpack[LayerOptions],
    ) -> None:
        self._shape = options.size("input_dim", input_dim), options.size("output_dim", output_dim)
        self._initializer = options.initializer("embeddings_initializer", embeddings_initializer)
        super().__init__(**common)
        self._restrict("embeddings", embeddings_regularizer, embeddings_constraint)

    def _table(self, scope: LayerScope) -> jax.Array:
        # `nn.Embed` has the same parameter, but its lookup would count a negative id from the end.
        return scope.param("embedding", self._initializer, self._shape, self._weight_dtype)

    def _forward(self, scope: LayerScope, x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.integer):
            x = jnp.where(jnp.isnan(x), -1, x.astype(jnp.int32))  # A NaN must not become id 0.
        return embedding_lookup(self._table(scope), x, name=self.name)


class EmbeddingBag(Embedding):
    """Combines the rows for the integer ids along the last axis, as `nn.embedding_bag` does.

    Call it as `layer(ids)` or `layer(ids, weights=weights)`.
    """

    _default_name = "embedding_bag"

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: str | Initializer = "uniform",
        embeddings_regularizer: str | Regularizer | None = None,
        *,
        embeddings_constraint: str | Constraint | None = None,
        combiner: str = "mean",
        padding_id: int | None = None,
        **common: Unpack[LayerOptions],
    ) -> None:
        check_combiner(combiner)
        self._bag = functools.partial(embedding_bag, combiner=combiner, padding_id=padding_id)
        super().__init__(
            input_dim,
            output_dim,
            embeddings_initializer,
            embeddings_regularizer,
            embeddings_constraint=embeddings_constraint,
            **common,
        )

    def __call__(self, inputs: Any, training: bool | None = None, *, weights: Any = None) -> Any:
        if not isinstance(training, bool | None):
            raise TypeError("Pass an `EmbeddingBag` its weights as `layer(ids, weights=weights)`.")
        return self._run(inputs, weights=None if weights is None else as_array(weights))

    def _forward(self, scope: LayerScope, x: jax.Array, weights: Any = None) -> jax.Array:
        return self._bag(self._table(scope), x, weights, name=self.name)


class Flatten(KerasLayer):
    """Merges all axes but the first. With `"channels_first"`, axis 1 is first moved to the end."""

    _default_name = "flatten"

    def __init__(self, data_format: str | None = None, **common: Unpack[LayerOptions]) -> None:
        self._channels_first = options.is_channels_first(data_format)
        super().__init__(**common)

    def _forward(self, scope: LayerScope, x: jax.Array) -> jax.Array:
        self._check_input(x, x.ndim > 0, "of shape [batch, ...]")
        if self._channels_first and x.ndim > 1:
            x = jnp.moveaxis(x, 1, -1)
        flat = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        return flat if self._dtype is None else self._cast(flat)


class Dropout(KerasLayer):
    """Zeroes a random fraction `rate` of the values when it is called with `training=True`.

    The other values are divided by `1 - rate`. Each call, step and replica gets its own mask.

    Args:
        noise_shape: The mask's shape, which is broadcast to the input's shape. An entry of `None`
            means the input's size on that axis.
        seed: Mixed into the keys from `next_rng_key`, to choose another sequence of masks.
    """

    _default_name = "dropout"
    rate: float

    def __init__(
        self,
        rate: float,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        **common: Unpack[LayerOptions],
    ) -> None:
        self.rate = options.fraction("rate", rate)
        self._noise_shape = None if noise_shape is None else tuple(noise_shape)
        self._seed = None if seed is None else operator.index(seed) % 2**32
        super().__init__(**common)

    def __call__(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(inputs, key=next_rng_key() if training and self.rate else None)

    def _forward(self, scope: LayerScope, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        rate = options.fraction("rate", self.rate)
        dropout = nn.Dropout(rate, self._shared_axes(x), deterministic=key is None)
        if key is not None and self._seed is not None:
            key = jax.random.fold_in(key, jnp.uint32(self._seed))
        return dropout(self._cast(x), rng=key)

    def _shared_axes(self, x: jax.Array) -> list[int]:
        if self._noise_shape is None:
            return []
        shape = (1,) * (x.ndim - len(self._noise_shape)) + self._noise_shape
        fits = all(n in (None, 1, size) for n, size in zip(shape, x.shape, strict=False))
        expected = f"to which `noise_shape` {self._noise_shape} broadcasts"
        self._check_input(x, fits and len(shape) == x.ndim, expected)
        return [axis for axis, n in enumerate(shape) if n == 1]
