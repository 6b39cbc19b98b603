"""What a page says, its HTML, and the `Report` that users hold."""

import base64
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from markupsafe import Markup, escape

from qrover import __version__
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.objective import criterion_text
from qrover.report.blocks import ROWS_PER_PAGE, Block, Remarks, TableBlock
from qrover.report.charts import Chart
from qrover.report.command import repeat_command
from qrover.report.figures import Figure
from qrover.report.formatting import clipped, in_words, joined, mean_and_interval, tag
from qrover.report.vega import vega_script
from qrover.storage.commit import save_file
from qrover.storage.record import Record

if TYPE_CHECKING:
    from qrover.report.plots import Plot

ASSETS = Path(__file__).parent / "assets"


class Fact(NamedTuple):
    """A headline figure."""

    name: str
    value: str
    detail: str = ""

    @classmethod
    def of(cls, name: str, estimate: Estimate) -> Self:
        return cls(name, *mean_and_interval(estimate))


class ComparedScore(NamedTuple):
    """The figure by which runs of one problem are ranked. With `cost`, less is better."""

    name: str
    estimate: Estimate
    cost: bool
    task: str = ""  # what else must be the same, beside the problem's name


@dataclass
class Page:
    """The first line of the `answer` is the headline. A block that is None or empty is left out.

    A comparison of runs takes the `score`, and the last series of the `learning_curve`.
    """

    title: str
    answer: str
    facts: Sequence[Fact]
    blocks: Sequence[Block | None]
    command: str
    settings: Mapping[str, object] = field(default_factory=dict)
    _: KW_ONLY
    plot_only: Sequence[Figure] = ()  # figures that `.plot()` gives, but the page does not show
    score: ComparedScore | None = None
    learning_curve: Chart | None = None

    @property
    def figures(self) -> list[Figure]:
        return [each for each in (*self.plot_only, *self.blocks) if each and isinstance(each, Figure)]

    def plot(self, which: int | str | None = None) -> "Plot":
        from qrover.report.plots import plot_of  # Altair takes a second to load

        return plot_of(self.figures, which)

    def html(self) -> str:
        """A whole document, whose security policy lets it fetch nothing and run only its own scripts."""
        blocks = _fill_rows([block for block in self.blocks if block])
        names = dict.fromkeys(name for block in blocks for name in block.scripts())
        scripts = [vega_script()] if "figure.js" in names else []
        scripts.append("".join(_asset(name) for name in ("page.js", *names)))
        digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
        allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
        policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}"
        elements = joined(tag("script", Markup(script), type="module") for script in scripts)
        body = tag(
            "main", self._header(), tag("div", [x.html() for x in blocks], class_="cards"), self._footer()
        )
        parts = {"policy": policy, "title": clipped(self.title), "body": body}
        return str(_asset("page.html").format(**parts, style=_asset("page.css"), scripts=elements))

    def summary(self) -> str:
        """A fragment without scripts or styles, which any notebook viewer shows."""
        table = next((block for block in self.blocks if isinstance(block, TableBlock) and block), None)
        picture = Markup(self.figures[0].svg()) if self.figures else None
        rules = [block.lines for block in self.blocks if isinstance(block, Remarks) and block.css == "rule"]
        lines = [tag("p", line) for line in (*self.answer.splitlines(), *(x for own in rules for x in own))]
        rest = tag("p", "See .report() for more rows.") if table and len(table) > ROWS_PER_PAGE else None
        return str(tag("div", lines, picture, table.first_rows() if table else None, rest))

    def _header(self) -> Markup:
        headline, *others = self.answer.split("\n")
        facts = [
            tag("div", tag("dt", name), tag("dd", value), tag("dd", detail, class_="detail"))
            for name, value, detail in self.facts
        ]
        more = tag("p", " ".join(others), class_="more") if others else None
        return tag("header", tag("h1", headline), more, tag("dl", facts, class_="facts") if facts else None)

    def _footer(self) -> Markup:
        rows = [
            tag("div", tag("dt", name.replace("_", " ")), tag("dd", clipped(text)))
            for name, value in self.settings.items()
            if (text := in_words(value))
        ]
        settings = tag("details", tag("summary", "All settings"), tag("dl", rows)) if rows else None
        copy = tag("button", "Copy", type="button", name="copy")
        command = tag("div", tag("pre", tag("code", self.command)), copy, class_="command")
        heading = tag("h2", "To repeat this ", tag("span", f"with qrover {__version__}"))
        return tag("footer", settings, heading, command)


def measure_name(cost: bool, criterion: Mapping[str, Any] | None = None) -> str:
    """Of a mean over episodes, or of a value. Only results with the same name are ranked together."""
    if criterion is None:
        return f"mean {'cost' if cost else 'return'}"
    return f"{'cost' if cost else 'value'} {criterion_text(criterion)}"


def record_page(
    record: Record,
    title: str,
    *,
    facts: Sequence[Fact] = (),
    blocks: Sequence[Block | None] = (),
    plot_only: Sequence[Figure] = (),
    score: ComparedScore | None = None,
) -> Page:
    """A page that opens with the record's answer, and ends with its settings and the command to repeat it."""
    return Page(
        title=title,
        answer=record.answer,
        facts=facts,
        blocks=blocks,
        command=repeat_command(record),
        settings=record.settings,
        plot_only=plot_only,
        score=score,
    )


class Report:
    """One HTML page that works offline. In Jupyter it shows whole, with its players and tables."""

    def __init__(self, page: Page) -> None:
        self.title, self.html, self.plot = page.title, page.html(), page.plot

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise InputError(f"A report is a web page, so {path} will not do. End its name with .html.")
        return save_file(path, self.html.encode(), overwrite)

    def _repr_html_(self) -> str:
        frame = {
            "style": "width:100%;height:760px;border:0",
            "sandbox": "allow-scripts",
            "allow": "fullscreen",
        }
        return str(tag("iframe", srcdoc=escape(self.html), title=self.title, **frame))

    def __repr__(self) -> str:
        return f"<Report: {self.title}, {len(self.html.encode()) / 1000:,.0f} kB>"


def _fill_rows(blocks: list[Block]) -> list[Block]:
    """Widen each card that would have a gap beside it."""
    alone = None
    for block in [*blocks, None]:
        if alone is not None and (block is None or block.wide):
            alone.wide = True
        alone = block if alone is None and block is not None and not block.wide else None
    return blocks


def _asset(name: str) -> Markup:
    return Markup((ASSETS / name).read_text(encoding="utf-8"))
