"""Reads the scalar summaries in a directory's event files."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from ipu_estimator.summaries.events import read_events


class Point(NamedTuple):
    step: int
    value: float
    time: float


def read_scalars(directory: Path, problems: list[str]) -> dict[str, list[Point]]:
    """Returns each tag's points in step order, and appends any read errors to `problems`.

    A restart marker at step n discards earlier events for steps n and above. If a step has two
    values, the one written last is kept.
    """
    log: list[tuple[str | None, Point]] = []  # A restart marker has the tag `None`.
    for path in sorted(directory.glob("*tfevents*")):
        try:
            for event in read_events(path, verify_large=False):
                if _is_restart(event):
                    log.append((None, Point(event.step, math.nan, event.wall_time)))
                for tag, value in _scalars_in(event):
                    log.append((tag, Point(event.step, value, event.wall_time)))
        except (EOFError, OSError, ValueError) as error:
            problems.append(f"{path}: {error}. The events before that are shown.")

    # Going backwards takes one pass, however many restarts there are.
    kept: dict[str, dict[int, Point]] = {}
    horizon = math.inf
    for name, point in reversed(log):
        if name is None:
            horizon = min(horizon, point.step)
        elif point.step < horizon:
            kept.setdefault(name, {}).setdefault(point.step, point)
    return {tag: sorted(kept[tag].values()) for tag in sorted(kept)}


def _is_restart(event: Any) -> bool:
    return event.HasField("session_log") and event.session_log.status == event.session_log.START


def _scalars_in(event: Any) -> list[tuple[str, float]]:
    return [(x.tag, x.simple_value) for x in event.summary.value if x.HasField("simple_value")]
