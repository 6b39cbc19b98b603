"""What every result can do, and how it becomes the files of a run folder."""

import logging
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Self

from qrover.core.arrays import Arrays
from qrover.storage.folder import RunFolder, encode_folder
from qrover.storage.record import Record

if TYPE_CHECKING:
    import polars as pl

    from qrover.report.page import Page, Report
    from qrover.report.plots import Plot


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

    def prepare_report(self) -> None:  # noqa: B027
        """Work out what only a report needs, so that `to_record` has it from then on."""

    def record_with_video(self) -> Record | None:
        """The record with a video of the policy, if one can be made. That plays an episode."""
        return None

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a run folder, all at once. An earlier run is replaced only with `overwrite=True`."""
        with RunFolder.claim(path, overwrite=overwrite) as folder:
            folder.put(result_files(self))
            self.attach_video(folder)
        return folder.path

    def attach_video(self, folder: RunFolder) -> None:
        """Add the video to this result's folder. The run is saved by then, even if rendering crashes."""
        if (record := self.record_with_video()) and (page := report_bytes(record)):
            folder.amend(record, page)

    def report(self) -> "Report":
        """The page that a run folder holds. It shows in Jupyter, and has `.save(path)`."""
        from qrover.report.page import Report

        self.prepare_report()
        return Report(_page(self.record_with_video() or self.to_record()))

    def plot(self, which: int | str | None = None) -> "Plot":
        """The report's figures, or one by its position or title, as an Altair chart with `.save(path)`."""
        self.prepare_report()
        return _page(self.to_record()).plot(which)

    def _repr_html_(self) -> str:
        return _page(self.to_record()).summary()

    def __str__(self) -> str:
        return self.to_record().answer


def result_files(
    result: Result, checkpoint: Arrays | None = None, *, report: bool = True, video: bool = False
) -> dict[str, bytes]:
    """The files of a result's run folder, for `RunFolder.put`.

    Work under way is saved without `report`, which also leaves out the result's tables. With `video`, that
    is rendered now, and needs no `attach_video` later.
    """
    if report:
        result.prepare_report()
    record = (result.record_with_video() if video else None) or result.to_record()
    if not report:
        return encode_folder(record, {}, checkpoint)
    return encode_folder(record, result.tables(), checkpoint, report_bytes(record))


def report_bytes(record: Record) -> bytes | None:
    """The content of report.html, or None: a report that fails never costs the run."""
    try:
        return _page(record).html().encode()
    except Exception as error:
        # This is logged, because a filter could turn a warning into an error.
        logging.getLogger("qrover").warning("The run is saved without its report, which failed: %r", error)
        return None


def _page(record: Record) -> "Page":
    from qrover.report.pages import page_of  # a result that is only used needs none of the report's code

    return page_of(record)
