"""Plots the training summaries and evaluation results of a model directory, one panel per name."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ipu_estimator.cli.reading import RunContents
from ipu_estimator.cli.tables import printable

_MAX_PANELS = 48
_MAX_MARKERS = 50
_COLUMNS = 3

_Curves = dict[str, list[tuple[int, float]]]
"""The (step, value) points of one tag, under "train" or the name of an evaluation's folder."""


def save_plot(run: RunContents, path: Path) -> None:
    if not (panels := _panels(run)):
        raise ValueError("There is nothing to plot: the run has no scalars or evaluations yet.")
    shown = list(panels)[:_MAX_PANELS]
    sources = dict.fromkeys(["train", *(source for each in panels.values() for source in each)])
    colors = {source: f"C{i}" for i, source in enumerate(sources)}
    columns, rows = min(len(shown), _COLUMNS), math.ceil(len(shown) / _COLUMNS)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(4.5 * columns, 3.5 * rows), layout="constrained")
        for i, tag in enumerate(shown, 1):
            _draw(figure.add_subplot(rows, columns, i), tag, panels[tag], colors)
        if len(shown) < len(panels):
            figure.suptitle(f"The first {len(shown)} of {len(panels)} tags")
        figure.savefig(path, format="png", dpi=100)


def _panels(run: RunContents) -> dict[str, _Curves]:
    panels: dict[str, _Curves] = {}
    for name, scores in run.evaluations.items():
        source = f"eval_{name}" if name else "eval"
        for step, metrics in scores.items():
            for tag, value in metrics.items():
                panels.setdefault(tag, {}).setdefault(source, []).append((step, value))
    for tag, points in run.scalars.items():
        panels[tag] = {"train": [(x.step, x.value) for x in points], **panels.get(tag, {})}
    return panels


def _draw(axes: Any, tag: str, curves: _Curves, colors: dict[str, str]) -> None:
    for source, points in curves.items():
        steps, values = np.transpose(points)
        gaps = np.count_nonzero(~np.isfinite(values))
        label = printable(source) + (f" ({gaps} not finite)" if gaps else "")
        marker = "." if len(points) - gaps <= _MAX_MARKERS else ""
        axes.plot(steps, values, marker=marker, linewidth=1.2, color=colors[source], label=label)
    axes.set_title(textwrap.fill(printable(tag), 45, max_lines=3), fontsize="medium")
    axes.set_xlabel("step")
    axes.locator_params("x", integer=True, nbins=6)
    axes.grid(alpha=0.3)
    # Under the panel, where it hides no point.
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize="small")
