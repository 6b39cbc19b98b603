"""The table reader, which models and logs share: files as people save them, and data frames."""

from qrover.core.tables.sources import read_table
from qrover.core.tables.table import Table

__all__ = ["Table", "read_table"]
