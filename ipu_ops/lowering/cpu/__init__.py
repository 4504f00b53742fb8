"""Replacements for the primitives that XLA's CPU backend runs slowly inside a loop.

``RULES[primitive](*operands, **params)`` gives what ``primitive.bind`` would, up to the order
in which floats are added. The rules work under ``vmap`` and ``shard_map``. Apply them after
differentiation, since it is mostly the gradients that need them.
"""

from collections.abc import Callable
from functools import partial

import jax
from jax.extend.core import Primitive, primitives

from ipu_ops.lowering.cpu import convolution, pooling

RULES: dict[Primitive, Callable[..., jax.Array]] = {
    primitives.conv_general_dilated_p: convolution.convolve,
    primitives.select_and_scatter_add_p: pooling.unpool,
    **{primitive: partial(pooling.pool, primitive) for primitive in pooling.REDUCTIONS},
}
