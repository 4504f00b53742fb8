"""Finds the user's source lines from which an equation was traced."""

import dataclasses
import functools
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from jax.extend.core import JaxprEqn

_LIBRARIES = (
    *("ipu_ops", "ipu_estimator", "jax", "jaxlib", "jaxtyping", "numpy", "optax"),
    *("equinox", "flax", "keras", "tensorflow", "tf_keras"),
)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_NOT_A_SCOPE = re.compile(r"<ipu \w+ \d+>|\b(?:jvp|transpose|vmap)\(|\)|rematted_computation")


@dataclasses.dataclass(frozen=True)
class Location:
    """An equation, with the calls, loops and branches that it runs in.

    JAX cuts an equation's traceback off at the start of its jaxpr, which several calls may share.
    The enclosing equations hold the rest.

    Attributes:
        eqns: The outermost equation first, and the equation itself last.
        primal: The first equation that the same Python call made, such as the `sqrt` whose
            derivative this equation computes.
    """

    eqns: tuple[JaxprEqn, ...] = ()
    primal: JaxprEqn | None = None

    def at(self, eqn: JaxprEqn, primal: JaxprEqn | None = None) -> Self:
        """Returns the location of an equation inside this one."""
        return type(self)((*self.eqns, eqn), primal)

    @property
    def operation(self) -> str:
        return self.eqns[-1].primitive.name.removeprefix("ipu_")

    @property
    def primal_operation(self) -> str | None:
        """The operation whose derivative this equation may be a part of."""
        primal, eqn = self.primal, self.eqns[-1]
        return None if primal is None or primal is eqn else primal.primitive.name

    @property
    def is_backward(self) -> bool:
        """Whether the equation belongs to a backward pass."""
        names = (str(eqn.source_info.name_stack) for eqn in self.eqns)
        return any("transpose(" in name for name in names)

    @property
    def scope(self) -> str:
        """The named scopes around the equation, such as a module's path or a TensorFlow op."""
        names = "/".join(str(eqn.source_info.name_stack) for eqn in self.eqns)
        return "/".join(filter(None, _NOT_A_SCOPE.sub("", names).split("/")))

    def lines(self, most: int) -> str:
        """Returns the user's innermost calls in the form of a traceback, or "" if there is none."""
        frames = [frame for eqn in self.eqns for frame in _users_frames(eqn)]
        return "".join(traceback.StackSummary.from_list(frames[-most:]).format()).rstrip()


def _users_frames(eqn: JaxprEqn) -> Iterator[traceback.FrameSummary]:
    stack: Any = eqn.source_info.traceback
    if stack is None:
        return
    codes, offsets = stack.raw_frames()
    for code, offset in zip(codes[::-1], offsets[::-1], strict=True):
        if not _is_library(code.co_filename):
            line, last, column, end = list(code.co_positions())[offset // 2]
            yield traceback.FrameSummary(
                code.co_filename, line, code.co_name, end_lineno=last, colno=column, end_colno=end
            )


@functools.cache
def _is_library(filename: str) -> bool:
    path = Path(filename)
    if filename.startswith("<frozen "):
        return True
    if path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts:
        return True
    roots = (root for name in _LIBRARIES for root in getattr(sys.modules.get(name), "__path__", ()))
    return any(map(path.is_relative_to, roots))
