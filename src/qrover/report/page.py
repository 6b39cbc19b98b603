"""What a page says, and its HTML."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from markupsafe import Markup

from qrover import __version__
from qrover.core.estimate import Estimate
from qrover.report.blocks import Block, Figure
from qrover.report.charts import Chart
from qrover.report.markup import clipped, tag
from qrover.report.numbers import mean_and_interval
from qrover.report.plot import Plot
from qrover.report.table import ROWS_A_PAGE, Table

ASSETS = Path(__file__).parent / "assets"


class Fact(NamedTuple):
    """A headline figure."""

    name: str
    value: str
    detail: str = ""

    @classmethod
    def of(cls, name: str, estimate: Estimate) -> Self:
        return cls(name, *mean_and_interval(estimate))


class Score(NamedTuple):
    """The figure by which runs of one problem are ranked. With `cost`, less is better."""

    name: str
    estimate: Estimate
    cost: bool


@dataclass
class Page:
    """A block that is None or empty is left out. `spares` are figures that only `.plot()` gives.

    A comparison of runs takes the `score`, and the last series of the `curve`.
    """

    title: str
    answer: str
    facts: Sequence[Fact]
    blocks: Sequence[Block | None]
    command: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    spares: Sequence[Figure] = ()
    score: Score | None = None
    curve: Chart | None = None

    @property
    def figures(self) -> list[Figure]:
        return [each for each in (*self.spares, *self.blocks) if each and isinstance(each, Figure)]

    def html(self) -> str:
        """A whole document. Its policy lets it fetch nothing, and run no script but its own."""
        blocks = _paired([block for block in self.blocks if block])
        names = dict.fromkeys(name for block in blocks for name in block.scripts())
        script = "".join(_asset(name) for name in ("page.js", *names))
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        body = tag(
            "main", self._header(), tag("div", [x.html() for x in blocks], class_="cards"), self._footer()
        )
        parts = {"policy": policy, "title": clipped(self.title), "body": body}
        return str(_asset("page.html").format(**parts, style=_asset("page.css"), script=Markup(script)))

    def summary(self) -> str:
        """A fragment without scripts or styles, which any notebook viewer shows."""
        table = next((block for block in self.blocks if isinstance(block, Table) and block), None)
        picture = Markup(Plot(self.figures[:1]).svg()) if self.figures else None
        lines = [tag("p", line) for line in self.answer.splitlines()]
        rest = tag("p", "See .report() for more rows.") if table and len(table) > ROWS_A_PAGE else None
        return str(tag("div", lines, picture, table.first_rows() if table else None, rest))

    def _header(self) -> Markup:
        first, *others = _sentences(self.answer)
        facts = [
            tag("div", tag("dt", name), tag("dd", value), tag("dd", detail, class_="detail"))
            for name, value, detail in self.facts
        ]
        more = tag("p", " ".join(others), class_="more") if others else None
        return tag("header", tag("h1", first), more, tag("dl", facts, class_="facts") if facts else None)

    def _footer(self) -> Markup:
        rows = [tag("div", tag("dt", k), tag("dd", clipped(str(x)))) for k, x in self.settings.items()]
        settings = tag("details", tag("summary", "All settings"), tag("dl", rows)) if rows else None
        copy = tag("button", "Copy", type="button", name="copy")
        command = tag("div", tag("pre", tag("code", self.command)), copy, class_="command")
        heading = tag("h2", "To repeat this ", tag("span", f"with qrover {__version__}"))
        return tag("footer", settings, heading, command)


def _sentences(answer: str) -> list[str]:
    """The first sentence, and the rest. A full stop inside a name is followed by no capital."""
    return [part.replace("\n", " ") for part in re.split(r"\n|(?<=\.) (?=[A-Z])", answer, maxsplit=1)]


def _paired(blocks: list[Block]) -> list[Block]:
    """Widen each card that would have a gap beside it."""
    alone = None
    for block in [*blocks, None]:
        if alone is not None and (block is None or block.wide):
            alone.wide = True
        alone = block if alone is None and block is not None and not block.wide else None
    return blocks


def _asset(name: str) -> Markup:
    return Markup((ASSETS / name).read_text(encoding="utf-8"))
