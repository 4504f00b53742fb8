"""Initial values of variables. They are traced immediately, and computed when first needed."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from ipu_ops.arrays import as_array
from ipu_ops.state.names import naming
from ipu_ops.state.registry import current_registry
from ipu_ops.tracing.bodies import defer, dry_run

Initializer: TypeAlias = Callable[..., Any]
"""Takes `(key, shape, dtype)` as in `jax.nn.initializers`, or `(shape, dtype)` as in Keras."""

Start: TypeAlias = tuple[ShapedArray, Callable[[], Any]]
"""A variable's type, and a function that computes its initial value."""


def constant_initializer(value: Any = 0) -> Initializer:
    """Returns an initializer that reshapes or broadcasts `value` to the shape of the variable."""

    def initialize(_key: Any, shape: Sequence[int], dtype: Any = np.float32) -> Any:
        array = as_array(value, dtype)
        xp = array.__array_namespace__()
        fits = array.size == np.prod(shape)
        return xp.reshape(array, shape) if fits else xp.broadcast_to(array, tuple(shape))

    return initialize


def initial_key(name: str) -> jax.Array:
    """Returns the random key that initialises the variable or layer called `name`."""
    words = jnp.asarray(current_registry().key_data(name))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def with_key(initializer: Initializer) -> Initializer:
    """Adapts a Keras-style `(shape, dtype)` initializer to take `(key, shape, dtype)`."""
    names = list(inspect.signature(initializer).parameters)
    if names[:1] == ["shape"] or (len(names) == 2 and names[1] not in ("shape", "kwargs")):
        return lambda _key, shape, dtype=np.float32: initializer(shape, dtype)
    return initializer


def starts_from(fn: Callable[[], tuple[Sequence[Any], Any]]) -> tuple[list[Start], Any]:
    """Traces `fn`, which returns `(arrays, aux)`, so that its arrays can initialise variables.

    Returns:
        For each array, its `ShapedArray` and a function that computes it later; and `aux`.
    """
    with naming(None):
        avals, compute, extra = dry_run(fn, lazily=True)
    unclaimed: dict[int, Any] = {}

    def claim(position: int) -> Any:
        if position not in unclaimed:
            unclaimed.update(enumerate(compute()))
        return unclaimed.pop(position)

    return [(aval, lambda i=i: claim(i)) for i, aval in enumerate(avals)], extra  # type: ignore[misc]


def start_from(value: Any) -> Start:
    if isinstance(value, np.ndarray) and _can_change(value):
        value = value.copy()  # The caller may change it before it is first needed.
        value.flags.writeable = False
    compute = defer([value], lazily=True)
    return jax.typeof(value), lambda: compute()[0]


def _can_change(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (array.flags.writeable or _can_change(array.base))


def start_with(
    initializer: Initializer | None, name: str, shape: tuple[int, ...], dtype: Any
) -> Start:
    make = with_key(initializer or _default_initializer)

    def initialize() -> tuple[list[Any], None]:
        value = as_array(make(initial_key(name), shape, dtype), dtype)
        if value.shape != shape:
            raise ValueError(f"The initializer of {name!r} gave shape {value.shape}, not {shape}.")
        return [value], None

    return starts_from(initialize)[0][0]


def _default_initializer(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.zeros(shape, dtype)
    if len(shape) >= 2:
        return jax.nn.initializers.glorot_uniform()(key, shape, dtype)
    limit = math.sqrt(3 / max(1, math.prod(shape)))  # Both fans of a vector are its length.
    return jax.random.uniform(key, shape, dtype, -limit, limit)
