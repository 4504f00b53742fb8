"""Measures how the wall time of a run divides among compiling, waiting for input and computing."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ipu_ops.devices import hosts
from ipu_ops.devices.system import jax_devices
from ipu_ops.execution.stopwatch import Part, Stopwatch, timed
from ipu_ops.files import PathLike, local_path
from ipu_ops.profiling.report import make_report, write_report
from ipu_ops.program.retracing import log_retrace

__all__ = ["Part", "Stopwatch", "log_retrace", "measure", "summarize", "timed"]

# A run is input-bound if more than this share of its waiting and computing time is waiting.
_INPUT_BOUND_SHARE = 0.25

_REMEDIES = {
    Part.COMPILE: ("compiling", "run more steps in each call, and keep shapes fixed"),
    Part.OUTFEED: ("outfeeds", "send less, or use `IPUOutfeedMode.LAST`"),
    Part.CHECKPOINTS: ("checkpoints", "save less often"),
    Part.OTHER: ("hooks and other host code", "run more iterations in each loop"),
}


class Measurement:
    """The result of `measure`, which can be read during the `with` block or after it."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    @property
    def measured(self) -> dict[str, Any]:
        """A dict of the "steps" so far, the "seconds" by activity, and a "verdict" with advice."""
        return summarize(self._stopwatch, steps=self._stopwatch.runs)


@contextlib.contextmanager
def measure(directory: PathLike | None = None) -> Iterator[Measurement]:
    """Measures how this thread's wall time in a `with` block divides among activities.

    Each run of a program counts as one step.

    >>> from ipu_ops import compile
    >>> with measure() as measurement:
    ...     _ = compile(lambda x: x + 1, [1.0])
    >>> list(measurement.measured["seconds"])
    ['compile', 'inputWait', 'compute', 'outfeed', 'checkpoints', 'other']

    Args:
        directory: Where to write a report for each distinct program that ran, unless the block
            raises. Each file is named after the program's function, with a number if that name
            is taken, and holds the measurement of the whole block.
    """
    folder = None if directory is None else Path(local_path("directory", directory))
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)  # Fails before the run, not after it.
    stopwatch = Stopwatch()
    measurement = Measurement(stopwatch)
    try:
        with stopwatch.running():
            yield measurement
        if folder is not None and hosts.is_chief():
            _write_reports(folder, stopwatch.programs, measurement.measured)
    finally:
        stopwatch.programs.clear()  # Releases the programs' variables and queues.


def summarize(stopwatch: Stopwatch, *, steps: int) -> dict[str, Any]:
    """Returns a report's "measured" dict: `steps`, a stopwatch's times, and advice on them."""
    seconds, devices = stopwatch.read(), jax_devices()
    return {
        "steps": steps,
        "wallSeconds": sum(seconds.values()),
        "seconds": {part.value: total for part, total in seconds.items()},
        "verdict": verdict(seconds),
        "device": f"{len(devices)} x {devices[0].device_kind}",
    }


def verdict(seconds: Mapping[Part, float]) -> str:
    """Says whether a run is input-bound or compute-bound, and what to improve first.

    >>> verdict({Part.INPUT: 1.0, Part.COMPUTE: 1.0}).split(".")[0]
    'Input-bound: 50% of the time in device loops went on waiting for data'
    """
    totals = dict.fromkeys(Part, 0.0) | dict(seconds)
    waiting, working = totals[Part.INPUT], totals[Part.COMPUTE]
    if not (in_loops := waiting + working):
        return "No program ran, so there is no verdict."
    if waiting > _INPUT_BOUND_SHARE * in_loops:
        kind, share, activity = "Input", waiting / in_loops, "waiting for data"
        advice = "Prepare or cache the data beforehand, or read it with more workers."
    else:
        kind, share, activity = "Compute", working / in_loops, "computing"
        advice = "Try a cheaper model or more devices."
    largest = max(_REMEDIES, key=totals.__getitem__)
    if totals[largest] > max(waiting, working):
        label, remedy = _REMEDIES[largest]
        whole = totals[largest] / sum(totals.values())
        advice = f"But {label} took {whole:.0%} of the whole run, so first {remedy}."
    return f"{kind}-bound: {share:.0%} of the time in device loops went on {activity}. {advice}"


def _write_reports(folder: Path, programs: Mapping[Any, Any], measured: dict[str, Any]) -> None:
    for program in programs.values():
        stem = re.sub(r"\W", "", program.name)[:60] or "program"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        taken = {path.name.casefold() for path in folder.iterdir()}
        name = next(name for name in names if f"{name}.json".casefold() not in taken)
        write_report(folder / f"{name}.json", make_report(program, name) | {"measured": measured})
