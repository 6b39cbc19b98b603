"""What charts and maps share: colours, SVG shapes, and figures as pictures of their own."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from markupsafe import Markup

from qrover.core.arrays import Array, Floats
from qrover.core.errors import InputError, did_you_mean, require
from qrover.report.blocks import Block
from qrover.report.formatting import clipped, joined, tag
from qrover.storage.commit import save_file

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY = PALETTE = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#f0e442",
    "#8a929b",
)
INK, PAPER, BLANK, WALL = "#1b2430", "#ffffff", "#dfe3e8", "#4a525c"

# Lightness alone gives the order, or the distance from zero.
SEQUENTIAL = ("#f7fbd9", "#b9e3c0", "#5fbcc6", "#2a7db8", "#1b3380")
DIVERGING = ("#b3530a", "#f2b366", "#f7f7f5", "#86bde0", "#0b5ea0")

WIDTH, HEIGHT = 560, 230  # of a figure's picture, in a file of its own
BOTTOM = 42  # room for the labels below it
FONTS = "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif"
MARGIN, LINE_HEIGHT = 16, 20


def rgb(colours: tuple[str, ...]) -> Array:
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours], np.uint8)


def hex_colour(pixel: Array) -> str:
    return "#" + pixel.tobytes().hex()


def text_colour_on(pixel: Array) -> str:
    """Dark or light, by the background's luminance."""
    return INK if pixel @ (0.299, 0.587, 0.114) > 135 else PAPER


@dataclass(frozen=True)
class ColourScale:
    """Colours for numbers, at evenly spaced stops from `low` to `high`."""

    low: float
    high: float
    stops: tuple[str, ...] = SEQUENTIAL

    @classmethod
    def over(cls, values: Floats) -> Self:
        """A scale for these values. It is diverging where both signs matter."""
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        extent = max(-low, high)
        return cls(-extent, extent, DIVERGING) if min(-low, high) > extent / 10 else cls(low, high)

    def __call__(self, values: Floats) -> Array:
        """A pixel for each value."""
        shares = (np.nan_to_num(values) - self.low) / (self.high - self.low or 1)
        stops = np.linspace(0, 1, len(self.stops))
        return np.stack([np.interp(shares, stops, c) for c in rgb(self.stops).T], -1).round().astype(np.uint8)


class LegendEntry(NamedTuple):
    """An entry of a legend. `sample` is drawn in a box of 20 by 12."""

    name: str
    sample: Markup


class Picture(NamedTuple):
    """A figure's SVG. It is placed by percentages, so that it stretches and its text does not."""

    body: Markup
    legend: list[LegendEntry]
    left: int = 56  # room for the labels outside it
    height: float = HEIGHT
    width: float | None = None  # the largest, if it must keep its shape


@dataclass
class Figure(Block):
    """A block that is also a picture of its own."""

    @abstractmethod
    def draw(self) -> Picture: ...

    def content(self) -> list[object]:
        picture = self.draw()
        keys = [
            tag("span", tag("svg", key.sample, width=20, height=12), clipped(key.name, 60))
            for key in picture.legend
        ]
        shape = f"min-height:{picture.height}px"
        if picture.width:
            ratio = picture.width / picture.height
            shape = f"align-self:center;max-width:{picture.width:.0f}px;aspect-ratio:{ratio:.4f}"
        svg = tag("svg", picture.body, role="img", aria_label=self.title, style=shape)
        room = f"padding:8px 16px {BOTTOM}px {picture.left}px"
        return [tag("div", keys, class_="legend"), tag("div", svg, class_="drawing", style=room)]


def svg_text(content: str, x: float, y: float, anchor: str = "middle", **attributes: object) -> Markup:
    """A label at fractions of a picture's width and height."""
    return tag("text", content, x=f"{x:.2%}", y=f"{y:.2%}", text_anchor=anchor, **attributes)


def svg_line(x1: float, y1: float, x2: float, y2: float, **attributes: object) -> Markup:
    ends = {"x1": f"{x1:.2%}", "y1": f"{y1:.2%}", "x2": f"{x2:.2%}", "y2": f"{y2:.2%}"}
    return tag("line", **ends, **{"stroke": "currentColor", **attributes})


def stretched(width: float, height: float, *children: object) -> Markup:
    """Shapes in units of their own, stretched over the picture."""
    box = f"0 0 {width} {height}"
    return tag("svg", *children, viewBox=box, preserveAspectRatio="none", overflow="visible")


def axis_names(across: str, up: str, left: int) -> Markup:
    turned = svg_text(clipped(up, 36), 0, 0, dy=14 - left, transform="rotate(-90)")
    upright = tag("svg", turned, y="50%", overflow="visible")
    return joined([svg_text(clipped(across, 60), 0.5, 1, dy=37), upright])


def swatch(colour: str) -> Markup:
    return tag("rect", x=4, width=12, height=12, rx=2, fill=colour)


class Plot:
    """Figures, one above the other. It shows in Jupyter; `plot["loss"]` picks one by its title."""

    def __init__(self, figures: Sequence[Figure]) -> None:
        self._figures = list(figures)

    @property
    def titles(self) -> list[str]:
        return [figure.title for figure in self._figures]

    def __len__(self) -> int:
        return len(self._figures)

    def __getitem__(self, which: int | str) -> "Plot":
        """By position, or the first whose title has these words in it."""
        if not isinstance(which, str):
            return Plot([self._figures[which]])
        for figure in self._figures:
            if which.casefold() in figure.title.casefold():
                return Plot([figure])
        raise InputError(f"There is no figure {which!r}. {did_you_mean(which, self.titles)}")

    def svg(self) -> str:
        parts: list[object] = []
        width = height = 0.0
        for figure in self._figures:
            part, right, height = _placed(figure, height)
            parts, width = [*parts, part], max(width, right)
        size = {"width": round(width), "height": round(height), "viewBox": f"0 0 {width:.0f} {height:.0f}"}
        style = {"font_family": FONTS, "font_size": 12, "color": INK, "fill": INK}
        paper = tag("rect", width="100%", height="100%", fill=PAPER)
        return str(tag("svg", paper, parts, xmlns="http://www.w3.org/2000/svg", **size, **style))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write an .svg file or, with the `png` extra, a .png file."""
        suffix = Path(path).suffix.lower()
        if suffix == ".png":
            content = require("resvg_py", "png", "A .png file").svg_to_bytes(self.svg(), zoom=2)
            return save_file(path, bytes(content), overwrite)
        if suffix != ".svg":
            raise InputError(f"A figure is saved as .svg or .png, so {path} will not do. Change its ending.")
        return save_file(path, self.svg().encode(), overwrite)

    def _repr_svg_(self) -> str:
        return self.svg()

    def __repr__(self) -> str:
        return f"<Plot: {'; '.join(self.titles)}>"


def _placed(figure: Figure, top: float) -> tuple[list[object], float, float]:
    """The title, legend and picture, and where their right and bottom edges are."""
    picture = figure.draw()
    title = tag("text", clipped(figure.title, 70), x=MARGIN, y=top + 26, font_size=15, font_weight=600)
    legend, top = _legend(picture.legend, top + 40)
    box = {"x": picture.left + 6, "y": top + 8, "width": picture.width or WIDTH, "height": picture.height}
    svg = tag("svg", picture.body, **box, overflow="visible")
    right = picture.left + max(picture.width or WIDTH, WIDTH if legend else 0) + 2 * MARGIN
    return [title, legend, svg], right, top + picture.height + BOTTOM + MARGIN


def _legend(keys: list[LegendEntry], top: float) -> tuple[list[Markup], float]:
    parts, x = [], MARGIN
    for key in keys:
        name = clipped(key.name, 60)
        room = 40 + round(6.3 * len(name))
        if x > MARGIN and x + room > WIDTH + 2 * MARGIN:
            x, top = MARGIN, top + LINE_HEIGHT
        parts.append(tag("svg", key.sample, x=x, y=top, width=20, height=12))
        parts.append(tag("text", name, x=x + 25, y=top + 10))
        x += room
    return parts, top + LINE_HEIGHT * bool(keys)
