"""Computes a large initial value where it is needed, so that a device holds only its shard."""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives
from jax.sharding import Sharding

from ipu_ops.arrays import is_key
from ipu_ops.execution import regions
from ipu_ops.execution.lazy import LazyArray
from ipu_ops.lowering.bodies import Atom, Body, nbytes, walk
from ipu_ops.lowering.cpu import random_bits
from ipu_ops.lowering.interpreter import Interpreter
from ipu_ops.lowering.widths import is_wide
from ipu_ops.precision import x64_if


class InitialValue(LazyArray):
    """The only result of a body that has no inputs."""

    def __init__(self, body: Body) -> None:
        (result,) = body.outvars
        super().__init__(result.aval.shape, result.aval.dtype)
        self._body = body

    @staticmethod
    def body_of(body: Body, result: Atom) -> Body | None:
        """Returns the part of `body` that computes `result`, if that is worth doing lazily.

        The result must be large, and plain JAX must compute it from small, known constants.
        """
        if not regions.is_large(result.aval) or is_key(result.aval):
            return None
        part = body.slice([result]).replace(invars=[])
        is_plain = not any(eqn.primitive.name.startswith("ipu_") for eqn in walk(part.eqns))
        is_known = not any(isinstance(value, jax.core.Tracer) for value in part.consts.values())
        is_small = nbytes(list(part.consts)) < regions.LARGE_BYTES
        return part if part.eqns and is_plain and is_known and is_small else None

    def read(self, region: regions.Region) -> np.ndarray:
        return regions.read(self._whole, region)

    def put(self, sharding: Sharding) -> jax.Array:
        vars(self).pop("_whole", None)
        body, interpreter = self._body, Interpreter()
        device: Any = next(iter(sharding.device_set))
        if device.platform == "cpu":
            interpreter.rules[primitives.jit_p] = interpreter.inline
            interpreter.rules[primitives.random_bits_p] = random_bits.rule
        with jax.core.eval_context(), x64_if(is_wide(body)):
            compute = jax.jit(lambda: interpreter.run(body, [])[0], out_shardings=sharding)
            return jax.block_until_ready(compute())

    @functools.cached_property
    def _whole(self) -> jax.Array:
        return self.put(jax.sharding.make_single_device_sharding(jax.local_devices()[0]))
