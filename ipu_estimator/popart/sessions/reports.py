"""A session's reports: estimates of its memory and cycles on the modelled IPU."""

import abc
import contextlib
import json
import math
from typing import Any

from ipu_estimator.popart.errors import OutOfMemoryException, popart_exception
from ipu_estimator.popart.sessions.job import Job
from ipu_estimator.popart.sessions.program import SessionProgram
from ipu_estimator.popart.settings.devices import DeviceInfo, is_true
from ipu_estimator.popart.settings.option_types import Instrumentation
from ipu_ops import SelectionOrder
from ipu_ops.profiling.machine import Machine
from ipu_ops.profiling.report import as_text, execution_report, make_report, overflow_message


class Reports(abc.ABC):
    """The reporting methods of a PopART session. The estimate is computed on first use."""

    _job: Job
    _program: SessionProgram
    _device: DeviceInfo | None
    _report: dict[str, Any] | None = None
    _has_run = False

    def getGraphReport(self, useCbor: bool = False) -> bytes:
        """Returns the full report as JSON. `memory.byTile.total` lists the bytes on each tile."""
        return _encoded(self._prepared_report("getGraphReport"), useCbor)

    def getExecutionReport(self, useCbor: bool = False, resetProfile: bool = True) -> bytes:
        """Returns JSON with one run's cycles under `simulation`. `resetProfile` has no effect."""
        report = self._prepared_report("getExecutionReport")
        return _encoded(execution_report(report), useCbor)

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        """Returns the report as readable text. `resetProfile` has no effect."""
        return as_text(self._prepared_report("getSummaryReport"))

    def getSerializedGraph(self) -> bytes:
        """Returns the nodes of the forward graph and their placement on IPUs, as JSON."""
        self._require_prepared("getSerializedGraph")
        return self._serializeIr().encode()

    def getTensorTileMap(self) -> dict[str, list[list[tuple[int, int]]]]:
        """Returns, for each forward tensor, the `(start, stop)` element ranges on each tile.

        The estimate spreads a tensor evenly over the tiles of the first IPU that has it.
        """
        target = self._prepared_report("getTensorTileMap")["target"]
        homes: dict[str, int] = {}
        for step in self._job.model.graph.steps:
            for name in (*step.proto.input, *step.proto.output):
                homes.setdefault(name, self._program.placement.ipus.get(step, 0))
        return {
            name: _spread(math.prod(self._program.types[name].shape), ipu, target)
            for name, ipu in homes.items()
            if name in self._program.types
        }

    def getCycleCount(self, id: str = "") -> int:
        """Returns a run's estimated cycles, or with `"inner_ipu_<n>"` a micro-batch's on IPU n."""
        options = self._job.options
        if not options.instrumentWithHardwareCycleCounter:
            raise popart_exception(
                "Cycles are counted only with the option `instrumentWithHardwareCycleCounter`."
            )
        if not self._has_run:
            raise popart_exception("Call `run` before `getCycleCount`.")
        report, counts = self._prepared_report("getCycleCount"), {}
        if Instrumentation.Outer in options.hardwareInstrumentations:
            counts[""] = report["simulation"]["cycles"]
        if Instrumentation.Inner in options.hardwareInstrumentations:
            for ipu in (entry["ipu"] for entry in report["memory"]["byIPU"]):
                counts[f"inner_ipu_{ipu}"] = _cycles_on(ipu, report, self._job.batching.steps)
        if id not in counts:
            raise popart_exception(
                f"There is no cycle counter {id!r}. `hardwareInstrumentations` gives {[*counts]}."
            )
        return max(1, round(counts[id]))

    def _enforce_memory(self, device: DeviceInfo) -> None:
        is_waived = is_true(self._job.options.engineOptions.get("debug.allowOutOfMemory"))
        if device.enforceMemory and not is_waived and not self._estimate()["memory"]["fits"]:
            raise OutOfMemoryException(overflow_message(self._estimate()), self._estimate())

    def _prepared_report(self, method: str) -> dict[str, Any]:
        self._require_prepared(method)
        return self._estimate()

    def _estimate(self) -> dict[str, Any]:
        if self._report is None:
            assert self._device is not None
            # The running program may use CPU-specific operators, so trace one without them.
            with self._entered():
                placement = self._program.placement
                program = SessionProgram(self._job, placement, optimize_for_cpu=False).program
                self._report = make_report(program, machine=_machine(self._device))
        return self._report

    @abc.abstractmethod
    def _entered(self) -> contextlib.AbstractContextManager[None]: ...

    @abc.abstractmethod
    def _require_prepared(self, method: str) -> None: ...

    @abc.abstractmethod
    def _serializeIr(self) -> str: ...


def _machine(device: DeviceInfo) -> Machine:
    """Returns the modelled hardware of a PopART device, on which virtual graph n is IPU n."""
    version = "ipu1" if device.version == "ipu1" else "ipu2"
    return Machine(
        version, device.tilesPerIPU, SelectionOrder.ZIGZAG, device.numIpus, can_interleave=False
    )


def _encoded(report: dict[str, Any], as_cbor: bool) -> bytes:
    if as_cbor:
        raise popart_exception("Reports come only as JSON. Leave `useCbor` off.")
    return json.dumps(report).encode()


def _spread(elements: int, ipu: int, target: dict[str, Any]) -> list[list[tuple[int, int]]]:
    tiles: list[list[tuple[int, int]]] = [[] for _ in range(target["numTiles"])]
    share = max(1, math.ceil(elements / target["tilesPerIPU"]))
    for tile, start in enumerate(range(0, elements, share), ipu * target["tilesPerIPU"]):
        tiles[tile].append((start, min(start + share, elements)))
    return tiles


def _cycles_on(ipu: int, report: dict[str, Any], micro_batches: int) -> float:
    if report["pipeline"]:
        stages = (stage for stage in report["pipeline"]["stages"] if stage["ipu"] == ipu)
        return float(sum(stage["forwardCycles"] + stage["backwardCycles"] for stage in stages))
    # Only the costliest steps are listed, so they give the IPU's share and not its total.
    steps = report["simulation"]["steps"]
    own = sum(step["cycles"] for step in steps if step["ipu"] == ipu)
    share = own / max(1, sum(step["cycles"] for step in steps))
    return float(share * report["simulation"]["cycles"] / micro_batches)
