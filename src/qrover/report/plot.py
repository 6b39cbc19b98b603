"""Figures as pictures of their own."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from qrover.core.errors import InputError, did_you_mean, require
from qrover.report.blocks import BOTTOM, WIDTH, Figure, Key
from qrover.report.colours import INK, PAPER
from qrover.report.markup import clipped, tag
from qrover.report.saving import save_file

FONTS = "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif"
EDGE, LINE = 16, 20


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
        parts: list[Any] = []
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


def _placed(figure: Figure, top: float) -> tuple[list[Any], float, float]:
    """The title, legend and drawing, and where their right and bottom edges are."""
    drawing = figure.draw()
    title = tag("text", clipped(figure.title, 70), x=EDGE, y=top + 26, font_size=15, font_weight=600)
    legend, top = _legend(drawing.legend, top + 40)
    box = {"x": drawing.left + 6, "y": top + 8, "width": drawing.width or WIDTH, "height": drawing.height}
    picture = tag("svg", drawing.body, **box, overflow="visible")
    right = drawing.left + max(drawing.width or WIDTH, WIDTH if legend else 0) + 2 * EDGE
    return [title, legend, picture], right, top + drawing.height + BOTTOM + EDGE


def _legend(keys: list[Key], top: float) -> tuple[list[Markup], float]:
    parts, x = [], EDGE
    for key in keys:
        name = clipped(key.name, 60)
        room = 40 + round(6.3 * len(name))
        if x > EDGE and x + room > WIDTH + 2 * EDGE:
            x, top = EDGE, top + LINE
        parts.append(tag("svg", key.sample, x=x, y=top, width=20, height=12))
        parts.append(tag("text", name, x=x + 25, y=top + 10))
        x += room
    return parts, top + LINE * bool(keys)
