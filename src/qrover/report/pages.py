"""From a record to its page."""

import os
import pkgutil
from pathlib import Path

from qrover.core.errors import InputError
from qrover.report.markup import tag
from qrover.report.page import Page
from qrover.report.plot import Plot
from qrover.report.saving import save_file
from qrover.storage.record import Record

# Each is a function from a record to a page, and is imported on use.
PAGES = {
    "solve": "qrover.report.solve:page",
    "sweep": "qrover.report.sweep:page",
    "fit": "qrover.report.fit:page",
    "agent": "qrover.report.live:agent_page",
    "bandit": "qrover.report.bandit:page",
    "live_bandit": "qrover.report.live:bandit_page",
    "train": "qrover.report.train:page",
}


def page_of(record: Record) -> Page:
    if record.kind not in PAGES:
        return Page(record.problem, record.answer, [], [], f"qrover {record.kind}", record.settings)
    return pkgutil.resolve_name(PAGES[record.kind])(record)


class Report:
    """One HTML page that works offline. In Jupyter it shows whole, with its players and tables."""

    def __init__(self, page: Page) -> None:
        self.title, self.html, self._figures = page.title, page.html(), page.figures

    def plot(self) -> Plot:
        return Plot(self._figures)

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
        return str(tag("iframe", srcdoc=self.html, title=self.title, **frame))

    def __repr__(self) -> str:
        return f"<Report: {self.title}, {len(self.html.encode()) / 1000:,.0f} kB>"
