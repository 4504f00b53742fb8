"""Profiling: IPU memory and cycle estimates, wall-time measurements, and a log of device events."""

from ipu_ops.profiling import watching  # noqa: F401  Importing it registers its observer.
from ipu_ops.profiling.events import (
    IpuTraceEvent,
    extract_all_events,
    extract_all_strings_from_event_trace,
    extract_all_types_from_event_trace,
    extract_compile_reports,
    extract_execute_reports,
)
from ipu_ops.profiling.measuring import measure
from ipu_ops.profiling.trace import get_ipu_reports, ipu_event_trace

__all__ = [
    "IpuTraceEvent",
    "extract_all_events",
    "extract_all_strings_from_event_trace",
    "extract_all_types_from_event_trace",
    "extract_compile_reports",
    "extract_execute_reports",
    "get_ipu_reports",
    "ipu_event_trace",
    "measure",
]
