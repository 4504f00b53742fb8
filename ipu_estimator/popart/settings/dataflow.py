"""How a session's run reads its inputs, and which tensors, called anchors, it returns."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from ipu_estimator.popart.enums import Enum
from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.settings.checked import bind_by_type
from ipu_estimator.popart.settings.option_types import (
    ExchangeStrategy,
    ReplicatedStreamMode,
    TileSet,
)

_OVERLAP = {"tileSet": TileSet.Compute, "exchangeStrategy": ExchangeStrategy.JustInTime}


class _Transfer:
    """The settings of a transfer between the host and the device."""

    _settings: dict[str, Any]

    def tileSet(self) -> TileSet:
        return self._settings["tileSet"]

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._settings["exchangeStrategy"]


class InputSettings(_Transfer):
    """How an input reaches the device. Pass it to `Builder.addInputTensor`.

    It takes a `tileSet` and an `exchangeStrategy`, which have no effect, and a
    `replicatedStreamMode`. Pass any of them, by position or by keyword.

    >>> InputSettings(TileSet.IO, ExchangeStrategy.OverlapInnerLoop).replicatedStreamMode().name
    'Replicate'
    """

    def __init__(self, *values: Any, **named: Any) -> None:
        defaults = {**_OVERLAP, "replicatedStreamMode": ReplicatedStreamMode.Replicate}
        self._settings = bind_by_type("InputSettings", defaults, values, named)

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return self._settings["replicatedStreamMode"]


class AnchorReturnTypeId(Enum):
    """The kinds of `AnchorReturnType`."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3


_KINDS = {kind.name.lower(): kind for kind in AnchorReturnTypeId}


class AnchorReturnType(_Transfer):
    """Which of a tensor's values a run returns.

    >>> AnchorReturnType("EVERYN", 2)
    AnchorReturnType('EveryN', 2)

    Args:
        kind: "All" for the value in every micro-batch, "EveryN" for every Nth micro-batch, "Final"
            for the last value, or "Sum" for the sum of the values. Case is ignored.
        returnPeriod: The N of "EveryN". For the other kinds, leave it out.
        *values: A `tileSet` and an `exchangeStrategy`, which have no effect. They may be named.
    """

    def __init__(
        self, kind: str | AnchorReturnTypeId, returnPeriod: Any = None, *values: Any, **named: Any
    ) -> None:
        if isinstance(returnPeriod, TileSet | ExchangeStrategy):
            returnPeriod, values = None, (returnPeriod, *values)
        self._settings = bind_by_type("AnchorReturnType", _OVERLAP, values, named)
        name = kind.name if isinstance(kind, AnchorReturnTypeId) else str(kind)
        if name.lower() not in _KINDS:
            raise popart_exception(
                f"Invalid anchor return type {kind!r}. Use 'All', 'EveryN', 'Final' or 'Sum'."
            )
        self._id = _KINDS[name.lower()]
        is_periodic = self._id is AnchorReturnTypeId.EveryN
        if is_periodic and returnPeriod is None:
            raise popart_exception(
                "'EveryN' needs a return period, as in AnchorReturnType('EveryN', 2)."
            )
        if not is_periodic and returnPeriod is not None:
            raise popart_exception(
                f"Only 'EveryN' takes a return period, but {kind!r} was given {returnPeriod!r}."
            )
        self._period = _positive("The return period", returnPeriod) if is_periodic else 0

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        """Returns the N of "EveryN", called the return period, or 0 for the other kinds."""
        return self._period

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnchorReturnType) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._id, self._period))

    def __repr__(self) -> str:
        period = f", {self._period}" if self._period else ""
        return f"AnchorReturnType({self._id.name!r}{period})"


class DataFlow:
    """How many batches one run takes, and the tensors that it returns, called anchors.

    >>> DataFlow(4, ["loss"]).art("loss")
    AnchorReturnType('All')

    Args:
        anchorTensors: `{id: AnchorReturnType}`, or a list of ids.
        anchorReturnType: Applies to every id if `anchorTensors` is a list. The default is "All".
        anchorIds: Another name for `anchorTensors`.
    """

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        self._batches = _positive("batchesPerStep", batchesPerStep)
        anchors = anchorTensors or anchorIds
        if isinstance(anchors, str):
            raise TypeError(f"Anchors must be a dict or a list of ids, such as [{anchors!r}].")
        if not isinstance(anchors, Mapping):
            anchors = dict.fromkeys(anchors, anchorReturnType or AnchorReturnType("All"))
        self._anchors: dict[str, AnchorReturnType] = dict(anchors)
        for tensor, art in self._anchors.items():
            self._check(tensor, art)

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, tensorId: str) -> bool:
        return tensorId in self._anchors

    def art(self, tensorId: str) -> AnchorReturnType:
        """Returns the `AnchorReturnType` that says which of a tensor's values a run returns."""
        if tensorId not in self._anchors:
            raise popart_exception(f"{tensorId!r} is not among the anchors, {self.anchors()}.")
        return self._anchors[tensorId]

    def __repr__(self) -> str:
        return f"DataFlow({self._batches}, {self._anchors})"

    def _check(self, tensor: Any, art: Any) -> None:
        if not (isinstance(tensor, str) and isinstance(art, AnchorReturnType)):
            raise TypeError(
                "An anchor is a tensor id with a return type, as in "
                f"{{'loss': AnchorReturnType('All')}}. Got {tensor!r}: {art!r}."
            )
        if art.rp() and self._batches % art.rp():
            fault = "is greater than" if art.rp() > self._batches else "does not divide"
            raise popart_exception(
                f"The return period of {tensor!r}, {art.rp()}, {fault} batchesPerStep, "
                f"{self._batches}. Use a factor of {self._batches}."
            )


def _positive(what: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, got {value!r}.")
    if int(value) < 1:
        raise popart_exception(f"{what} must be positive, got {value}.")
    return int(value)
