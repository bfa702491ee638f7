"""HTML elements and SVG charts. They form a tree, so that a user's text never becomes markup.

A `style` is the name of a colour's class in style.css.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from ckptorch.base.units import DAY, HOUR, MINUTE, format_duration

Child = Element | str | None

_CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_WIDTH, _LEFT, _RIGHT, _LANE = 960, 84, 24, 30
_TIME_STEPS = (
    *(0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(n * MINUTE for n in (1, 2, 5, 10, 15, 30)),
    *(n * HOUR for n in (1, 2, 3, 6, 12)),
    *(n * DAY for n in (1, 2, 5, 10, 30, 100)),
)
_MAX_DOTS = 100


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """In an attribute's name, `_` stands for `-`, or is dropped at the end, as in `class_`."""
    element = Element(name)
    for key, value in attributes.items():
        text = f"{value:.2f}" if isinstance(value, float) else str(value)
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def section(title: str, *children: Child) -> Element:
    return tag("section", tag("h2", title), *children)


def table(headings: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    head = tag("tr", *(tag("th", heading) for heading in headings)) if headings else None
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body), class_="wide")


def page(title: str, sections: Iterable[Child]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - ckptorch"),
        tag("style", Path(__file__).with_name("style.css").read_text(encoding="utf-8")),
    )
    root = tag("html", head, tag("body", *sections), lang="en")
    return f"<!DOCTYPE html>\n{tostring(root, encoding='unicode', method='html')}\n"


class Mark(NamedTuple):
    """A stretch of time, or an instant if it has no length."""

    start: float
    end: float
    style: str
    tooltip: str


class Curve(NamedTuple):
    points: Sequence[tuple[float, float]]
    style: str
    tooltip: str


def step_chart(title: str, curves: Sequence[Curve], marked_steps: Sequence[float]) -> Element:
    """Plot values against steps. Outliers are curves on the edge."""
    top, bottom = 12, 320
    values = sorted(value for curve in curves for _, value in curve.points)
    lower, upper = values[len(values) // 10], values[-1 - len(values) // 10]
    reach = 5 * (upper - lower) or math.inf
    low, high = max(values[0], lower - reach), min(values[-1], upper + reach)
    last = max(step for curve in curves for step, _ in curve.points)
    to_x, to_y = _scale(last, _LEFT, _WIDTH - _RIGHT), _scale(high - low, bottom, top)
    parts = []
    for step in dict.fromkeys([*(marked_steps or range(0, int(last), int(last) // 8 + 1)), last]):
        parts.append(tag("line", x1=to_x(step), x2=to_x(step), y1=top, y2=bottom))
        parts.append(tag("text", f"{step:g}", x=to_x(step), y=bottom + 15, text_anchor="middle"))
    for rise in ((high - low) * quarter / 4 for quarter in range(5)):
        parts.append(tag("line", x1=to_x(0), x2=to_x(last), y1=to_y(rise), y2=to_y(rise)))
        parts.append(
            tag("text", f"{low + rise:.4g}", x=_LEFT - 6, y=to_y(rise) + 4, text_anchor="end")
        )
    for curve in curves:
        spots = [(to_x(step), to_y(min(max(v, low), high) - low)) for step, v in curve.points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
        parts.append(tag("polyline", tag("title", curve.tooltip), points=path, class_=curve.style))
        x, y = spots[-1]
        parts.append(
            tag("circle", tag("title", curve.tooltip), cx=x, cy=y, r=3, class_=curve.style)
        )
    return _svg(title, _WIDTH, bottom + 20, *parts)


def share_bar(shares: Mapping[str, float]) -> Element:
    """`shares` maps styles to fractions that add up to 1."""
    bars, left = [], 0.0
    for style, share in shares.items():
        bars.append(tag("rect", x=left, width=share * _WIDTH, height=28, class_=style))
        left += share * _WIDTH
    return _svg("Shares of the time", _WIDTH, 34, *bars)


def timeline_chart(marks: Mapping[str, Sequence[Mark]], length_s: float) -> Element:
    height = _LANE * len(marks)
    to_x = _scale(length_s, _LEFT, _WIDTH - _RIGHT)
    parts = list(_time_axis(length_s, to_x, 0, height, most=10))
    for number, (label, lane) in enumerate(marks.items()):
        top = number * _LANE + 5
        parts.append(tag("text", label, x=0, y=top + 14))
        for mark in lane:
            left, width = to_x(mark.start), to_x(mark.end) - to_x(mark.start)
            if mark.start == mark.end:
                left, width = left - 1.5, 3.0
            box = {"x": left, "y": top, "width": width, "height": 20}
            parts.append(tag("rect", tag("title", mark.tooltip), class_=mark.style, **box))
    return tag("div", _svg("Timeline", _WIDTH, height + 20, *parts), class_="wide")


def time_chart(
    title: str,
    series: Mapping[str, Sequence[tuple[float, float]]],
    length_s: float,
    unit: Callable[[float], str],
    base: int = 10,
) -> Element:
    """Plot one series for each style against time. For sizes, `base` 1024 gives round ticks."""
    width, top, bottom = _WIDTH // 2, 12, 170
    highest = max(value for points in series.values() for _, value in points) or 1
    step = _round_step(highest / 4, base)
    ticks = math.ceil(highest / step)
    to_x, to_y = _scale(length_s, 64, width - _RIGHT), _scale(ticks * step, bottom, top)
    parts = list(_time_axis(length_s, to_x, top, bottom, most=6))
    for value in (tick * step for tick in range(ticks + 1)):
        parts.append(tag("line", x1=to_x(0), x2=to_x(length_s), y1=to_y(value), y2=to_y(value)))
        parts.append(tag("text", unit(value), x=58, y=to_y(value) + 4, text_anchor="end"))
    for style, points in series.items():
        path = " ".join(f"{to_x(at):.1f},{to_y(value):.1f}" for at, value in points)
        parts.append(tag("polyline", points=path, class_=style))
        for at, value in points if len(points) <= _MAX_DOTS else ():
            tooltip = tag("title", unit(value))
            parts.append(tag("circle", tooltip, cx=to_x(at), cy=to_y(value), r=3, class_=style))
    return _svg(title, width, bottom + 20, *parts)


def _svg(label: str, width: int, height: int, *parts: Element) -> Element:
    return tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def _scale(most: float, first: float, last: float) -> Callable[[float], float]:
    return lambda value: first + (last - first) * value / (most or 1)


def _round_step(least: float, base: int) -> float:
    unit = float(base) ** math.floor(math.log(least, base))
    factors = (1, 2, 5, 10, 20, 50, 100, 256, 512, 1024)
    return next(unit * factor for factor in factors if unit * factor >= least)


def _time_axis(
    length_s: float, to_x: Callable[[float], float], top: int, bottom: int, *, most: int
) -> Iterator[Element]:
    step = next((step for step in _TIME_STEPS if length_s / step <= most), length_s / most)
    for at in (tick * step for tick in range(int(length_s / step) + 1)):
        yield tag("line", x1=to_x(at), x2=to_x(at), y1=top, y2=bottom)
        yield tag("text", format_duration(at), x=to_x(at), y=bottom + 15, text_anchor="middle")
