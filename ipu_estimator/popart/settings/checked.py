"""Groups of options that check each value as it is assigned."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, dataclass_transform, get_origin

import numpy as np

# For each plain type of option: what it accepts, and how that is converted.
_PLAIN: dict[type, tuple[Any, Callable[[Any], Any]]] = {
    bool: (numbers.Integral | np.bool_, bool),
    int: (numbers.Integral, int),
    float: (numbers.Real, float),
    str: (str | os.PathLike, os.fspath),
    dict: (Mapping, dict),
    set: (set | frozenset | list | tuple, set),
    list: (list | tuple, list),
}


def new(make: Callable[[], Any]) -> Any:
    """Declares an option with a mutable default, which `make` creates for each instance."""
    return dataclasses.field(default_factory=make)


@dataclass_transform(field_specifiers=(dataclasses.field,))
class Checked:
    """A base for groups of options. Subclasses are dataclasses that type-check assignments.

    >>> class Hints(Checked):
    ...     factor: int = 1
    >>> Hints().factor = "2"
    Traceback (most recent call last):
    TypeError: Hints.factor must be of type int, got '2'.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        owner = type(self)
        if field := owner.__dataclass_fields__.get(name):  # type: ignore[attr-defined]
            value = converted(f"{owner.__name__}.{name}", field.type, value)
            self._check(name, value)
        elif not isinstance(getattr(owner, name, None), property):
            known = [key for key in (*vars(self), *dir(owner)) if not key.startswith("_")]
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Remove the assignment."
            raise AttributeError(f"{owner.__name__} has no option {name!r}. {hint}")
        super().__setattr__(name, value)

    def _check(self, name: str, value: Any) -> None:
        """Raises if a value of the right type is out of range."""


def converted(name: str, annotation: Any, value: Any) -> Any:
    """Returns `value` as the type `annotation`, or raises `TypeError`. Containers are copied."""
    kind = get_origin(annotation) or annotation
    accepted, convert = _PLAIN.get(kind, (kind, lambda same: same))
    if kind is set and isinstance(value, dict) and not value:  # How an empty set is often written.
        return set()
    if not isinstance(value, accepted):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {value!r:.80}.")
    return convert(value)
