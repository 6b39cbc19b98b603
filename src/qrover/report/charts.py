"""Charts of lines, dots and intervals."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from markupsafe import Markup

from qrover.core.arrays import Array, Floats
from qrover.core.estimate import Estimate
from qrover.report.blocks import HEIGHT, WIDTH, Drawing, Figure, Key, axis_names, rule, stretched, text
from qrover.report.colours import BLUE, PALETTE
from qrover.report.markup import clipped, data_script, joined, tag
from qrover.report.numbers import LABEL_DIGITS, Scale, mean_and_interval, number, percent, spread

MOST_POINTS = 400  # of a series
LEAST_LOG_RANGE = 30  # a narrower one reads better on an even scale
MOST_DOTS = 60  # on a line
DASHES = (None, "7 3", "2 3", "9 3 2 3")  # so that colour is never the only cue
LETTER = 7  # the width of an average one


@dataclass
class Series:
    """Points that are not finite are left out. `low` and `high` give a band around the line."""

    name: str
    x: Array
    y: Array
    low: Array | None = None
    high: Array | None = None
    _: KW_ONLY
    style: Literal["line", "faint", "dots", "dotted line", "dashed"] = "line"
    colour: str | None = None

    def drawable(self, log_x: bool, log_y: bool) -> Self:
        x, y = np.asarray(self.x, float), np.asarray(self.y, float)
        good = np.isfinite(x) & np.isfinite(y) & ((x > 0) | (not log_x)) & ((y > 0) | (not log_y))
        return self._take(np.flatnonzero(good))

    def thinned(self) -> Self:
        """The ends, and the lowest and highest point of each stretch, so that no spike is lost."""
        if len(self.y) <= MOST_POINTS:
            return self
        edges = spread(len(self.y) + 1, MOST_POINTS // 2).tolist()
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

    series: Sequence[Series]
    x: str
    y: str = ""
    log_x: bool = False
    log_y: bool = False
    shares: bool = False  # y runs from 0 to 100%
    levels: Sequence[tuple[str, float]] = ()
    categories: Sequence[str] = ()
    spell: Callable[[float], str] = number  # a height under the pointer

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

    def content(self) -> list[Any]:
        across = self._scales()[0]
        readings = [
            {
                "name": clipped(each.name, 40),
                "at": across.share(each.x).round(4).tolist(),
                "x": [number(x, LABEL_DIGITS) for x in each.x.tolist()],
                "y": list(map(self._reading, each.y.tolist())),
            }
            for each in self.series[: len(PALETTE)]
        ]
        return [*super().content(), data_script({"x": clipped(self.x, 40), "series": readings})]

    def draw(self) -> Drawing:
        across, up = self._scales()
        left = 30 + LETTER * max((len(label) for _, label in up.ticks), default=0)
        parts, legend = [_grid(across, up), axis_names(self.x, self.y, left)], []
        for place, each in enumerate(self.series):
            pen = _pen(each, place, many=len(self.series) > 3)
            parts.append(_trace(each, across, up, pen))
            legend += [Key(each.name, _sample(each, pen))] if each.name else []
        for name, level in self.levels:
            height, pen = 1 - float(up.share(level)), {"stroke": "currentColor", "stroke_dasharray": "3 4"}
            parts.append(rule(0, height, 1, height, **pen))
            legend.append(Key(name, rule(0, 0.5, 1, 0.5, **pen)))
        return Drawing(joined(parts), legend if len(legend) > 1 else [], left)

    def _scales(self) -> tuple[Scale, Scale]:
        places = np.concatenate([each.x for each in self.series])
        near_zero = 0 < places.min() < places.max() / 10 and not self.log_x
        across = Scale.over(np.append(places, [0] * bool(near_zero)), self.log_x)
        if self.categories:
            ticks = [(k, clipped(self.categories[k], 14)) for k in spread(len(self.categories), 14).tolist()]
            return across, Scale(-0.5, len(self.categories) - 0.5, ticks)
        heights = [x for each in self.series for x in (each.y, each.low, each.high) if x is not None]
        heights.append(np.array([level for _, level in self.levels] + [0.0, 1 - 1e-12] * self.shares))
        return across, Scale.over(np.concatenate(heights), self.log_y, 0.04, percent if self.shares else None)

    def _reading(self, y: float) -> str:
        if self.categories:
            return clipped(self.categories[int(y)], 40)
        return percent(y) if self.shares else self.spell(y)


@dataclass(kw_only=True)
class Intervals(Figure):
    """A row for each estimate: its mean as a dot, and its interval as a bar."""

    rows: Sequence[tuple[str, Estimate]]
    x: str
    level: tuple[str, float] | None = None  # to compare with

    def __bool__(self) -> bool:
        return any(np.isfinite(each.mean) for _, each in self.rows)

    def draw(self) -> Drawing:
        ends = [x for _, each in self.rows for x in (each.mean, each.low, each.high)]
        across = Scale.over(np.array(ends + ([self.level[1]] if self.level else []), float), margin=0.08)
        parts, legend = [_grid(across, Scale(0, 1, [])), axis_names(self.x, "", 0)], []
        if self.level:
            place, pen = float(across.share(self.level[1])), {"stroke_dasharray": "3 4"}
            parts.append(rule(place, 0, place, 1, **pen))
            legend.append(Key(self.level[0], rule(0, 0.5, 1, 0.5, **pen)))
        for row, (name, each) in enumerate(self.rows):
            y = (row + 0.65) / len(self.rows)
            label = joined(
                [tag("tspan", clipped(name, 32), font_weight=600), "  ", mean_and_interval(each)[0]]
            )
            parts += [
                _above(label, float(np.nan_to_num(across.share(each.mean))), y),
                _interval(each, across, y),
            ]
        return Drawing(joined(parts), legend, 16, height=max(150, 44 * len(self.rows)))


def _above(label: Markup, x: float, y: float) -> Markup:
    """Over a point, and inside the drawing."""
    side = 0 if x < 0.3 else 2 if x > 0.7 else 1
    return text(label, x, y, ("start", "middle", "end")[side], dx=12 * (side - 1), dy=-11, font_size=13)


def _interval(estimate: Estimate, across: Scale, y: float) -> Markup:
    if not np.isfinite(estimate.mean):
        return Markup()
    low, mean, high = np.nan_to_num(across.share([estimate.low, estimate.mean, estimate.high])).clip(0, 1)
    bar = rule(low, y, high, y, stroke=BLUE, stroke_width=8, stroke_opacity=0.4, stroke_linecap="round")
    return tag(
        "g",
        tag("title", f"{number(estimate.low, 6)} to {number(estimate.high, 6)}"),
        bar,
        _dot(mean, y, 5.5, BLUE),
    )


def _grid(across: Scale, up: Scale) -> Markup:
    parts = [rule(0, 1, 1, 1, stroke_opacity=0.45)]
    for value, label in across.ticks:
        x = float(across.share(value))
        parts += [rule(x, 0, x, 1, stroke_opacity=0.07), text(label, x, 1, dy=18, opacity=0.75)]
    for value, label in up.ticks:
        y = 1 - float(up.share(value))
        parts += [rule(0, y, 1, y, stroke_opacity=0.12), text(label, 0, y, "end", dx=-7, dy=4, opacity=0.75)]
    return joined(parts)


def _pen(series: Series, place: int, many: bool) -> dict[str, Any]:
    cycle = DASHES[place % len(DASHES)] if many and series.colour is None else None
    return {
        "stroke": series.colour or PALETTE[place % len(PALETTE)],
        "stroke_width": 1.2 if series.style == "faint" else 2,
        "stroke_opacity": 0.65 if series.style == "faint" else None,
        "stroke_dasharray": DASHES[1] if series.style == "dashed" else cycle,
    }


def _trace(series: Series, across: Scale, up: Scale, pen: dict[str, Any]) -> Markup:
    x, y = across.share(series.x), 1 - up.share(series.y)
    shapes = []
    if series.low is not None and series.high is not None:
        edge = 1 - up.share(np.concatenate([series.low, series.high[::-1]]))
        outline = _points(np.concatenate([x, x[::-1]]), np.where(np.isnan(edge), np.append(y, y[::-1]), edge))
        shapes.append(tag("polygon", points=outline, fill=pen["stroke"], fill_opacity=0.18))
    if series.style != "dots":
        line = {"fill": "none", "stroke_linejoin": "round", "vector_effect": "non-scaling-stroke", **pen}
        shapes.append(tag("polyline", points=_points(x, y), **line))
    dotted = series.style == "dots" or len(x) <= (MOST_DOTS if series.style == "dotted line" else 1)
    radius = 3.2 if len(x) <= MOST_DOTS else 2.2
    dots = [_dot(*point, radius, pen["stroke"]) for point in zip(x, y, strict=True)] if dotted else []
    return joined([stretched(WIDTH, HEIGHT, shapes), dots])


def _sample(series: Series, pen: dict[str, Any]) -> Markup:
    line = None if series.style == "dots" else rule(0, 0.5, 1, 0.5, **pen)
    return joined([line, _dot(0.5, 0.5, 3.2, pen["stroke"]) if series.style.startswith("dot") else None])


def _dot(x: float, y: float, radius: float, colour: str) -> Markup:
    return tag("circle", cx=f"{x:.2%}", cy=f"{y:.2%}", r=radius, fill=colour)


def _points(x: Floats, y: Floats) -> str:
    pairs = zip((WIDTH * x).tolist(), (HEIGHT * y.clip(0, 1)).tolist(), strict=True)
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in pairs)
