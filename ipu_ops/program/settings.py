"""Rejects assignments to settings that an object reads only in its constructor."""

import functools
import inspect
from typing import TYPE_CHECKING, Any


class FixedSettings:
    """A base class that raises `AttributeError` for an assignment that would have no effect.

    An attribute named after a constructor argument, as in `layer.units = 3`, can be set only if the
    class defines or annotates it. Users' subclasses are exempt.
    """

    if not TYPE_CHECKING:  # A type checker that saw this would accept any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if name in _fixed_names(type(self)):
                kind = type(self).__name__
                raise AttributeError(
                    f"`{name}` is fixed when a {kind} is made, so setting it would have no effect. "
                    f"Pass it as `{kind}({name}=...)`."
                )
            super().__setattr__(name, value)


@functools.cache
def _fixed_names(kind: type) -> frozenset[str]:
    if not kind.__module__.startswith("ipu_ops."):
        return frozenset()
    constructors = [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    arguments = {name for init in constructors for name in inspect.signature(init).parameters}
    return frozenset(arguments.difference(dir(kind), inspect.get_annotations(kind)))
