"""Maps of a table's values and actions, where its states are a grid or have one or two numeric columns."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Floats, Indices
from qrover.core.labels import Labels
from qrover.core.serialization import as_text
from qrover.mdp.description import Drawing
from qrover.problems.drawings import GridDrawing
from qrover.report.blocks import Figure
from qrover.report.charts import Chart, Series
from qrover.report.colours import BLANK, PALETTE, WALL
from qrover.report.maps import MOST_SHAPES, Axis, Heatmap
from qrover.report.markup import clipped
from qrover.report.numbers import as_typed, decimals_for

MOST_STATES = 120_000  # more are sampled
MOST_BINS, SAMPLED_BINS = 400, 100  # on each axis
LONGEST_STRIP, LETTERS_ACROSS = 12, 72
ARROWS = {"north": "↑", "east": "→", "south": "↓", "west": "←"}


@dataclass(frozen=True)
class Layout:
    """Where some states lie: `points` has a row for each of `chosen`."""

    names: list[str]
    chosen: Indices
    points: Floats
    total: int
    grid: tuple[int, int] | None  # a gridworld's rows and columns

    @classmethod
    def of(cls, states: Labels, drawing: Drawing) -> Self | None:
        """None where the states are not one or two numbers."""
        if len(states) < 2 or _points(states[:20]) is None:
            return None
        chosen = np.arange(len(states))
        if len(states) > MOST_STATES:  # evenly spaced ones could all fall in one column
            chosen = np.flatnonzero(np.random.default_rng(0).random(len(states)) < MOST_STATES / len(states))
        if (points := _points(states.take(chosen))) is None:
            return None
        if drawing.numbered and points.shape[1] == 1:
            return None
        names = list(drawing.state_columns or states.columns)
        if len(names) != points.shape[1]:
            names = ["state"] if points.shape[1] == 1 else ["first part of the state", "second part"]
        grid = (len(drawing.cells), len(drawing.cells[0])) if isinstance(drawing, GridDrawing) else None
        return cls(names, chosen, points, len(states), grid)

    def by_step(self, steps: int) -> Self | None:
        """States of one column against the steps of a horizon: state s at step t is at t × states + s."""
        total = self.total * steps
        if len(self.names) > 1 or steps < 2 or total > MOST_STATES:
            return None
        points = np.column_stack([np.tile(self.points[:, 0], steps), np.arange(steps).repeat(self.total)])
        return type(self)([*self.names, "step"], np.arange(total), points, total, None)

    def figure(self, title: str, name: str, values: Floats) -> Figure:
        """A number for each state."""
        values = values[self.chosen]
        if self._is_line:
            return self._chart(title, name, values, "dotted line")
        cells, down, across = self._binned(values, mean=True)
        whole = np.array_equal(cells, cells.round(), equal_nan=True)
        style = f"z,.{0 if whole else min(3, decimals_for(cells, 3 + (max(cells.shape) <= 10)))}f"
        return self._map(title, cells, down, across, words=_written(cells, lambda x: format(x, style)))

    def actions(self, actions: Labels, taken: Mapping[str, Indices]) -> list[Figure]:
        """A figure for each title, all in the same colours. `taken` holds positions of actions, or -1."""
        chosen = {title: each[self.chosen] for title, each in taken.items()}
        used = np.unique(np.concatenate([each[each >= 0] for each in chosen.values()]))
        labels = actions.take(used)
        amounts = _points(labels) if len(labels) > len(PALETTE) // 2 else None
        if amounts is not None and amounts.shape[1] == 1:
            drawn = amounts[:, 0]
            draw: Callable[[str, Floats], Figure] = self._amounts
        else:
            names = [clipped(as_text(label), 40) for label in labels]
            drawn, draw = np.arange(len(used), dtype=float), functools.partial(self._kinds, names=names)
        drawn = np.append(drawn, np.nan)
        return [
            draw(title, drawn[np.where(x < 0, -1, used.searchsorted(x))])
            for title, x in chosen.items()
            if (x >= 0).any()
        ]

    @property
    def _is_line(self) -> bool:
        return len(self.names) == 1 and self.total > LONGEST_STRIP

    def _amounts(self, title: str, amounts: Floats) -> Figure:
        if self._is_line:
            return self._chart(title, "action", amounts, "dots", spell=as_typed)
        cells, down, across = self._binned(amounts)
        return self._map(title, cells, down, across, words=_written(cells, as_typed), spell=as_typed)

    def _kinds(self, title: str, codes: Floats, names: list[str]) -> Figure:
        if self._is_line:
            return self._chart(title, "", codes, "dots", categories=names)
        cells, down, across = self._binned(codes)
        marks = [ARROWS.get(name, "×") for name in names] if self.grid else _short(names, cells)
        if (words := _written(cells, lambda code: marks[int(code)])) is not None and not self.grid:
            names = [x if x == mark else f"{x} ({mark})" for x, mark in zip(names, marks, strict=True)]
        return self._map(title, cells, down, across, categories=names, words=words)

    def _chart(self, title: str, name: str, values: Floats, style: Any, **options: Any) -> Chart:
        order = self.points[:, 0].argsort(kind="stable")
        series = Series(name or "action", self.points[order, 0], values[order], style=style)
        return Chart(title, self._sampling, series=[series], x=self.names[0], y=name, **options)

    def _map(self, title: str, cells: Array, down: Axis, across: Axis, **options: Any) -> Heatmap:
        merged = cells.size < np.prod([len(self._levels(j)) for j in range(len(self.names))])
        note = self._sampling + " Neighbouring states share a cell." * bool(merged)
        blank = WALL if self.grid else BLANK
        return Heatmap(title, note, cells=cells, down=down, across=across, blank=blank, **options)

    @property
    def _sampling(self) -> str:
        sampled = len(self.chosen) < self.total
        return f"Drawn from a random {len(self.chosen):,} of the {self.total:,} states." if sampled else ""

    def _binned(self, values: Floats, mean: bool = False) -> tuple[Array, Axis, Axis]:
        """Where states share a cell, it holds their mean, or else the last one's value."""
        row, down = self._axis(0) if len(self.names) == 2 else (np.zeros(len(values), int), Axis("", [""]))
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

    def _axis(self, j: int) -> tuple[Indices, Axis]:
        """The bin of each state, and the least value in each bin."""
        levels = self._levels(j)
        most = MOST_BINS if len(self.chosen) == self.total else SAMPLED_BINS
        levels = levels[:: -(-len(levels) // most)]
        bins = levels.searchsorted(self.points[:, j], "right") - 1
        return bins, Axis(self.names[j], [as_typed(x) for x in levels.tolist()])

    def _levels(self, j: int) -> Array:
        return np.arange(self.grid[j]) if self.grid else np.unique(self.points[:, j])


def _written(cells: Array, spell: Callable[[float], str]) -> Array | None:
    if cells.size > MOST_SHAPES:
        return None
    return np.array([spell(x) if x == x else "" for x in cells.flat]).reshape(cells.shape)


def _points(labels: list[Any]) -> Floats | None:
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


def _short(names: list[str], cells: Array) -> list[str]:
    """Names that fit a cell and still differ: whole, or initials, or else numbers."""
    if max(map(len, names), default=0) * max(1.3 * cells.shape[0], cells.shape[1]) <= LETTERS_ACROSS:
        return names
    initials = ["".join(word[0] for word in re.findall(r"[^\W_]+", name))[:2] for name in names]
    return initials if len(set(initials)) == len(names) else [str(k + 1) for k in range(len(names))]
