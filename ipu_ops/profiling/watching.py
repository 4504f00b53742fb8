"""What happens around a compilation or a run when events are traced or memory is enforced."""

import dataclasses
import functools
import itertools
import json
import re
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from ipu_ops import errors
from ipu_ops.devices import ExecutionProfileType, active_config, hosts
from ipu_ops.execution.executable import Executable
from ipu_ops.files import PathLike, local_path
from ipu_ops.profiling import trace
from ipu_ops.profiling.events import (
    CompileEnd,
    DataTransfer,
    EventType,
    Execute,
    IpuTraceEvent,
    Module,
)
from ipu_ops.profiling.machine import Machine
from ipu_ops.profiling.report import Report, as_text, write_report


class Watched(Protocol):
    """A program, which lies above this package."""

    name: str
    has_own_device: bool

    def report(self, name: str, machine: Machine | None = None) -> Report: ...


@dataclasses.dataclass(eq=False)
class _Engine:
    """An executable under one choice of options. Equal traces share it."""

    runs: int = 0
    report: Report | None = None
    is_announced: bool = False


_engines = weakref.WeakKeyDictionary[Executable, dict[Hashable, _Engine]]()
_loaded: dict[int, _Engine] = {}


class Watch:
    """Follows one use of a program, on the device `ordinal`, under the active configuration."""

    def __init__(self, program: Watched, executable: Executable, ordinal: int) -> None:
        self._program, self._executable, self._ordinal = program, executable, ordinal
        config = active_config()
        self._options = config.reports
        self._must_fit = config.ipu_model.enforce_memory and not program.has_own_device
        key = ordinal, repr(config.reports), repr(config.ipu_model), config.selection_order
        self._engine = _engines.setdefault(executable, {}).setdefault(key, _Engine())

    def compile(self) -> None:
        """Compiles and records that, once. Raises if the program must fit and does not."""
        if not self._engine.is_announced:
            self._announce()
            self._engine.is_announced = True
        if self._must_fit and not self._report["memory"]["fits"]:
            error = errors.ResourceExhaustedError(overflow_message(self._report))
            error.report = self._program.report(self._program.name)
            raise error

    def before_run(self, sent: Iterable[tuple[str, Any]]) -> None:
        """`sent` names the arrays that come from the host."""
        self.compile()
        if _loaded.get(self._ordinal) is not self._engine:
            _loaded[self._ordinal] = self._engine
            self._record(EventType.LOAD_ENGINE, load_engine=Module(self._program.name))
        record_transfer(EventType.HOST_TO_DEVICE_TRANSFER, self._ordinal, sent)

    def after_run(self, results: Sequence[Any]) -> None:
        run, period = self._engine.runs, self._options.report_every_nth_execution
        self._engine.runs += 1
        is_profiled = self._options.profile_execution is not ExecutionProfileType.NO_PROFILE
        is_due = is_profiled and (run % period if period else run) == 0
        text = self._publish("execute", execution_report(self._report)) if is_due else ""
        self._record(EventType.EXECUTE, execute=Execute(self._program.name, text))
        named = ((f"result {i}", result) for i, result in enumerate(results))
        record_transfer(EventType.DEVICE_TO_HOST_TRANSFER, self._ordinal, named)

    @property
    def _report(self) -> Report:
        if self._engine.report is None:
            self._engine.report = self._program.report(self._program.name)
        return self._engine.report

    def _announce(self) -> None:
        self._record(EventType.COMPILE_BEGIN, compile_begin=Module(self._program.name))
        start = time.perf_counter()
        if not self._must_fit or self._report["memory"]["fits"]:
            self._executable.compile()
        end = CompileEnd(self._program.name, round((time.perf_counter() - start) * 1e6))
        if self._options.profiling:
            tensors = json.dumps({"tensors": self._report["memory"]["largestTensors"]})
            text = self._publish("compile", self._report)
            end = end._replace(compilation_report=text, tensor_map=self._capped(tensors))
        self._record(EventType.COMPILE_END, compile_end=end)

    def _publish(self, kind: str, report: Report) -> str:
        """Saves a report if there is a directory for it, and returns what an event carries."""
        if self._options.report_directory and hosts.is_chief():
            folder = local_path("report_directory", self._options.report_directory)
            names = (file_name(n, self._program.name, kind) for n in _file_numbers(folder))
            paths = (Path(folder, name) for name in names)
            write_report(next(path for path in paths if not path.exists()), report)
        is_text = self._options.use_poplar_text_report
        return self._capped(as_text(self._report) if is_text else json.dumps(report))

    def _capped(self, text: str) -> str:
        return _shared(text) if len(text.encode()) <= self._options.max_report_size else ""

    def _record(self, kind: EventType, **payload: Any) -> None:
        if self._options.profiling or self._options.enable_ipu_events:
            trace.record(IpuTraceEvent(kind, self._ordinal, **payload))


@functools.lru_cache(maxsize=16)
def _shared(text: str) -> str:
    """One copy of a report, however many pending events carry it."""
    return text


def record_transfer(kind: EventType, ordinal: int, arrays: Iterable[tuple[str, Any]]) -> None:
    if not active_config().reports.profiling:
        return
    if tensors := [{"name": name, "size": int(array.nbytes)} for name, array in arrays]:
        moved = DataTransfer(json.dumps({"tensors": tensors}))
        trace.record(IpuTraceEvent(kind, ordinal, data_transfer=moved))


def execution_report(report: Report) -> Report:
    """The part of a report that is about cycles."""
    return {key: value for key, value in report.items() if key not in ("memory", "measured")}


def file_name(number: int, module: str, kind: str) -> str:
    """A name for a report's file, whatever its module is called.

    >>> file_name(7, "../<lambda>", "compile")
    '007_lambda.compile.json'
    """
    words = re.findall(r"\w+", module[:50])
    return f"{'_'.join([f'{number:03}', *words])}.{kind}.json"


def next_file_number(folder: PathLike) -> int:
    """The first number past those of the reports in a folder, so that none is replaced."""
    names = (path.name for path in Path(folder).glob("*.json"))
    matches = (re.fullmatch(r"(\d+)\w*\.(compile|execute)\.json", name) for name in names)
    return max((int(match[1]) + 1 for match in matches if match), default=0)


@functools.cache
def _file_numbers(folder: str) -> Iterator[int]:
    return itertools.count(next_file_number(folder))


def overflow_message(report: Report) -> str:
    """Says which IPUs are too full, and what to do about it."""
    needs = ", ".join(
        f"IPU {ipu['ipu']} needs {ipu['total']:,} bytes"
        for ipu in report["memory"]["byIPU"]
        if not ipu["fits"]
    )
    verdict = (
        f"By the estimate, {report['name']!r} does not fit in memory: {needs}, but an IPU has "
        f"{report['target']['bytesPerIPU']:,}."
    )
    return "\n".join([verdict, *report["advice"]])
