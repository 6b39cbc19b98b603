"""Maps of coloured cells."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from qrover.core.arrays import Array
from qrover.report.blocks import Drawing, Figure, Key, axis_names, stretched, swatch, text
from qrover.report.colours import BLANK, PALETTE, WALL, Ramp, ink_on, named, rgb
from qrover.report.markup import clipped, joined, tag
from qrover.report.numbers import decimals_for, number

MOST_SHAPES = 1_000  # more cells than this are drawn as pixels
MOST_LETTERED = 32  # columns
MOST_LABELS = 8  # on an axis
LARGEST_CELL, LARGEST_MAP = 88, (520, 400)
SMALLEST_LETTER, LARGEST_LETTER = 9, 18
UNIT = 100  # a cell's side


class Axis(NamedTuple):
    name: str
    labels: Sequence[str]  # of each column, or of each row from the top


@dataclass(kw_only=True)
class Heatmap(Figure):
    """`cells` holds numbers or, with `categories`, positions among those. NaN is a cell with nothing in it.

    `words` holds text to write in each cell, where there is room.
    """

    cells: Array
    across: Axis
    down: Axis
    categories: Sequence[str] = ()
    words: Array | None = None
    blank: str = BLANK
    spell: Callable[[float], str] = lambda value: number(value, 6)  # a cell under the pointer

    def draw(self) -> Drawing:
        rows, columns = self.cells.shape
        pixels, legend = self._coloured()
        pixels[np.isnan(self.cells)] = rgb((self.blank,))[0]
        shapes = self._shapes(pixels) if self.cells.size <= MOST_SHAPES else _image(pixels)
        ticks = [
            text(self.across.labels[j], (j + 0.5) / columns, 1, dy=17, opacity=0.75) for j in _marked(columns)
        ] + [
            text(self.down.labels[i], 0, (i + 0.5) / rows, "end", dx=-7, dy=4, opacity=0.75)
            for i in _marked(rows)
        ]
        left = 30 + 7 * max(map(len, self.down.labels)) if self.down.name else 16
        side = self._side
        names = axis_names(self.across.name, self.down.name, left)
        body = joined([stretched(UNIT * columns, UNIT * rows, shapes), ticks, names])
        if self.cells.size > MOST_SHAPES or columns > MOST_LETTERED:  # no letters to distort
            return Drawing(body, legend, left, height=max(side * rows, 120), width=max(side * columns, 240))
        return Drawing(body, legend, left, height=side * rows, width=side * columns)

    @property
    def _side(self) -> float:
        return min(LARGEST_CELL, LARGEST_MAP[0] / self.cells.shape[1], LARGEST_MAP[1] / self.cells.shape[0])

    def _coloured(self) -> tuple[Array, list[Key]]:
        if self.categories:
            return self._by_category()
        ramp = Ramp.over(self.cells)
        marks = np.unique(np.linspace(ramp.low, ramp.high, len(ramp.stops)))
        style = f"z,.{decimals_for(np.diff(marks), 2)}f"
        names = [format(x, style) if 1e-8 < abs(x) < 1e12 and marks[1:].size else number(x) for x in marks]
        keys = [Key(name, swatch(named(pixel))) for name, pixel in zip(names, ramp(marks), strict=True)]
        return ramp(self.cells), keys

    def _by_category(self) -> tuple[Array, list[Key]]:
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
            Key(*key) for key in zip(names, map(swatch, PALETTE), strict=False)
        ]

    def _shapes(self, pixels: Array) -> Markup:
        side = self._side
        longest = 0 if self.words is None else max(map(len, self.words.flat))
        arrows = self.blank == WALL and longest == 1
        largest = LARGEST_LETTER * (2 if arrows else 1) * UNIT / side
        size = min(largest, 66.0, 135 / longest) if longest else 0.0
        lettered = size * side / UNIT >= SMALLEST_LETTER and self.cells.shape[1] <= MOST_LETTERED
        cells = [self._cell(at, pixels[at], size * lettered) for at in np.ndindex(self.cells.shape)]
        return tag("g", cells, text_anchor="middle", font_size=size)

    def _cell(self, cell: tuple[int, ...], pixel: Array, size: float) -> Markup:
        (i, j), value = cell, self.cells[cell]
        box = tag("rect", x=UNIT * j + 1, y=UNIT * i + 1, width=98, height=98, rx=5, fill=named(pixel))
        if np.isnan(value):
            return box
        word = None
        if size and self.words is not None:
            word = tag("text", self.words[cell], x=UNIT * j + 50, y=round(UNIT * i + 50 + size / 3))
        places = ((self.down.name, self.down.labels[i]), (self.across.name, self.across.labels[j]))
        where = ", ".join(f"{name} {label}" for name, label in places if name)
        what = self.categories[int(value)] if self.categories else self.spell(value)
        hint = tag("title", clipped(f"{where}: {what}"))
        return tag("g", hint, box, word, fill=ink_on(pixel))


def _marked(count: int) -> range:
    step = next(step for step in (1, 2, 5, 10, 20, 50, 100, count) if count <= step * MOST_LABELS)
    return range(0, count, step)


def _image(pixels: Array) -> Markup:
    from PIL import Image

    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG", compress_level=3)
    return tag(
        "image",
        href="data:image/png;base64," + base64.b64encode(content.getvalue()).decode(),
        width=UNIT * pixels.shape[1],
        height=UNIT * pixels.shape[0],
        image_rendering="optimizeSpeed",
    )
