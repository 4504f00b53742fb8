"""Tags that record which shard and which pipeline stage function an equation belongs to.

A tag is a `jax.named_scope`. JAX copies those from a forward equation to its derivatives, and
every interpreter here enters them again, so tags last through all the passes.
"""

import contextlib
import enum
import re
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn


class Tag(enum.Enum):
    SHARD = "shard"
    PART = "part"  # A pipeline's stage function, by its position among those of all stages.
    AUTOSHARD = "autoshard"
    PERIOD = "period"  # A branch that is taken once in this many steps. Only reports read it.

    def scope(self, number: int) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that tags every equation traced in it with `number`."""
        return jax.named_scope(self._text(number))

    def of(self, eqn: JaxprEqn) -> int | None:
        """Returns the number in an equation's innermost tag of this kind, or `None`."""
        found = re.findall(rf"<ipu {self.value} (\d+)>", str(eqn.source_info.name_stack))
        return int(found[-1]) if found else None

    def around(self, eqn: JaxprEqn, number: int) -> JaxprEqn:
        """Returns a copy of `eqn` with this tag added outside the tags that it already has."""
        outer = source_info_util.new_name_stack(self._text(number))
        source_info = eqn.source_info.replace(name_stack=outer + eqn.source_info.name_stack)
        return eqn.replace(source_info=source_info)

    def _text(self, number: int) -> str:
        return f"<ipu {self.value} {number}>"
