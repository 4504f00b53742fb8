"""Functions that check the values of options, such as those of the IPU configuration.

Each takes an option's name and a value, and returns the value in plain Python form. Lists and dicts
come back as copies, so checking a whole configuration also copies it.
"""

import enum
import math
import numbers
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

Check = Callable[[str, Any], Any]

# The IPUs that each hardware id selects on a 16-IPU machine: singles, pairs, fours, eights, all.
IPUS_BY_ID = (1,) * 16 + (2,) * 8 + (4,) * 4 + (8,) * 2 + (16,)


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"`{name}` must be {expected}, but got {value!r} ({type(value).__name__}).")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    return value


def path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        # The value is left out, since it may be a URL with a password.
        raise TypeError(f"`{name}` must be a string or a path, but got {type(value).__name__}.")
    return os.fsdecode(value)


def integer(name: str, value: Any, minimum: float = -math.inf) -> int:
    """Returns `value` as an int. It accepts any object with `__index__`, such as a 0-d array."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.") from None
    if number < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but got {number}.")
    return number


def size(name: str, value: Any, minimum: float = 0) -> int:
    if not _is_int(value):
        raise wrong_type(name, "an int", value)
    return integer(name, value, minimum)


def count(name: str, value: object) -> int:
    return size(name, value, minimum=1)


def proportion(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, "a number", value)
    if not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be between 0 and 1, but got {value}.")
    return float(value)


def string_dict(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(
        isinstance(part, str) for item in value.items() for part in item
    ):
        expected = "a dictionary of strings, such as {'availableMemoryProportion': '0.6'}"
        raise wrong_type(name, expected, value)
    return dict(value)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def member_of(kind: type[enum.Enum]) -> Check:
    def check(name: str, value: object) -> enum.Enum:
        if not isinstance(value, kind):
            raise wrong_type(name, "one of " + ", ".join(map(str, kind)), value)
        return value

    return check


def ipu_version(name: str, value: object) -> str:
    if text(name, value) not in ("ipu1", "ipu2"):
        raise ValueError(f"`{name}` must be 'ipu1' or 'ipu2', but got {value!r}.")
    return str(value)


def ipu_counts(name: str, value: object) -> int | list[int]:
    return _one_or_many(count, name, value)


def ipu_ids(name: str, value: object) -> int | list[int]:
    checked = _one_or_many(size, name, value)
    ids = as_list(checked)
    if any(ipu_id >= len(IPUS_BY_ID) for ipu_id in ids):
        raise ValueError(
            f"`{name}` takes ids from 0 to {len(IPUS_BY_ID) - 1}, but got {value}. "
            "To ask for a number of IPUs, use `auto_select_ipus`."
        )
    _check_unique(name, ids)
    return checked


def jax_devices(name: str, value: Any) -> int | list[jax.Device]:
    if _is_int(value):
        return count(name, value)
    if not _is_sequence(value) or not all(isinstance(device, jax.Device) for device in value):
        raise wrong_type(name, "None, an int or a sequence of jax.Device", value)
    devices = list(value)
    if len({device.platform for device in devices}) != 1:
        raise ValueError(
            f"`{name}` must hold one or more devices of one platform, but got {devices}. "
            "Use None for all of `jax.devices()`."
        )
    _check_unique(name, devices)
    return devices


def as_list(value: int | list[int]) -> list[int]:
    return value if isinstance(value, list) else [value]


def _one_or_many(check: Check, name: str, value: Any) -> int | list[int]:
    if _is_sequence(value):
        return [check(f"{name}[{i}]", item) for i, item in enumerate(value)]
    if not _is_int(value):
        raise wrong_type(name, "an int, or a list or tuple with one int per device", value)
    return check(name, value)


def _check_unique(name: str, items: list[Any]) -> None:
    if len(set(items)) < len(items):
        raise ValueError(f"`{name}` must be unique, but {items} has duplicates. List each once.")


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
