"""Moves a variable's value to the devices that a program needs it on."""

import enum
from typing import Any

import jax
import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.devices.pages import use_huge_pages
from ipu_ops.execution import regions
from ipu_ops.execution.lazy import LazyArray, put_in_slabs
from ipu_ops.execution.run import Run, Stored
from ipu_ops.execution.target import Target
from ipu_ops.lowering.bodies import Atom


class Use(enum.Enum):
    """What a program does with a variable. `UPDATE_ROWS` may change only a few rows in a step."""

    READ = enum.auto()
    WRITE = enum.auto()
    UPDATE_ROWS = enum.auto()


def load(run: Run, cell: int, stored: Stored, var: Atom, target: Target, *, use: Use) -> Any:
    """Returns a variable's value on `target`'s devices, where later runs may reuse the copy."""
    axis = target.axis(var)
    if stored.copies == (None if axis is None else target.layout.replicas):
        value = stored.array
    elif stored.per_replica or not is_large_on_host(stored.array):
        value = stored.merged if axis is None else target.broadcast(stored.merged)
    else:
        value = np.broadcast_to(stored.first, (target.layout.replicas, *stored.shape))
    is_same_form = value is stored.array
    if isinstance(value, jax.Array):
        value = target.put(value, var)
    elif isinstance(value, LazyArray):
        value = value.put(target.sharding(var))
    elif is_large_on_host(value):
        value = put_in_slabs(value, target.sharding(var))
    elif use is not Use.READ and not var.aval.shape:  # A scalar is fastest as a NumPy argument.
        return target.put(np.array(value), var)
    else:  # Copy it, because the device may take over the host's buffer and later write to it.
        value = hosts.put(np.array(value), target.sharding(var))
    if use is Use.UPDATE_ROWS and value is not stored.array:
        use_huge_pages(value)
    if is_same_form and run.is_alone():
        # A written cell's buffer may be donated, so it no longer matches its checkpoint.
        origin = stored.origin if use is Use.READ else None
        run.cells[cell].stored = Stored(value, stored.distribution, origin, target.form(var))
    return value


def is_large_on_host(value: Any) -> bool:
    return isinstance(value, np.ndarray | LazyArray) and regions.is_large(value)
