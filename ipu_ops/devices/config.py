"""`IPUConfig`: the table of options, seen as nested attributes."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

from ipu_ops import arguments
from ipu_ops.devices.options import DEFAULTS, OPTIONS, ExecutionProfileType, checked

_GROUPS = {name[:i] for name in OPTIONS for i, character in enumerate(name) if character == "."}


class _UnknownOptionError(ValueError, AttributeError):
    """A ValueError for Graphcore's programs, and an AttributeError so that `hasattr` works."""


class _Group:
    """A view of the options whose dotted names start with a prefix."""

    _values: dict[str, Any]
    _prefix: str

    def __init__(self, values: dict[str, Any], prefix: str) -> None:
        vars(self).update(_values=values, _prefix=prefix)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # `copy` probes instances that have no state yet.
            raise AttributeError(attribute)
        name = self._prefix + attribute
        if name in _GROUPS:
            return _Group(self._values, name + ".")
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
        if not isinstance(other, _Group):
            return NotImplemented
        return self._members() == other._members()

    def __repr__(self) -> str:
        changed = (
            f"{name}={value!r}"
            for name, value in self._members().items()
            if value != DEFAULTS[self._prefix + name]
        )
        return f"IPUConfig.{self._prefix}".rstrip(".") + f"({', '.join(changed)})"

    def _members(self) -> dict[str, Any]:
        return {
            name.removeprefix(self._prefix): value
            for name, value in self._values.items()
            if name.startswith(self._prefix)
        }


class IPUConfig(_Group):
    """Says how many IPUs each `/device:IPU:i` has, and which JAX devices host them.

    Options are attributes, checked as they are assigned. Two configurations with the same values
    are equal. The functions of `ipu_ops.utils` set the same options in the older style.

    >>> config = IPUConfig()
    >>> config.auto_select_ipus = 4
    >>> config.matmuls.poplar_options["partialsType"] = "half"
    >>> config
    IPUConfig(auto_select_ipus=4, matmuls.poplar_options={'partialsType': 'half'})

    Attributes:
        auto_select_ipus: The number of IPUs, or a list with one number per device.
        select_ipus: The same by hardware id: 0-15 are single IPUs, 16-23 pairs, 24-27 fours,
            28-29 eights and 30 all sixteen.
        jax_devices: The JAX devices to run on: `None` for all, an int for the first few, or a
            sequence of `jax.Device`.
        allow_recompute: Whether activations may be recomputed to save memory.
    """

    def __init__(self) -> None:
        super().__init__(checked(DEFAULTS), prefix="")

    def configure_ipu_system(self) -> None:
        """Applies a snapshot of this configuration, replacing any other. Variables survive."""
        from ipu_ops.devices import system  # It imports this module.

        system.configure(self)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), "configure_ipu_system"]

    def __copy__(self) -> Self:
        # Checking again catches lists and dicts that were edited in place.
        twin = type(self)()
        twin._values.update(checked(self._values))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()  # The default would fail on a `jax.Device`.


def ipu_counts(config: IPUConfig) -> tuple[int, ...]:
    """The number of IPUs in each `/device:IPU:i`. With nothing selected there is one IPU.

    >>> config = IPUConfig()
    >>> config.select_ipus = [0, 17, 29]
    >>> ipu_counts(config)
    (1, 2, 8)
    """
    counts = arguments.as_list(arguments.ipu_counts("auto_select_ipus", config.auto_select_ipus))
    ids = arguments.as_list(arguments.ipu_ids("select_ipus", config.select_ipus))
    if counts and ids:
        raise ValueError(
            f"IPUs are selected in both ways: auto_select_ipus={config.auto_select_ipus} and "
            f"select_ipus={config.select_ipus}. Set only one of them."
        )
    return tuple(counts or [arguments.IPUS_BY_ID[ipu_id] for ipu_id in ids] or [1])


def update(config: IPUConfig, changes: Mapping[str, Any]) -> IPUConfig:
    """Sets options by dotted name, either all of them or none, and returns `config`."""
    require_config(config)._values.update(checked(changes))
    return config


def lookup(config: IPUConfig, name: str) -> Any:
    """Reads an option by dotted name."""
    return require_config(config)._values[name]


def require_config(config: object) -> IPUConfig:
    if not isinstance(config, IPUConfig):
        raise TypeError(
            f"Expected a configuration from `IPUConfig()` or `create_ipu_config()`, got {config!r}."
        )
    return config


def check_reports(config: IPUConfig) -> None:
    """Rejects profiling options that contradict each other."""
    reports = config.reports
    if reports.profiling and reports.enable_ipu_events:
        raise ValueError(
            "`profiling` and `enable_ipu_events` are mutually exclusive. "
            "Keep `profiling`, which includes the events."
        )
    if reports.profile_execution is not ExecutionProfileType.NO_PROFILE and not reports.profiling:
        raise ValueError("`profile_execution` needs `profiling`. Turn that on too.")


def _unknown_option(name: str) -> _UnknownOptionError:
    def similarity(known: str) -> tuple[float, float]:
        # Comparing the last parts too finds an option that was sought in the wrong group.
        whole = difflib.SequenceMatcher(a=name, b=known).ratio()
        last = difflib.SequenceMatcher(a=name.split(".")[-1], b=known.split(".")[-1]).ratio()
        return max(whole, last), whole

    nearest = max([*OPTIONS, *sorted(_GROUPS)], key=similarity)
    return _UnknownOptionError(f"IPUConfig has no option '{name}'. Did you mean '{nearest}'?")
