"""Charts of lines, dots and intervals, and their axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from qrover.core.arrays import Array, Floats
from qrover.core.estimate import Estimate
from qrover.report.figures import (
    BLUE,
    HEIGHT,
    PALETTE,
    WIDTH,
    Figure,
    LegendEntry,
    Picture,
    axis_names,
    stretched,
    svg_line,
    svg_text,
)
from qrover.report.formatting import (
    LABEL_DIGITS,
    clipped,
    data_script,
    evenly_spaced,
    joined,
    mean_and_interval,
    number,
    percent,
    tag,
)

MOST_TICKS = 6
MOST_POINTS = 400  # of a series
LEAST_LOG_RANGE = 30  # a narrower range reads better on a linear scale
MOST_DOTS = 60  # on a line
DASHES = (None, "7 3", "2 3", "9 3 2 3")  # so that colour is never the only cue
LETTER_WIDTH = 7  # on average, in pixels

SeriesStyle = Literal["line", "faint", "dots", "dotted line", "dashed"]


@dataclass(frozen=True)
class AxisScale:
    """The range of an axis, and its ticks. With `log`, the ends and the ticks are powers of ten."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    @classmethod
    def over(
        cls,
        values: Floats,
        log: bool = False,
        margin: float = 0.0,
        style: Callable[[float], str] | None = None,
    ) -> Self:
        values = values[np.isfinite(values) & ((values > 0) | (not log))]
        values = np.log10(values) if log else values
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        if log:
            low, high = math.floor(low), max(math.ceil(high), math.floor(low) + 1)
        elif high - low <= 1e-9 * max(abs(low), 1e-290):
            low, high = low - (abs(low) / 10 or 1), high + (abs(low) / 10 or 1)
        step = _round_step((high - low) / (MOST_TICKS - 0.5))
        step = max(step, 1) if log or (len(values) and (values == values.round()).all()) else step
        low, high = low - margin * (high - low), high + margin * (high - low)
        places = [step * k for k in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
        names = [10.0**place if log else place for place in places]
        largest = 0.0 if log else max(abs(low), abs(high))
        labels = [style(x) if style else _tick_label(x, largest or x) for x in names]
        return cls(low, high, list(zip(names, labels, strict=True)), log)

    def share(self, values: ArrayLike) -> Floats:
        """How far along the axis each value lies, from 0 to 1."""
        with np.errstate(all="ignore"):
            places = np.log10(values) if self.log else np.asarray(values, float)
            return (places - self.low) / (self.high - self.low)


def _round_step(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * times for times in (1, 2, 5, 10) if unit * times >= least)


def _tick_label(value: float, largest: float) -> str:
    for least, size, suffix in ((1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if value and least <= largest < 1e12:
            return number(value / size, 9) + suffix
    return f"{value:.9g}" if abs(value) >= 1e12 else number(value, 9)


@dataclass
class Series:
    """Points that are not finite are left out. `low` and `high` give a band around the line."""

    name: str
    x: Array
    y: Array
    low: Array | None = None
    high: Array | None = None
    _: KW_ONLY
    style: SeriesStyle = "line"
    colour: str | None = None

    def drawable(self, log_x: bool, log_y: bool) -> Self:
        x, y = np.asarray(self.x, float), np.asarray(self.y, float)
        good = np.isfinite(x) & np.isfinite(y) & ((x > 0) | (not log_x)) & ((y > 0) | (not log_y))
        return self._take(np.flatnonzero(good))

    def thinned(self) -> Self:
        """The ends, and the lowest and highest point of each stretch, so that no spike is lost."""
        if len(self.y) <= MOST_POINTS:
            return self
        edges = evenly_spaced(len(self.y) + 1, MOST_POINTS // 2).tolist()
        parts = zip(edges, np.split(self.y, edges[1:-1]), strict=False)
        kept = [start + place for start, part in parts for place in (part.argmin(), part.argmax())]
        return self._take(np.unique([0, *kept, len(self.y) - 1]))

    def _take(self, points: Array) -> Self:
        arrays = {name: getattr(self, name) for name in ("x", "y", "low", "high")}
        taken: dict[str, Any] = {k: np.asarray(x, float)[points] for k, x in arrays.items() if x is not None}
        return replace(self, **taken)


@dataclass(kw_only=True)
class Chart(Figure):
    """`levels` are named heights to compare with. With `categories`, y is a position among them."""

    css_class = "chart"

    series: Sequence[Series]
    x: str
    y: str = ""
    log_x: bool = False
    log_y: bool = False
    shares: bool = False  # y runs from 0 to 100%
    levels: Sequence[tuple[str, float]] = ()
    categories: Sequence[str] = ()
    tooltip: Callable[[float], str] = number  # formats the height under the pointer

    def __post_init__(self) -> None:
        heights = np.concatenate([[], *(each.y for each in self.series)])
        heights = heights[(heights > 0) & (heights < np.inf)]
        self.log_y = self.log_y and len(heights) > 0 and heights.max() > LEAST_LOG_RANGE * heights.min()
        drawable = [each.drawable(self.log_x, self.log_y) for each in self.series]
        self.series = [each.thinned() for each in drawable if len(each.x)]
        if (most := max((len(each.x) for each in drawable), default=0)) > MOST_POINTS:
            self.note += f" Of {most:,} points, the highest and lowest of each short stretch are drawn."

    def __bool__(self) -> bool:
        return bool(self.series)

    def scripts(self) -> list[str]:
        return ["chart.js"]

    def content(self) -> list[object]:
        x_scale = self._scales()[0]
        tooltips = [
            {
                "name": clipped(each.name, 40),
                "at": x_scale.share(each.x).round(4).tolist(),
                "x": [number(x, LABEL_DIGITS) for x in each.x.tolist()],
                "y": list(map(self._tooltip_text, each.y.tolist())),
            }
            for each in self.series[: len(PALETTE)]
        ]
        return [*super().content(), data_script({"x": clipped(self.x, 40), "series": tooltips})]

    def draw(self) -> Picture:
        x_scale, y_scale = self._scales()
        left = 30 + LETTER_WIDTH * max((len(label) for _, label in y_scale.ticks), default=0)
        parts, legend = [_grid_lines(x_scale, y_scale), axis_names(self.x, self.y, left)], []
        for place, each in enumerate(self.series):
            stroke = _stroke(each, place, many=len(self.series) > 3)
            parts.append(_series_svg(each, x_scale, y_scale, stroke))
            legend += [LegendEntry(each.name, _legend_sample(each, stroke))] if each.name else []
        for name, level in self.levels:
            height, stroke = (
                1 - float(y_scale.share(level)),
                {"stroke": "currentColor", "stroke_dasharray": "3 4"},
            )
            parts.append(svg_line(0, height, 1, height, **stroke))
            legend.append(LegendEntry(name, svg_line(0, 0.5, 1, 0.5, **stroke)))
        return Picture(joined(parts), legend if len(legend) > 1 else [], left)

    def _scales(self) -> tuple[AxisScale, AxisScale]:
        places = np.concatenate([each.x for each in self.series])
        near_zero = 0 < places.min() < places.max() / 10 and not self.log_x
        x_scale = AxisScale.over(np.append(places, [0] * bool(near_zero)), self.log_x)
        if self.categories:
            ticks = [
                (k, clipped(self.categories[k], 14)) for k in evenly_spaced(len(self.categories), 14).tolist()
            ]
            return x_scale, AxisScale(-0.5, len(self.categories) - 0.5, ticks)
        heights = [x for each in self.series for x in (each.y, each.low, each.high) if x is not None]
        heights.append(np.array([level for _, level in self.levels] + [0.0, 1 - 1e-12] * self.shares))
        return x_scale, AxisScale.over(
            np.concatenate(heights), self.log_y, 0.04, percent if self.shares else None
        )

    def _tooltip_text(self, y: float) -> str:
        if self.categories:
            return clipped(self.categories[int(y)], 40)
        return percent(y) if self.shares else self.tooltip(y)


@dataclass(kw_only=True)
class IntervalChart(Figure):
    """A row for each estimate: its mean as a dot, and its interval as a bar."""

    css_class = "intervals"

    rows: Sequence[tuple[str, Estimate]]
    x: str
    level: tuple[str, float] | None = None  # to compare with

    def __bool__(self) -> bool:
        return any(np.isfinite(each.mean) for _, each in self.rows)

    def draw(self) -> Picture:
        ends = [x for _, each in self.rows for x in (each.mean, each.low, each.high)]
        x_scale = AxisScale.over(np.array(ends + ([self.level[1]] if self.level else []), float), margin=0.08)
        parts, legend = [_grid_lines(x_scale, AxisScale(0, 1, [])), axis_names(self.x, "", 0)], []
        if self.level:
            place, stroke = float(x_scale.share(self.level[1])), {"stroke_dasharray": "3 4"}
            parts.append(svg_line(place, 0, place, 1, **stroke))
            legend.append(LegendEntry(self.level[0], svg_line(0, 0.5, 1, 0.5, **stroke)))
        for row, (name, each) in enumerate(self.rows):
            y = (row + 0.65) / len(self.rows)
            label = joined(
                [tag("tspan", clipped(name, 32), font_weight=600), "  ", mean_and_interval(each)[0]]
            )
            parts += [
                _label_above(label, float(np.nan_to_num(x_scale.share(each.mean))), y),
                _interval_bar(each, x_scale, y),
            ]
        return Picture(joined(parts), legend, 16, height=max(150, 44 * len(self.rows)))


def _label_above(label: Markup, x: float, y: float) -> Markup:
    """A label above a point, kept inside the picture."""
    side = 0 if x < 0.3 else 2 if x > 0.7 else 1
    return svg_text(label, x, y, ("start", "middle", "end")[side], dx=12 * (side - 1), dy=-11, font_size=13)


def _interval_bar(estimate: Estimate, x_scale: AxisScale, y: float) -> Markup:
    if not np.isfinite(estimate.mean):
        return Markup()
    low, mean, high = np.nan_to_num(x_scale.share([estimate.low, estimate.mean, estimate.high])).clip(0, 1)
    bar = svg_line(low, y, high, y, stroke=BLUE, stroke_width=8, stroke_opacity=0.4, stroke_linecap="round")
    ends = dict.fromkeys([number(estimate.low, 6), number(estimate.high, 6)])  # equal ends are named once
    return tag("g", tag("title", " to ".join(ends)), bar, _dot(mean, y, 5.5, BLUE))


def _grid_lines(x_scale: AxisScale, y_scale: AxisScale) -> Markup:
    parts = [svg_line(0, 1, 1, 1, stroke_opacity=0.45)]
    for value, label in x_scale.ticks:
        x = float(x_scale.share(value))
        parts += [svg_line(x, 0, x, 1, stroke_opacity=0.07), svg_text(label, x, 1, dy=18, opacity=0.75)]
    for value, label in y_scale.ticks:
        y = 1 - float(y_scale.share(value))
        parts += [
            svg_line(0, y, 1, y, stroke_opacity=0.12),
            svg_text(label, 0, y, "end", dx=-7, dy=4, opacity=0.75),
        ]
    return joined(parts)


def _stroke(series: Series, place: int, many: bool) -> dict[str, Any]:
    cycle = DASHES[place % len(DASHES)] if many and series.colour is None else None
    return {
        "stroke": series.colour or PALETTE[place % len(PALETTE)],
        "stroke_width": 1.2 if series.style == "faint" else 2,
        "stroke_opacity": 0.65 if series.style == "faint" else None,
        "stroke_dasharray": DASHES[1] if series.style == "dashed" else cycle,
    }


def _series_svg(series: Series, x_scale: AxisScale, y_scale: AxisScale, stroke: dict[str, Any]) -> Markup:
    x, y = x_scale.share(series.x), 1 - y_scale.share(series.y)
    shapes = []
    if series.low is not None and series.high is not None:
        edge = 1 - y_scale.share(np.concatenate([series.low, series.high[::-1]]))
        outline = _points(np.concatenate([x, x[::-1]]), np.where(np.isnan(edge), np.append(y, y[::-1]), edge))
        shapes.append(tag("polygon", points=outline, fill=stroke["stroke"], fill_opacity=0.18))
    if series.style != "dots":
        line = {"fill": "none", "stroke_linejoin": "round", "vector_effect": "non-scaling-stroke", **stroke}
        shapes.append(tag("polyline", points=_points(x, y), **line))
    dotted = series.style == "dots" or len(x) <= (MOST_DOTS if series.style == "dotted line" else 1)
    radius = 3.2 if len(x) <= MOST_DOTS else 2.2
    dots = [_dot(*point, radius, stroke["stroke"]) for point in zip(x, y, strict=True)] if dotted else []
    return joined([stretched(WIDTH, HEIGHT, shapes), dots])


def _legend_sample(series: Series, stroke: dict[str, Any]) -> Markup:
    line = None if series.style == "dots" else svg_line(0, 0.5, 1, 0.5, **stroke)
    return joined([line, _dot(0.5, 0.5, 3.2, stroke["stroke"]) if series.style.startswith("dot") else None])


def _dot(x: float, y: float, radius: float, colour: str) -> Markup:
    return tag("circle", cx=f"{x:.2%}", cy=f"{y:.2%}", r=radius, fill=colour)


def _points(x: Floats, y: Floats) -> str:
    pairs = zip((WIDTH * x).tolist(), (HEIGHT * y.clip(0, 1)).tolist(), strict=True)
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in pairs)
