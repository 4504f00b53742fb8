"""Descriptions of IPU devices. Whichever one a session is given, it runs on JAX's devices."""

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
    """What a device stands for. An `OfflineIpu` compiles but does not run."""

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
    """A hint: which of the free devices to take."""

    First = 0
    Random = 1


class SyncPattern(Enum):
    """A hint: which IPUs wait for each other."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


@dataclasses.dataclass(eq=False)
class DeviceInfo:
    """A device from `DeviceManager`. As a context manager, it detaches at the end."""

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
        """Returns whether the device is now attached, which an offline one never is."""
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
    """Hands out devices, and never runs out. There is one in a process.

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
        return _created(DeviceType.Cpu, None)

    def createIpuModelDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _created(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _created(DeviceType.Sim, opts)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        """A device for which a session can be prepared, but not run."""
        return _created(DeviceType.OfflineIpu, opts)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int | None = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        """A device of `numIpus` IPUs, a power of two. 0 tiles means a whole IPU."""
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
        """The device with an id that `enumerateDevices` gave."""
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
        """The devices that have `numIpus` IPUs, not yet attached."""
        count, tiles = _count("numIpus", numIpus), _tiles(tilesPerIPU)
        ids = [id for id, size in enumerate(_SIZES) if size == count]
        return [DeviceInfo(deviceType, count, tiles, connectionType, id) for id in ids]

    def setOnDemandAttachTimeout(self, attachTimeout: float) -> None:
        """Has no effect, as attaching never waits."""


def _created(kind: DeviceType, options: Mapping[str, Any] | None) -> DeviceInfo:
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
    """Reads a switch among Poplar's options, which may be a string."""
    return str(value).lower() in ("true", "1")


def _tiles(value: Any, default: int = _TILES) -> int:
    return default if str(value) in ("0", "None") else _count("tilesPerIPU", value)


def _count(name: str, value: Any) -> int:
    if not (str(value).strip().isdecimal() and int(value) > 0):
        raise popart_exception(f"{name} must be a positive integer, got {value!r}.")
    return int(value)
