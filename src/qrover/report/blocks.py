"""The parts that a page is made of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from markupsafe import Markup

from qrover.report.markup import clipped, joined, tag

WIDTH, HEIGHT = 560, 230  # of a figure's drawing, in a file of its own
BOTTOM = 42  # room for the labels below it


@dataclass
class Block(ABC):
    """A card with a title and, below its content, a note on how to read it."""

    title: str
    note: str = ""
    wide: bool = False  # takes a whole row

    @abstractmethod
    def content(self) -> list[Any]: ...

    def scripts(self) -> list[str]:
        """The files in assets/ that bring it to life."""
        return []

    def html(self) -> Markup:
        return tag(
            "section",
            tag("h2", self.title),
            self.content(),
            tag("p", self.note, class_="note") if self.note else None,
            class_=f"card {type(self).__name__.lower()}{' wide' * self.wide}",
        )


@dataclass(kw_only=True)
class Remarks(Block):
    lines: list[str]

    def content(self) -> list[Any]:
        return [tag("ul", [tag("li", line) for line in self.lines])]


class Key(NamedTuple):
    """An entry of a legend. `sample` is drawn in a box of 20 by 12."""

    name: str
    sample: Markup


class Drawing(NamedTuple):
    """SVG that is placed by percentages, so that it stretches and its text does not."""

    body: Markup
    legend: list[Key]
    left: int = 56  # room for the labels outside it
    height: float = HEIGHT
    width: float | None = None  # the largest, if it must keep its shape


@dataclass
class Figure(Block):
    """A block that is also a picture of its own."""

    @abstractmethod
    def draw(self) -> Drawing: ...

    def content(self) -> list[Any]:
        drawing = self.draw()
        keys = [
            tag("span", tag("svg", key.sample, width=20, height=12), clipped(key.name, 60))
            for key in drawing.legend
        ]
        shape = f"min-height:{drawing.height}px"
        if drawing.width:
            ratio = drawing.width / drawing.height
            shape = f"align-self:center;max-width:{drawing.width:.0f}px;aspect-ratio:{ratio:.4f}"
        picture = tag("svg", drawing.body, role="img", aria_label=self.title, style=shape)
        room = f"padding:8px 16px {BOTTOM}px {drawing.left}px"
        return [tag("div", keys, class_="legend"), tag("div", picture, class_="drawing", style=room)]


def text(content: str, x: float, y: float, anchor: str = "middle", **attributes: Any) -> Markup:
    """A label at shares of a drawing's width and height."""
    return tag("text", content, x=f"{x:.2%}", y=f"{y:.2%}", text_anchor=anchor, **attributes)


def rule(x1: float, y1: float, x2: float, y2: float, **attributes: Any) -> Markup:
    ends = {"x1": f"{x1:.2%}", "y1": f"{y1:.2%}", "x2": f"{x2:.2%}", "y2": f"{y2:.2%}"}
    return tag("line", **ends, **{"stroke": "currentColor", **attributes})


def stretched(width: float, height: float, *children: Any) -> Markup:
    """Shapes in units of their own, stretched over the drawing."""
    box = f"0 0 {width} {height}"
    return tag("svg", *children, viewBox=box, preserveAspectRatio="none", overflow="visible")


def axis_names(across: str, up: str, left: int) -> Markup:
    turned = text(clipped(up, 36), 0, 0, dy=14 - left, transform="rotate(-90)")
    upright = tag("svg", turned, y="50%", overflow="visible")
    return joined([text(clipped(across, 60), 0.5, 1, dy=37), upright])


def swatch(colour: str) -> Markup:
    return tag("rect", x=4, width=12, height=12, rx=2, fill=colour)
