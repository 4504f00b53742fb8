"""JAX's random bits, in a form that XLA fuses with the operations that use them.

On the CPU, JAX runs the rounds of Threefry in a loop, which holds three more arrays of the result's
size. Written out, the rounds need no memory and give the same bits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def rule(eqn: JaxprEqn, key: jax.Array) -> Any:
    """An interpreter's rule for the primitive `random_bits`."""
    width, shape = eqn.params["bit_width"], eqn.params["shape"]
    is_simple = not key.shape and len(eqn.outvars) == 1 and width <= 32 and math.prod(shape) < 2**32
    if not (is_threefry(key) and is_simple):
        return eqn.primitive.bind(key, **eqn.params)
    bits = _bits(key, shape).astype(f"uint{width}")
    return [bits] if eqn.primitive.multiple_results else bits  # As in JAX 0.12.


def is_threefry(key: jax.Array) -> bool:
    """Returns whether JAX makes keys and bits from `key` by hashing their positions."""
    return jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value


def threefry(first: Any, second: Any, counter: Any) -> tuple[Any, Any]:
    """Hashes a counter with a key's two words. All are `uint32` arrays, of NumPy or of JAX."""
    words = first, second, first ^ second ^ _PARITY
    x, y = first, counter + second
    for block in range(1, 6):
        for turn in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = (y << turn | y >> 32 - turn) ^ x
        x, y = x + words[block % 3], y + words[(block + 1) % 3] + block
    return x, y


def _bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    first, second = jax.random.key_data(key)
    position = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        position = position * np.uint32(size) + jax.lax.broadcasted_iota(np.uint32, shape, axis)
    x, y = threefry(first, second, position)
    return x ^ y
