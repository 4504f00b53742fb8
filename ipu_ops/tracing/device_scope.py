"""Selects the IPU device that programs run on."""

import contextlib
import contextvars
from collections.abc import Iterator

from ipu_ops.contexts import setting
from ipu_ops.devices.system import parse_device

_ordinal = contextvars.ContextVar("ordinal", default=0)
current_ordinal = _ordinal.get


@contextlib.contextmanager
def ipu_scope(device: str) -> Iterator[None]:
    """Selects `device` for the programs that are compiled or called inside the block.

    Args:
        device: `"/device:IPU:<ordinal>"`. Naming a CPU leaves the selection unchanged.
            Outside any scope, IPU device 0 is selected.
    """
    ordinal = parse_device(device)
    with setting(_ordinal, current_ordinal() if ordinal is None else ordinal):
        yield
