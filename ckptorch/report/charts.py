"""Charts in SVG. Time runs from left to right: in steps, or in seconds since submission."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ckptorch.base.units import DAY, HOUR, MINUTE, format_duration
from ckptorch.report.markup import tag

_WIDTH, _LEFT, _RIGHT, _LANE = 960, 84, 24, 30
_TIME_STEPS = (
    *(0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(n * MINUTE for n in (1, 2, 5, 10, 15, 30)),
    *(n * HOUR for n in (1, 2, 3, 6, 12)),
    *(n * DAY for n in (1, 2, 5, 10, 30, 100)),
)
_MOST_DOTS = 100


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


def curves(title: str, drawn: Sequence[Curve], marked_steps: Sequence[float]) -> Element:
    """Values by step. Those far outside the others are drawn on the edge."""
    top, bottom = 12, 320
    values = sorted(value for curve in drawn for _, value in curve.points)
    lower, upper = values[len(values) // 10], values[-1 - len(values) // 10]
    reach = 5 * (upper - lower) or math.inf
    low, high = max(values[0], lower - reach), min(values[-1], upper + reach)
    last = max(step for curve in drawn for step, _ in curve.points)
    across, up = _scale(last, _LEFT, _WIDTH - _RIGHT), _scale(high - low, bottom, top)
    parts = []
    for step in dict.fromkeys([*(marked_steps or range(0, int(last), int(last) // 8 + 1)), last]):
        parts.append(tag("line", x1=across(step), x2=across(step), y1=top, y2=bottom))
        parts.append(tag("text", f"{step:g}", x=across(step), y=bottom + 15, text_anchor="middle"))
    for rise in ((high - low) * quarter / 4 for quarter in range(5)):
        parts.append(tag("line", x1=across(0), x2=across(last), y1=up(rise), y2=up(rise)))
        parts.append(
            tag("text", f"{low + rise:.4g}", x=_LEFT - 6, y=up(rise) + 4, text_anchor="end")
        )
    for curve in drawn:
        spots = [(across(step), up(min(max(v, low), high) - low)) for step, v in curve.points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
        parts.append(tag("polyline", tag("title", curve.tooltip), points=path, class_=curve.style))
        x, y = spots[-1]
        parts.append(
            tag("circle", tag("title", curve.tooltip), cx=x, cy=y, r=3, class_=curve.style)
        )
    return _svg(title, _WIDTH, bottom + 20, *parts)


def share_bar(shares: Mapping[str, float]) -> Element:
    """`shares` are by style, and add up to 1."""
    bars, left = [], 0.0
    for style, share in shares.items():
        bars.append(tag("rect", x=left, width=share * _WIDTH, height=28, class_=style))
        left += share * _WIDTH
    return _svg("Shares of the time", _WIDTH, 34, *bars)


def lanes(marks: Mapping[str, Sequence[Mark]], length_s: float) -> Element:
    height = _LANE * len(marks)
    across = _scale(length_s, _LEFT, _WIDTH - _RIGHT)
    parts = list(_time_axis(length_s, across, 0, height, most=10))
    for number, (label, lane) in enumerate(marks.items()):
        top = number * _LANE + 5
        parts.append(tag("text", label, x=0, y=top + 14))
        for mark in lane:
            left, width = across(mark.start), across(mark.end) - across(mark.start)
            if mark.start == mark.end:
                left, width = left - 1.5, 3.0
            box = {"x": left, "y": top, "width": width, "height": 20}
            parts.append(tag("rect", tag("title", mark.tooltip), class_=mark.style, **box))
    return tag("div", _svg("Timeline", _WIDTH, height + 20, *parts), class_="wide")


def lines(
    title: str,
    series: Mapping[str, Sequence[tuple[float, float]]],
    length_s: float,
    unit: Callable[[float], str],
    base: int = 10,
) -> Element:
    """`series` are by style. `base` is 1024 for sizes, so that the ticks are round."""
    width, top, bottom = _WIDTH // 2, 12, 170
    highest = max(value for points in series.values() for _, value in points) or 1
    step = _round_step(highest / 4, base)
    ticks = math.ceil(highest / step)
    across, up = _scale(length_s, 64, width - _RIGHT), _scale(ticks * step, bottom, top)
    parts = list(_time_axis(length_s, across, top, bottom, most=6))
    for value in (tick * step for tick in range(ticks + 1)):
        parts.append(tag("line", x1=across(0), x2=across(length_s), y1=up(value), y2=up(value)))
        parts.append(tag("text", unit(value), x=58, y=up(value) + 4, text_anchor="end"))
    for style, points in series.items():
        path = " ".join(f"{across(at):.1f},{up(value):.1f}" for at, value in points)
        parts.append(tag("polyline", points=path, class_=style))
        for at, value in points if len(points) <= _MOST_DOTS else ():
            tooltip = tag("title", unit(value))
            parts.append(tag("circle", tooltip, cx=across(at), cy=up(value), r=3, class_=style))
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
    length_s: float, across: Callable[[float], float], top: int, bottom: int, *, most: int
) -> Iterator[Element]:
    step = next((step for step in _TIME_STEPS if length_s / step <= most), length_s / most)
    for at in (tick * step for tick in range(int(length_s / step) + 1)):
        yield tag("line", x1=across(at), x2=across(at), y1=top, y2=bottom)
        yield tag("text", format_duration(at), x=across(at), y=bottom + 15, text_anchor="middle")
