"""Which of a jaxpr's values the kernels can take, and are worth giving to them."""

import math
from typing import Any

import numpy as np

from ipu_ops.lowering.bodies import Atom

SMALL = 2**12  # With fewer elements than this, XLA's code is done before a kernel has started.
NARROW = 8  # With rows or runs shorter than this, a kernel spends its time between them.


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())  # A token has none.


def size_of(atom: Atom) -> int:
    return math.prod(shape_of(atom))


def dtype_of(atom: Atom) -> Any:
    return getattr(atom.aval, "dtype", None)


def is_float(atom: Atom) -> bool:
    return bool(dtype_of(atom) == np.float32)


def is_supported(atom: Atom) -> bool:
    return dtype_of(atom) in (np.float32, np.bool_) and size_of(atom) > 0


def is_large(atom: Atom) -> bool:
    return is_supported(atom) and size_of(atom) >= SMALL
