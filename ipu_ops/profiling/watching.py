"""Watches programs compile and run, to record events, write reports and enforce memory limits."""

import dataclasses
import functools
import itertools
import json
import re
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ipu_ops import errors
from ipu_ops.devices import hosts
from ipu_ops.devices.options import ExecutionProfileType
from ipu_ops.devices.system import active_config, is_watched
from ipu_ops.execution.executable import Executable
from ipu_ops.execution.observers import Observer, register
from ipu_ops.execution.stopwatch import Part, timed
from ipu_ops.files import local_path
from ipu_ops.precision import x64_if
from ipu_ops.profiling import events, trace
from ipu_ops.profiling import report as reports
from ipu_ops.profiling.events import EventType
from ipu_ops.profiling.report import Report
from ipu_ops.program.program import Program
from ipu_ops.tracing.device_scope import current_ordinal


@dataclasses.dataclass(eq=False)
class _Engine:
    """The cached report and the run count of an executable, for one device and configuration."""

    runs: int = 0
    report: Report | None = None
    is_compiled: bool = False

    def report_of(self, program: Program[Any]) -> Report:
        self.report = self.report or reports.make_report(program)
        return self.report


_engines = weakref.WeakKeyDictionary[Executable, dict[Hashable, _Engine]]()
_loaded: dict[int, _Engine] = {}  # The engine that each device ran last, by ordinal.


class _Profiler(Observer):
    def is_enabled(self) -> bool:
        return is_watched()

    def before_compile(self, program: Program[Any], executable: Executable) -> None:
        engine, config = _engine_of(executable), active_config()
        is_limited = config.ipu_model.enforce_memory and program.enforce_memory
        overflows = is_limited and not engine.report_of(program)["memory"]["fits"]
        if not engine.is_compiled:
            _record(EventType.COMPILE_BEGIN, compile_begin=events.Module(program.name))
            start = time.perf_counter()
            if not overflows:
                with x64_if(program.is_wide):
                    executable.compile()
            end = events.CompileEnd(program.name, round((time.perf_counter() - start) * 1e6))
            if config.reports.profiling:
                report = engine.report_of(program)
                tensors = json.dumps({"tensors": report["memory"]["largestTensors"]})
                end = end._replace(compilation_report=_publish(program.name, "compile", report))
                end = end._replace(tensor_map=_capped(tensors, config.reports.max_report_size))
            _record(EventType.COMPILE_END, compile_end=end)
            engine.is_compiled = True
        if overflows:
            report = reports.make_report(program)  # Not the cached dict, which users could edit.
            error = errors.ResourceExhaustedError(reports.overflow_message(report))
            error.report = report
            raise error

    def before_load(self, program: Program[Any], executable: Executable, sent: list[Any]) -> None:
        with timed(Part.COMPILE):
            self.before_compile(program, executable)
        if _loaded.get(current_ordinal()) is not (engine := _engine_of(executable)):
            _loaded[current_ordinal()] = engine
            _record(EventType.LOAD_ENGINE, load_engine=events.Module(program.name))
        _record_transfer(EventType.HOST_TO_DEVICE_TRANSFER, sent)

    before_run = before_load  # A run starts by loading what it lacks.

    def after_run(self, program: Program[Any], executable: Executable, results: list[Any]) -> None:
        engine, options = _engine_of(executable), active_config().reports
        run, period = engine.runs, options.report_every_nth_execution
        engine.runs += 1
        is_profiled = options.profile_execution is not ExecutionProfileType.NO_PROFILE
        is_due = is_profiled and (run % period if period else run) == 0
        text = _publish(program.name, "execute", engine.report_of(program)) if is_due else ""
        _record(EventType.EXECUTE, execute=events.Execute(program.name, text))
        labelled = ((f"result {i}", result) for i, result in enumerate(results))
        _record_transfer(EventType.DEVICE_TO_HOST_TRANSFER, labelled)

    def copied_to_host(self, label: str, array: Any) -> None:
        _record_transfer(EventType.DEVICE_TO_HOST_TRANSFER, [(label, array)])


register(_Profiler())


def _engine_of(executable: Executable) -> _Engine:
    config = active_config()
    key = current_ordinal(), repr(config.reports), repr(config.ipu_model), config.selection_order
    return _engines.setdefault(executable, {}).setdefault(key, _Engine())


def _publish(module: str, kind: str, report: Report) -> str:
    """Writes a report to `report_directory`, if set, and returns it as text for a trace event."""
    options = active_config().reports
    contents = reports.execution_report(report) if kind == "execute" else report
    if options.report_directory and hosts.is_chief():
        folder = local_path("report_directory", options.report_directory)
        paths = (Path(folder, file_name(number, module, kind)) for number in _file_numbers(folder))
        reports.write_report(next(path for path in paths if not path.exists()), contents)
    text = reports.as_text(report) if options.use_poplar_text_report else json.dumps(contents)
    return _capped(text, options.max_report_size)


@functools.lru_cache(maxsize=16)
def _capped(text: str, limit: int) -> str:
    """Returns `text`, or "" if it exceeds `limit` bytes. Caching lets equal texts share memory."""
    return text if len(text.encode()) <= limit else ""


def _record(kind: EventType, **payload: Any) -> None:
    options = active_config().reports
    if options.profiling or options.enable_ipu_events:
        trace.record(events.IpuTraceEvent(kind, current_ordinal(), **payload))


def _record_transfer(kind: EventType, arrays: Iterable[tuple[str, Any]]) -> None:
    if not active_config().reports.profiling:
        return
    if tensors := [{"name": name, "size": int(array.nbytes)} for name, array in arrays]:
        _record(kind, data_transfer=events.DataTransfer(json.dumps({"tensors": tensors})))


def file_name(number: int, module: str, kind: str) -> str:
    """Returns a safe file name for a report. `kind` is "compile" or "execute".

    >>> file_name(7, "../<lambda>", "compile")
    '007_lambda.compile.json'
    """
    words = re.findall(r"\w+", module[:50])
    return f"{'_'.join([f'{number:03}', *words])}.{kind}.json"


def next_file_number(folder: str | Path) -> int:
    """Returns the number for the next report in a folder: one more than the highest there."""
    names = (path.name for path in Path(folder).glob("*.json"))
    matches = (re.fullmatch(r"(\d+)\w*\.(compile|execute)\.json", name) for name in names)
    return max((int(match[1]) + 1 for match in matches if match), default=0)


@functools.cache
def _file_numbers(folder: str) -> Iterator[int]:
    return itertools.count(next_file_number(folder))
