"""Heatmaps of a table's values and actions, where its states are a grid or one or two numbers."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Floats, Indices
from qrover.core.labels import Label, Labels
from qrover.core.serialization import JsonObject, as_text, made_distinct
from qrover.mdp.description import Drawing
from qrover.problems.drawings import GridDrawing
from qrover.report.charts import AS_TYPED, Chart, Series, SeriesStyle
from qrover.report.figures import (
    BLANK,
    DIVERGING,
    INK,
    PALETTE,
    PAPER,
    SEQUENTIAL,
    WALL,
    Figure,
    literal,
    rgb,
)
from qrover.report.formatting import as_typed, clipped, decimals_for

MOST_WORDS, MOST_SHAPES = 1_000, 2_500  # cells with text in them, and those that a page draws as SVG
MOST_LABELS = 8  # on an axis
LARGEST_CELL, LARGEST_MAP = 88, (520, 400)
SMALLEST_LETTER, LARGEST_LETTER = 9, 18

NO_DRAWING = Drawing()
MOST_STATES = 120_000  # more are sampled
MOST_BINS, SAMPLED_BINS = 150, 100  # on each axis
LONGEST_STRIP = 12  # states of one column; more are drawn as a line
LETTERS_ACROSS = 72
ARROWS = {"north": "↑", "east": "→", "south": "↓", "west": "←"}


class MapAxis(NamedTuple):
    name: str
    labels: Sequence[str]  # of each column, or of each row from the top

    def encoding(self, field: str, from_the_end: bool = False) -> JsonObject:
        count = len(self.labels)
        step = next(step for step in (1, 2, 5, 10, 20, count) if count <= step * MOST_LABELS)
        axis = {
            "title": clipped(self.name, 60),
            "values": list(range(count))[:: -step if from_the_end else step],
            "labelExpr": f"{literal(list(self.labels))}[datum.value]",
            "labelAngle": 0,
            "domain": False,
        }
        scale = {"domain": list(range(count))}
        return {"field": field, "type": "ordinal", "scale": scale, "axis": axis if self.name else None}

    def hint(self, field: str) -> list[str]:
        return [
            f"{literal(clipped(self.name, 40) + ' ')} + {literal(list(self.labels))}[datum.{field}]"
        ] * bool(self.name)


@dataclass(kw_only=True)
class Heatmap(Figure):
    """`cells` holds numbers or, with `categories`, positions among those. NaN is a cell with nothing in it.

    `words` holds text to write in each cell, where there is room.
    """

    cells: Array
    across: MapAxis
    down: MapAxis
    categories: Sequence[str] = ()
    words: Array | None = None
    blank: str = BLANK
    style: str = ".6~g"  # of the cell under the pointer

    def spec(self, on_page: bool = False) -> JsonObject:
        (height, width), shown = self._size, np.isfinite(self.cells)
        values = self.cells[shown]
        digits = 12 if self.style == AS_TYPED else 6
        columns: JsonObject = dict(zip(("row", "column"), (x.tolist() for x in shown.nonzero()), strict=True))
        columns["value"] = [int(x) if x.is_integer() else float(f"{x:.{digits}g}") for x in values.tolist()]
        colour, dark = self._by_category(values.astype(int)) if self.categories else _by_number(values)
        what = f"format(datum.value, {literal(self.style)})"
        what = f"{literal(list(self.categories))}[datum.value]" if self.categories else what
        hint = " + ', ' + ".join([*self.down.hint("row"), *self.across.hint("column")]) + f" + ': ' + {what}"
        position = {"x": self.across.encoding("column"), "y": self.down.encoding("row", self.blank != WALL)}
        position["tooltip"] = {"field": "hint", "type": "nominal"}
        mark: JsonObject = {"type": "rect", "stroke": self.blank, "strokeWidth": 1}
        if self.cells.size > MOST_WORDS:  # small cells overlap a little, so that no seams show
            mark = {"type": "rect", "width": {"band": 1.15}, "height": {"band": 1.15}, "clip": True}
        layers = [{"mark": mark, "encoding": position | {"fill": colour}}]
        if size := self._letter_size(on_page):
            assert self.words is not None
            columns |= {"word": self.words[shown].tolist(), "ink": np.where(dark, PAPER, INK).tolist()}
            text = {"text": {"field": "word", "type": "nominal"}}
            ink = {"color": {"field": "ink", "type": "nominal", "scale": None}}
            layers.append({"mark": {"type": "text", "fontSize": size}, "encoding": position | text | ink})
        transform = [{"flatten": list(columns)}, {"calculate": hint, "as": "hint"}]
        if self.categories:
            transform.append({"calculate": f"{literal(self._legend()[0])}[datum.value]", "as": "action"})
        sizes: JsonObject = {"width": width, "height": height, "view": {"fill": self.blank}}
        return {"data": {"values": [columns]}, "transform": transform, "layer": layers, **sizes}

    def options(self) -> JsonObject:
        options = {
            "widest": self._size[1] + 70,
            "renderer": "svg" if self.cells.size <= MOST_SHAPES else "canvas",
        }
        return options | ({"longest": max(map(len, self._legend()[1]))} if self.categories else {})

    @property
    def _size(self) -> tuple[int, int]:
        """The height and the width. Cells are square, unless the map would be a sliver."""
        rows, columns = self.cells.shape
        side = min(LARGEST_CELL, LARGEST_MAP[0] / columns, LARGEST_MAP[1] / rows)
        return round(max(side * rows, 120 * (rows > 1))), round(max(side * columns, 240))

    def _letter_size(self, on_page: bool) -> float | JsonObject | None:
        if self.words is None or not (longest := max(map(len, self.words.flat))):
            return None
        (rows, columns), (height, width) = self.cells.shape, self._size
        most = min(LARGEST_LETTER * (2 if self.blank == WALL and longest == 1 else 1), 0.66 * height / rows)
        for_width = 1.35 / max(longest, 2) / columns
        if min(most, for_width * width) < SMALLEST_LETTER:
            return None
        return {"expr": f"min({most}, {for_width} * width)"} if on_page else min(most, for_width * width)

    def _legend(self) -> tuple[list[str], list[str]]:
        """Each category's entry, and all entries. Where the colours run out, the rarest share the last."""
        names, codes = made_distinct(list(self.categories)), self.cells[~np.isnan(self.cells)].astype(int)
        if len(names) <= len(PALETTE):
            return names, names
        own = np.sort((-np.bincount(codes, minlength=len(names))).argsort(kind="stable")[: len(PALETTE) - 1])
        others = f"{len(names) - len(own):,} others"
        return [x if k in own else others for k, x in enumerate(names)], [*(names[k] for k in own), others]

    def _by_category(self, codes: Indices) -> tuple[JsonObject, Array]:
        entry, entries = self._legend()
        scale = {"domain": entries, "range": list(PALETTE[: len(entries)])}
        dark = _is_dark(np.array([rgb(PALETTE[entries.index(name)]) for name in entry]))
        legend = {
            "columns": max(self._size[1] // (7 * max(map(len, entries)) + 30), 1),
            "symbolStrokeWidth": 0,
        }
        return {"field": "action", "type": "nominal", "scale": scale, "legend": legend}, dark[codes]


def _by_number(values: Floats) -> tuple[JsonObject, Array]:
    """The colours, which diverge where both signs matter, and whether each cell is dark."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    extent, stops = max(-low, high), SEQUENTIAL
    if min(-low, high) > extent / 10:
        low, high, stops = -extent, extent, DIVERGING
    high = high if high - low > 1e-6 * extent else low + (extent or 1.0)
    places = np.linspace(low, high, len(stops))
    pixels = np.column_stack([np.interp(values, places, x) for x in zip(*map(rgb, stops), strict=True)])
    scale = {"domain": places.tolist(), "range": list(stops), "interpolate": "rgb"}
    legend = {"gradientLength": 200, "gradientThickness": 10, "tickCount": 4, "format": ".6~g"}
    return {"field": "value", "type": "quantitative", "scale": scale, "legend": legend}, _is_dark(pixels)


def _is_dark(pixels: Array) -> Array:
    return pixels @ (0.299, 0.587, 0.114) <= 135


@dataclass(frozen=True)
class StateLayout:
    """Where states lie on a map. `points` has a row for each of the `chosen`, a sample of the `total`."""

    names: list[str]
    chosen: Indices
    points: Floats
    total: int
    grid: tuple[int, ...] = ()  # a gridworld's rows and columns
    drawing: Drawing = NO_DRAWING

    @classmethod
    def of(cls, states: Labels, drawing: Drawing) -> Self | None:
        """None where the states are not one or two numbers."""
        if len(states) < 2 or _coordinates(states[:20]) is None:
            return None
        chosen = np.arange(len(states))
        if len(states) > MOST_STATES:  # at random, since evenly spaced states could all fall in one column
            chosen = np.flatnonzero(np.random.default_rng(0).random(len(states)) < MOST_STATES / len(states))
        if (points := _coordinates(states.take(chosen))) is None:
            return None
        if drawing.grid:
            points = np.column_stack(np.divmod(points[:, 0], drawing.grid[1]))
            return cls(["row", "column"], chosen, points, len(states), drawing.grid, drawing)
        if drawing.numbered and points.shape[1] == 1:
            return None
        names = list(drawing.state_columns or states.columns)
        if len(names) != points.shape[1]:
            names = ["state"] if points.shape[1] == 1 else ["state[0]", "state[1]"]
        grid = (len(drawing.cells), len(drawing.cells[0])) if isinstance(drawing, GridDrawing) else ()
        return cls(names, chosen, points, len(states), grid, drawing)

    def by_step(self, steps: int) -> Self | None:
        """States of one column against the steps of a horizon: state s at step t is at t × states + s."""
        total = self.total * steps
        if len(self.names) > 1 or steps < 2 or total > MOST_STATES:
            return None
        points = np.column_stack([np.tile(self.points[:, 0], steps), np.arange(steps).repeat(self.total)])
        return type(self)([*self.names, "step"], np.arange(total), points, total=total)

    def figure(self, title: str, name: str, values: Floats) -> Figure:
        """A number for each state."""
        values = values[self.chosen]
        if self._is_line:
            return self._chart(title, name, values, "dotted line")
        cells, down, across = self._binned(values, mean=True)
        whole = np.array_equal(cells, cells.round(), equal_nan=True)
        style = f"z,.{0 if whole else min(3, decimals_for(cells, 3 + (max(cells.shape) <= 10)))}f"
        return self._map(title, cells, down, across, words=_cell_words(cells, lambda x: format(x, style)))

    def actions(self, actions: Labels, taken: Mapping[str, Indices]) -> list[Figure]:
        """A figure for each title, all in the same colours. `taken` holds positions of actions, or -1."""
        chosen = {title: each[self.chosen] for title, each in taken.items()}
        used = np.unique(np.concatenate([each[each >= 0] for each in chosen.values()]))
        labels = actions.take(used)
        amounts = _coordinates(labels) if len(labels) > len(PALETTE) // 2 and not self.grid else None
        if amounts is not None and amounts.shape[1] == 1:
            drawn = amounts[:, 0]
            draw: Callable[[str, Floats], Figure] = self._numeric_actions
        else:
            names = [clipped(as_text(label), 40) for label in labels]
            if moves := self.drawing.directions:
                names = [f"{name} ({moves[action]})" for name, action in zip(names, used, strict=True)]
            drawn, draw = (
                np.arange(len(used), dtype=float),
                functools.partial(self._named_actions, names=names),
            )
        drawn = np.append(drawn, np.nan)
        return [
            draw(title, drawn[np.where(x < 0, -1, used.searchsorted(x))])
            for title, x in chosen.items()
            if (x >= 0).any()
        ]

    @property
    def _is_line(self) -> bool:
        return len(self.names) == 1 and self.total > LONGEST_STRIP

    def _numeric_actions(self, title: str, amounts: Floats) -> Figure:
        if self._is_line:
            return self._chart(title, self.drawing.action_name or "action", amounts, "dots", style=AS_TYPED)
        cells, down, across = self._binned(amounts)
        return self._map(title, cells, down, across, words=_cell_words(cells, as_typed), style=AS_TYPED)

    def _named_actions(self, title: str, codes: Floats, names: list[str]) -> Figure:
        if self._is_line:
            return self._chart(title, "", codes, "dots", categories=names)
        cells, down, across = self._binned(codes)
        marks = (
            [ARROWS.get(name.rpartition("(")[2].strip(")"), "×") for name in names]
            if self.grid
            else _abbreviations(names, cells)
        )
        if (words := _cell_words(cells, lambda code: marks[int(code)])) is not None and not self.grid:
            names = [x if x == mark else f"{x} ({mark})" for x, mark in zip(names, marks, strict=True)]
        return self._map(title, cells, down, across, categories=names, words=words)

    def _chart(self, title: str, name: str, values: Floats, marks: SeriesStyle, **options: Any) -> Chart:
        order = self.points[:, 0].argsort(kind="stable")
        series = Series(name or "action", self.points[order, 0], values[order], style=marks)
        return Chart(title, self._sampling_note, series=[series], x=self.names[0], y=name, **options)

    def _map(self, title: str, cells: Array, down: MapAxis, across: MapAxis, **options: Any) -> Heatmap:
        merged = cells.size < np.prod([len(self._levels(j)) for j in range(len(self.names))])
        note = self._sampling_note + " Neighbouring states share a cell." * bool(merged)
        blank = WALL if self.grid else BLANK
        if self.drawing.signs and (words := options.get("words")) is not None:  # where episodes end
            signs = np.array(self.drawing.signs).reshape(cells.shape)
            options["words"] = np.where(signs != "", signs, words)
        return Heatmap(title, note, cells=cells, down=down, across=across, blank=blank, **options)

    @property
    def _sampling_note(self) -> str:
        sampled = len(self.chosen) < self.total
        return f"Drawn from a random {len(self.chosen):,} of the {self.total:,} states." if sampled else ""

    def _binned(self, values: Floats, mean: bool = False) -> tuple[Array, MapAxis, MapAxis]:
        """Where states share a cell, it holds their mean, or else the last one's value."""
        row, down = self._axis(0) if len(self.names) == 2 else (np.zeros(len(values), int), MapAxis("", [""]))
        column, across = self._axis(len(self.names) - 1)
        cells = np.full((len(down.labels), len(across.labels)), np.nan)
        cells[row, column] = values
        if mean:
            known = np.isfinite(values)
            flat = (row * cells.shape[1] + column)[known]
            with np.errstate(invalid="ignore"):
                cells.flat[:] = np.bincount(flat, values[known], cells.size) / np.bincount(
                    flat, minlength=cells.size
                )
        if self.grid:
            return cells, down, across
        return cells[::-1], down._replace(labels=down.labels[::-1]), across  # numbers rise up the page

    def _axis(self, j: int) -> tuple[Indices, MapAxis]:
        """The bin of each state, and the least value in each bin."""
        levels = self._levels(j)
        most = MOST_BINS if len(self.chosen) == self.total else SAMPLED_BINS
        levels = levels[:: -(-len(levels) // most)]
        bins = levels.searchsorted(self.points[:, j], "right") - 1
        return bins, MapAxis(self.names[j], [as_typed(x) for x in levels.tolist()])

    def _levels(self, j: int) -> Array:
        return np.arange(self.grid[j]) if self.grid else np.unique(self.points[:, j])


def _cell_words(cells: Array, style: Callable[[float], str]) -> Array | None:
    if cells.size > MOST_WORDS:
        return None
    return np.array([style(x) if x == x else "" for x in cells.flat]).reshape(cells.shape)


def _coordinates(labels: list[Label]) -> Floats | None:
    """A row for each label, if they are all one number or all two."""
    try:
        points = np.array(labels)
    except (ValueError, OverflowError):
        return None
    if (
        points.dtype.kind not in "iuf"
        or points.shape[1:] not in ((), (1,), (2,))
        or not np.isfinite(points).all()
    ):
        return None
    return points.reshape(len(points), -1).astype(float)


def _abbreviations(names: list[str], cells: Array) -> list[str]:
    """Names that fit a cell and still differ: whole, or initials, or else numbers."""
    if max(map(len, names), default=0) * max(1.3 * cells.shape[0], cells.shape[1]) <= LETTERS_ACROSS:
        return names
    initials = ["".join(word[0] for word in re.findall(r"[^\W_]+", name))[:2] for name in names]
    return initials if len(set(initials)) == len(names) else [str(k + 1) for k in range(len(names))]
