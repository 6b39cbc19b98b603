"""What every result can do."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Self

from qrover.record import Record

if TYPE_CHECKING:
    import polars as pl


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

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a run folder, all at once. An earlier run is replaced only with `overwrite=True`."""
        from qrover.runs.folder import RunFolder

        with RunFolder.claim(path, overwrite=overwrite) as folder:
            folder.write(self.to_record(), self.tables())
        return folder.path

    def __str__(self) -> str:
        return self.to_record().answer
