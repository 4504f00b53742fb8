"""Prints from device code."""

from typing import Any

import jax
import numpy as np
from jax import lax

from ipu_ops.lowering.replicas import Replicas


def show(value: Any, *, label: str, replica: int | None = None) -> None:
    """Writes one value to standard output."""
    heading = label if replica is None else f"{label} (replica {replica})".lstrip()
    print(f"{heading}: {np.asarray(value)}" if heading else np.asarray(value), flush=True)


def print_in_order(replicas: Replicas, token: Any, value: Any, active: Any, *, label: str) -> Any:
    """Prints each active replica's value, after the print that gave `token`.

    JAX's ordered effects work neither under `vmap` nor on several devices. Instead each callback
    takes the result of the one before, and the last is an output of the kernel, so XLA can neither
    reorder nor drop them.
    """
    count = replicas.count

    def callback(printed: Any, values: Any, flags: Any) -> Any:
        for replica in np.flatnonzero(flags).tolist():
            show(np.asarray(values)[replica], label=label, replica=replica if count > 1 else None)
        return np.asarray(printed) + np.int32(1)

    gathered = [replicas.all_gather(x, group=count) for x in (value, active)]
    result = jax.ShapeDtypeStruct((), np.int32)
    return lax.cond(
        replicas.device_index() == 0,
        lambda: jax.pure_callback(callback, result, token, *gathered),
        lambda: token,
    )


def print_unordered(replicas: Replicas, value: Any, active: Any, *, label: str) -> list[Any]:
    """Prints from inside JAX's own control flow, through which no token can be threaded."""
    count = replicas.count

    def callback(value: Any, active: Any, replica: Any) -> None:
        if active:
            show(value, label=label, replica=int(replica) if count > 1 else None)

    jax.debug.callback(callback, value, active, replicas.index())
    return []
