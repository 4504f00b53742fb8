"""`IPUConfig`, and `System`: the emulated IPUs that result from applying a configuration."""

import contextvars
import copy
import functools
import re
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import jax

from ipu_ops import arguments
from ipu_ops.contexts import setting
from ipu_ops.devices import hosts
from ipu_ops.devices.groups import OptionGroup
from ipu_ops.devices.options import OPTIONS, ExecutionProfileType, checked
from ipu_ops.files import absolute_path, local_path

_DEVICE_NAME = re.compile(
    r"(/job:\w+)?(/replica:\d+)?(/task:\d+)?/?(device:)?(?P<kind>ipu|cpu)(:(?P<ordinal>\d+))?",
    re.IGNORECASE,
)
_FOLDERS = {"serialization_output_folder": absolute_path, "reports.report_directory": local_path}
JAX_SETTINGS = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
)
"""The settings of JAX that affect tracing."""


class IPUConfig(OptionGroup):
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
        select_ipus: Selects IPUs by hardware id instead: 0-15 are single IPUs, 16-23 pairs,
            24-27 fours, 28-29 eights and 30 all sixteen.
        jax_devices: The JAX devices to run on: `None` for all, an int for the first few, or a
            sequence of `jax.Device`.
        allow_recompute: Whether activations may be recomputed to save memory.
        shard_across_replicas: What the replicas' JAX devices divide among them, in place of holding
            a copy each. `"optimizer_state"` is the optimizers' slots and gradient accumulators, and
            `"weights"` is those and the weights too. Results change only by rounding.
    """

    def __init__(self) -> None:
        defaults = {name: option.default for name, option in OPTIONS.items()}
        super().__init__(checked(defaults), prefix="")

    def configure_ipu_system(self) -> None:
        """Applies a copy of this configuration to the process. Variables keep their values."""
        global _process_system
        _process_system = System(self)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), "configure_ipu_system"]

    def __copy__(self) -> Self:
        # Checking again catches lists and dicts that were edited in place.
        duplicate = type(self)()
        duplicate._values.update(checked(self._values))
        return duplicate

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()  # The default would fail on a `jax.Device`.


def update(config: IPUConfig, changes: Mapping[str, Any]) -> IPUConfig:
    """Sets options by dotted name and returns `config`. If any value is invalid, none is set."""
    require_config(config)._values.update(checked(changes))
    return config


def lookup(config: IPUConfig, name: str) -> Any:
    """Returns the value of the option with a dotted `name`, such as `"reports.profiling"`."""
    return require_config(config)._values[name]


def require_config(config: object) -> IPUConfig:
    if not isinstance(config, IPUConfig):
        raise TypeError(
            f"Expected a configuration from `IPUConfig()` or `create_ipu_config()`, got {config!r}."
        )
    return config


def check_reports(config: IPUConfig) -> None:
    """Raises `ValueError` if the profiling options of `config` contradict each other."""
    reports = config.reports
    if reports.profiling and reports.enable_ipu_events:
        raise ValueError(
            "`profiling` and `enable_ipu_events` are mutually exclusive. "
            "Keep `profiling`, which includes the events."
        )
    if reports.profile_execution is not ExecutionProfileType.NO_PROFILE and not reports.profiling:
        raise ValueError("`profile_execution` needs `profiling`. Turn that on too.")


class System:
    """The emulated IPUs that programs run on: a validated snapshot of an `IPUConfig`.

    To run programs under a configuration of their own, use `with System(config).applied():`.
    `System.current()` returns the system in force. `System(None)` has one IPU and default options.

    Attributes:
        config: The snapshot. Do not change it.
        is_watched: Whether programs record profiling events or must fit in IPU memory.
        traps_nan, traps_infinity: Whether a NaN, or an infinity, raises `FloatingPointError`.
    """

    def __init__(self, config: IPUConfig | None) -> None:
        self.is_configured = config is not None
        self.config = IPUConfig() if config is None else _applicable_copy(config)
        reports = self.config.reports
        self.is_watched = any(
            (reports.profiling, reports.enable_ipu_events, self.config.ipu_model.enforce_memory)
        )
        floats = self.config.floating_point_behaviour
        self.traps_nan = floats.set_all or floats.inv
        self.traps_infinity = floats.set_all or floats.div0 or floats.oflo

    @staticmethod
    def current() -> "System":
        """Returns the system of the innermost `applied()` if any, else the process-wide one."""
        return _applied_system.get() or _process_system

    @staticmethod
    def ipu_counts(config: IPUConfig) -> tuple[int, ...]:
        """Returns how many IPUs `config` gives each `/device:IPU:i`. The default is one IPU.

        >>> config = IPUConfig()
        >>> config.select_ipus = [0, 17, 29]
        >>> System.ipu_counts(config)
        (1, 2, 8)
        """
        auto, by_id = config.auto_select_ipus, config.select_ipus
        counts = arguments.as_list(arguments.ipu_counts("auto_select_ipus", auto))
        ids = arguments.as_list(arguments.ipu_ids("select_ipus", by_id))
        if counts and ids:
            raise ValueError(
                f"IPUs are selected in both ways: auto_select_ipus={auto} and "
                f"select_ipus={by_id}. Set only one of them."
            )
        return tuple(counts or [arguments.IPUS_BY_ID[ipu_id] for ipu_id in ids] or [1])

    def applied(self) -> AbstractContextManager[None]:
        """Makes `System.current()` return this system inside a `with`, on this thread only.

        >>> config = IPUConfig()
        >>> config.auto_select_ipus = 4
        >>> with System(config).applied():
        ...     ipu_count(0)
        4
        >>> ipu_count(0)
        1
        """
        return setting(_applied_system, self)


_process_system = System(None)
_applied_system = contextvars.ContextVar[System | None]("system", default=None)


def reset() -> None:
    """Undoes `configure_ipu_system`, so that the process has one IPU and the default options."""
    global _process_system
    _process_system = System(None)


def is_watched() -> bool:
    return System.current().is_watched


def active_config() -> IPUConfig:
    """Returns the current system's configuration. It is not a copy, so do not change it."""
    return System.current().config


def ipu_count(ordinal: int) -> int:
    """Returns the number of IPUs in `/device:IPU:<ordinal>` of the current system."""
    counts = System.ipu_counts(active_config())
    if not 0 <= ordinal < len(counts):
        raise ValueError(
            f"There is no /device:IPU:{ordinal}: the system has {len(counts)} IPU device(s), "
            "numbered from 0. To get more, give `auto_select_ipus` a list with one count per "
            "device and call `configure_ipu_system`."
        )
    return counts[ordinal]


def jax_devices() -> tuple[jax.Device, ...]:
    """Returns the JAX devices that the current system lets programs use."""
    chosen = active_config().jax_devices
    if isinstance(chosen, list):
        return tuple(chosen)
    return tuple(d for group in hosts.devices_by_process(jax.devices()) for d in group[:chosen])


@functools.lru_cache(maxsize=16)
def trace_settings(ordinal: int, system: System, _backend: Hashable) -> Hashable:
    """Returns the settings of the current `system` that affect tracing, as a cache key."""
    config = system.config
    norm_group = config.norms.experimental.distributed_batch_norm_replica_group_size
    traps = system.traps_nan, system.traps_infinity
    sharding = config.shard_across_replicas, config.optimizations.minimum_remote_tensor_size
    return ipu_count(ordinal), jax_devices(), config.allow_recompute, norm_group, traps, sharding


def parse_device(name: str) -> int | None:
    """Returns the index `i` in a name such as `/device:IPU:i`, or `None` for the CPU's name.

    >>> [parse_device(name) for name in ("/device:IPU:1", "ipu:0", "/device:CPU:0", "cpu")]
    [1, 0, None, None]
    """
    match = _DEVICE_NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise ValueError(
            f"Expected a device name such as '/device:IPU:0' or 'cpu', but got {name!r}. "
            "To choose the hardware that hosts the IPUs, set `IPUConfig.jax_devices`."
        )
    return int(match["ordinal"] or 0) if match["kind"].lower() == "ipu" else None


def _applicable_copy(config: IPUConfig) -> IPUConfig:
    config = copy.copy(require_config(config))
    System.ipu_counts(config)
    check_reports(config)
    if (processes := config.experimental.multi_replica_distribution.process_count) > 1:
        raise ValueError(
            f"`multi_replica_distribution.process_count` is {processes}, but that option joins no "
            "processes here. Leave it 0, select the IPUs of all processes together, and start the "
            f"script with `ipu-estimator launch -n {processes}`."
        )
    wanted = config.jax_devices
    if isinstance(wanted, int) and wanted > jax.local_device_count():
        raise ValueError(
            f"jax_devices={wanted}, but JAX has only {jax.local_device_count()} device(s). "
            "Lower it or leave it None: any number of IPUs can share one device. On a CPU, "
            "the environment variable JAX_NUM_CPU_DEVICES makes more."
        )
    folders = {name: lookup(config, name) for name in _FOLDERS}
    return update(config, {name: _FOLDERS[name](name, x) for name, x in folders.items() if x})
