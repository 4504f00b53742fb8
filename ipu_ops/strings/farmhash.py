"""FarmHash's `Fingerprint64`, computed for many strings at once.

TensorFlow buckets strings by this function. Trained tables and exports depend on its values, so
they must never change. FarmHash has one formula for each range of lengths. A formula gets the
strings' lengths and a function that reads their bytes, all as uint64 arrays of NumPy or of JAX.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Words: TypeAlias = Any
Read: TypeAlias = Callable[[Any], Words]
"""Returns the 8 bytes at an offset in each string, as a little-endian number."""

_K0, _K1, _K2 = map(np.uint64, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))
_BYTE, _HALF = np.uint64(2**8 - 1), np.uint64(2**32 - 1)


def hash_slices(data: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the fingerprint of each `data[start : start + length]`.

    >>> hash_slices(b"to be", np.array([0, 3]), np.array([2, 2])).dtype
    dtype('uint64')
    """
    words = np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=1)  # One at every byte.

    def read(starts: np.ndarray, offset: Any) -> Words:
        return words[starts + np.asarray(offset).astype(np.intp)]

    hashes = np.full(len(starts), _K2)  # The empty string's.
    ranges = np.searchsorted(list(_FORMULAS), lengths, side="right")
    for number, formula in enumerate(_FORMULAS.values(), start=1):
        if (chosen := np.flatnonzero(ranges == number)).size:
            reader = functools.partial(read, starts[chosen])
            hashes[chosen] = formula(reader, lengths[chosen].astype(np.uint64))
    return hashes


@jax.jit
def hash_decimals(numbers: jax.Array) -> jax.Array:
    """Returns the fingerprint of each integer's decimal text. JAX must be in 64-bit mode."""
    words, length = _as_decimal(numbers)

    def read(offset: Any) -> Words:
        first = 8 * jnp.uint64(offset)
        # A shift by a "negative" number of bits is one by more than 64, which gives 0.
        parts = (w >> (first - 64 * i) | w << (64 * i - first) for i, w in enumerate(words))
        return functools.reduce(operator.or_, parts)

    hashes = jnp.zeros_like(length)
    for shortest, formula in _FORMULAS.items():
        if shortest <= 8 * len(words):
            hashes = jnp.where(length >= shortest, formula(read, length), hashes)
    return hashes


def _as_decimal(numbers: jax.Array) -> tuple[list[Words], Words]:
    """Returns the integers' text, in words of 8 bytes, and its length."""
    most = len(str(jnp.iinfo(numbers.dtype).max))
    rest = jnp.where(numbers < 0, -numbers.astype(jnp.uint64), numbers.astype(jnp.uint64))
    words, length = [jnp.zeros_like(rest)] * (most // 8 + 1), jnp.zeros_like(rest)

    def prepend(character: Any, is_wanted: Any) -> tuple[list[Words], Words]:
        carried = [character, *(word >> 56 for word in words[:-1])]
        pairs = zip(words, carried, strict=True)
        return [jnp.where(is_wanted, w << 8 | c, w) for w, c in pairs], length + is_wanted

    for place in range(most):
        words, length = prepend(rest % 10 + ord("0"), (rest > 0) | (place == 0))
        rest //= 10
    return prepend(ord("-"), numbers < 0)


def _from_1(read: Read, length: Words) -> Words:
    first, middle, last = (read(offset) & _BYTE for offset in (0, length >> 1, length - 1))
    return _shift_mix((first + (middle << 8)) * _K2 ^ (length + (last << 2)) * _K0) * _K2


def _from_4(read: Read, length: Words) -> Words:
    return _mix(length + ((read(0) & _HALF) << 3), read(length - 4) & _HALF, length * 2 + _K2)


def _from_8(read: Read, length: Words) -> Words:
    a, b, factor = read(0) + _K2, read(length - 8), length * 2 + _K2
    return _mix(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)


def _from_17(read: Read, length: Words) -> Words:
    a, b, factor = read(0) * _K1, read(8), length * 2 + _K2
    c, d = read(length - 8) * factor, read(length - 16) * _K2
    return _mix(_rotate(a + b, 43) + _rotate(c, 30) + d, a + _rotate(b + _K2, 18) + c, factor)


def _from_33(read: Read, length: Words) -> Words:
    a, b, factor = read(0) * _K2, read(8), length * 2 + _K2
    c, d = read(length - 8) * factor, read(length - 16) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _mix(y, a + _rotate(b + _K2, 18) + c, factor)
    e, f = read(16) * factor, read(24)
    g, h = (y + read(length - 32)) * factor, (z + read(length - 24)) * factor
    return _mix(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _from_65(read: Read, length: Words) -> Words:
    seed, zero = np.full_like(length, 81), np.zeros_like(length)
    y = seed * _K1 + 113
    state = np.stack([seed * _K2 + read(0), y, _shift_mix(y * _K2 + 113) * _K2, *[zero] * 4])
    for start in range(0, int(length.max()) - 64, 64):
        has_block = start + 64 < length
        state = np.where(has_block, _absorb(state, read, start * has_block, _K1, 1), state)
    x, y, z, v0, v1, w0, w1 = state
    factor, w0 = _K1 + ((z & _BYTE) << 1), w0 + ((length - 1) & 63)
    state = np.stack([x, y, z, v0 + w0, v1, v0 + 2 * w0, w1])
    x, y, z, v0, v1, w0, w1 = _absorb(state, read, length - 64, factor, 9)
    return _mix(_mix(v0, w0, factor) + _shift_mix(y) * _K0 + z, _mix(v1, w1, factor) + x, factor)


# By the least length that each one is for.
_FORMULAS = {1: _from_1, 4: _from_4, 8: _from_8, 17: _from_17, 33: _from_33, 65: _from_65}


def _absorb(state: Words, read: Read, start: Words, factor: Words, weight: int) -> Words:
    """Returns the state of long strings' hashes after the 64 bytes at `start`."""
    (x, y, z, v0, v1, w0, w1), block = state, [read(start + i) for i in range(0, 64, 8)]
    x = _rotate(x + y + v0 + block[1], 37) * factor ^ w1 * weight
    y = _rotate(y + v1 + block[6], 42) * factor + v0 * weight + block[5]
    z = _rotate(z + w0, 33) * factor
    v, w = _weak_mix(block[:4], v1 * factor, x + w0), _weak_mix(block[4:], z + w1, y + block[2])
    return np.stack([z, y, x, *v, *w])


def _weak_mix(block: list[Words], a: Words, b: Words) -> tuple[Words, Words]:
    w, x, y, z = block
    total = a + w + x + y
    return total + z, _rotate(b + a + w + z, 21) + _rotate(total, 44) + a + w


def _mix(u: Words, v: Words, factor: Words) -> Words:
    return _shift_mix((v ^ _shift_mix((u ^ v) * factor)) * factor) * factor


def _shift_mix(x: Words) -> Words:
    return x ^ (x >> 47)


def _rotate(x: Words, bits: int) -> Words:
    return (x >> bits) | (x << (64 - bits))
