"""The tables and SVG charts of the HTML report, built as trees of elements.

Markup is never concatenated from strings, and the serializer escapes all text and attributes, so
a report cannot inject HTML. Horizontal positions are percentages, so charts follow the width of
the window while text keeps its size.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

_COLOURS = ("#3b82c4", "#e8912d", "#3aa57a", "#a678c8", "#d9667a", "#8794a3")
_BAR_HEIGHT, _AREA_HEIGHT = 22, 44

STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c232b; --soft: #5a6673;
  --line: #d9dee4; --panel: #f1f4f7; --good: #17714a; --bad: #c0262d }
@media (prefers-color-scheme: dark) { :root { --page: #14181d; --ink: #e4e8ed; --soft: #9ca8b5;
  --line: #343d47; --panel: #20272f; --good: #5fd09c; --bad: #ff8585 } }
body { max-width: 64rem; margin: 0 auto; padding: 1rem 1.5rem 3rem; background: var(--page);
  color: var(--ink); font: 14px/1.45 system-ui, sans-serif }
h1 { margin: 0; font-size: 1rem; color: var(--soft) }
h2 { margin: .6rem 0 0; font-size: 1.6rem }
h3 { margin: 1.5rem 0 .3rem; font-size: 1.1rem }
h2, p, li, small, td.name { overflow-wrap: anywhere }
p, ul { margin: .3rem 0 }
a { margin-right: 1rem; color: inherit }
article + article { margin-top: 3rem; border-top: 3px solid var(--line) }
summary { cursor: pointer; margin: .3rem 0 }
svg { display: block; width: 100%; overflow: visible }
svg svg { overflow: hidden }
svg text { font-size: 11px; fill: #10151a; text-anchor: middle; pointer-events: none }
table { width: 100%; margin-top: .4rem; border-collapse: collapse;
  font-variant-numeric: tabular-nums }
th, td { padding: .15rem .5rem; border-bottom: 1px solid var(--line); text-align: right }
td { white-space: nowrap }
th { color: var(--soft); font-weight: 500 }
.name { text-align: left; white-space: normal; min-width: 4rem }
.scroll { overflow-x: auto }
.soft, .axis { color: var(--soft) }
.good { color: var(--good) }
.bad { color: var(--bad) }
.summary { margin-top: .7rem; padding: .5rem 1rem; border-radius: 6px; background: var(--panel) }
.label { margin-left: .5rem; padding: 0 .5rem; border: 1px dashed var(--soft); border-radius: 1rem;
  color: var(--soft); font-size: 11px; font-weight: 400; white-space: nowrap;
  vertical-align: middle }
.measured { border-style: solid; background: var(--soft); color: var(--page) }
.chart { display: grid; grid-template-columns: 4rem 1fr minmax(0, 14rem); gap: 4px .6rem;
  align-items: center; margin-top: .4rem }
.axis { display: flex; justify-content: space-between; grid-column: 2; font-size: 12px }
.key { display: inline-block; margin-right: 1rem }
.key svg { display: inline; width: 10px; margin-right: .3rem }
.track { fill: var(--panel) }
.block { stroke: var(--page); stroke-width: .5 }
.limit { stroke: var(--ink); stroke-width: 3; stroke-dasharray: 6 2 }
.point { fill: transparent }
.point:hover { fill: var(--ink) }
"""


class Span(NamedTuple):
    """A coloured segment of a horizontal bar. `start` and `size` are in data units, not pixels."""

    start: float
    size: float
    series: int
    tooltip: str
    text: str = ""


def tag(name: str, /, *children: object, **attributes: object) -> Element:
    """Returns an HTML element. Non-element children become text. `class_` sets `class`.

    >>> from xml.etree.ElementTree import tostring
    >>> tostring(tag("p", "a < ", tag("b", 2), class_="soft"), encoding="unicode")
    '<p class="soft">a &lt; <b>2</b></p>'
    """
    element = Element(name, {key.rstrip("_"): str(value) for key, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = f"{element[-1].tail or ''}{child}"
        else:
            element.text = f"{element.text or ''}{child}"
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, names: int = 1) -> Element:
    """Returns a table whose first `names` columns hold text, and the others numbers."""

    def row(kind: str, cells: Sequence[object]) -> Element:
        words = (tag(kind, cell, class_="name") for cell in cells[:names])
        return tag("tr", *words, *(tag(kind, cell) for cell in cells[names:]))

    body = (row("td", cells) for cells in rows)
    return tag("div", tag("table", row("th", headings), *body), class_="scroll")


def legend(names: Iterable[str]) -> Element:
    def key(series: int, name: str) -> Element:
        swatch = tag("rect", width=10, height=10, fill=_COLOURS[series])
        return tag("span", tag("svg", swatch, height=10), name, class_="key")

    return tag("p", *(key(series, name) for series, name in enumerate(names)))


def chart(rows: Iterable[tuple[str, Element, object]], end: str) -> Element:
    """Returns a chart of (label, drawing, caption) rows, above an axis from 0 to `end`."""
    cells = (tag("div", cell) for row in rows for cell in row)
    axis = tag("div", tag("span", 0), tag("span", end), class_="axis")
    return tag("div", *cells, axis, class_="chart")


def bar(spans: Iterable[Span], scale: float, *, limit: float | None = None) -> Element:
    """Returns an SVG bar of `spans` on an axis from 0 to `scale`, with a dashed line at `limit`."""
    svg = _canvas(_BAR_HEIGHT)
    for start, size, series, tooltip, text in spans:
        place = {"x": _along(start, scale), "width": _along(size, scale), "height": "100%"}
        # An outline would be all that shows of a very thin span.
        outline = "block" if size > scale / 300 else ""
        svg.append(
            tag("rect", tag("title", tooltip), fill=_COLOURS[series], class_=outline, **place)
        )
        if text and size > scale * len(text) / 70:
            svg.append(tag("text", text, x=_along(start + size / 2, scale), y=15))
    if limit is not None and limit <= scale:
        x = _along(limit, scale)
        svg.append(tag("line", x1=x, x2=x, y1=-2, y2=_BAR_HEIGHT + 2, class_="limit"))
    return svg


def stacked(parts: Iterable[tuple[float, str]]) -> list[Span]:
    """Turns (size, tooltip) pairs into adjacent spans, coloured in the order of the legend.

    >>> [(each.start, each.size) for each in stacked([(2, "a"), (3, "b")])]
    [(0, 2), (2, 3)]
    """
    spans: list[Span] = []
    for series, (size, tooltip) in enumerate(parts):
        spans.append(Span(sum(span.size for span in spans), size, series, tooltip))
    return spans


def area(points: Sequence[tuple[float, str]], scale: float, *, limit: float) -> Element:
    """Draws (value, tooltip) pairs as a step chart up to `scale`, with a dashed line at `limit`."""
    count = len(points)
    steps = "".join(f"V{_share(scale - value, scale):.1f}h1" for value, _ in points)
    shape = tag("path", d=f"M0 100{steps}V100Z", fill=_COLOURS[0])
    tooltips = (
        tag("rect", tag("title", tooltip), x=x, width=1, height=100, class_="point")
        for x, (_, tooltip) in enumerate(points)
    )
    svg = _canvas(_AREA_HEIGHT)
    svg.append(tag("svg", shape, *tooltips, viewBox=f"0 0 {count} 100", preserveAspectRatio="none"))
    if limit <= scale:
        y = _along(scale - limit, scale)
        svg.append(tag("line", x1=0, x2="100%", y1=y, y2=y, class_="limit"))
    return svg


def _canvas(height: int) -> Element:
    return tag("svg", tag("rect", width="100%", height="100%", class_="track"), height=height)


def _share(value: float, scale: float) -> float:
    return 100 * value / (scale or 1)


def _along(value: float, scale: float) -> str:
    return f"{_share(value, scale):.3f}%"
