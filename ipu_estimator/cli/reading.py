"""Reads the checkpoints, scalars and evaluations in a model directory, without locks or writes."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ipu_estimator.checkpoints.survey import survey_checkpoints
from ipu_estimator.summaries.events import event_files, read_events
from ipu_estimator.summaries.history import History, Scores, eval_directories
from ipu_ops import errors
from ipu_ops.files import AnyPath, names_in
from ipu_ops.profiling.report import read_report

_FORMAT_VERSION = 1


class Point(NamedTuple):
    step: int
    value: float
    time: float


@dataclasses.dataclass(frozen=True)
class RunContents:
    """The contents of a model directory.

    Attributes:
        checkpoints: One entry for each checkpoint, from `survey_checkpoints`.
        scalars: The points of each scalar summary, by tag.
        evaluations: The results by evaluation name, which is `""` for an unnamed evaluation.
        verdicts: Each profiling report's one-line conclusion on timing, by the file's stem.
        problems: A message for each file that could not be read completely.
    """

    checkpoints: list[dict[str, Any]]
    scalars: dict[str, list[Point]]
    evaluations: dict[str, Scores]
    verdicts: dict[str, str]
    problems: list[str]


def read_run(model_dir: AnyPath) -> RunContents:
    if not model_dir.is_dir():
        raise NotADirectoryError(f"{model_dir} is not a directory. Give an estimator's model_dir.")
    problems: list[str] = []
    folders = eval_directories(model_dir)
    scores = {path.name.partition("_")[2]: _read_scores(path, problems) for path in folders}
    return RunContents(
        checkpoints=survey_checkpoints(model_dir),
        scalars=_read_scalars(model_dir, problems),
        evaluations={name: each for name, each in scores.items() if each},
        verdicts=_read_verdicts(model_dir / "reports", problems),
        problems=problems,
    )


def as_json(run: RunContents) -> str:
    """Returns all of a run's data as JSON, with NaN and infinity written as strings."""
    scalars = {
        tag: [{"step": x.step, "value": _number(x.value), "time": _number(x.time)} for x in points]
        for tag, points in run.scalars.items()
    }
    evaluations = {
        name: [
            {"step": step, "metrics": {key: _number(x) for key, x in metrics.items()}}
            for step, metrics in scores.items()
        ]
        for name, scores in run.evaluations.items()
    }
    fields = vars(run) | {"scalars": scalars, "evaluations": evaluations}
    return json.dumps({"format_version": _FORMAT_VERSION, **fields}, allow_nan=False)


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def json_files(folder: AnyPath) -> list[AnyPath]:
    return [folder / name for name in sorted(names_in(folder)) if name.endswith(".json")]


def _listed(
    find: Callable[[AnyPath], list[AnyPath]], folder: AnyPath, problems: list[str]
) -> list[AnyPath]:
    try:
        return find(folder)
    except OSError as error:
        problems.append(str(error))
        return []


def _read_scores(folder: AnyPath, problems: list[str]) -> Scores:
    """Reads evaluation results from `history.json`, or from event files if that is unreadable."""
    try:
        if (history := History(folder)).stamp() is not None:
            return history.read()
    except (errors.OpError, OSError) as error:
        problems.append(str(error))
    scores: Scores = {}
    for tag, points in _read_scalars(folder, problems).items():
        for point in points:
            scores.setdefault(point.step, {})[tag] = point.value
    return dict(sorted(scores.items()))


def _read_scalars(directory: AnyPath, problems: list[str]) -> dict[str, list[Point]]:
    """Returns each scalar summary's points in step order. Read errors are added to `problems`.

    An event that marks a restart at step n discards earlier events for steps n and above. If a step
    has two values, the one written last is kept.
    """
    log: list[tuple[str | None, Point]] = []  # A restart marker has the tag `None`.
    for path in _listed(event_files, directory, problems):
        try:
            for event in read_events(path, verify_large=False):
                if event.session_log.status == event.session_log.START:
                    log.append((None, Point(event.step, math.nan, event.wall_time)))
                values = (x for x in event.summary.value if x.HasField("simple_value"))
                log += [(x.tag, Point(event.step, x.simple_value, event.wall_time)) for x in values]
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


def _read_verdicts(folder: AnyPath, problems: list[str]) -> dict[str, str]:
    verdicts = {}
    for path in _listed(json_files, folder, problems):
        try:
            if measured := read_report(path).get("measured"):
                verdicts[path.name.removesuffix(".json")] = str(measured["verdict"])
        except (errors.OpError, OSError, ValueError) as error:
            problems.append(str(error))
        except (LookupError, TypeError):
            problems.append(f"{path} has measurements without a verdict.")
    return verdicts
