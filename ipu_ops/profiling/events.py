"""The events of a trace, and the functions that pick them apart."""

import dataclasses
import enum
import time
from collections.abc import Iterable
from typing import ClassVar, NamedTuple


class EventType(enum.IntEnum):
    COMPILE_BEGIN = 0
    COMPILE_END = 1
    HOST_TO_DEVICE_TRANSFER = 2
    DEVICE_TO_HOST_TRANSFER = 3
    LOAD_ENGINE = 4
    EXECUTE = 5


class Module(NamedTuple):
    module_name: str = ""


class CompileEnd(NamedTuple):
    """`duration` is measured, in microseconds. `tensor_map` is JSON."""

    module_name: str = ""
    duration: int = 0
    compilation_report: str = ""
    tensor_map: str = ""


class DataTransfer(NamedTuple):
    """JSON, with a list of `tensors` that each have a `name` and a `size` in bytes."""

    data_transfer: str = ""


class Execute(NamedTuple):
    module_name: str = ""
    execution_report: str = ""


_WHY_NO_REPORT = {
    EventType.COMPILE_END: "A compilation has one with `profiling` on",
    EventType.EXECUTE: (
        "With `profiling` and `profile_execution` on, a program's first run has one, and so does "
        "each at `report_every_nth_execution`"
    ),
}


@dataclasses.dataclass(frozen=True)
class IpuTraceEvent:
    """Something that an IPU device did. As in a protocol buffer, the other payloads are empty.

    Printing it shows its own payload only, and says why a report is absent.

    Attributes:
        type: One of the six constants of this class.
        ordinal: The number of the device.
        timestamp: Seconds since the epoch.
    """

    COMPILE_BEGIN: ClassVar = EventType.COMPILE_BEGIN
    COMPILE_END: ClassVar = EventType.COMPILE_END
    HOST_TO_DEVICE_TRANSFER: ClassVar = EventType.HOST_TO_DEVICE_TRANSFER
    DEVICE_TO_HOST_TRANSFER: ClassVar = EventType.DEVICE_TO_HOST_TRANSFER
    LOAD_ENGINE: ClassVar = EventType.LOAD_ENGINE
    EXECUTE: ClassVar = EventType.EXECUTE

    type: EventType
    ordinal: int = 0
    timestamp: float = dataclasses.field(default_factory=time.time)
    compile_begin: Module = dataclasses.field(default_factory=Module)
    compile_end: CompileEnd = dataclasses.field(default_factory=CompileEnd)
    data_transfer: DataTransfer = dataclasses.field(default_factory=DataTransfer)
    load_engine: Module = dataclasses.field(default_factory=Module)
    execute: Execute = dataclasses.field(default_factory=Execute)

    def __repr__(self) -> str:
        payloads = {k: v for k, v in vars(self).items() if isinstance(v, tuple) and any(v)}
        shown = {"ordinal": self.ordinal, "timestamp": self.timestamp, **payloads}
        fields = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"IpuTraceEvent(type={EventType(self.type).name}, {fields})"

    def __str__(self) -> str:
        has_report = self.compile_end.compilation_report or self.execute.execution_report
        if has_report or self.type not in _WHY_NO_REPORT:
            return repr(self)
        return f"{self!r}\nNo report. {_WHY_NO_REPORT[self.type]}, if it fits `max_report_size`."


def extract_all_events(events: Iterable[IpuTraceEvent]) -> list[IpuTraceEvent]:
    """The events as a list."""
    items = list(events) if isinstance(events, Iterable) else [events]
    if not isinstance(events, Iterable) or not all(isinstance(e, IpuTraceEvent) for e in items):
        raise TypeError(
            "Expected the list of events from `ipu_event_trace()` or `get_ipu_reports()`, got "
            f"{events!r:.80}."
        )
    return items


def extract_all_types_from_event_trace(events: Iterable[IpuTraceEvent]) -> list[EventType]:
    """The `type` of each event."""
    return [event.type for event in extract_all_events(events)]


def extract_compile_reports(events: Iterable[IpuTraceEvent]) -> list[tuple[str, str]]:
    """The module's name and the report of each compilation that has one."""
    ends = (event.compile_end for event in extract_all_events(events))
    return [(end.module_name, end.compilation_report) for end in ends if end.compilation_report]


def extract_execute_reports(events: Iterable[IpuTraceEvent]) -> list[tuple[str, str]]:
    """The module's name and the report of each run that has one."""
    runs = (event.execute for event in extract_all_events(events))
    return [(run.module_name, run.execution_report) for run in runs if run.execution_report]


def extract_all_strings_from_event_trace(events: Iterable[IpuTraceEvent]) -> str:
    """The whole trace as text: for each event a rule, the time, a heading and any report."""
    return "".join(map(_describe, extract_all_events(events)))


def _describe(event: IpuTraceEvent) -> str:
    end, run, moved = event.compile_end, event.execute, event.data_transfer.data_transfer
    lines = {
        EventType.COMPILE_BEGIN: [f"Compile begin: {event.compile_begin.module_name}"],
        EventType.COMPILE_END: [
            f"Compile end: {end.module_name}",
            f"Duration: {end.duration} us",
            end.compilation_report,
        ],
        EventType.HOST_TO_DEVICE_TRANSFER: ["Host->Device", moved],
        EventType.DEVICE_TO_HOST_TRANSFER: ["Device->Host", moved],
        EventType.LOAD_ENGINE: [f"Load engine: {event.load_engine.module_name}"],
        EventType.EXECUTE: [f"Execute: {run.module_name}", run.execution_report],
    }[event.type]
    when = time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(event.timestamp))
    return "".join(f"{line}\n" for line in ("-" * 70, f"=> @ {when}", *lines) if line)
