"""Where the time of a real run went, on this machine."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ipu_ops.devices import hosts, jax_devices
from ipu_ops.execution.stopwatch import Part, Stopwatch, timed
from ipu_ops.files import PathLike, local_path
from ipu_ops.profiling.report import make_report, write_report
from ipu_ops.program.retracing import log_retrace

__all__ = ["Part", "Stopwatch", "log_retrace", "measure", "summarize", "timed"]

# The share of waiting, in waiting plus computing, beyond which the input is worth fixing first.
_INPUT_BOUND_SHARE = 0.25

_REMEDIES = {
    Part.COMPILE: ("compiling", "run more steps in each call, and keep shapes fixed"),
    Part.OUTFEED: ("outfeeds", "send less, or use `IPUOutfeedMode.LAST`"),
    Part.CHECKPOINTS: ("checkpoints", "save less often"),
    Part.OTHER: ("hooks and other host code", "run more iterations in each loop"),
}


class Measurement:
    """What `measure` gives."""

    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch

    @property
    def measured(self) -> dict[str, Any]:
        """A report's "measured" entry for the block, or for as much of it as has run."""
        return summarize(self._watch, steps=self._watch.runs)


@contextlib.contextmanager
def measure(directory: PathLike | None = None) -> Iterator[Measurement]:
    """Splits the wall time of a block, in this thread. A step is one run of a program.

    >>> from ipu_ops import compile
    >>> with measure() as measurement:
    ...     _ = compile(lambda x: x + 1, [1.0])
    >>> list(measurement.measured["seconds"])
    ['compile', 'inputWait', 'compute', 'outfeed', 'checkpoints', 'other']

    Args:
        directory: Where to write a report for each distinct program that ran, unless the block
            raises. Each is named after its function, and holds the whole block's measurement.
            If the name is taken, it gets a number.
    """
    folder = None if directory is None else Path(local_path("directory", directory))
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)  # Fails before the run, not after it.
    watch = Stopwatch()
    measurement = Measurement(watch)
    try:
        with watch.running():
            yield measurement
        if folder is not None and hosts.is_chief():
            _write_reports(folder, watch.programs, measurement.measured)
    finally:
        watch.programs.clear()  # They hold variables and queues.


def summarize(watch: Stopwatch, *, steps: int) -> dict[str, Any]:
    """A report's "measured" entry."""
    seconds, devices = watch.read(), jax_devices()
    return {
        "steps": steps,
        "wallSeconds": sum(seconds.values()),
        "seconds": {part.value: spent for part, spent in seconds.items()},
        "verdict": verdict(seconds),
        "device": f"{len(devices)} x {devices[0].device_kind}",
    }


def verdict(seconds: Mapping[Part, float]) -> str:
    """Says whether the input or the device sets the pace, and what else outweighs that.

    >>> verdict({Part.INPUT: 1.0, Part.COMPUTE: 1.0}).split(".")[0]
    'Input-bound: 50% of the time in device loops went on waiting for data'
    """
    spent = dict.fromkeys(Part, 0.0) | dict(seconds)
    waiting, working = spent[Part.INPUT], spent[Part.COMPUTE]
    if not (in_loops := waiting + working):
        return "No program ran, so there is no verdict."
    if waiting > _INPUT_BOUND_SHARE * in_loops:
        kind, share, activity = "Input", waiting / in_loops, "waiting for data"
        advice = "Prepare or cache the data beforehand, or read it with more workers."
    else:
        kind, share, activity = "Compute", working / in_loops, "computing"
        advice = "Try a cheaper model or more devices."
    largest = max(_REMEDIES, key=spent.__getitem__)
    if spent[largest] > max(waiting, working):
        label, remedy = _REMEDIES[largest]
        whole = spent[largest] / sum(spent.values())
        advice = f"But {label} took {whole:.0%} of the whole run, so first {remedy}."
    return f"{kind}-bound: {share:.0%} of the time in device loops went on {activity}. {advice}"


def _write_reports(folder: Path, programs: Mapping[Any, Any], measured: dict[str, Any]) -> None:
    for program in programs.values():
        stem = re.sub(r"\W", "", program.name)[:60] or "program"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        taken = {path.name.casefold() for path in folder.iterdir()}
        name = next(name for name in names if f"{name}.json".casefold() not in taken)
        write_report(folder / f"{name}.json", make_report(program, name) | {"measured": measured})
