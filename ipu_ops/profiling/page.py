"""Renders reports as one self-contained HTML page, with no scripts or external resources."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, tostring

from ipu_ops.profiling.charts import STYLE, Span, area, bar, chart, legend, stacked, table, tag
from ipu_ops.profiling.machine import format_bytes

Json = Mapping[str, Any]

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_CATEGORIES = {
    "weights": "Weights",
    "optimizerState": "Optimizer state",
    "accumulators": "Accumulators",
    "constants": "Constants",
    "stashedActivations": "Stashed activations",
    "temporaries": "Temporaries",
}
_TIMES = {
    "compute": "Compute",
    "inputWait": "Input wait",
    "outfeed": "Outfeed",
    "checkpoints": "Checkpoints",
    "compile": "Compile",
    "other": "Other",
}
_OPEN_ROWS = 10  # Further rows of a table are collapsed.


def as_html(reports: Mapping[str, Json]) -> str:
    """Returns the HTML page for a mapping from file names to reports."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "IPU report"),
        tag("style", STYLE),
    )
    body = tag("body", tag("h1", "IPU report"))
    if len(reports) > 1:
        body.append(tag("nav", *(tag("a", file, href=f"#r{i}") for i, file in enumerate(reports))))
    for i, (file, report) in enumerate(reports.items()):
        try:
            body.append(tag("article", *_article(file, report), id=f"r{i}"))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"a field is missing or of the wrong kind ({type(error).__name__}: {error})"
            raise ValueError(f"The report {file} is damaged: {problem}.") from error
    page = tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!DOCTYPE html>\n{page}\n"


def _article(file: str, report: Json) -> Iterator[Element]:
    target, memory = report["target"], report["memory"]
    capacity = target["bytesPerIPU"]
    yield tag("h2", report["name"])
    yield _aside(
        f"{file} · {target['numIPUs']} x {target['version']}, each with {target['tilesPerIPU']:,} "
        f"tiles and {format_bytes(capacity)} · Replicas: {target['replicas']}"
    )
    yield tag("section", *_summary(report), class_="summary")
    yield _section("Memory per IPU", "estimated", *_memory(memory["byIPU"], capacity))
    yield _section("Liveness", "estimated", *_liveness(memory["byIPU"], capacity))
    if report.get("pipeline"):
        yield _section("Pipeline", "estimated", *_pipeline(report["pipeline"]))
    if report.get("measured"):
        yield _section("Time", "measured", *_time(report["measured"]))
    yield _section("Largest tensors", "estimated", *_tensors(memory["largestTensors"]))
    yield _section("Costliest steps", "estimated", *_steps(report["simulation"], target))


def _summary(report: Json) -> Iterator[Element]:
    if measured := report.get("measured"):
        finding, *rest = measured["verdict"].partition(". ")
        yield tag("p", tag("strong", finding), *rest, _label("measured"))
    memory, capacity = report["memory"], report["target"]["bytesPerIPU"]
    verdict, tone = ("Fits.", "good") if memory["fits"] else ("Does not fit.", "bad")
    fullest = max(memory["byIPU"], key=lambda ipu: ipu["total"])
    need = f" IPU {fullest['ipu']}, the fullest, needs {_usage(fullest['total'], capacity)}."
    yield tag("p", tag("strong", verdict, class_=tone), need, _label("estimated"))
    if report["advice"]:
        yield tag("p", tag("strong", "Advice"), _label("estimated"))
        yield tag("ul", *(tag("li", advice) for advice in report["advice"]))
    yield _aside(report["note"])


def _memory(ipus: Sequence[Json], capacity: int) -> Iterator[Element]:
    peak = max(ipu["total"] for ipu in ipus)
    scale = peak if 0 < peak < capacity / 4 else max(peak, capacity)  # Magnifies tiny bars.

    def drawing(ipu: Json) -> tuple[str, Element, Element]:
        sizes = ((ipu["categories"][key], name) for key, name in _CATEGORIES.items())
        spans = stacked((size, f"{name}: {format_bytes(size)}") for size, name in sizes)
        usage = tag("span", _usage(ipu["total"], capacity), class_="" if ipu["fits"] else "bad")
        return f"IPU {ipu['ipu']}", bar(spans, scale, limit=capacity), usage

    def figures(ipu: Json) -> list[str]:
        sizes = [*(ipu["categories"][key] for key in _CATEGORIES), ipu["total"]]
        return [f"IPU {ipu['ipu']}", ipu["shard"], *map(format_bytes, sizes)]

    line = f"The dashed line is an IPU's capacity, {format_bytes(capacity)}."
    zoom = f"Magnified: an IPU's capacity is {capacity / (scale or 1):,.0f} times the longest bar."
    yield _aside(f"At the peak, in one replica. {zoom if scale < capacity else line}")
    yield legend(_CATEGORIES.values())
    yield chart(map(drawing, ipus), format_bytes(scale))
    yield table(["", "Shard", *_CATEGORIES.values(), "Peak"], map(figures, ipus))


def _liveness(ipus: Sequence[Json], capacity: int) -> Iterator[Element]:
    def drawing(ipu: Json) -> tuple[str, Element, str]:
        points = [(size, f"{name}: {format_bytes(size)}") for name, size in ipu["liveness"]]
        name, peak = max(ipu["liveness"], key=lambda point: point[1], default=("the start", 0))
        caption = tag("small", f"Highest at {name}", class_="soft")
        figure = tag("div", area(points, peak, limit=capacity), caption)
        return f"IPU {ipu['ipu']}", figure, f"0 to {format_bytes(peak)}"

    yield _aside(
        "The bytes in use at each of an IPU's operations, scaled to its own peak. "
        "Point at a chart for the operation's name."
    )
    yield chart(map(drawing, ipus), "last operation")


def _pipeline(pipeline: Json) -> Iterator[Element]:
    yield tag(
        "p",
        tag("strong", f"{_percent(pipeline['idleShare'], 1)} idle"),
        f" in a window of {pipeline['microBatches']} micro-batches and "
        f"{pipeline['cycles']:,.0f} cycles. Schedule: {pipeline['schedule']}. "
        f"Recomputation: {'on' if pipeline['recomputation'] else 'off'}. "
        "Each block is one micro-batch.",
    )
    yield from _timeline(pipeline)
    headings = ["Stage", "Shard", "IPU", "Forward cycles", "Backward cycles", "Stashes", "Stashed"]
    counts = ("shard", "ipu", "forwardCycles", "backwardCycles", "stashedCopies")
    rows = (
        [stage["name"], *_counts(stage, counts), format_bytes(stage["stashedBytes"])]
        for stage in pipeline["stages"]
    )
    yield table(headings, rows)


def _timeline(pipeline: Json) -> Iterator[Element]:
    events, stages = pipeline["timeline"], pipeline["stages"]
    end = math.ceil(max((event["start"] + event["cycles"] for event in events), default=0))

    def span(event: Json) -> Span:
        backward, cycles, batch = bool(event["backward"]), event["cycles"], event["microBatch"]
        work = f"Stage {event['stage']} {'backward' if backward else 'forward'}"
        tooltip = f"{work}, micro-batch {batch}: {cycles:,.0f} cycles"
        return Span(event["start"], cycles, backward, tooltip, str(batch))

    def drawing(ipu: int) -> tuple[str, Element, str]:
        spans = (span(event) for event in events if event["ipu"] == ipu)
        own = [str(stage["stage"]) for stage in stages if stage["ipu"] == ipu]
        return f"IPU {ipu}", bar(spans, end), f"Stage{'s' * (len(own) > 1)} {', '.join(own)}"

    passes = ["Forward", "Backward"] if any(event["backward"] for event in events) else ["Forward"]
    yield legend(passes)
    yield chart(map(drawing, dict.fromkeys(stage["ipu"] for stage in stages)), f"{end:,.0f} cycles")
    if len(events) < pipeline["microBatches"] * len(stages) * len(passes):
        yield _aside("The timeline shows only the start of the window.")


def _time(measured: Json) -> Iterator[Element]:
    wall = measured["wallSeconds"]
    parts = [(measured["seconds"][key], name) for key, name in _TIMES.items()]
    spans = stacked((time, f"{name}: {time:,.3f} s") for time, name in parts)
    yield _aside(f"Wall time of the real run, on {measured['device']}.")
    yield legend(_TIMES.values())
    yield chart([("Run", bar(spans, wall), f"Steps: {measured['steps']:,}")], f"{wall:,.3f} s")
    seconds = ["Seconds", *(f"{time:,.3f}" for time, _ in parts)]
    shares = ["Share", *(_percent(time, wall) for time, _ in parts)]
    yield table(["", *_TIMES.values()], [seconds, shares])


def _tensors(tensors: Sequence[Json]) -> Iterator[Element]:
    def figures(tensor: Json) -> list[object]:
        category = _CATEGORIES.get(tensor["category"], tensor["category"])
        kind, size = f"{tensor['dtype']}{tensor['shape']}", format_bytes(tensor["bytes"])
        return [tensor["name"], category, kind, tensor["ipu"], tensor["copies"], size]

    headings = ["Tensor", "Category", "Type", "IPU", "Copies", "Total size"]
    return _long_table(headings, list(map(figures, tensors)), names=3)


def _steps(simulation: Json, target: Json) -> Iterator[Element]:
    cycles, clock = simulation["cycles"], target["clockFrequency"]
    yield _aside(
        f"One run of the program takes {cycles:,.0f} cycles, or {1e3 * cycles / clock:,.4f} ms at "
        f"{clock / 1e9:.2f} GHz, for {simulation['flops']:,.0f} FLOPs and "
        f"{format_bytes(simulation['bytesMoved'])} moved."
    )
    headings = ["Step", "IPU", "Count", "FLOPs", "Cycles"]
    counts = ("ipu", "count", "flops", "cycles")
    rows = [[step["name"], *_counts(step, counts)] for step in simulation["steps"]]
    yield from _long_table(headings, rows, names=1)


def _long_table(headings: list[str], rows: list[list[Any]], *, names: int) -> Iterator[Element]:
    yield table(headings, rows[:_OPEN_ROWS], names=names)
    if rest := rows[_OPEN_ROWS:]:
        more = tag("summary", f"{len(rest)} more", class_="soft")
        yield tag("details", more, table(headings, rest, names=names))


def _section(title: str, source: str, *content: Element) -> Element:
    return tag("section", tag("h3", title, _label(source)), *content)


def _label(source: str) -> Element:
    return tag("span", source, class_=f"label {source}")


def _aside(text: str) -> Element:
    return tag("p", text, class_="soft")


def _counts(entry: Json, keys: Sequence[str]) -> list[str]:
    return [f"{entry[key]:,.0f}" for key in keys]


def _usage(size: int, capacity: int) -> str:
    return f"{format_bytes(size)}, {_percent(size, capacity)} of capacity"


def _percent(part: float, whole: float) -> str:
    """Formats a ratio as a percentage, with more digits if it is small.

    >>> _percent(3, 1), _percent(1, 2000), _percent(1, 10**6), _percent(0, 0)
    ('300.0%', '0.05%', '<0.01%', '0.0%')
    """
    share = part / (whole or 1)
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:,.1%}"
