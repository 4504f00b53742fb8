"""Saves profiling reports to a directory, from which `ipu-estimator report` makes an HTML page."""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ipu_ops import profiling
from ipu_ops.files import PathLike, local_path
from ipu_ops.profiling.report import write_report
from ipu_ops.profiling.watching import file_name, next_file_number

__all__ = ["save_popart_report", "save_tf_report"]


def save_tf_report(events: Iterable[Any], log_dir: PathLike | None = None) -> None:
    """Saves each JSON report of an event trace as `<number>_<module>.<compile or execute>.json`.

    Args:
        events: From `ipu_event_trace()` or `get_ipu_reports()`.
        log_dir: By default, the current directory. Numbering continues after existing reports.
    """
    events = profiling.extract_all_events(events)
    folder = local_path("log_dir", log_dir or ".")
    first = next_file_number(folder)
    kinds = {
        "compile": profiling.extract_compile_reports(events),
        "execute": profiling.extract_execute_reports(events),
    }
    try:
        reports = {
            file_name(number, module, kind): json.loads(text)
            for kind, found in kinds.items()
            for number, (module, text) in enumerate(found, first)
        }
    except json.JSONDecodeError:
        raise ValueError(
            "These events hold text reports, but only JSON ones can be saved. Turn off "
            "`use_poplar_text_report`, or write out `extract_all_strings_from_event_trace(events)`."
        ) from None
    if not reports:
        warnings.warn(
            "The events hold no report to save. Turn `profiling` on. If it is, the report was in "
            "an earlier trace: equal programs are compiled and reported only once.",
            stacklevel=2,
        )
    for name, report in reports.items():
        write_report(Path(folder, name), report)


def save_popart_report(
    session: Any, log_dir: PathLike | None = None, exception: Any = None
) -> dict[str, bytes | None] | None:
    """Saves the profiling reports of a prepared PopART session, or of an `OutOfMemoryException`.

    Args:
        session: May be `None` if there is an `exception`.
        log_dir: By default `$GC_PROFILE_LOG_DIR`. If that is unset too, nothing is saved.

    Returns:
        The JSON reports under `"graph"` and `"execution"`. The latter is `None` for an exception.
    """
    if not (log_dir := log_dir or os.environ.get("GC_PROFILE_LOG_DIR")):
        print("No report is saved: pass `log_dir`, or set GC_PROFILE_LOG_DIR.")
        return None
    log_dir = local_path("log_dir", log_dir)
    source = session if exception is None else exception
    if not hasattr(source, "getGraphReport"):
        raise TypeError(f"Expected a PopART session or an OutOfMemoryException, got {source!r}.")
    graph, execution = source.getGraphReport(), None
    files = {"framework.json": {"framework": "popart"}, "graph.json": json.loads(graph)}
    if exception is None:
        execution = session.getExecutionReport()
        files["execution.json"] = json.loads(execution)
        files["serialized_graph.json"] = json.loads(session.getSerializedGraph())
        files["ptile_mapping.json"] = session.getTensorTileMap()
    for name, contents in files.items():
        write_report(Path(log_dir, name), contents)
    if exception is not None:
        Path(log_dir, "summary.log").write_text(exception.getSummaryReport(), encoding="utf-8")
    return {"graph": graph, "execution": execution}
