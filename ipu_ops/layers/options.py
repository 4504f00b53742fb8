"""Parses Keras-style arguments: activations, initializers, penalties, sizes and rates."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers

from ipu_ops.arrays import as_array
from ipu_ops.layers import constraints, regularizers
from ipu_ops.layers.constraints import Constraint
from ipu_ops.state.extra_losses import Regularizer
from ipu_ops.state.initializers import Initializer, with_key

T = TypeVar("T")
Activation: TypeAlias = Callable[[jax.Array], jax.Array]
Pair: TypeAlias = int | Sequence[int]

_ACTIVATIONS: dict[str, Activation] = {
    "elu": jax.nn.elu,
    "exponential": jnp.exp,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "leaky_relu": functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
    "linear": lambda x: x,
    "log_softmax": jax.nn.log_softmax,
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softmax": jax.nn.softmax,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


def _allowing_vectors(make: Callable[..., Initializer]) -> Initializer:
    """Extends a JAX initializer to 1-D shapes, whose length is both fan-in and fan-out."""

    def initialize(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
        fn = make(in_axis=(), out_axis=()) if len(shape) == 1 else make()
        return fn(key, shape, dtype)

    return initialize


_INITIALIZERS: dict[str, Initializer] = {
    "glorot_normal": _allowing_vectors(initializers.glorot_normal),
    "glorot_uniform": _allowing_vectors(initializers.glorot_uniform),
    "he_normal": _allowing_vectors(initializers.he_normal),
    "he_uniform": _allowing_vectors(initializers.he_uniform),
    "identity": lambda _key, shape, dtype: np.eye(shape[0], shape[-1], dtype=dtype),
    "lecun_normal": _allowing_vectors(initializers.lecun_normal),
    "lecun_uniform": _allowing_vectors(initializers.lecun_uniform),
    "normal": initializers.normal(0.05),
    "ones": initializers.ones,
    "orthogonal": initializers.orthogonal(),
    "truncated_normal": initializers.truncated_normal(0.05),
    "uniform": functools.partial(jax.random.uniform, minval=-0.05, maxval=0.05),
    "zeros": initializers.zeros,
}
_INITIALIZERS |= {f"random_{name}": _INITIALIZERS[name] for name in ("normal", "uniform")}


def activation(argument: str, value: str | Activation | None) -> Activation:
    if callable(value):
        return value
    return _choice(argument, "linear" if value is None else value, _ACTIVATIONS, "a function or ")


def initializer(argument: str, value: str | Initializer) -> Initializer:
    """Resolves a Keras initializer name or a function to a function of `(key, shape, dtype)`."""
    fn = value if callable(value) else _choice(argument, value, _INITIALIZERS, "a function or ")

    def initialize(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
        # Drawn in at least float32, since an orthogonal matrix cannot be computed in less.
        array = as_array(with_key(fn)(key, tuple(shape), jnp.promote_types(dtype, "float32")))
        if array.shape != tuple(shape):
            raise ValueError(f"`{argument}` gave shape {array.shape}, not {tuple(shape)}.")
        return jnp.asarray(array, dtype)

    return initialize


def regularizer(argument: str, value: str | Regularizer | None) -> Regularizer | None:
    return _function_from(regularizers, argument, value)


def constraint(argument: str, value: str | Constraint | None) -> Constraint | None:
    return _function_from(constraints, argument, value)


def _function_from(module: Any, argument: str, value: Any) -> Any:
    """Returns a function as it is, and for a name what `module`'s maker of that name makes."""
    makers = {name: getattr(module, name) for name in module.__all__}
    if isinstance(value, type) or any(value is maker for maker in makers.values()):
        raise TypeError(f"`{argument}` needs `{value.__name__}()`, not `{value.__name__}`.")
    if value is None or callable(value):
        return value
    spellings = {name.replace("_", ""): name for name in makers}  # Keras also takes "MaxNorm".
    name = spellings.get(value.lower(), value) if isinstance(value, str) else value
    return _choice(argument, name, makers, "a function or ")()


def size(argument: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{argument}` must be a positive integer, got {value!r}.")
    return int(value)


def pair(argument: str, value: Pair) -> tuple[int, ...]:
    """Returns `(height, width)` from one positive integer or two."""
    if np.shape(value) not in ((), (2,)):
        raise ValueError(f"`{argument}` must be one integer or two, got {value!r}.")
    return tuple(size(argument, item) for item in np.broadcast_to(value, 2).tolist())


def fraction(argument: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise ValueError(f"`{argument}` must be a number from 0 to 1, got {value!r}.")
    return float(value)


def padding(value: str) -> str:
    return _choice("padding", value, {"valid": "VALID", "same": "SAME"})


def is_channels_first(data_format: str | None) -> bool:
    formats = {"channels_last": False, "channels_first": True}
    return data_format is not None and _choice("data_format", data_format, formats)


def _choice(argument: str, value: Any, choices: Mapping[str, T], other: str = "") -> T:
    if not (isinstance(value, str) and value.lower() in choices):
        raise ValueError(
            f"`{argument}` must be {other}one of {', '.join(map(repr, sorted(choices)))}, got "
            f"{value!r:.80}."
        )
    return choices[value.lower()]
