"""Presents options with dotted names as nested attributes, such as `config.reports.profiling`."""

import difflib
from typing import Any

from ipu_ops.devices.options import OPTIONS, checked

_GROUPS = {name[:i] for name in OPTIONS for i, character in enumerate(name) if character == "."}


class _UnknownOptionError(ValueError, AttributeError):
    """Raised for an unknown option name. It is also an `AttributeError`, so `hasattr` works."""


class OptionGroup:
    """A group of configuration options, such as `config.reports`. Each is an attribute."""

    _values: dict[str, Any]
    _prefix: str

    def __init__(self, values: dict[str, Any], prefix: str) -> None:
        vars(self).update(_values=values, _prefix=prefix)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # `copy` probes instances that have no state yet.
            raise AttributeError(attribute)
        name = self._prefix + attribute
        if name in _GROUPS:
            return OptionGroup(self._values, name + ".")
        if name not in OPTIONS:
            raise _unknown_option(name)
        return self._values[name]

    def __setattr__(self, attribute: str, value: Any) -> None:
        name = self._prefix + attribute
        if name in _GROUPS:
            members = ", ".join(dir(getattr(self, attribute)))
            raise TypeError(f"`{name}` is a group of options. Assign to one of: {members}.")
        if name not in OPTIONS:
            raise _unknown_option(name)
        self._values.update(checked({name: value}))

    def __dir__(self) -> list[str]:
        return list({name.partition(".")[0] for name in self._members()})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OptionGroup):
            return NotImplemented
        return self._members() == other._members()

    def __repr__(self) -> str:
        changed = (
            f"{name}={value!r}"
            for name, value in self._members().items()
            if value != OPTIONS[self._prefix + name].default
        )
        return f"IPUConfig.{self._prefix}".rstrip(".") + f"({', '.join(changed)})"

    def _members(self) -> dict[str, Any]:
        return {
            name.removeprefix(self._prefix): value
            for name, value in self._values.items()
            if name.startswith(self._prefix)
        }


def _unknown_option(name: str) -> _UnknownOptionError:
    def similarity(known: str) -> tuple[float, float]:
        # Also comparing the last parts finds an option that was looked up in the wrong group.
        whole = difflib.SequenceMatcher(a=name, b=known).ratio()
        last = difflib.SequenceMatcher(a=name.split(".")[-1], b=known.split(".")[-1]).ratio()
        return max(whole, last), whole

    nearest = max([*OPTIONS, *sorted(_GROUPS)], key=similarity)
    return _UnknownOptionError(f"IPUConfig has no option '{name}'. Did you mean '{nearest}'?")
