"""The emulated IPU system: the applied configuration and the devices that it names."""

import contextlib
import contextvars
import copy
import functools
import re
from collections.abc import Hashable, Iterator

import jax
from jax.extend.backend import get_backend

from ipu_ops.devices import hosts
from ipu_ops.devices.config import (
    IPUConfig,
    check_reports,
    ipu_counts,
    lookup,
    require_config,
    update,
)
from ipu_ops.files import local_path
from ipu_ops.precision import keeps_dtypes

_DEVICE_NAME = re.compile(
    r"(/job:\w+)?(/replica:\d+)?(/task:\d+)?/?(device:)?(?P<kind>ipu|cpu)(:(?P<ordinal>\d+))?",
    re.IGNORECASE,
)
_FOLDERS = ("serialization_output_folder", "reports.report_directory")
_JAX_SETTINGS = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
)


class System:
    """A checked snapshot of a configuration, or with `None` the unconfigured system of one IPU.

    Attributes:
        is_watched: Whether programs record events or must fit in memory. Every run asks.
        traps_nan, traps_infinity: What `floating_point_behaviour` makes an error.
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

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Makes this the system of the code inside, on this thread only.

        >>> config = IPUConfig()
        >>> config.auto_select_ipus = 4
        >>> with System(config).applied():
        ...     ipu_count(0)
        4
        >>> ipu_count(0)
        1
        """
        token = _of_block.set(self)
        try:
            yield
        finally:
            _of_block.reset(token)


_of_process = System(None)
_of_block = contextvars.ContextVar[System | None]("system", default=None)


def current_system() -> System:
    """That of the innermost `System.applied`, or else the process's."""
    return _of_block.get() or _of_process


def configure(config: IPUConfig) -> None:
    """Applies a snapshot of `config` to the process. If it is refused, nothing changes."""
    global _of_process
    _of_process = System(require_config(config))


def reset() -> None:
    """Returns the process to the unconfigured system of one IPU."""
    global _of_process
    _of_process = System(None)


def is_watched() -> bool:
    return current_system().is_watched


def active_config() -> IPUConfig:
    """The current system's configuration. It is not a copy, so do not change it."""
    return current_system().config


def ipu_count(ordinal: int) -> int:
    """The number of IPUs in `/device:IPU:<ordinal>` under the active configuration."""
    counts = ipu_counts(active_config())
    if not 0 <= ordinal < len(counts):
        raise ValueError(
            f"There is no /device:IPU:{ordinal}: the system has {len(counts)} IPU device(s), "
            "numbered from 0. To get more, give `auto_select_ipus` a list with one count per "
            "device and call `configure_ipu_system`."
        )
    return counts[ordinal]


def jax_devices() -> tuple[jax.Device, ...]:
    """The JAX devices that the active configuration lets programs use."""
    chosen = active_config().jax_devices
    if isinstance(chosen, list):
        return tuple(chosen)
    return tuple(d for group in hosts.devices_of_each(jax.devices()) for d in group[:chosen])


def trace_settings(ordinal: int) -> Hashable:
    """All that a trace for `/device:IPU:<ordinal>` takes from the system. Every call asks."""
    of_jax = [setting.value for setting in _JAX_SETTINGS]
    return _trace_settings(ordinal, current_system(), get_backend()), keeps_dtypes(), *of_jax


@functools.lru_cache(maxsize=16)
def _trace_settings(ordinal: int, system: System, _backend: Hashable) -> Hashable:
    config = system.config
    norm_group = config.norms.experimental.distributed_batch_norm_replica_group_size
    traps = system.traps_nan, system.traps_infinity
    return ipu_count(ordinal), jax_devices(), config.allow_recompute, norm_group, traps


def parse_device(name: str) -> int | None:
    """The ordinal in an IPU device's name, or `None` if it names the CPU.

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
    """Checks options against each other and against the machine, and makes folders absolute."""
    config = copy.copy(require_config(config))
    ipu_counts(config)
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
    return update(config, {name: local_path(name, path) for name, path in folders.items() if path})
