"""Heatmaps of a table's values and actions, where its states are a grid or one or two numbers."""

import base64
import functools
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from markupsafe import Markup

from qrover.core.arrays import Array, Floats, Indices
from qrover.core.labels import Label, Labels
from qrover.core.serialization import as_text
from qrover.mdp.description import Drawing
from qrover.problems.drawings import GridDrawing
from qrover.report.charts import Chart, Series, SeriesStyle
from qrover.report.figures import (
    BLANK,
    PALETTE,
    WALL,
    ColourScale,
    Figure,
    LegendEntry,
    Picture,
    axis_names,
    hex_colour,
    rgb,
    stretched,
    svg_text,
    swatch,
    text_colour_on,
)
from qrover.report.formatting import as_typed, clipped, decimals_for, joined, number, tag

MOST_SHAPES = 1_000  # more cells than this are drawn as pixels
MOST_COLUMNS_WITH_TEXT = 32
MOST_LABELS = 8  # on an axis
LARGEST_CELL, LARGEST_MAP = 88, (520, 400)
SMALLEST_LETTER, LARGEST_LETTER = 9, 18
CELL_SIDE = 100  # in the SVG's own units

MOST_STATES = 120_000  # more are sampled
MOST_BINS, SAMPLED_BINS = 400, 100  # on each axis
LONGEST_STRIP = 12  # states of one column; more are drawn as a line
LETTERS_ACROSS = 72
ARROWS = {"north": "↑", "east": "→", "south": "↓", "west": "←"}


class MapAxis(NamedTuple):
    name: str
    labels: Sequence[str]  # of each column, or of each row from the top


@dataclass(kw_only=True)
class Heatmap(Figure):
    """`cells` holds numbers or, with `categories`, positions among those. NaN is a cell with nothing in it.

    `words` holds text to write in each cell, where there is room.
    """

    css_class = "heatmap"

    cells: Array
    across: MapAxis
    down: MapAxis
    categories: Sequence[str] = ()
    words: Array | None = None
    blank: str = BLANK
    tooltip: Callable[[float], str] = lambda value: number(value, 6)  # formats the cell under the pointer

    def draw(self) -> Picture:
        rows, columns = self.cells.shape
        pixels, legend = self._coloured()
        pixels[np.isnan(self.cells)] = rgb((self.blank,))[0]
        shapes = self._shapes(pixels) if self.cells.size <= MOST_SHAPES else _image(pixels)
        ticks = [
            svg_text(self.across.labels[j], (j + 0.5) / columns, 1, dy=17, opacity=0.75)
            for j in _tick_positions(columns)
        ] + [
            svg_text(self.down.labels[i], 0, (i + 0.5) / rows, "end", dx=-7, dy=4, opacity=0.75)
            for i in _tick_positions(rows)
        ]
        left = 30 + 7 * max(map(len, self.down.labels)) if self.down.name else 16
        side = self._side
        names = axis_names(self.across.name, self.down.name, left)
        body = joined([stretched(CELL_SIDE * columns, CELL_SIDE * rows, shapes), ticks, names])
        if self.cells.size > MOST_SHAPES or columns > MOST_COLUMNS_WITH_TEXT:  # no letters to distort
            return Picture(body, legend, left, height=max(side * rows, 120), width=max(side * columns, 240))
        return Picture(body, legend, left, height=side * rows, width=side * columns)

    @property
    def _side(self) -> float:
        return min(LARGEST_CELL, LARGEST_MAP[0] / self.cells.shape[1], LARGEST_MAP[1] / self.cells.shape[0])

    def _coloured(self) -> tuple[Array, list[LegendEntry]]:
        if self.categories:
            return self._by_category()
        ramp = ColourScale.over(self.cells)
        marks = np.unique(np.linspace(ramp.low, ramp.high, len(ramp.stops)))
        style = f"z,.{decimals_for(np.diff(marks), 2)}f"
        names = [format(x, style) if 1e-8 < abs(x) < 1e12 and marks[1:].size else number(x) for x in marks]
        keys = [
            LegendEntry(name, swatch(hex_colour(pixel)))
            for name, pixel in zip(names, ramp(marks), strict=True)
        ]
        return ramp(self.cells), keys

    def _by_category(self) -> tuple[Array, list[LegendEntry]]:
        """Where the colours run out, the rarest categories share the last."""
        codes, count = np.nan_to_num(self.cells).astype(int), len(self.categories)
        own = np.arange(count)
        if count > len(PALETTE):
            commonest = (-np.bincount(codes[~np.isnan(self.cells)], minlength=count)).argsort(kind="stable")
            own = np.sort(commonest[: len(PALETTE) - 1])
        colours = np.full(count, len(PALETTE) - 1)
        colours[own] = np.arange(len(own))
        names = [self.categories[code] for code in own.tolist()] + [f"{count - len(own):,} others"] * (
            len(own) < count
        )
        return rgb(PALETTE)[colours[codes]], [
            LegendEntry(*key) for key in zip(names, map(swatch, PALETTE), strict=False)
        ]

    def _shapes(self, pixels: Array) -> Markup:
        side = self._side
        longest = 0 if self.words is None else max(map(len, self.words.flat))
        arrows = self.blank == WALL and longest == 1
        largest = LARGEST_LETTER * (2 if arrows else 1) * CELL_SIDE / side
        size = min(largest, 66.0, 135 / longest) if longest else 0.0
        lettered = (
            size * side / CELL_SIDE >= SMALLEST_LETTER and self.cells.shape[1] <= MOST_COLUMNS_WITH_TEXT
        )
        cells = [self._cell(at, pixels[at], size * lettered) for at in np.ndindex(self.cells.shape)]
        return tag("g", cells, text_anchor="middle", font_size=size)

    def _cell(self, cell: tuple[int, ...], pixel: Array, size: float) -> Markup:
        (i, j), value = cell, self.cells[cell]
        box = tag(
            "rect",
            x=CELL_SIDE * j + 1,
            y=CELL_SIDE * i + 1,
            width=98,
            height=98,
            rx=5,
            fill=hex_colour(pixel),
        )
        if np.isnan(value):
            return box
        word = None
        if size and self.words is not None:
            word = tag("text", self.words[cell], x=CELL_SIDE * j + 50, y=round(CELL_SIDE * i + 50 + size / 3))
        places = ((self.down.name, self.down.labels[i]), (self.across.name, self.across.labels[j]))
        where = ", ".join(f"{name} {label}" for name, label in places if name)
        what = self.categories[int(value)] if self.categories else self.tooltip(value)
        hint = tag("title", clipped(f"{where}: {what}"))
        return tag("g", hint, box, word, fill=text_colour_on(pixel))


def _tick_positions(count: int) -> range:
    step = next(step for step in (1, 2, 5, 10, 20, 50, 100, count) if count <= step * MOST_LABELS)
    return range(0, count, step)


def _image(pixels: Array) -> Markup:
    from PIL import Image

    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG", compress_level=3)
    return tag(
        "image",
        href="data:image/png;base64," + base64.b64encode(content.getvalue()).decode(),
        width=CELL_SIDE * pixels.shape[1],
        height=CELL_SIDE * pixels.shape[0],
        image_rendering="optimizeSpeed",
    )


@dataclass(frozen=True)
class StateLayout:
    """Where states lie on a map. `points` has a row for each of the `chosen`, a sample of the `total`."""

    names: list[str]
    chosen: Indices
    points: Floats
    total: int
    grid: tuple[int, int] | None  # a gridworld's rows and columns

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
        if drawing.numbered and points.shape[1] == 1:
            return None
        names = list(drawing.state_columns or states.columns)
        if len(names) != points.shape[1]:
            names = ["state"] if points.shape[1] == 1 else ["first part of the state", "second part"]
        grid = (len(drawing.cells), len(drawing.cells[0])) if isinstance(drawing, GridDrawing) else None
        return cls(names, chosen, points, total=len(states), grid=grid)

    def by_step(self, steps: int) -> Self | None:
        """States of one column against the steps of a horizon: state s at step t is at t × states + s."""
        total = self.total * steps
        if len(self.names) > 1 or steps < 2 or total > MOST_STATES:
            return None
        points = np.column_stack([np.tile(self.points[:, 0], steps), np.arange(steps).repeat(self.total)])
        return type(self)([*self.names, "step"], np.arange(total), points, total=total, grid=None)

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
        amounts = _coordinates(labels) if len(labels) > len(PALETTE) // 2 else None
        if amounts is not None and amounts.shape[1] == 1:
            drawn = amounts[:, 0]
            draw: Callable[[str, Floats], Figure] = self._numeric_actions
        else:
            names = [clipped(as_text(label), 40) for label in labels]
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
            return self._chart(title, "action", amounts, "dots", tooltip=as_typed)
        cells, down, across = self._binned(amounts)
        return self._map(title, cells, down, across, words=_cell_words(cells, as_typed), tooltip=as_typed)

    def _named_actions(self, title: str, codes: Floats, names: list[str]) -> Figure:
        if self._is_line:
            return self._chart(title, "", codes, "dots", categories=names)
        cells, down, across = self._binned(codes)
        marks = [ARROWS.get(name, "×") for name in names] if self.grid else _abbreviations(names, cells)
        if (words := _cell_words(cells, lambda code: marks[int(code)])) is not None and not self.grid:
            names = [x if x == mark else f"{x} ({mark})" for x, mark in zip(names, marks, strict=True)]
        return self._map(title, cells, down, across, categories=names, words=words)

    def _chart(self, title: str, name: str, values: Floats, style: SeriesStyle, **options: Any) -> Chart:
        order = self.points[:, 0].argsort(kind="stable")
        series = Series(name or "action", self.points[order, 0], values[order], style=style)
        return Chart(title, self._sampling_note, series=[series], x=self.names[0], y=name, **options)

    def _map(self, title: str, cells: Array, down: MapAxis, across: MapAxis, **options: Any) -> Heatmap:
        merged = cells.size < np.prod([len(self._levels(j)) for j in range(len(self.names))])
        note = self._sampling_note + " Neighbouring states share a cell." * bool(merged)
        blank = WALL if self.grid else BLANK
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
    if cells.size > MOST_SHAPES:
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
