"""Descriptions of IPU devices. A session runs on JAX's devices, whichever IPU it is given."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, Self

from ipu_estimator.popart.enums import Enum
from ipu_estimator.popart.errors import popart_exception

_TILES, _IPU1_TILES = 1472, 1216

# The number of IPUs in each device, by id. As in a 16-IPU system, 0 to 15 are single IPUs, 16 to 23
# are pairs, and so on. One device of each larger size follows.
_SIZES = [2**n for n in range(17) for _ in range(max(1, 16 >> n))]


class DeviceType(Enum):
    """The kind of a device. A session on an `OfflineIpu` can compile but cannot run."""

    IpuModel = 0
    Cpu = 1
    Ipu = 2
    OfflineIpu = 3
    Sim = 4


class DeviceConnectionType(Enum):
    """When a device is attached: at once, when a session is prepared, or never."""

    Always = 0
    OnDemand = 1
    Never = 2


class DeviceSelectionCriterion(Enum):
    """Which of the free devices to acquire. It has no effect."""

    First = 0
    Random = 1


class SyncPattern(Enum):
    """Which IPUs synchronize with each other. It has no effect."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


@dataclasses.dataclass(eq=False)
class DeviceInfo:
    """A device from `DeviceManager`. Used as a context manager, it detaches on exit."""

    type: DeviceType
    numIpus: int = 1
    tilesPerIPU: int = _TILES
    connectionType: DeviceConnectionType = DeviceConnectionType.Always
    id: int = 0
    version: str = "ipu2"
    isAttached: bool = False
    enforceMemory: bool = False

    @property
    def tilesPerIpu(self) -> int:
        return self.tilesPerIPU

    def attach(self) -> bool:
        """Attaches the device, unless it is offline, and returns whether it is attached."""
        self.isAttached = self.connectionType is not DeviceConnectionType.Never
        return self.isAttached

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def __str__(self) -> str:
        ipus = f"{self.numIpus} IPU{'s' * (self.numIpus > 1)}"
        return f"{self.type.name} device {self.id}: {ipus} of {self.tilesPerIPU} tiles"


class DeviceManager:
    """Creates and acquires devices, of which any number are available. It is a singleton.

    The `create` methods take a dict with `numIPUs`, `tilesPerIPU`, `ipuVersion` and
    `enforceMemory`, whose values may be strings. Other keys have no effect.

    >>> print(DeviceManager().createIpuModelDevice({"numIPUs": "3"}))
    IpuModel device 0: 3 IPUs of 1472 tiles
    """

    _shared: "DeviceManager | None" = None

    def __new__(cls) -> "DeviceManager":
        cls._shared = cls._shared or super().__new__(cls)
        return cls._shared

    def createCpuDevice(self) -> DeviceInfo:
        return _create_device(DeviceType.Cpu, None)

    def createIpuModelDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _create_device(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _create_device(DeviceType.Sim, opts)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        """Returns a device on which a session can be prepared, but cannot run."""
        return _create_device(DeviceType.OfflineIpu, opts)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int | None = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        """Returns a device of `numIpus` IPUs, a power of two. `tilesPerIpu=0` means all tiles."""
        count = _count("numIpus", numIpus)
        if count not in _SIZES:
            raise popart_exception(
                f"Cannot acquire {count} IPUs: the number must be a power of two, up to "
                f"{_SIZES[-1]}. `createIpuModelDevice` takes any number."
            )
        device = self.acquireDeviceById(_SIZES.index(count), pattern, connectionType)
        device.tilesPerIPU = _tiles(tilesPerIpu)
        return device

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        """Returns the device that has this id in the results of `enumerateDevices`."""
        connectionType = DeviceConnectionType(connectionType)
        if connectionType is DeviceConnectionType.Never:
            raise popart_exception(
                "Cannot acquire a device with DeviceConnectionType.Never. To compile without "
                "running, use `createOfflineIPUDevice`."
            )
        if not (isinstance(id, numbers.Integral) and id in range(len(_SIZES))):
            raise popart_exception(f"No device has id {id!r}. Ids go from 0 to {len(_SIZES) - 1}.")
        device = DeviceInfo(DeviceType.Ipu, _SIZES[id], _TILES, connectionType, int(id))
        device.isAttached = connectionType is DeviceConnectionType.Always
        return device

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int | None = 0,
    ) -> list[DeviceInfo]:
        """Returns the devices that have `numIpus` IPUs, without attaching them."""
        count, tiles = _count("numIpus", numIpus), _tiles(tilesPerIPU)
        ids = [id for id, size in enumerate(_SIZES) if size == count]
        return [DeviceInfo(deviceType, count, tiles, connectionType, id) for id in ids]

    def setOnDemandAttachTimeout(self, attachTimeout: float) -> None:
        """Has no effect, as attaching never waits."""


def _create_device(kind: DeviceType, options: Mapping[str, Any] | None) -> DeviceInfo:
    if not isinstance(options, Mapping | None):
        raise TypeError(
            f"A device's options are a dict, such as {{'numIPUs': 2}}: got {options!r}."
        )
    given = {str(key).lower(): value for key, value in (options or {}).items()}
    version = str(given.get("ipuversion", DeviceInfo.version))
    is_offline = kind is DeviceType.OfflineIpu
    return DeviceInfo(
        kind,
        _count("numIPUs", given.get("numipus", 1)),
        _tiles(given.get("tilesperipu"), _IPU1_TILES if version == "ipu1" else _TILES),
        DeviceConnectionType.Never if is_offline else DeviceConnectionType.Always,
        version=version,
        isAttached=not is_offline,
        enforceMemory=is_true(given.get("enforcememory")),
    )


def is_true(value: Any) -> bool:
    """Parses a boolean Poplar option, which may be a string such as "true" or "1"."""
    return str(value).lower() in ("true", "1")


def _tiles(value: Any, default: int = _TILES) -> int:
    return default if str(value) in ("0", "None") else _count("tilesPerIPU", value)


def _count(name: str, value: Any) -> int:
    if not (str(value).strip().isdecimal() and int(value) > 0):
        raise popart_exception(f"{name} must be a positive integer, got {value!r}.")
    return int(value)
