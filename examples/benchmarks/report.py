"""Turns results into Markdown tables and a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from races import Race, Record
from sections import COMPILED, EAGER, OURS, PORTABLE, Standing, Target


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Leaves out a column that has nothing in it."""
    columns = [column for column in zip(heads, *rows, strict=True) if any(column[1:])]
    heads, *lines = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n".join([heads, "|---" * len(columns) + "|", *lines])


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}".replace("1e+03", "1000")


def quartiles(ratios: Sequence[float]) -> str:
    return "{:.2f} to {:.2f}".format(*np.percentile(ratios, [25, 75])) if len(ratios) > 1 else ""


def losses(record: Record, reference: Record) -> tuple[str, bool]:
    """Compares the two over the later half of the steps that both ran, allowing for batch noise."""
    theirs, ours = np.array(record.values), np.array(reference.values)
    end = int(min(theirs[-1, 0], ours[-1, 0]))
    a, b = (v[(v[:, 0] > end / 2) & (v[:, 0] <= end), 1] for v in (theirs, ours))
    if not (len(a) and len(b)):
        return "", True
    noise = np.median(np.abs(np.diff(ours[:, 1])))  # About one batch's standard deviation.
    allowed = 0.15 * b.mean() + 3 * noise * np.sqrt(1 / len(a) + 1 / len(b))
    similar = abs(a.mean() - b.mean()) <= (allowed if noise else 1e-4 * b.mean())
    beside = "" if record is reference else f" beside {b.mean():.2f}"
    return f"{a.mean():.2f}{beside} at step {end:,}", bool(similar)


def first_step(record: Record) -> str:
    """The time to the end of the first loop, less that of its other steps."""
    if not record.first_loop:
        return ""
    return f"{record.first_loop - (record.values[0][0] - 1) * np.median(record.times):.1f} s"


def race_table(race: Race) -> str:
    first, reference = next(iter(race.records.items()))

    def row(name: str, record: Record) -> list[str]:
        if not (record.times and reference.times):
            return [name, *[""] * 8, record.note]
        ratios, share, start, loss = race.ratios(name, first), "", "", ""
        notes = [record.note, record.remark]
        memory = f"{record.memory / 2**20:,.0f} MiB" if record.memory else ""
        if race.flops:
            share = f"{np.median(race.shares(name)):.0%}"
            start, (loss, similar) = first_step(record), losses(record, reference)
            notes.append("" if similar else "**the loss differs**")
        spread = f"{duration(min(record.times))} to {duration(max(record.times))}"
        relative = f"{np.median(ratios):.2f}", "" if record is reference else quartiles(ratios)
        times = duration(np.median(record.times)), spread, *relative
        return [name, *times, share, start, memory, loss, ", ".join(filter(None, notes))]

    heads = "Run by", "Median", "Range", "Relative time", "Quartiles", "Share of product rate"
    heads += "First step", "Peak memory", "Loss or mean output", "Note"
    summary = f"Rounds: {len(reference.times)}."
    if race.peak:
        summary += f" A step has {race.flops / 1e9:.3g} GFLOP in products, and the machine"
        summary += f" multiplied large matrices at {np.median(race.peak) / 1e9:,.0f} GFLOP/s."
    rows = [row(name, record) for name, record in race.records.items()]
    return f"### {race.title}\n\n{summary}\n\n{table(heads, rows)}"


def target_table(targets: list[Target]) -> str:
    def row(target: Target) -> list[str]:
        goal = f"at {'least' if target.at_least else 'most'} {target.limit:g}"
        if not target.ratios:
            return [target.name, goal, "", "", "not measured"]
        ratio = np.median(target.ratios)
        met = ratio >= target.limit if target.at_least else ratio <= target.limit
        verdict = "met" if met else "**missed**"
        return [target.name, goal, f"{ratio:.2f}", quartiles(target.ratios), verdict]

    heads = "Ratio", "Target", "Measured", "Quartiles", "Result"
    return f"### Targets\n\n{table(heads, map(row, targets))}"


def summary_row(standing: Standing) -> list[str]:
    race, ours = standing.race, standing.race.records[OURS]
    if not ours.times:
        return [standing.model, standing.sizes, *[""] * 7, ours.note]
    ran = {name: record for name, record in race.records.items() if record.times}
    speeds = [
        f"{np.median(race.ratios(peer, OURS)):.2f}" if peer in ran else ""
        for peer in (EAGER, COMPILED, PORTABLE)
    ]
    faster, _ = race.fastest([EAGER, COMPILED])
    memory = [f"{ratio:.2f}" for peer in (faster, EAGER) for ratio in race.memory_over(peer)]
    starts = [first_step(ran[name]) for name in (OURS, PORTABLE) if name in ran]
    unlike = [name for name, record in ran.items() if not losses(record, ours)[1]]
    return [
        standing.model,
        standing.sizes,
        duration(np.median(ours.times)),
        *speeds,
        f"{np.median(race.shares(OURS)):.0%}",
        " / ".join(memory),
        " / ".join(starts),
        f"**the loss differs** in {'; '.join(unlike)}" if unlike else "",
    ]


def summary_table(standings: list[Standing]) -> str:
    heads = "Model", "Sizes", "Step", "Speed over eager PyTorch", "Over compiled", "Over portable"
    heads += "Share of product rate", "Memory over the faster PyTorch's / eager's"
    heads += "First step, tuned / portable", "Note"
    rate = np.median([rate for standing in standings for rate in standing.race.peak] or 0)
    lead = f"The machine multiplied large matrices at {rate / 1e9:,.0f} GFLOP/s."
    return f"### Summary\n\n{lead}\n\n{table(heads, map(summary_row, standings))}"


def draw(races: list[Race], path: Path) -> None:
    """A panel for each race, with each contender's speed relative to ours and its quartiles."""
    from matplotlib.figure import Figure

    rows = [races[i : i + 2] for i in range(0, len(races), 2)]
    heights = [1.5 + max(len(race.records) for race in row) for row in rows]
    figure = Figure((11, 0.5 + 0.28 * sum(heights)), dpi=120, layout="constrained")
    panels = figure.subplots(len(rows), 2, height_ratios=heights, squeeze=False).ravel()
    for axes, race in zip(panels, races, strict=False):
        names = [name for name, record in race.records.items() if record.times]
        speeds = [np.percentile(race.ratios(names[0], name), [25, 50, 75]) for name in names]
        low, middle, high = np.transpose(speeds)
        colors = ["#1f6fb2"] + ["#b4bac1"] * (len(names) - 1)
        errors = {"xerr": [middle - low, high - middle], "error_kw": {"linewidth": 0.8}}
        bars = axes.barh(names, middle, color=colors, **errors)
        axes.bar_label(bars, [f"{speed:.2f}" for speed in middle], padding=4)
        axes.set(xlim=(0, 1.15 * high.max()), xticks=[], ylim=(len(names) - 0.5, -0.5))
        axes.set_title(race.title, loc="left", fontsize=11, fontweight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    for axes in panels[len(races) :]:
        axes.remove()
    figure.suptitle("Speed relative to ipu-estimator (longer is faster; lines span the quartiles)")
    figure.savefig(path)
