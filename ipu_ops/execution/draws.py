"""Draws the random bits of small initial values in NumPy, so that XLA need not compile Threefry.

XLA compiles that generator again for each shape, which took most of a model's initialization.
Keys and bits are integers, so NumPy's are exactly JAX's. A key is held here as one `uint64`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, primitives

from ipu_ops.execution import regions
from ipu_ops.lowering.bodies import Body, contains
from ipu_ops.lowering.cpu.random_bits import is_threefry, threefry
from ipu_ops.lowering.interpreter import Interpreter, abstract

_BLOCK = 2**14  # Counters that are hashed together, so that the temporaries stay in the cache.


def draw_on_host(body: Body, args: Sequence[Any]) -> tuple[Body, list[Any]]:
    """Returns an equivalent body and its arguments, which now include the random bits.

    Bits are left to the body if they are large, or if their key comes from other operations than
    those in `_RULES`.
    """
    if not contains(body.eqns, [primitives.random_bits_p]):
        return body, list(args)
    drawer = _Drawer()

    def run(*tracers: Any) -> list[Any]:
        for tracer, value in zip(tracers, args, strict=True):
            drawer.remember(tracer, drawer.value_of(value))
        return drawer.run(body, tracers)

    new = Body.trace(run, [var.aval for var in body.invars]).prune()
    return Body([*new.invars, *new.consts], new.eqns, new.outvars), [*args, *new.consts.values()]


class _Drawer(Interpreter):
    """Traces a body again, while it computes in NumPy the value of each key and counter."""

    def __init__(self) -> None:
        super().__init__()
        self.rules = {primitives.jit_p: self.inline, primitives.random_bits_p: self._draw}
        self._known: dict[int, tuple[Any, Any]] = {}  # Holds each tracer, to reserve its id.

    def remember(self, tracer: Any, value: Any) -> None:
        self._known[id(tracer)] = tracer, value

    def value_of(self, operand: Any) -> Any:
        """Returns an operand as NumPy's keys or `uint32`s, or `None` if those are unknown."""
        if isinstance(operand, jax.core.Tracer):
            return self._known.get(id(operand), (None, None))[1]
        is_words = getattr(operand, "dtype", None) == np.uint32 and not regions.is_large(operand)
        return np.asarray(operand) if is_words else None

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        result, name = super().default(eqn, *args), eqn.primitive.name
        if name in _RULES and (name != "random_wrap" or is_threefry(result)):
            values = list(map(self.value_of, args))
            if all(value is not None for value in values):
                jax.tree.map(self.remember, result, _RULES[name](*values, **eqn.params))
        return result

    def _draw(self, eqn: JaxprEqn, key: Any) -> Any:
        value, aval = self.value_of(key), abstract(eqn.outvars[0])
        is_simple = len(eqn.outvars) == 1 and aval.dtype.itemsize <= 4 and not key.shape
        if value is None or not is_simple or not aval.size or regions.is_large(aval):
            return self.default(eqn, key)
        blocks = np.split(_positions([aval.size]), range(_BLOCK, aval.size, _BLOCK))
        words = [np.bitwise_xor(*_hash(value, block)) for block in blocks]
        bits = np.concatenate(words).astype(aval.dtype).reshape(aval.shape)
        return [bits] if eqn.primitive.multiple_results else bits  # As in JAX 0.12.


def _hash(keys: np.ndarray, counters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(over="ignore"):
        return threefry((keys >> 32).astype(np.uint32), keys.astype(np.uint32), counters)


def _join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first.astype(np.uint64) << 32 | second


def _positions(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


def _split(keys: np.ndarray, *, shape: Sequence[int], **_: Any) -> np.ndarray:
    return _join(*_hash(keys.reshape(keys.shape + (1,) * len(shape)), _positions(shape)))


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


_RULES: dict[str, Callable[..., Any]] = {
    "random_wrap": lambda words, **_: _join(words[..., 0], words[..., 1]),
    "random_fold_in": lambda keys, data, **_: _join(*_hash(keys, data)),
    "random_split": _split,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(dimensions),
    "unstack": lambda x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
    "add": lambda x, y, **_: np.add(x, y),  # NNX counts the keys that it has made.
}
