"""Groups of options that check each value as it is assigned."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, dataclass_transform, get_origin

import numpy as np

from ipu_estimator.popart.errors import popart_exception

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


def at_least(least: int, *, default: int) -> Any:
    """Declares an integer option that refuses a value below `least`."""
    return dataclasses.field(default=default, metadata={"least": least})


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
            if (least := field.metadata.get("least")) is not None and value < least:
                raise popart_exception(f"{name} must be at least {least}, got {value}.")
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


def bind_by_type(
    caller: str, defaults: Mapping[str, Any], values: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    """Binds the arguments of one of PopART's overloaded constructors.

    Each positional value goes to the first free parameter whose default has the value's type.

    >>> bind_by_type("f", {"a": "", "b": 0, "c": 0}, [1, "x"], {})
    {'a': 'x', 'b': 1, 'c': 0}
    """
    kinds = {name: type(default) for name, default in defaults.items()}
    usage = ", ".join(f"{name}: {kind.__name__}" for name, kind in kinds.items())
    if unknown := named.keys() - kinds.keys():
        raise TypeError(f"{caller}({usage}) has no parameter {min(unknown)!r}.")
    bound = {name: converted(name, kinds[name], value) for name, value in named.items()}
    for value in values:
        free = (name for name in kinds if name not in bound and isinstance(value, kinds[name]))
        if (name := next(free, None)) is None:
            raise TypeError(f"{caller}({usage}) has no parameter left for {value!r:.80}.")
        bound[name] = value
    return {**defaults, **bound}
