"""Charts of lines, dots and intervals."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject, made_distinct
from qrover.report.figures import BLUE, GREY, HEIGHT, PALETTE, WIDTH, Figure, literal
from qrover.report.formatting import LABEL_DIGITS, clipped, evenly_spaced, mean_and_interval, tag

MOST_POINTS = 400  # of a series
LEAST_LOG_RANGE = 30  # a narrower range reads better on a linear scale
MOST_DOTS = 60  # on a line
SOLID, DASHED, _, DOTTED = DASHES = (
    [1, 0],
    [7, 3],
    [9, 3, 2, 3],
    [2, 3],
)  # so that colour is never the only cue
FIGURES, AS_TYPED = ",.5~r", f".{LABEL_DIGITS}~g"  # formats of D3's

SeriesStyle = Literal["line", "faint", "dots", "dotted line", "dashed"]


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

    def columns(self) -> dict[str, list[float]]:
        """An end of the band that is not finite falls on the line."""
        arrays = {"x": self.x, "y": self.y}
        if self.low is not None and self.high is not None:
            ends = {"low": self.low, "high": self.high}
            arrays |= {name: np.where(np.isfinite(x), x, self.y) for name, x in ends.items()}
        return {name: [float(f"{x:.{LABEL_DIGITS}g}") for x in own.tolist()] for name, own in arrays.items()}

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
    style: str = FIGURES  # of the height under the pointer

    def __post_init__(self) -> None:
        heights = np.concatenate([[], *(each.y for each in self.series)])
        self.log_y = self.log_y and _range_of_positive(heights) > LEAST_LOG_RANGE
        drawable = [each.drawable(self.log_x, self.log_y) for each in self.series]
        self.series = [each.thinned() for each in drawable if len(each.x)]
        self.levels = [(name, level) for name, level in self.levels if math.isfinite(level)]
        if (most := max((len(each.x) for each in drawable), default=0)) > MOST_POINTS:
            self.note += f" Of {most:,} points, the highest and lowest of each short stretch are drawn."

    def __bool__(self) -> bool:
        return bool(self.series)

    def spec(self, on_page: bool = False) -> JsonObject:
        names, count = self._names(), len(self.series)
        rows = [
            {"series": name, "line": each.style != "dots", "dot": _dot_size(each)}
            | {"width": 1.2 if each.style == "faint" else 2, **each.columns()}
            for name, each in zip(names, self.series, strict=False)
        ]
        position = {"x": self._axis("x", self.x, self.log_x), "y": self._axis("y", self.y, self.log_y)}
        colour, dash = self._colour_and_dash(names)
        hidden = {"condition": {"param": "shown", "value": 1}, "value": 0.08} if on_page else None
        shared = position | {"color": colour} | ({"opacity": hidden} if hidden and names[1:] else {})

        def layer(mark: JsonObject, keep: str, **encoding: object) -> JsonObject:
            fields = ["x", "y", "low", "high"] if "low" in keep else ["x", "y"]
            transform = [{"filter": keep}, {"flatten": fields}, {"calculate": self._hint(), "as": "hint"}]
            return {"mark": mark | {"clip": on_page}, "transform": transform, "encoding": shared | encoding}

        width, size = ({"field": x, "type": "quantitative", "scale": None} for x in ("width", "dot"))
        layers = []
        if any("low" in row for row in rows):
            band = {"y": position["y"] | {"field": "low"}, "y2": {"field": "high"}}
            layers.append(layer({"type": "area", "fillOpacity": 0.18}, "isArray(datum.low)", **band))
        if any(row["line"] for row in rows):
            line = {"type": "line", "strokeJoin": "round"}
            layers.append(layer(line, "datum.line", strokeDash=dash, strokeWidth=width))
        layers.append(layer({"type": "circle", "opacity": 1}, "true", size=size))
        if self.levels:
            levels = [
                {"series": name, "y": y} for name, (_, y) in zip(names[count:], self.levels, strict=True)
            ]
            encoding = {name: x for name, x in shared.items() if name != "x"} | {"strokeDash": dash}
            layers.append(
                {"data": {"values": levels}, "mark": {"type": "rule", "clip": on_page}, "encoding": encoding}
            )
        if on_page:
            # Unseen circles catch the pointer near each point, and the one that has it shows.
            pointed = {"condition": {"param": "pointed", "empty": False, "value": 0.4}, "value": 0}
            hint = {"field": "hint", "type": "nominal"}
            near = layer({"type": "circle", "size": 450}, "true", opacity=pointed, tooltip=hint)
            layers.append(near | {"params": self._selections()})
        return {"data": {"values": rows}, "layer": layers, "width": WIDTH, "height": HEIGHT}

    def _selections(self) -> list[JsonObject]:
        zoom = {"type": "interval", "encodings": ["x"] if self.categories else ["x", "y"]}
        toggle = {"type": "point", "fields": ["series"], "toggle": "true"}
        return [
            {"name": "zoom", "select": zoom, "bind": "scales"},
            {"name": "pointed", "select": {"type": "point", "on": "pointerover", "clear": "pointerout"}},
            *[{"name": "shown", "select": toggle, "bind": "legend"}] * (len(self._names()) > 1),
        ]

    def options(self) -> JsonObject:
        return {"longest": max(map(len, self._names()))}

    def controls(self) -> list[object]:
        """A log scale is offered where it would lose hardly a point."""
        buttons = []
        for axis, log in (("x", self.log_x), ("y", self.log_y)):
            values = np.concatenate([getattr(each, axis) for each in self.series])
            possible = np.mean(values > 0) >= 0.9 and _range_of_positive(values) > 3
            if log or (possible and not (axis == "y" and (self.categories or self.shares))):
                pressed = str(log).lower()
                buttons.append(tag("button", f"Log {axis}", type="button", name=axis, aria_pressed=pressed))
        return [*buttons, tag("span", "Click, then scroll to zoom", class_="hint")]

    def _names(self) -> list[str]:
        names = [each.name for each in self.series] + [name for name, _ in self.levels]
        return made_distinct([clipped(name, 60) for name in names])

    def _colour_and_dash(self, names: list[str]) -> tuple[JsonObject, JsonObject]:
        many, levels = len(self.series) > 3, len(self.levels)
        colours = [each.colour or PALETTE[k % len(PALETTE)] for k, each in enumerate(self.series)]
        dashes = [
            DASHED
            if each.style == "dashed"
            else DASHES[k % len(DASHES)]
            if many and not each.colour
            else SOLID
            for k, each in enumerate(self.series)
        ]
        symbol = "circle" if all(each.style == "dots" for each in self.series) else "stroke"
        legend = {
            "symbolType": symbol,
            "symbolStrokeWidth": 2,
            "symbolSize": 60 if symbol == "circle" else 400,
        }
        legend = legend | {"columns": max(WIDTH // (7 * max(map(len, names)) + 45), 1), "symbolOpacity": 1}
        field = {"field": "series", "type": "nominal", "legend": legend if names[1:] else None}
        ranges = colours + [GREY] * levels, dashes + [DOTTED, DASHED][:levels]
        colour, dash = (field | {"scale": {"domain": names, "range": own}} for own in ranges)
        return colour, dash

    def _axis(self, field: str, name: str, log: bool) -> JsonObject:
        values = np.concatenate([getattr(each, field) for each in self.series])
        axis = _number_axis(values, name) | {"tickCount": 5}
        scale: JsonObject = {"type": "log" if log else "linear", "nice": False, "padding": 8}
        if not log:
            scale["zero"] = bool(field == "x" and 0 < values.min() < values.max() / 10)
        spanned = np.append(values, [y for _, y in self.levels] * (field == "y"))
        if not log and np.ptp(spanned) <= 1e-6 * abs(middle := float(spanned[0])):  # it is all rounding
            scale["domain"] = [middle - (abs(middle) / 10 or 1), middle + (abs(middle) / 10 or 1)]
        if field == "y" and self.shares:
            scale, axis = {"domain": [0, 1]}, {"title": axis["title"], "format": "%", "tickCount": 5}
        if field == "y" and self.categories:
            labels = literal([clipped(each, 14) for each in self.categories])
            places = evenly_spaced(len(self.categories), 14).tolist()
            scale = {"domain": [-0.5, len(self.categories) - 0.5], "nice": False}
            axis = {"title": None, "values": places, "labelExpr": f"{labels}[datum.value]"}
        return {"field": field, "type": "quantitative", "scale": scale, "axis": axis}

    def _hint(self) -> str:
        height = f"format(datum.y, {literal('.1%' if self.shares else self.style)})"
        height = f"{literal(list(self.categories))}[datum.y]" if self.categories else height
        place = literal(f", at {clipped(self.x, 40)} ")
        return f"datum.series + ': ' + {height} + {place} + format(datum.x, {literal(AS_TYPED)})"


def _dot_size(series: Series) -> int:
    few = len(series.x) <= MOST_DOTS
    dotted = series.style == "dots" or (few and series.style == "dotted line") or len(series.x) == 1
    return (34 if few else 16) * dotted


def _range_of_positive(values: Floats) -> float:
    """The largest over the least."""
    positive = values[(values > 0) & (values < np.inf)]
    return float(positive.max()) / float(positive.min()) if len(positive) else 1.0


def _number_axis(values: Floats, name: str) -> JsonObject:
    """Thousands are written as k, but a year has no comma."""
    axis: JsonObject = {"title": clipped(name, 60) or None, "format": ".9~g", "labelFlush": False}
    if 1e4 <= np.abs(values).max() < 1e12 and np.ptp(values) > 1e-3 * np.abs(values).max():
        short = "replace(format(datum.value, '~s'), 'G', 'B')"
        axis["labelExpr"] = f"datum.label && abs(datum.value) >= 1000 ? {short} : datum.label"
    if (values == values.round()).all():  # so are the ticks
        axis["labelExpr"] = f"datum.value % 1 ? '' : {axis.get('labelExpr', 'datum.label')}"
    return axis


@dataclass(kw_only=True)
class IntervalChart(Figure):
    """A row for each estimate: its mean as a dot, and its interval as a bar."""

    rows: Sequence[tuple[str, Estimate]]
    x: str

    def __bool__(self) -> bool:
        return any(np.isfinite(each.mean) for _, each in self.rows)

    def spec(self, on_page: bool = False) -> JsonObject:
        names, rows = made_distinct([clipped(name, 60) for name, _ in self.rows]), []
        for name, (_, each) in zip(names, self.rows, strict=True):
            figure, interval = mean_and_interval(each)
            ends = {"mean": each.mean, "low": each.low, "high": each.high}
            texts = {
                "name": name,
                "figure": figure,
                "hint": f"{name}: {figure} {interval and f'({interval})'}",
            }
            rows.append(texts | {key: x if math.isfinite(x) else None for key, x in ends.items()})
        means = np.array([each.mean for _, each in self.rows if math.isfinite(each.mean)])
        axis = _number_axis(means, self.x) | {"tickCount": 5}
        scale = {"zero": False, "nice": False, "padding": 24}
        x = {"field": "mean", "type": "quantitative", "scale": scale, "axis": axis}
        labels = {"title": None, "ticks": False, "domain": False, "labelLimit": 140 if on_page else 300}
        y = {"field": "name", "type": "nominal", "scale": {"domain": names}, "axis": labels}
        shared = {"x": x, "y": y, "tooltip": {"field": "hint", "type": "nominal"}}
        bar = {"type": "rule", "color": BLUE, "strokeWidth": 8, "opacity": 0.4, "strokeCap": "round"}
        layers = [
            {"mark": bar, "encoding": shared | {"x": x | {"field": "low"}, "x2": {"field": "high"}}},
            {"mark": {"type": "circle", "color": BLUE, "size": 110, "opacity": 1}, "encoding": shared},
            {
                "mark": {"type": "text", "dy": -13},
                "encoding": shared | {"text": {"field": "figure", "type": "nominal"}},
            },
        ]
        layers = layers[all(None in (row["low"], row["high"]) for row in rows) :]
        return {"data": {"values": rows}, "layer": layers, "width": WIDTH, "height": max(110, 42 * len(rows))}
