"""The floating-point traps of `IPUConfig.floating_point_behaviour`."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from ipu_ops.devices.system import System
from ipu_ops.tracing.checks import check


def trap(values: Iterable[Any], what: str) -> None:
    """Adds the configured NaN and infinity checks for values that a program stores or outputs.

    Intermediate values are not checked, since JAX's own functions produce and discard infinities.
    """
    system = System.current()
    for value in values if system.traps_nan or system.traps_infinity else ():
        if not jnp.issubdtype(value.dtype, jnp.inexact):
            continue
        if system.traps_nan:
            _refuse(jnp.isnan(value), f"A NaN reached {what}", "`inv` traps")
        if system.traps_infinity:
            _refuse(jnp.isinf(value), f"An infinity reached {what}", "`div0` or `oflo` traps")


def _refuse(is_bad: Any, event: str, options: str) -> None:
    message = f"{event}, which {options} in `IPUConfig.floating_point_behaviour`."
    check(~is_bad.any(), message, error=FloatingPointError)
