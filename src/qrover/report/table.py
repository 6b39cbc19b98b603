"""Tables that can be searched and sorted."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from qrover.report.blocks import Block
from qrover.report.markup import clipped, data_script, tag
from qrover.report.numbers import aligned

ROWS_A_PAGE = 12
MOST_ROWS = 10_000
MOST_BYTES = 4_000_000


class Column(NamedTuple):
    """Text is searched; numbers are aligned on the right."""

    name: str
    cells: Sequence[str]
    numeric: bool = False

    @classmethod
    def of_numbers(cls, name: str, values: ArrayLike, digits: int = 5) -> Self:
        return cls(name, aligned(values, digits), numeric=True)


@dataclass
class Table(Block):
    wide: bool = True
    _: KW_ONLY
    columns: Sequence[Column]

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

    def content(self) -> list[Any]:
        if not len(self):  # the note says why
            return []
        data = {"rows": ROWS_A_PAGE, "columns": [[each.numeric, each.cells] for each in self.columns]}
        search = tag("input", type="search", placeholder="Search", aria_label=f"Search: {self.title}")
        turns = [tag("button", word, type="button", name=word.lower()) for word in ("Previous", "Next")]
        controls = tag("div", search, tag("output"), turns, class_="controls")
        return [
            controls if len(self) > ROWS_A_PAGE // 3 else None,
            tag("div", self.first_rows(sortable=True), class_="scroll"),
            data_script(data),
        ]

    def first_rows(self, sortable: bool = False) -> Markup:
        kinds = ["number" if each.numeric else None for each in self.columns]
        names = [clipped(each.name) for each in self.columns]
        head = [
            tag("th", tag("button", name, type="button") if sortable else name, class_=kind, scope="col")
            for name, kind in zip(names, kinds, strict=True)
        ]
        rows = [
            tag("tr", [tag("td", cell, class_=kind) for cell, kind in zip(row, kinds, strict=True)])
            for row in zip(*(each.cells[:ROWS_A_PAGE] for each in self.columns), strict=True)
        ]
        return tag("table", tag("thead", tag("tr", head)), tag("tbody", rows))
