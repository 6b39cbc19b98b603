"""The cards that a page is made of: remarks, tables and animations. Figures have a module of their own."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple, Self
from urllib.parse import quote

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from qrover.core.arrays import Array
from qrover.core.serialization import JsonObject
from qrover.report.formatting import aligned, clipped, data_script, tag

ROWS_PER_PAGE = 12
PHONE_LETTERS = 44
MOST_ROWS = 10_000
MOST_BYTES = 4_000_000


@dataclass
class Block(ABC):
    """A card with a title and, below its content, a note on how to read it."""

    css_class: ClassVar[str]

    title: str
    note: str = ""
    wide: bool = False  # takes a whole row

    @abstractmethod
    def content(self) -> list[object]: ...

    def scripts(self) -> list[str]:
        """The files in assets/ that it needs."""
        return []

    def html(self) -> Markup:
        return tag(
            "section",
            tag("h2", self.title),
            self.content(),
            tag("p", self.note, class_="note") if self.note else None,
            class_=f"card {self.css_class}{' wide' * self.wide}",
        )


@dataclass(kw_only=True)
class Remarks(Block):
    css_class = "remarks"

    lines: list[str]
    css: str | None = None  # the class of the list

    def content(self) -> list[object]:
        return [tag("ul", [tag("li", line) for line in self.lines], class_=self.css)]


class Column(NamedTuple):
    """Text is searched; numbers are aligned on the right."""

    name: str
    cells: Sequence[str]
    numeric: bool = False
    link: str = ""  # each cell is a folder, and links to this file in it

    @classmethod
    def of_numbers(cls, name: str, values: ArrayLike, digits: int = 5) -> Self:
        return cls(name, aligned(values, digits), numeric=True)

    def linked(self, cell: str) -> str:
        return tag("a", cell, href=f"./{quote(cell)}/{self.link}") if self.link and cell else cell


@dataclass
class TableBlock(Block):
    """A table that can be searched and sorted. The rows that would make the page too large are cut."""

    css_class = "table"

    wide: bool = True
    _: KW_ONLY
    columns: Sequence[Column]
    searchable: bool = True

    def __post_init__(self) -> None:
        self.columns = [each._replace(cells=list(map(clipped, each.cells))) for each in self.columns]
        count = len(self)
        # In the page's JSON, a character outside ASCII can take twelve bytes, and a `<` six.
        sizes = [
            [len(x) * (1 if x.isascii() and "<" not in x else 12) + 3 for x in each.cells]
            for each in self.columns
        ]
        kept = min(MOST_ROWS, int(np.sum(sizes, axis=0).cumsum().searchsorted(MOST_BYTES))) if count else 0
        if kept < count:
            self.columns = [each._replace(cells=each.cells[:kept]) for each in self.columns]
            self.note += f" Only the first {kept:,} of these {count:,} rows fit on the page."

    def __bool__(self) -> bool:
        return bool(len(self) or self.note)

    def __len__(self) -> int:
        return len(self.columns[0].cells) if self.columns else 0

    def scripts(self) -> list[str]:
        return ["table.js"]

    def content(self) -> list[object]:
        if not len(self):  # the note says why
            return []
        data = {
            "rows": ROWS_PER_PAGE,
            "columns": [[each.numeric, each.cells, each.link] for each in self.columns],
        }
        search = tag("input", type="search", placeholder="Search", aria_label=f"Search: {self.title}")
        page_buttons = [
            tag("button", word, type="button", name=word.lower()) for word in ("Previous", "Next")
        ]
        controls = tag("div", search, tag("output"), page_buttons, class_="controls")
        return [
            controls if len(self) > (ROWS_PER_PAGE // 3 if self.searchable else ROWS_PER_PAGE) else None,
            tag("div", self.first_rows(sortable=True), class_="scroll" + " stacked" * self._is_wide()),
            data_script(data),
        ]

    def _is_wide(self) -> bool:
        """Whether a row has more letters than fit across a phone."""
        widths = [max(map(len, [*x.name.split(), *x.cells[: 10 * ROWS_PER_PAGE]])) + 2 for x in self.columns]
        return sum(widths) > PHONE_LETTERS

    def first_rows(self, sortable: bool = False) -> Markup:
        classes = ["number" if each.numeric else None for each in self.columns]
        names = [clipped(each.name) for each in self.columns]
        head = [
            tag("th", tag("button", name, type="button") if sortable else name, class_=css_class, scope="col")
            for name, css_class in zip(names, classes, strict=True)
        ]
        rows = [
            tag(
                "tr",
                [
                    tag("td", column.linked(cell), class_=css_class, data_name=clipped(column.name, 30))
                    for cell, column, css_class in zip(row, self.columns, classes, strict=True)
                ],
            )
            for row in zip(*(each.cells[:ROWS_PER_PAGE] for each in self.columns), strict=True)
        ]
        return tag("table", tag("thead", tag("tr", head)), tag("tbody", rows))


@dataclass(kw_only=True)
class Animation(Block):
    """Frames with a play button and a slider.

    assets/SCRIPT.js sets `scenes.SCRIPT = (stage, data) => (frame) => caption`, which draws a frame.
    The stage is an empty element. Frames are evenly spaced in time, unless `times` gives each one's second.
    """

    css_class = "player"

    script: str
    data: JsonObject
    frames: int
    frame_rate: float = 4.0
    times: list[float] | None = None
    autoplay: bool = False  # otherwise it opens on the last frame

    def __bool__(self) -> bool:
        return self.frames > 0

    def scripts(self) -> list[str]:
        return ["player.js", f"{self.script}.js"]

    def content(self) -> list[object]:
        timing = {"rate": self.frame_rate, "times": self.times, "autoplay": self.autoplay}
        last = self.frames - 1
        controls = [
            tag("button", "Play", type="button", name="play"),
            tag("button", "‹", type="button", name="previous", aria_label="Previous frame"),
            tag("button", "›", type="button", name="next", aria_label="Next frame"),
            tag("input", type="range", min=0, max=last, value=last, aria_label=f"Position: {self.title}"),
            tag("button", "Full screen", type="button", name="enlarge"),
        ]
        return [
            tag("div", class_="stage"),
            tag("output"),
            tag("div", controls, class_="controls"),
            data_script({"scene": self.script, "data": self.data, **timing}),
        ]


def packed(array: Array, dtype: str) -> str:
    """An array for `unpacked(text, Type)` in player.js. `dtype` is little-endian, as browsers are."""
    with np.errstate(over="ignore"):
        return base64.b64encode(np.ascontiguousarray(array, dtype).tobytes()).decode()
