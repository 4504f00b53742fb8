"""Prints values from a running program."""

from typing import Any

from jax import lax

from ipu_ops.arrays import as_array
from ipu_ops.lowering.primitives import print_p
from ipu_ops.lowering.printing import show
from ipu_ops.tracing.frames import current_frame
from ipu_ops.tracing.values import Op


def print_tensor(input: Any, name: str = "") -> Op:
    """Prints `name: value` to standard output each time it runs, with a line for each replica."""
    value = as_array(input)
    if current_frame():
        print_p.bind(lax.stop_gradient(value), True, label=str(name))
    else:
        show(value, label=str(name))
    return Op()
