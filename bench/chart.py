"""A run's comparisons as an SVG chart: a panel of bars for each load."""

from collections.abc import Iterator
from html import escape
from textwrap import wrap

from bench.report import headline, number
from bench.results import Result, Series

PANEL, LABEL, BAR, ROW, HEADING, MARGIN = 470, 125, 260, 20, 62, 20
OURS, PEER, BARE, MUTED = "#0b6bcb", "#8b95a1", "#cfd5dc", "#57606a"


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _panel(title: str, load: str, contenders: dict[str, Series], x: int, y: int) -> Iterator[str]:
    metric = headline(contenders)
    better = "higher" if metric.endswith("/s") else "lower"
    yield _text(x, y + 14, title.partition(" beside")[0], 'font-weight="bold" font-size="13"')
    yield _text(x, y + 31, f"{load}: {metric}, {better} is better", f'fill="{MUTED}"')
    top = max(value for series in contenders.values() for value in series.values(metric))
    left, scale = x + LABEL, BAR / top if top > 0 else 0
    for index, (name, series) in enumerate(contenders.items()):
        row = y + 40 + index * ROW
        yield _text(left - 8, row + 12, name, 'text-anchor="end"')
        if not series.samples:
            yield _text(left, row + 12, series.note, f'fill="{MUTED}"')
            continue
        values, middle = series.values(metric), series.median(metric)
        colour = OURS if name.startswith("turnout") else BARE if name == "bare" else PEER
        width = max(middle * scale, 0)
        low, high = (left + max(end(values), 0) * scale for end in (min, max))
        yield f'<rect x="{left}" y="{row}" width="{width:.1f}" height="15" fill="{colour}"/>'
        yield f'<path d="M{low:.1f} {row + 7.5}H{high:.1f}" stroke="#1f2328"/>'
        yield _text(high + 6, row + 12, number(middle) + ("" if series.sound else " (failures)"))


def as_svg(results: list[Result], caption: str) -> str:
    panels = [
        (result.title, load, contenders)
        for result in results
        for load, contenders in result.loads.items()
        if headline(contenders) and len(contenders) > 1
    ]
    shapes, y = [], MARGIN
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, panel in enumerate(pair):
            shapes += _panel(*panel, MARGIN + column * PANEL, y)
        y += HEADING + ROW * max(len(contenders) for _, _, contenders in pair)
    for line in wrap(f"{caption} Lines span the lowest and highest round.", 135):
        shapes.append(_text(MARGIN, y := y + 16, line, f'fill="{MUTED}"'))
    size = f'width="{2 * (PANEL + MARGIN)}" height="{y + MARGIN}"'
    font = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
