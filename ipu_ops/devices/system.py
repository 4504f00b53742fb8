"""The process's emulated IPU system: the applied configuration and the devices that it names."""

import copy
import functools
import re
from collections.abc import Hashable

import jax
from jax.extend.backend import get_backend

from ipu_ops.devices import hosts
from ipu_ops.devices.config import IPUConfig, check_reports, ipu_counts, require_config

_DEVICE_NAME = re.compile(
    r"(/job:\w+)?(/replica:\d+)?(/task:\d+)?/?(device:)?(?P<kind>ipu|cpu)(:(?P<ordinal>\d+))?",
    re.IGNORECASE,
)
_ONE_IPU = IPUConfig()

_applied: IPUConfig | None = None
_is_watched = False
_revision = 0  # Counts the changes of `_applied`, after they are made.


def configure(config: IPUConfig) -> None:
    """Applies a snapshot of `config`. If it is refused, the system stays as it was."""
    global _applied, _is_watched, _revision
    snapshot = copy.copy(require_config(config))
    _check_applicable(snapshot)
    _applied, reports = snapshot, snapshot.reports
    _is_watched = any(
        (reports.profiling, reports.enable_ipu_events, snapshot.ipu_model.enforce_memory)
    )
    _revision += 1


def reset() -> None:
    """Returns to the unconfigured system of one IPU."""
    global _applied, _is_watched, _revision
    _applied, _is_watched = None, False
    _revision += 1


def is_configured() -> bool:
    return _applied is not None


def is_watched() -> bool:
    """Whether programs record events or must fit in memory. Every run asks, so it is one flag."""
    return _is_watched


def active_config() -> IPUConfig:
    """The applied configuration, or a default one that means one IPU.

    It is not a copy, so do not change it.
    """
    return _ONE_IPU if _applied is None else _applied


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
    of_jax = jax.enable_x64.value, jax.default_matmul_precision.value
    return _trace_settings(ordinal, _revision, get_backend()), of_jax


@functools.lru_cache(maxsize=16)
def _trace_settings(ordinal: int, _revision: int, _backend: Hashable) -> Hashable:
    return ipu_count(ordinal), jax_devices(), active_config().allow_recompute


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


def _check_applicable(config: IPUConfig) -> None:
    """Checks what no single assignment can: options against each other and against the machine."""
    ipu_counts(config)
    check_reports(config)
    wanted = config.jax_devices
    if isinstance(wanted, int) and wanted > jax.local_device_count():
        raise ValueError(
            f"jax_devices={wanted}, but JAX has only {jax.local_device_count()} device(s). "
            "Lower it or leave it None: any number of IPUs can share one device. On a CPU, "
            "the environment variable JAX_NUM_CPU_DEVICES makes more."
        )
