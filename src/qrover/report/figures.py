"""What charts and maps share. Each is a Vega-Lite specification, which a page's script or `.plot()` draws.

A user's text goes into a specification only as data, as a title, or as a `literal` in an expression.
"""

import json
from abc import abstractmethod
from dataclasses import dataclass

from qrover.core.serialization import JsonObject
from qrover.report.blocks import Block
from qrover.report.formatting import clipped, data_script, tag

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

WIDTH, HEIGHT = 560, 230  # of the plotting area, where no page decides
CONFIG: JsonObject = {
    "font": "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif",
    "view": {"stroke": None},
    "title": {"anchor": "start", "fontSize": 15},
    "mark": {"aria": False},  # a description of each mark would put titles into expressions, unquoted
    "axis": {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": 400, "labelOverlap": True},
    "legend": {"orient": "top", "title": None, "labelFontSize": 12, "labelLimit": 300, "symbolLimit": 0},
}


@dataclass
class Figure(Block):
    """A block that is also a picture of its own."""

    css_class = "figure"

    @abstractmethod
    def spec(self, on_page: bool = False) -> JsonObject:
        """A layered chart. On a page it also answers the pointer, and follows the width of its card."""

    def titled_spec(self) -> JsonObject:
        return self.spec() | {"title": clipped(self.title, 70)}

    def svg(self) -> str:
        import vl_convert

        return vl_convert.vegalite_to_svg(self.titled_spec() | {"config": CONFIG})

    def options(self) -> JsonObject:
        """For figure.js: the `longest` name in the legend, the `renderer`, and the `widest` it may be."""
        return {}

    def controls(self) -> list[object]:
        return []

    def scripts(self) -> list[str]:
        return ["figure.js"]

    def content(self) -> list[object]:
        spec = self.spec(on_page=True) | {"config": CONFIG}
        return [
            tag("noscript", tag("p", "This chart needs JavaScript.", class_="note")),
            tag("div", class_="drawing", role="img", aria_label=self.title),
            tag("div", controls, class_="controls") if (controls := self.controls()) else None,
            data_script({"spec": spec, **self.options()}),
        ]


def literal(value: object) -> str:
    """Text, or a list of it, for an expression of Vega's."""
    return json.dumps(value)


def rgb(colour: str) -> list[int]:
    return list(bytes.fromhex(colour[1:]))
