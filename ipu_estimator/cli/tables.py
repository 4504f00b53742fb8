"""Formats a run's checkpoints, scalars and evaluations as tables for a terminal."""

import math
import time
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from ipu_estimator.cli.reading import Point, RunContents


def as_tables(run: RunContents) -> str:
    return "\n\n".join(_sections(run)) or "No checkpoints, scalars or evaluations yet."


def printable(text: str) -> str:
    r"""Escapes control characters, which could move the cursor or break a line.

    >>> print(printable("perte\n\x1b[2Jé"))
    perte\n\x1b[2Jé
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _sections(run: RunContents) -> Iterator[str]:
    if run.checkpoints:
        header = ["name", "step", "loss", "time", "size", "notes"]
        yield _table("Checkpoints", [header, *map(_checkpoint_row, run.checkpoints)], "<>><><")
    if run.scalars:
        header = ["tag", "count", "steps", "first", "last", "lowest", "highest"]
        rows = [_scalar_row(tag, points) for tag, points in run.scalars.items()]
        yield _table("Scalars", [header, *rows], "<>>>>>>")
    for name, scores in run.evaluations.items():
        keys = sorted({key for metrics in scores.values() for key in metrics})
        rows = [
            [str(step), *(_number(metrics.get(key)) for key in keys)]
            for step, metrics in scores.items()
        ]
        title = f"Evaluations: {name}" if name else "Evaluations"
        yield _table(title, [["step", *keys], *rows], ">" * (1 + len(keys)))
    if run.verdicts:
        yield _table("Reports", list(run.verdicts.items()), "<<")
    if run.problems:
        yield _table("Problems", [[problem] for problem in run.problems], "<")


def _checkpoint_row(entry: dict[str, Any]) -> list[str]:
    notes = [flag for flag in ("latest", "best") if entry[flag]]
    if entry["interrupted"]:  # Only the latest checkpoint shows how its `train` call ended.
        notes.append("interrupted or still running" if entry["latest"] else "mid-call")
    if entry["problem"]:
        notes.append(entry["problem"])
    return [
        entry["name"],
        "-" if entry["step"] is None else str(entry["step"]),
        _number(entry["loss"]),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"])) if entry["time"] else "",
        "-" if entry["bytes"] is None else tqdm.format_sizeof(entry["bytes"], "B"),
        ", ".join(notes),
    ]


def _scalar_row(tag: str, points: list[Point]) -> list[str]:
    first, last = points[0], points[-1]
    ordered = [x.value for x in points if not math.isnan(x.value)] or [math.nan]
    values = first.value, last.value, min(ordered), max(ordered)
    return [tag, str(len(points)), f"{first.step}..{last.step}", *map(_number, values)]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def _table(title: str, rows: Sequence[Sequence[str]], alignments: str) -> str:
    columns = []
    for cells, alignment in zip(zip(*rows, strict=True), alignments, strict=True):
        texts = [printable(cell) for cell in cells]
        width = max(map(_width, texts))
        columns.append([f"{x:{alignment}{len(x) + width - _width(x)}}" for x in texts])
    lines = ["  ".join(("", *row)).rstrip() for row in zip(*columns, strict=True)]
    return "\n".join([printable(title), *lines])


def _width(text: str) -> int:
    """Returns the width of text in a terminal, where accents take 0 cells and ideographs 2."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
