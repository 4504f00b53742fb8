"""Computes the compilation cache's key, which is equal for traces that can share an executable."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from ipu_ops.arrays import is_key
from ipu_ops.lowering.bodies import Atom, Body, is_jaxpr
from ipu_ops.lowering.tags import Tag

# Only their `call_jaxpr` counts. Their derivative rules differ in each trace, and are now unused.
_CUSTOM_DERIVATIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


class Identity:
    """Wraps an object as a dict key that compares by identity and keeps the object alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def is_hashable(value: object) -> bool:
    """Returns whether `hash(value)` succeeds. It fails for a tuple that holds a list."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


def fingerprint(body: Body) -> Hashable:
    """Returns a hashable key that is equal for bodies that differ only in variable names.

    The body must have no `gradients` equations left, since the key ignores custom derivative rules.
    """
    numbers: dict[Atom, int] = defaultdict(itertools.count().__next__)

    def atom(value: Atom) -> Hashable:
        if isinstance(value, Literal):
            return value.aval, contents(value.val)
        return numbers[value]

    def equation(eqn: JaxprEqn) -> Hashable:
        operands, results = tuple(map(atom, eqn.invars)), tuple(map(atom, eqn.outvars))
        return eqn.primitive, Tag.SHARD.of(eqn), Tag.PART.of(eqn), _params(eqn), operands, results

    return (
        tuple((atom(var), var.aval) for var in body.invars),
        tuple((atom(var), contents(value)) for var, value in body.consts.items()),
        tuple(map(equation, body.eqns)),
        tuple(map(atom, body.outvars)),
    )


def _params(eqn: JaxprEqn) -> Hashable:
    if eqn.primitive in _CUSTOM_DERIVATIVES:
        return _param(eqn.params["call_jaxpr"])
    # A `jax.checkpoint` policy is also a new function in each trace, and has been applied by now.
    params = {**eqn.params, "policy": None} if eqn.primitive is primitives.remat_p else eqn.params
    return tuple((name, _param(value)) for name, value in params.items())


def _param(value: Any) -> Hashable:
    if is_jaxpr(value):
        return fingerprint(Body.of(value))
    if isinstance(value, tuple | list):
        return tuple(map(_param, value))
    if isinstance(value, np.ndarray | jax.Array):
        return contents(value)
    return value if is_hashable(value) else Identity(value)


def contents(value: Any) -> Hashable:
    """Returns a hashable summary of an array: its shape, its dtype and a hash of its bytes."""
    if is_key(value):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest()
