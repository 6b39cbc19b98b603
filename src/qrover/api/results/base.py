"""What every result can do."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Self

from qrover.storage.record import Record

if TYPE_CHECKING:
    import polars as pl

    from qrover.report.pages import Report
    from qrover.report.plot import Plot
    from qrover.storage.folder import RunFolder


class Result(ABC):
    """The outcome of `solve`, `fit`, `train`, a bandit simulation or a sweep."""

    @abstractmethod
    def to_record(self) -> Record: ...

    @classmethod
    @abstractmethod
    def from_record(cls, record: Record) -> Self: ...

    def tables(self) -> dict[str, "pl.DataFrame"]:
        """Tables for people, saved as NAME.csv beside history.csv. They are never read back."""
        return {}

    def illustrated(self) -> Record | None:
        """The record with what is made only to be looked at, such as a film, if there is any."""
        return None

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a run folder, all at once. An earlier run is replaced only with `overwrite=True`."""
        from qrover.storage.folder import RunFolder

        with RunFolder.claim(path, overwrite=overwrite) as folder:
            folder.write(self.to_record(), self.tables())
            self.illustrate(folder)
        return folder.path

    def illustrate(self, folder: "RunFolder") -> None:
        """Add the film to this result's folder. The run is safe by then, even if drawing crashes."""
        if record := self.illustrated():
            folder.amend(record)

    def report(self) -> "Report":
        """The page that a run folder holds. It shows in Jupyter, and has `.save(path)`."""
        from qrover.report.pages import Report, page_of

        return Report(page_of(self.illustrated() or self.to_record()))

    def plot(self, which: int | str | None = None) -> "Plot":
        """The report's figures, or one by its position or title. They show in Jupyter, and `.save(path)`."""
        from qrover.report.pages import page_of
        from qrover.report.plot import Plot

        figures = Plot(page_of(self.to_record()).figures)
        return figures if which is None else figures[which]

    def _repr_html_(self) -> str:
        from qrover.report.pages import page_of

        return page_of(self.to_record()).summary()

    def __str__(self) -> str:
        return self.to_record().answer
