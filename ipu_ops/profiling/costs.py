"""The cost model: the FLOPs, bytes and cycles of one jaxpr equation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from ipu_ops.lowering.bodies import Atom, nbytes
from ipu_ops.lowering.primitives import COLLECTIVES, all_reduce_p
from ipu_ops.profiling.machine import Chip

# Primitives that only move data. A primitive with no rule here costs one FLOP per element.
_MOVES = frozenset(
    """concatenate dynamic_slice dynamic_update_slice gather iota ipu_all_gather ipu_all_to_all
    ipu_dequeue ipu_enqueue ipu_print pad rev scatter slice split stack tile
    unstack""".split()  # noqa: SIM905
)


class Work(NamedTuple):
    """An operation's FLOPs, its bytes read and written, and its bytes sent to other IPUs."""

    flops: int = 0
    moved: int = 0
    sent: int = 0
    is_half: bool = False

    def cycles(self, chip: Chip) -> float:
        rate = chip.float16_operations if self.is_half else chip.float32_operations
        on_tiles = (self.flops / rate + self.moved / chip.memory_bytes) / chip.tiles
        return any(self) + on_tiles + self.sent / chip.link_bytes


def work_of(eqn: JaxprEqn, replicas: int) -> Work:
    name = eqn.primitive.name
    inputs: Sequence[Atom] = eqn.invars
    read, written = nbytes(inputs), nbytes(eqn.outvars)
    if name in ("gather", "slice", "dynamic_slice"):  # They touch only a part of their operand.
        read = written
    elif name == "dynamic_update_slice" or name.startswith("scatter"):
        read = written = nbytes(inputs[1:])
    is_half = bool(inputs) and inputs[0].aval.dtype.itemsize == 2
    return Work(_flops(eqn), read + written, _sent(eqn, replicas), is_half)


def _flops(eqn: Any) -> int:
    name = eqn.primitive.name
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        length = math.prod(eqn.invars[0].aval.shape[i] for i in contracted)
        return 2 * eqn.outvars[0].aval.size * length
    if name == "conv_general_dilated":
        return _convolution(eqn)
    if name == "select_and_scatter_add":
        return eqn.invars[0].aval.size * math.prod(eqn.params["window_dimensions"])
    if name in _MOVES:
        return 0
    if name.startswith("reduce_window"):
        return eqn.outvars[0].aval.size * (math.prod(eqn.params["window_dimensions"]) - 1)
    if name.startswith("scatter"):
        return eqn.invars[2].aval.size
    return max((atom.aval.size for atom in (*eqn.invars, *eqn.outvars)), default=0)


def _convolution(eqn: Any) -> int:
    """Returns a convolution's FLOPs, not counting products with padding or dilation zeros."""
    lhs, rhs, out = (atom.aval.shape for atom in (*eqn.invars, *eqn.outvars))
    params = eqn.params
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    total = 2 * out[out_spec[0]] * out[out_spec[1]] * rhs[rhs_spec[1]]
    for i, (low, _) in enumerate(params["padding"]):
        starts = np.arange(out[out_spec[i + 2]]) * params["window_strides"][i] - low
        taps = np.arange(rhs[rhs_spec[i + 2]]) * params["rhs_dilation"][i]
        spacing = params["lhs_dilation"][i]
        end = lhs[lhs_spec[i + 2]] * spacing
        # Looping over the shorter array avoids building their outer sum.
        few, many = sorted((starts, taps), key=len)
        rows = (offset + many for offset in few)
        total *= sum(int(np.count_nonzero((x >= 0) & (x < end) & (x % spacing == 0))) for x in rows)
    return total


def _sent(eqn: JaxprEqn, replicas: int) -> int:
    """Returns the bytes that a replica sends for `eqn`: 0 unless it is a collective."""
    if eqn.primitive not in COLLECTIVES:
        return 0
    group = eqn.params["group"] or replicas
    passes = 2 if eqn.primitive is all_reduce_p else 1
    return passes * max(nbytes(eqn.invars), nbytes(eqn.outvars)) * (group - 1) // group
